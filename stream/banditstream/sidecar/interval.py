"""A confidence sequence for the ratio of two click rates, with the user as the unit.

Users are hashed into groups, and a side's *sums* are `(..., groups, 2)`: each group's impressions and
reward. Groups are independent however unequal the users are. docs/sidecar.md has the mathematics.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.sidecar.visits import REWARD, SHOWN

MIN_CLICKING_GROUPS = 10
_ERROR_RATE = 0.05
_WIDEST_MARGIN = 100  # an interval wider than this factor either way says nothing
_MIXTURE_VARIANCE = 0.25**2  # on the log ratio: the boundary is tightest for lifts near 25%


class Ratio(NamedTuple):
    """All three are NaN where the data cannot support an interval."""

    relative_ctr: Floats
    low: Floats
    high: Floats

    def fields(self) -> dict[str, Any]:
        """For a report: numbers, or lists of them, with `None` for NaN."""
        null = np.array(None)
        return {name: np.where(np.isnan(part), null, part).tolist() for name, part in self._asdict().items()}


def ratio(sums: Floats, base: Floats, unit: str) -> Ratio:
    """The rate of `sums` over that of `base`, with a 95% interval that holds at all times at once."""
    with np.errstate(all="ignore"):
        rate, variance, clicking = _rate(sums)
        base_rate, base_variance, base_clicking = _rate(base)
        if unit != "clicks":
            # A small sample of long-tailed amounts that lacks its share of large ones looks both low and
            # steady. So the smaller side is taken to vary at least as much as the larger one predicts.
            smaller, rates = _unevenness(sums) / _unevenness(base), base_rate / rate
            variance, base_variance = (
                np.fmax(variance, (smaller > 1) * base_variance * smaller * np.minimum(1, rates)),
                np.fmax(base_variance, (smaller < 1) * variance / smaller * np.minimum(1, 1 / rates)),
            )
        total = np.maximum(variance + base_variance, 1e-18)
        spread = 1 + _MIXTURE_VARIANCE / total
        z = np.sqrt((np.log(spread) - 2 * np.log(_ERROR_RATE)) * spread / (spread - 1))
        # The variance is itself estimated from few groups: widen z to Student's t, to first order.
        fewest = np.minimum(clicking, base_clicking)
        margin = np.exp(z * (1 + (z * z + 1) / (4 * (fewest - 1))) * np.sqrt(total))
        known = (fewest >= MIN_CLICKING_GROUPS) & (rate > 0) & (base_rate > 0)
        value = rate / base_rate
        value = np.where(known & (margin < _WIDEST_MARGIN) & np.isfinite(value * margin), value, np.nan)
        return Ratio(value, value / margin, value * margin)


def _rate(sums: Floats) -> tuple[Floats, Floats, Ints]:
    """The rate, the variance of its logarithm, and the number of groups with a reward."""
    shown, reward = sums[..., SHOWN], sums[..., REWARD]
    all_shown = shown.sum(-1, keepdims=True)
    rate = reward.sum(-1, keepdims=True) / all_shown
    # The jackknife: how far the rate moves when a group is left out. Unlike the plain delta method, it
    # does not trust a rate that one very heavy user has pulled towards their own.
    moves = (reward - rate * shown) / (all_shown - shown) / rate
    return rate[..., 0], (moves * moves).sum(-1), np.count_nonzero(reward, axis=-1)


def _unevenness(sums: Floats) -> Floats:
    """How much the groups' shares of the visits vary, which falls as one over the number of users."""
    shown = sums[..., SHOWN]
    variance: Floats = (shown / shown.sum(-1, keepdims=True)).var(-1)
    return variance


def counts(shown: float, reward: float) -> dict[str, Any]:
    """The report's three plain figures. Clicks are the sum of the rewards."""
    clicks = int(reward) if reward == math.floor(reward) and abs(reward) < 2**53 else float(reward)
    return {"impressions": int(shown), "clicks": clicks, "ctr": float(reward / shown) if shown else None}
