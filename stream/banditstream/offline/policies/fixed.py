"""The two yardsticks of Li et al. (2010), which learn nothing."""

import numpy as np

from banditstream.arrays import Floats, Mask
from banditstream.offline.logs import Batch
from banditstream.offline.policies.interface import Chances


class Random:
    def replay(self, batch: Batch, learnable: Mask) -> Chances:
        return Chances(1 / batch.pool_sizes, 1 / batch.pool_sizes)


class Omniscient:
    """The candidate with the best CTR in hindsight, whoever the user is. `ctrs` go by arm number."""

    def __init__(self, ctrs: Floats) -> None:
        self._ctrs = ctrs

    def replay(self, batch: Batch, learnable: Mask) -> Chances:
        ctrs, firsts = self._ctrs[batch.pools.arms], batch.pools.starts[:-1]
        best = np.maximum.reduceat(ctrs, firsts)
        ties = np.add.reduceat(ctrs == np.repeat(best, batch.pools.sizes()), firsts)
        chances = (self._ctrs[batch.arms] == best[batch.pool_of]) / ties[batch.pool_of]
        return Chances(chances, chances)
