"""What another policy would have earned on logged traffic. docs/evaluation.md has the method."""

from banditstream.offline.estimators.accumulator import (
    ESTIMATORS,
    Accumulator,
    Predictions,
    check_feedback,
)
from banditstream.offline.estimators.estimate import Estimate

__all__ = ["ESTIMATORS", "Accumulator", "Estimate", "Predictions", "check_feedback"]
