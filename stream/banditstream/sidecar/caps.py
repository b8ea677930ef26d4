"""Keeps a few users, such as crawlers or one huge order, from drowning every comparison.

Users are hashed into cells, and a cell that is far above the others is scaled down. Its size is taken over
all buckets together and its weight applies to all alike, so capping favours no bucket.
"""

from typing import Any

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.formats.decisions import BUCKETS
from banditstream.sidecar.stored import Stored
from banditstream.sidecar.visits import POOLED, REWARD, SHOWN, Visits

CELLS = 4096
_SPREADS = 5  # a cap on visits lies this many times as far above the median as the top decile does
_SHARING = 3  # ordinary users who may happen to share a cell with another
_LEAST_EXCESS = 50
_REWARD_DECILES = 10
_RECENT_VISITS = 500_000
_NAMED = 5
_ROUNDING = 1e-9


def cells_of(visits: Visits) -> Ints:
    return (visits.users % np.uint64(CELLS)).astype(np.int64)


def limits(pooled: Floats) -> Floats:
    """The caps on a cell's visits and on the sizes of its rewards, from both: (cells, 2)."""
    (median, decile), (_, reward_decile) = _ranks(pooled[:, SHOWN]), _ranks(pooled[:, REWARD])
    excess = max(_SPREADS * (decile - median), _SHARING * median, _LEAST_EXCESS)
    return np.array([median + excess, _REWARD_DECILES * reward_decile])


def _ranks(sizes: Floats) -> tuple[float, float]:
    """The median and the top decile of those above zero."""
    found = np.sort(sizes[sizes > 0])
    return (found[(len(found) - 1) // 2], found[(len(found) - 1) * 9 // 10]) if len(found) else (1.0, 1.0)


def weights(pooled: Floats) -> Floats:
    """1 up to the caps. Past them it falls with the square, so that the most extreme count least."""
    excess = pooled / limits(pooled)
    return np.maximum(np.maximum(excess[:, SHOWN], excess[:, REWARD]), 1) ** -2.0


def capped(sums: Floats) -> Floats:
    """Sums of shape (cells, sides, 2), with the cells that are past a cap scaled down."""
    return sums * weights(sums[:, POOLED])[:, None, None]


class RecentCells(Stored):
    """For figures that have too few groups to tell a user apart: weighs each visit as it comes."""

    STORED = ("pooled",)

    def __init__(self) -> None:
        self.pooled = np.zeros((CELLS, 2))

    def trust(self, visits: Visits) -> Floats:
        cells = cells_of(visits)
        if visits.before is not None:
            return self._retrust(cells, np.abs(visits.rewards) - np.abs(visits.before))
        if self.pooled[:, SHOWN].sum() > _RECENT_VISITS:
            self.pooled /= 2
            self.pooled[self.pooled[:, SHOWN] < 0.1] = 0
        self.pooled[:, SHOWN] += np.bincount(cells, minlength=CELLS)
        self.pooled[:, REWARD] += np.bincount(cells, np.abs(visits.rewards), CELLS)
        return weights(self.pooled)[cells]

    def _retrust(self, cells: Ints, growth: Floats) -> Floats:
        """A refund is weighed while its purchase still counts, so that the two cancel."""
        self.pooled[:, REWARD] += np.bincount(cells, np.maximum(growth, 0), CELLS)
        trust = weights(self.pooled)[cells]
        shrunk = self.pooled[:, REWARD] + np.bincount(cells, np.minimum(growth, 0), CELLS)
        self.pooled[:, REWARD] = np.where(shrunk > _ROUNDING * self.pooled[:, REWARD], shrunk, 0)
        return trust


class LargestRewards(Stored):
    STORED = ("found",)

    def __init__(self) -> None:
        self.found: list[dict[str, Any]] = []

    def add(self, visits: Visits) -> None:
        sizes = np.abs(visits.rewards)
        if visits.before is not None:  # only the last correction of each is its reward now
            last = {name: row for row, name in enumerate(visits.names)}
            self.found = [each for each in self.found if each["id"] not in last]
            sizes *= np.isin(np.arange(len(sizes)), [*last.values()])
        rows = np.flatnonzero(sizes > (abs(self.found[-1]["reward"]) if len(self.found) == _NAMED else 0))
        self.keep(
            [
                {
                    "id": visits.names[row],
                    "bucket": BUCKETS[visits.buckets[row]],
                    "reward": visits.rewards.item(row),
                }
                for row in rows[np.argsort(-sizes[rows])[:_NAMED]].tolist()
            ]
        )

    def keep(self, more: list[dict[str, Any]]) -> None:
        self.found = sorted(self.found + more, key=lambda each: -abs(each["reward"]))[:_NAMED]


def describe(pooled: Floats, largest: LargestRewards) -> dict[str, Any] | None:
    """The report's `capped`."""
    most_visits, most_reward = limits(pooled).tolist()
    busy, rich = pooled[:, SHOWN] > most_visits, pooled[:, REWARD] > most_reward
    if not (busy | rich).any():
        return None
    outliers = [each for each in largest.found if abs(each["reward"]) > most_reward]
    sentences = []
    if busy.any():
        share = pooled[busy, SHOWN].sum() / pooled[:, SHOWN].sum()
        sentences.append(
            f"{_users(busy.sum())} with {share:.1%} of the traffic, such as crawlers, "
            f"capped at {most_visits:,.0f} impressions each."
        )
    if rich.any():
        named = ", ".join(f"{each['reward']:,.10g} ({each['id']}, in {each['bucket']})" for each in outliers)
        sentences.append(
            f"{_users(rich.sum())} capped at a reward of {most_reward:,.6g}"
            + (f", for {'rewards' if len(outliers) > 1 else 'a reward'} of {named}." if named else ".")
        )
    return {
        "users": int((busy | rich).sum()),
        "impressions": int(pooled[busy | rich, SHOWN].sum()),
        "max_impressions": most_visits,
        "max_reward": most_reward,
        "outliers": outliers,
        "text": " ".join([*sentences, "Caps apply to the ratios; the totals count everything."]),
    }


def _users(count: int) -> str:
    return "1 user" if count == 1 else f"About {count:,} users"
