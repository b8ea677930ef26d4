"""ε-greedy and UCB on the model's own replay kernel: disjoint, hybrid and seg.

Seg is a disjoint model too. With a context that is 1 in the user's segment and a ridge near 0, an arm's
mean is its CTR in that segment, and its width is 1/√n.
"""

from dataclasses import replace

import numpy as np

from banditstream.arrays import Floats, Ints, Mask
from banditstream.errors import InputError
from banditstream.model import LinUCB, ModelSpec
from banditstream.offline.logs import Batch
from banditstream.offline.policies.interface import Chances
from banditstream.offline.policies.served import Served, with_pool

UNTRIED = 1e-4  # the count that an arm starts with where the paper's is 0


def segment_of(contexts: Floats, centres: Floats) -> Ints:
    """The nearest centre."""
    nearest: Ints = (contexts @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1)
    return nearest


class Linear:
    """`spec.policy` is linucb or epsilon-greedy. With `centres`, the model sees only the user's segment.

    The kernel learns each match at once but fills one slot. From the first slate on, `Served` takes over.
    """

    def __init__(self, spec: ModelSpec, centres: Floats | None = None, random_ties: bool = True) -> None:
        self._spec, self._centres, self._random_ties = spec, centres, random_ties
        self._model = LinUCB(
            spec.context_dim, spec.arm_dim, spec.alpha, spec.ridge, spec.shared_ridge, spec.seed
        )
        self._seeds = np.random.default_rng(spec.seed)
        self._features = np.zeros((0, 0))
        self._slates: Served | None = None

    def replay(self, batch: Batch, learnable: Mask) -> Chances:
        if self._centres is not None:
            segments = segment_of(batch.contexts, self._centres)
            batch = replace(batch, contexts=np.eye(len(self._centres)).take(segments, axis=0))
        if self._slates is None and batch.slots.any():
            if not self._random_ties:
                raise InputError(f"{batch.source} has slates, in which ties are always broken at random")
            self._slates = Served(self._spec, self._model.totals())
        if self._slates is not None:
            return self._slates.replay(batch, learnable)
        live = batch.live
        self._set_pool(batch)
        result = self._model.walk_log(
            batch.contexts,
            live.shown,
            batch.rewards,
            learnable,
            live.starts,
            live.candidates,
            epsilon=self._spec.epsilon if self._spec.policy == "epsilon-greedy" else None,
            random_ties=self._random_ties,
        )
        return Chances(result.logged_probabilities, result.greedy_logged_probabilities)

    def _set_pool(self, batch: Batch) -> None:
        arms, spec = batch.live.arms, self._model.spec
        ids, features = [batch.arm_ids[arm] for arm in arms], batch.arm_features[arms, : spec.arm_dim]
        if ids != self._model.arms or not np.array_equal(features, self._features):
            totals = with_pool(self._model.totals(), batch)
            self._model = LinUCB.from_totals(replace(spec, seed=int(self._seeds.integers(2**63))), totals)
            self._features = features
