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
from banditstream.model.wide.weights import TRUST, Weights

EXPLORATION = 0.6  # alpha, in standard deviations of the log-odds
CAUTION = 300.0  # rewards after which a model that started from the site's order explores half as much

_NOT_SERVED = np.empty(0)


def exploration(spec: WideSpec, weights: Weights) -> float:
    """The α in use."""
    if spec.policy == "epsilon-greedy":
        return 0.0
    if spec.alpha is not None:
        return spec.alpha
    if weights.trust < TRUST:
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
        self._crowd = self._information = 1.0
        self.work = layout.Work.new()
        self._pending, self._scratch = np.zeros(layout.OPEN_PLACES), np.empty((9, 0))

    def weigh(self, crowd: float) -> None:
        """Each decision stands for so many, when other processes decide alike."""
        self._crowd, self._rule.information[0] = crowd, self._information * crowd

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
        for kernel, *arguments in self.steps(
            weights, users, contexts, offers, visits, longest, scores, choices, served
        ):
            kernel(*arguments)
        return choices

    def steps(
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
    ) -> tuple[tuple[Any, ...], ...]:
        """The kernels that `decide`, each with its arguments. They hold until the weights change.

        The arrays may be larger than needed. No request may have over `longest` offers.
        """
        if longest > self._scratch.shape[1]:
            self._scratch = np.empty((9, -(-longest // WIDTH) * WIDTH))
        self._information = weights.books.item(layout.INFORMATION)
        self.weigh(self._crowd)
        model, alpha = (weights.books, weights.table, weights.trust), exploration(self._spec, weights)
        choosing = served, self._rule, self._pending, self._scratch, choices
        return (
            (scoring.score, *model, users, contexts, offers, self.work, scores),
            (kernels.decide_scored, scores, alpha, offers.starts, offers.arms, visits, *choosing),
        )
