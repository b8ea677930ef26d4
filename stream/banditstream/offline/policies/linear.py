"""ε-greedy and UCB on the model's own replay kernel: disjoint, hybrid, seg and context-free.

The last two are disjoint models too. With a context that is 1 in the user's segment and a ridge near 0,
an arm's mean is its CTR in that segment, and its width is 1/√n.
"""

from dataclasses import replace

import numpy as np

from banditstream.arrays import Floats, Ints, Mask
from banditstream.model import LinUCB, ModelSpec
from banditstream.offline.logs import Batch
from banditstream.offline.policies.interface import Chances

UNTRIED = 1e-4  # the count that an arm starts with where the paper's is 0


def segment_of(contexts: Floats, centres: Floats) -> Ints:
    """The nearest centre."""
    nearest: Ints = (contexts @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1)
    return nearest


class Linear:
    """UCB, or ε-greedy if `epsilon` is given. With `centres`, the model sees only the user's segment."""

    def __init__(
        self, spec: ModelSpec, epsilon: float | None, centres: Floats | None = None, random_ties: bool = True
    ) -> None:
        self._epsilon, self._centres, self._random_ties = epsilon, centres, random_ties
        self._model = LinUCB(
            spec.context_dim, spec.arm_dim, spec.alpha, spec.ridge, spec.shared_ridge, spec.seed
        )
        self._seeds = np.random.default_rng(spec.seed)
        self._features = np.zeros((0, 0))

    def replay(self, batch: Batch, learnable: Mask) -> Chances:
        live = batch.live
        self._set_pool([batch.arm_ids[arm] for arm in live.arms], batch.arm_features[live.arms])
        contexts = batch.contexts
        if self._centres is not None and len(self._centres) == 1:
            contexts = np.ones((len(batch), 1))
        elif self._centres is not None:
            contexts = np.eye(len(self._centres)).take(segment_of(contexts, self._centres), axis=0)
        result = self._model.walk_log(
            contexts,
            live.shown,
            batch.rewards,
            learnable,
            live.starts,
            live.candidates,
            epsilon=self._epsilon,
            random_ties=self._random_ties,
        )
        return Chances(result.logged_probabilities, result.greedy_logged_probabilities)

    def _set_pool(self, arms: list[str], features: Floats) -> None:
        """Score only these arms. The others keep their statistics, as they may be candidates again."""
        spec = self._model.spec
        features = features[:, : spec.arm_dim]
        if arms == self._model.arms and np.array_equal(features, self._features):
            return
        totals, offered = self._model.totals(), set(arms)
        resting = [at for at, arm in enumerate(totals.arms) if arm not in offered]
        order = [*arms, *(totals.arms[at] for at in resting)]
        place = {arm: at for at, arm in enumerate(order)}
        totals = totals._replace(
            arms=order,
            live=len(arms),
            features=np.concatenate([features, totals.features[resting]]),
            row_arm=np.array([place[arm] for arm in totals.arms], np.int64)[totals.row_arm],
        )
        self._model = LinUCB.from_totals(replace(spec, seed=int(self._seeds.integers(2**63))), totals)
        self._features = features
