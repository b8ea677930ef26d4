"""What retired arms leave behind once they are folded: a few sums, whatever their number."""

import numpy as np

from banditstream.arrays import Floats
from banditstream.errors import SettingsError
from banditstream.model.spec import ModelSpec
from banditstream.model.statistics import row_width


class Archive:
    """Named views into a copy of the flat, stored array. Every part is additive.

    Arm features here always end in a constant, so that the layout does not depend on the priors.
    """

    def __init__(self, spec: ModelSpec, flat: Floats, slots: int = 1) -> None:
        d, m = spec.context_dim, spec.arm_dim + 1
        ends = np.cumsum([(d * m) ** 2, d * m, row_width(d), 2 * m, 4]).tolist()
        if len(flat) and (len(flat) < ends[-1] or (len(flat) - ends[-1]) % 2):
            raise SettingsError("the stored model does not fit context_dim and arm_dim")
        self.flat = np.zeros(max(len(flat), ends[-1] + 2 * slots))
        self.flat[: len(flat)] = flat
        self.precision = self.flat[: ends[0]].reshape(d, m, d, m)  # the arms' terms of A₀
        self.target = self.flat[ends[0] : ends[1]].reshape(d, m)  # and of b₀
        self.row = self.flat[ends[1] : ends[2]]  # their statistics, summed
        self.feature_moments = self.flat[ends[2] : ends[3]].reshape(2, m)  # Σv and Σv²
        self.evidence = self.flat[ends[3] : ends[4]].reshape(2, 2)  # see `priors.Scales`
        self.slot_rewards = self.flat[ends[4] :].reshape(-1, 2)  # see `slots`

    def moments_with(self, features: Floats) -> Floats:
        """Σv and Σv² over the folded arms and these."""
        moments: Floats = self.feature_moments + np.stack([features, features**2]).sum(axis=1)
        return moments
