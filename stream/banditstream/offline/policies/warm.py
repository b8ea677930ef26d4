"""The warm policies of Li et al. (2010): each arm's CTR, adjusted for the user by an offline model."""

import numpy as np
from scipy.special import expit

from banditstream.arrays import Floats, Mask
from banditstream.offline import choosing
from banditstream.offline.logs import Batch
from banditstream.offline.policies.background import Tastes
from banditstream.offline.policies.interface import Chances
from banditstream.offline.policies.linear import UNTRIED
from banditstream.offline.policies.steps import steps


class Warm:
    """The first `unadjusted_rows` get no adjustment, since `tastes` were fitted to them."""

    def __init__(self, tastes: Tastes, unadjusted_rows: int, epsilon: float, alpha: float, seed: int) -> None:
        self._tastes, self._unadjusted_rows = tastes, unadjusted_rows
        self._epsilon, self._alpha, self._rng = epsilon, alpha, np.random.default_rng(seed)
        self._tallies = np.zeros((2, 0))  # each arm's count and clicks

    def replay(self, batch: Batch, learnable: Mask) -> Chances:
        more = max(0, len(batch.arm_ids) - self._tallies.shape[1])
        self._tallies = np.pad(self._tallies, ((0, 0), (0, more)))
        learnable = learnable & (batch.slots == 0)  # a plain CTR would blame an arm for a low slot
        found = [self._part(part, offered, learnable[rows]) for rows, part, offered in choosing.dense(batch)]
        return Chances(*np.concatenate(found, axis=1))

    def _part(self, part: Batch, offered: Mask, learnable: Mask) -> Floats:
        arms, (counts, clicks) = part.live.arms, self._tallies
        odds = self._tastes.by_arm(part.arm_features[arms])
        adjustments = expit(part.contexts @ odds[:, :-2].T + odds[:, -2]) - odds[:, -1]
        adjustments[: self._unadjusted_rows] = 0
        self._unadjusted_rows = max(0, self._unadjusted_rows - len(part))
        learn, deploy = chances = np.empty((2, len(part)))
        for rows in steps(part, learnable, lambda: counts[arms].sum()):
            seen, shown = counts[arms] + UNTRIED, (np.arange(rows.stop - rows.start), part.live.shown[rows])
            means = clicks[arms] / seen + adjustments[rows]
            deploy[rows] = best = choosing.ranked(means, offered[rows], part.slots[rows])[shown]
            if self._alpha:
                bounds = means + self._alpha / np.sqrt(seen)
                best = choosing.ranked(bounds, offered[rows], part.slots[rows])[shown]
            learn[rows] = choosing.explored(best, self._epsilon, part.pool_sizes[rows])
            matched = learnable[rows] & (self._rng.random(len(best)) < learn[rows])
            np.add.at(counts, part.arms[rows][matched], 1)
            np.add.at(clicks, part.arms[rows][matched], part.rewards[rows][matched])
        return chances
