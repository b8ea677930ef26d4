"""Hold the claim that arms were drawn uniformly against the log itself."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.special import chdtri, rel_entr

from banditstream.errors import InputError
from banditstream.offline.logs.batch import Batch

_FALSE_REFUSALS = 1e-6
_HARMLESS = 0.02  # a very long log can prove a deviation that changes no decision
_GROUPS = 1021
_SCORES = 8


class _Slot:
    """One slot's counts, by arm, and the evidence of how far a user's rows repeat one draw."""

    def __init__(self) -> None:
        self.counts = np.zeros((3, 0))  # shown, expected, offered
        self._scores = np.zeros((0, _SCORES))
        self._rng = np.random.default_rng(0)
        self._rows, self._sums, self._variance = np.zeros(_GROUPS), np.zeros((_SCORES, _GROUPS)), 0.0

    def add(self, batch: Batch) -> None:
        arms, pools = len(batch.arm_ids), batch.pools
        if more := arms - self.counts.shape[1]:
            self.counts = np.pad(self.counts, ((0, 0), (0, more)))
            self._scores = np.concatenate([self._scores, self._rng.normal(size=(more, _SCORES))])
        sizes = pools.sizes()
        self.counts[0] += np.bincount(batch.arms, minlength=arms)
        for counts, weights in ((self.counts[1], 1 / batch.pool_sizes), (self.counts[2], None)):
            by_pool = np.bincount(batch.pool_of, weights, len(sizes))
            counts += np.bincount(pools.arms, np.repeat(by_pool, sizes), arms)
        if batch.users is not None:
            groups = (batch.users % np.uint64(_GROUPS)).astype(np.int64)
            owners = np.repeat(np.arange(len(sizes)), sizes)
            self._rows += np.bincount(groups, minlength=_GROUPS)
            for sums, scores in zip(self._sums, self._scores.T, strict=True):
                means = np.bincount(owners, scores[pools.arms], len(sizes)) / np.maximum(sizes, 1)
                centred = scores[batch.arms] - means[batch.pool_of]
                sums += np.bincount(groups, centred, _GROUPS)
                self._variance += float(centred @ centred)

    def rows_per_draw(self) -> float:
        """1 for independent rows, and more where users keep their arm, as in an A/B test.

        Arms have random scores. Their sums spread more among groups of users than among single rows.
        """
        if (groups := np.count_nonzero(self._rows)) < 2 or not self._variance:
            return 1.0
        shares = self._rows / self._rows.sum()
        residuals = (self._sums - self._sums.sum(axis=1, keepdims=True) * shares) / (1 - shares)
        at_most = (groups - 1) / chdtri(groups - 1, 0.99)  # few groups tell the spread poorly
        return max(1.0, float((residuals**2).sum() / self._variance * at_most))


class Uniformity:
    """`add` every batch, and then `check`. Both raise `InputError`. The order of rows plays no part."""

    def __init__(self) -> None:
        self._slots: dict[int, _Slot] = defaultdict(_Slot)
        self._arm_ids: Sequence[str] = ()
        self._widest = 0

    def add(self, batch: Batch) -> None:
        """`batch` has the log's own propensities, or NaN."""
        stated, sizes = batch.propensities, batch.pool_sizes
        # Some systems log a lower slot's chance given the slots above it, and some round to two places.
        agrees = [
            np.isclose(stated, 1 / np.maximum(size, 1), _HARMLESS, 0.0051)
            for size in (sizes, sizes - batch.slots)
        ]
        for row in np.flatnonzero((stated > 0) & ~agrees[0] & ~agrees[1])[:1]:
            raise InputError(
                f"{batch.where(row)}: the propensity is {stated[row]:g}, which contradicts --uniform: "
                f"there are {sizes[row]:,} candidates. Leave --uniform out to use the log's propensities"
            )
        self._arm_ids, self._widest = batch.arm_ids, max(self._widest, int(sizes.max()))
        for slot in np.unique(batch.slots).tolist():
            self._slots[slot].add(batch.take(batch.slots == slot))

    def check(self, name: str) -> None:
        """By Chernoff's bound, which holds for any mix of pool sizes, for each arm in each slot."""
        tests = 2 * len(self._slots) * max(self._widest, len(self._arm_ids))
        for number, slot in sorted(self._slots.items()):
            shown, expected, offered = slot.counts
            surprise = rel_entr(shown, expected) + rel_entr(
                offered - shown, np.maximum(offered - expected, 0)
            )
            surprise[np.abs(shown - expected) <= _HARMLESS * expected] = 0
            arm = int(surprise.argmax())
            if surprise[arm] / slot.rows_per_draw() > np.log(tests / _FALSE_REFUSALS):
                where = f" in slot {number + 1}" * (len(self._slots) > 1)
                raise InputError(
                    f"the counts in {name} contradict --uniform: arm {self._arm_ids[arm]!r} was shown{where} "
                    f"{shown[arm]:,.0f} times, and uniform draws would give about {expected[arm]:,.0f}. "
                    "Give each row its true propensity, or its candidates if they varied. "
                    "`evaluate --policy logging` needs neither"
                )
