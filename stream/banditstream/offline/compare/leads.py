"""Compare two runs on the same rows.

Each run's own interval leans the way that its rare rewards do. The two are combined with the runs'
correlation over users, by the method of variance estimates recovery (MOVER), which keeps that lean.
"""

import math
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats
from banditstream.offline.estimators import Accumulator, Estimate


class Reach(NamedTuple):
    down: float
    up: float


class Paired(NamedTuple):
    """One bucket of one run, with what it takes to compare it with another."""

    value: float
    usual: Reach  # of its 95% interval
    strict: Reach  # of one that allows for the number of comparisons
    errors: Floats  # each group of users' share in its error, scaled to length 1

    @classmethod
    def of(cls, evidence: Accumulator, strict_confidence: float) -> Paired | None:
        """None if the log does not support an estimate."""
        usual, strict = evidence.estimate("snips"), evidence.estimate("snips", confidence=strict_confidence)
        if usual.value is None:
            return None
        errors = evidence.mean_reward().errors
        return cls(usual.value, _reach(usual), _reach(strict), errors / (np.linalg.norm(errors) or 1.0))

    def leads(self, other: Paired | None) -> bool:
        """Whether the strict interval of the difference lies above 0."""
        if other is None:
            return False
        mine, theirs = self.strict.down, other.strict.up
        variance = mine**2 + theirs**2 - 2 * float(self.errors @ other.errors) * mine * theirs
        return self.value - other.value > math.sqrt(max(variance, 0.0)) + 1e-9 * abs(self.value)

    def lift_interval(self, other: Paired | None) -> tuple[float, float | None] | None:
        """The 95% interval of the lift over the other, in percent. It has no top if the other may be 0.

        None unless the other's value is above 0, and this one's interval stays at or above 0.
        """
        if other is None or other.value <= 0 or self.usual.down > self.value:
            return None
        correlation = float(self.errors @ other.errors)

        def terms(mine: float, theirs: float) -> tuple[float, float, float]:
            """An end θ solves aθ² − 2bθ + c = 0: there the interval of self − θ × other touches 0."""
            a, c = other.value**2 - theirs**2, self.value**2 - mine**2
            b = self.value * other.value - correlation * mine * theirs
            return a, b + math.sqrt(max(b * b - a * c, 0.0)), c

        _, root, c = terms(self.usual.down, other.usual.up)
        low = c / root if c > 1e-12 * self.value**2 else 0.0
        a, root, _ = terms(self.usual.up, other.usual.down)
        high = 100 * (root / a - 1) if a > 1e-12 * other.value**2 else None
        return 100 * (low - 1), high


def _reach(estimate: Estimate) -> Reach:
    assert estimate.value is not None and estimate.low is not None and estimate.high is not None
    return Reach(estimate.value - estimate.low, estimate.high - estimate.value)
