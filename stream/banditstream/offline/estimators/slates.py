"""The evidence about a policy that fills slates: for all rows, and slot by slot."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from banditstream.arrays import Floats
from banditstream.offline.estimators.accumulator import Accumulator, Predictions
from banditstream.offline.estimators.estimate import Estimate
from banditstream.offline.logs import Batch


class SlateEvidence:
    def __init__(self) -> None:
        self._slots: dict[int, Accumulator] = defaultdict(Accumulator)

    def add(self, batch: Batch, probabilities: Floats, predictions: Predictions | None = None) -> None:
        """`probabilities` are the policy's for each row's arm in that row's slot."""
        slots = np.flatnonzero(np.bincount(batch.slots)).tolist()
        for slot in slots:
            rows = slice(None) if len(slots) == 1 else batch.slots == slot
            self._slots[slot].add(
                batch.rewards[rows],
                batch.propensities[rows],
                probabilities[rows],
                None if batch.users is None else batch.users[rows],
                predictions and Predictions(predictions.shown[rows], predictions.policy[rows]),
            )

    def whole(self) -> Accumulator:
        whole = Accumulator()
        for evidence in self._slots.values():
            whole.merge(evidence)
        return whole

    def estimate(self, estimator: str, policy: str) -> Estimate:
        """As `Accumulator.estimate`, with `slots`."""
        several = sorted(self._slots.items()) if len(self._slots) > 1 else []
        slots = {str(slot + 1): evidence.estimate(estimator, policy) for slot, evidence in several}
        return replace(self.whole().estimate(estimator, policy), slots=slots)
