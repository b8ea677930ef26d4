"""The two yardsticks of Li et al. (2010), which learn nothing."""

import numpy as np

from banditstream.arrays import Floats, Mask
from banditstream.offline import choosing
from banditstream.offline.logs import Batch
from banditstream.offline.policies.interface import Chances


class Random:
    def replay(self, batch: Batch, learnable: Mask) -> Chances:
        return Chances(1 / batch.pool_sizes, 1 / batch.pool_sizes)


class Omniscient:
    """The candidates in order of their CTR in hindsight, whoever the user is. `ctrs` go by arm number."""

    def __init__(self, ctrs: Floats) -> None:
        self._ctrs = ctrs

    def replay(self, batch: Batch, learnable: Mask) -> Chances:
        chances = np.empty(len(batch))
        for rows, part, offered in choosing.dense(batch):
            ranked = choosing.ranked(self._ctrs[part.live.arms], offered, part.slots)
            chances[rows] = ranked[np.arange(len(part)), part.live.shown]
        return Chances(chances, chances)
