"""The model as the engine uses it: take a solved one, then decide batches with true propensities."""

from collections.abc import Sequence

import numpy as np
import structlog

from banditstream.arrays import Floats, Ints
from banditstream.errors import InputError
from banditstream.model import kernels
from banditstream.model.checks import NO_CONSTANT, lacks_constant
from banditstream.model.lanes import WIDTH
from banditstream.model.posterior import Posterior
from banditstream.model.solved import Solved
from banditstream.model.spec import CONTEXT_FREE_POLICIES, Choices, ModelSpec, Requests, Totals
from banditstream.model.state import resized

_NOT_SERVED = np.empty(0)


class Chooser:
    """Decides for every bucket. It keeps no statistics of its own: `use` replaces all that it knows."""

    def __init__(self, spec: ModelSpec, shares: Sequence[float]) -> None:
        """`shares` are those of the holdout, learn, deploy and, if there is one, control buckets."""
        self.spec = spec
        self._shares = shares
        self._context_free = spec.policy in CONTEXT_FREE_POLICIES
        self._seed = np.random.SeedSequence(spec.seed).generate_state(1, np.uint64)[0]
        self._live = 0
        self.crowd = 1.0  # decisions that each one stands for, when other processes decide alike
        self._warned = self._context_free

    def load(self, totals: Totals) -> None:
        """Solve the model here and now, and use it."""
        self.use(Solved(self.spec, totals))

    def use(self, solved: Solved) -> None:
        """Take over its state. The narrowing that `decide` did is dropped, since the rows now hold it."""
        spec, greedy = self.spec, self.spec.policy.endswith("epsilon-greedy")
        holdout, learn, deploy, control, *_ = map(float, (*self._shares, 0))
        epsilon, thompson = spec.epsilon if greedy else 0.0, spec.policy.endswith("thompson")
        self._rule = kernels.Mixture(
            epsilon, thompson, holdout, learn, deploy, self._seed, solved.information.copy(), control
        )
        self._solved, self._state, self._live = solved, solved.state, int(solved.state[kernels.ARMS])
        self._scratch = np.zeros((6, self._live + WIDTH))

    def place(self, live: int, positions: Ints, ids: Sequence[str], features: Floats) -> None:
        """The pool now has `live` arms, and these are the ones whose positions have changed or are new."""
        self._state, self._live = resized(self._state, live), live
        self._solved.place(self._state, positions, ids, features)
        if live + WIDTH > self._scratch.shape[1]:
            self._scratch = np.pad(self._scratch, ((0, 0), (0, live + WIDTH)))
        self._scratch[0, positions] = 0.0

    def decide(self, requests: Requests) -> Choices:
        """Choose for each request, in order. A shadow request gets the best estimate."""
        count = len(requests.buckets)
        starts = np.zeros(count + 1, np.int64)
        requests.slots.cumsum(out=starts[1:])
        choices = Choices(starts, np.empty(starts[-1], np.int64), np.empty(starts[-1]))
        if not count:
            return choices
        if not self._live:
            raise InputError("there are no arms to choose from")
        if not self._warned and lacks_constant(requests.contexts):
            self._warned = True
            structlog.get_logger().warning(NO_CONSTANT)
        served = _NOT_SERVED
        if requests.deploy_probabilities is not None:
            served = np.ascontiguousarray(requests.deploy_probabilities, np.float64).ravel()
            requests = requests._replace(deploy_probabilities=None)  # one compiled signature
        x = np.ones(count) if self._context_free else requests.contexts.ravel()
        np.multiply(self._solved.information, self.crowd, out=self._rule.information)
        kernels.decide(self._state, x, requests, served, self._rule, self._scratch, choices)
        return choices

    def fold(self, totals: Totals, arms: Ints) -> Floats:
        """The archive after these retired arms (positions in `totals.arms`) are folded into it."""
        return Posterior(self.spec, totals).fold(arms)
