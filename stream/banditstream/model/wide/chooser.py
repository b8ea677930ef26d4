"""Deciding from the wide model's weights, for every bucket and with true propensities."""

from typing import Any

import numpy as np

from banditstream.arrays import Floats, Hashes
from banditstream.model import kernels
from banditstream.model.lanes import WIDTH
from banditstream.model.spec import Choices, Visits
from banditstream.model.wide.kernels import layout, scoring
from banditstream.model.wide.rows import Offers, Sparse
from banditstream.model.wide.spec import WideSpec
from banditstream.model.wide.weights import Weights

EXPLORATION = 0.6  # alpha, in standard deviations of the log-odds
CAUTION = 300.0  # rewards after which a model that started from the site's order explores half as much

KERNELS = scoring.score, kernels.decide_scored
_NOT_SERVED = np.empty(0)


def exploration(spec: WideSpec, weights: Weights) -> float:
    """The α in use."""
    if spec.policy == "epsilon-greedy":
        return 0.0
    if spec.alpha is not None:
        return spec.alpha
    if not weights.trust:
        return EXPLORATION
    rewards = float(weights.books[layout.SUM] / weights.books[layout.DISPERSION])
    return EXPLORATION * (rewards / (rewards + CAUTION))


class WideChooser:
    """For one thread. It only reads the weights."""

    def __init__(self, spec: WideSpec, shares: tuple[float, float, float, float]) -> None:
        """`shares` are those of the holdout, learn, deploy and control buckets."""
        holdout, learn, deploy, control = map(float, shares)
        greedy, key = (
            spec.policy == "epsilon-greedy",
            np.random.SeedSequence(spec.seed).generate_state(1, np.uint64)[0],
        )
        self._spec = spec
        self._rule = kernels.Mixture(
            spec.epsilon * greedy, spec.policy == "thompson", holdout, learn, deploy, key, np.ones(1), control
        )
        self.crowd = 1.0  # decisions that each one stands for, when other processes decide alike
        self.work = layout.Work.new()
        self._pending, self._scratch = np.zeros(layout.OPEN_PLACES), np.empty((9, 0))

    def forget_pending(self) -> None:
        """Call when the weights have taken in the windows that this chooser's decisions opened."""
        self._pending[:] = 0.0

    def decide(
        self,
        weights: Weights,
        users: Hashes,
        contexts: Sparse,
        offers: Offers,
        visits: Visits,
        served: Floats = _NOT_SERVED,
    ) -> Choices:
        """The choices' arms are places in `offers`. `served` is a deployed policy's weight for each offer."""
        starts = np.zeros(len(users) + 1, np.int64)
        visits.slots.cumsum(out=starts[1:])
        choices = Choices(starts, np.empty(starts[-1], np.int64), np.empty(starts[-1]))
        longest, scores = int(np.diff(offers.starts).max(initial=0)), np.empty((3, len(offers.arms)))
        self.decide_into(weights, users, contexts, offers, visits, longest, scores, choices, served)
        return choices

    def decide_into(
        self,
        weights: Weights,
        users: Hashes,
        contexts: Sparse,
        offers: Offers,
        visits: Visits,
        longest: int,
        scores: Floats,
        choices: Choices,
        served: Floats = _NOT_SERVED,
        compiled: tuple[Any, Any] = KERNELS,
    ) -> None:
        """As `decide`, into arrays that may be larger than needed. No request has over `longest` offers."""
        score, decide_scored = compiled
        if longest > self._scratch.shape[1]:
            self._scratch = np.empty((9, -(-longest // WIDTH) * WIDTH))
        self._rule.information[0] = weights.books.item(layout.INFORMATION) * self.crowd
        score(weights.books, weights.table, weights.trust, users, contexts, offers, self.work, scores)
        decide_scored(
            scores,
            exploration(self._spec, weights),
            offers.starts,
            offers.arms,
            visits,
            served,
            self._rule,
            self._pending,
            self._scratch,
            choices,
        )
