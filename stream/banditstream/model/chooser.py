"""The model as the engine uses it: load statistics, then decide batches with true propensities."""

import numpy as np
import structlog

from banditstream.arrays import Floats, Ints
from banditstream.errors import InputError
from banditstream.model import kernels
from banditstream.model.archive import Archive
from banditstream.model.checks import NO_CONSTANT, lacks_constant
from banditstream.model.context_free import context_free_state
from banditstream.model.lanes import WIDTH
from banditstream.model.posterior import Posterior
from banditstream.model.slots import merge_slots
from banditstream.model.spec import CONTEXT_FREE_POLICIES, Choices, ModelSpec, Requests, Totals

_NOT_SERVED = np.empty(0)


class Chooser:
    """Decides for every bucket. It keeps no statistics of its own: `load` replaces all that it knows."""

    def __init__(self, spec: ModelSpec, shares: tuple[float, float, float]) -> None:
        """`shares` are those of the holdout, learn and deploy buckets."""
        self.spec = spec
        self._shares = shares
        self._context_free = spec.policy in CONTEXT_FREE_POLICIES
        self._seed = np.random.SeedSequence(spec.seed).generate_state(1, np.uint64)[0]
        self._live = 0
        self._warned = self._context_free

    def load(self, totals: Totals) -> None:
        """Solve the model. The narrowing that `decide` did is dropped, since the rows now hold it."""
        self._live = totals.live
        if not totals.live:
            return
        spec, greedy = self.spec, self.spec.policy.endswith("epsilon-greedy")
        if self._context_free:
            archive = Archive(spec, totals.archive, int(totals.row_slot.max(initial=0)) + 1)
            rows, effects, _ = merge_slots(totals, spec.context_dim, archive)
            self._state, information = context_free_state(spec, rows[: totals.live])
        else:
            posterior = Posterior(spec, totals)
            self._state = posterior.scoring_state(0.0 if greedy else posterior.alpha)
            effects, information = posterior.slot_effects, float(posterior.counts_open)
        holdout, learn, deploy = map(float, self._shares)
        epsilon, thompson = spec.epsilon if greedy else 0.0, spec.policy.endswith("thompson")
        self._rule = kernels.Mixture(
            epsilon, thompson, holdout, learn, deploy, self._seed, information * effects**2
        )
        self._scratch = np.zeros((6, -(-totals.live // WIDTH) * WIDTH))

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
        kernels.decide(self._state, x, requests, served, self._rule, self._scratch, choices)
        return choices

    def fold(self, totals: Totals, arms: Ints) -> Floats:
        """The archive after these retired arms (positions in `totals.arms`) are folded into it."""
        return Posterior(self.spec, totals).fold(arms)

    def decay_archive(self, archive: Floats, factor: float) -> Floats:
        return archive * factor
