"""Intervals for ratios of sums, by user, in fixed memory.

Each user is hashed to one of GROUPS groups, and only the groups' sums are kept. Groups are
independent because users are, so their spread gives the standard error however a user's rows are
related. With 4,096 groups that error is itself known to about 1%.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from banditstream.arrays import Floats, Hashes, Ints

_BITS = 12
GROUPS = 1 << _BITS
CONFIDENCE = 0.95


def group_of(keys: Hashes) -> Ints:
    """Each key's group. Keys need not be well mixed: row numbers will do."""
    mixed = keys * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(32)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed >>= np.uint64(64 - _BITS)
    return mixed.view(np.int64)


def visit_numbers(slots: Ints, slot_before: int | None = None) -> Hashes:
    """Each row's visit, counted from 1: a slate's rows follow each other, in the order of their slots.

    Rows that go on with the slate of an earlier row, whose slot was `slot_before`, get 0.
    """
    steps = np.diff(slots, prepend=slots[:1] if slot_before is None else slot_before)
    return np.cumsum(steps <= 0, dtype=np.uint64)


class Ratio(NamedTuple):
    value: float
    errors: Floats  # each group's share of the error in `value`, to first order

    @classmethod
    def of(cls, numerators: Floats, denominators: Floats) -> Ratio:
        """From the sums of the groups that have rows. The denominators must not total 0."""
        total = denominators.sum()
        value = float(numerators.sum() / total)
        return cls(value, (numerators - value * denominators) / total)

    def minus(self, other: Ratio) -> Ratio:
        """The paired difference of two ratios over the same groups."""
        errors = self.errors - other.errors
        rounding = 1e-9 * max(abs(self.value), abs(other.value))
        if abs(self.value - other.value) <= rounding and np.abs(errors).max() <= rounding:
            return Ratio(0.0, np.zeros_like(errors))  # or its sign would pass for a finding
        return Ratio(self.value - other.value, errors)

    @property
    def standard_error(self) -> float:
        groups = len(self.errors)
        return math.sqrt(self.errors @ self.errors * groups / (groups - 1)) if groups > 1 else math.inf

    def interval(
        self, fall: float = 0.0, rise: float = 0.0, confidence: float = CONFIDENCE
    ) -> tuple[float, float]:
        """A score interval, which leans the way the errors are skewed, as Wilson's does for a rate.

        A sample that happens to lack its rare large terms also understates its own variance. So
        `fall` and `rise` say how far one more such term would move the value, and each side allows
        for at least that.
        """
        error = self.standard_error
        if not math.isfinite(error):
            return -math.inf, math.inf
        quantile = float(stdtrit(len(self.errors) - 1, (1 + confidence) / 2))
        skew = float(np.sum((self.errors / error) ** 3)) * error if error else 0.0

        def reach(step: float) -> float:
            lean = quantile * step / 2
            return quantile * (lean + math.hypot(error, lean))

        return self.value - reach(max(fall, -skew)), self.value + reach(max(rise, skew))
