"""Solve the model from its statistics, with LAPACK. docs/mathematics.md has the same symbols."""

from functools import partial
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.model.archive import Archive
from banditstream.model.linalg import invert
from banditstream.model.priors import OWN, Prior, Scales
from banditstream.model.slots import merge_slots
from banditstream.model.spec import ModelSpec, Totals
from banditstream.model.state import new_state, set_shared
from banditstream.model.statistics import COUNT, OPEN, clear_open, columns, to_squares, unpack

_EVIDENCE_ROUNDS = 3
_RETUNE_AFTER = 0.125  # the growth in outcomes after which tuned values are estimated again


def _pairs(features: Floats) -> Floats:
    """vvᵀ of each arm, flattened."""
    return (features[:, :, None] * features[:, None, :]).reshape(len(features), features.shape[1] ** 2)


class _Solution:
    """The posterior of every arm, given its G, b and v."""

    def __init__(self, prior: Prior, grams: Floats, b: Floats, features: Floats, archive: Archive) -> None:
        (arms, d), m = b.shape, features.shape[1]
        self.ridge = prior.terms.sum(axis=0)  # Λ
        self.prior, self.grams, self.b = prior, grams, b
        self.inverses = invert(grams + self.ridge)  # C
        self.carried = self.inverses @ self.ridge  # N = CΛ: how much of the shared estimate an arm keeps
        self.theta = self.own = np.einsum("aij,aj->ai", self.inverses, b)
        self.beta: Floats = np.zeros(0)
        self.by_pair: Floats = np.zeros(0)
        self.deviations, self._hybrid = self.theta, m > 0
        if m:
            precision, target = self.shared_terms(features, slice(None))
            precision += archive.precision[:, :m, :, :m]
            self.shared_covariance = invert(precision.reshape(d * m, d * m) + prior.shared)  # A₀⁻¹
            self.beta = (self.shared_covariance @ (target + archive.target[:, :m]).ravel()).reshape(d, m)
            self.by_pair = self.shared_covariance.reshape(d, m, d, m).transpose(1, 3, 0, 2).reshape(m * m, -1)
            self.shared_by_arm = (_pairs(features) @ self.by_pair).reshape(arms, d, d)  # P
            predicted = features @ self.beta.T
            self.theta = self.theta + np.einsum("aij,aj->ai", self.carried, predicted)
            self.deviations = self.theta - predicted

    def covariances(self, live: int) -> Floats:
        """Q of the first arms."""
        return self._widened(self.carried[:live])

    def deviation_covariances(self) -> Floats:
        return self._widened(self.carried - np.eye(len(self.ridge)))

    def _widened(self, by: Floats) -> Floats:
        own = self.inverses[: len(by)]
        return own + by @ self.shared_by_arm[: len(by)] @ by.transpose(0, 2, 1) if self._hybrid else own

    def shared_terms(self, features: Floats, arms: Ints | slice) -> tuple[Floats, Floats]:
        """These arms' terms of A₀, as (d, m, d, m), and of b₀, as (d, m)."""
        d, m, features = len(self.ridge), features.shape[1], features[arms]
        # Λ - ΛCΛ equals GCΛ. Entry by entry, one of the two forms has no cancellation.
        measured = np.einsum("aii->ai", self.grams[arms]) > self.ridge.diagonal()
        weak = self.grams[arms] @ self.carried[arms]
        weak = np.where(measured[:, :, None], weak.transpose(0, 2, 1), weak)
        strong = self.ridge - self.ridge @ self.carried[arms]
        information = np.where(measured[:, :, None] & measured[:, None, :], strong, weak)
        precision = information.reshape(-1, d * d).T @ _pairs(features)
        target = np.einsum("aji,aj->ia", self.carried[arms], self.b[arms]) @ features
        return precision.reshape(d, d, m, m).transpose(0, 2, 1, 3).copy(), target


class ArmTerms(NamedTuple):
    """What gives any one arm its θ and Q, under any features. Those of the widths count open windows."""

    own: Floats  # Cb
    carried: Floats  # N
    beta: Floats
    inverses: Floats  # C, of the widths
    carried_widths: Floats
    by_pair: Floats  # A₀⁻¹, of the widths
    used: Floats  # 1 for each feature that the shared block takes, the last being a constant, and else 0

    def of(self, arms: Ints, features: Floats) -> tuple[Floats, Floats]:
        theta, covariances = self.own[arms], self.inverses[arms]
        if m := len(self.used):
            v, by = np.c_[features, np.ones(len(arms))][:, :m] * self.used, self.carried_widths[arms]
            theta += np.einsum("aij,aj->ai", self.carried[arms], v @ self.beta.T)
            covariances += by @ (_pairs(v) @ self.by_pair).reshape(by.shape) @ by.transpose(0, 2, 1)
        return theta, covariances


class Tuning(NamedTuple):
    """Tuned values, and the number of outcomes that they were estimated from."""

    prior: Prior
    alpha: float
    outcomes: float

    def room(self, outcomes: float) -> float:
        """How many more outcomes they will serve for."""
        return (1 + _RETUNE_AFTER) * self.outcomes - outcomes


class Posterior:
    """A model solved from totals: means from outcomes alone, and widths from open windows as well.

    An `earlier` tuning of the same arms is kept while it has room, which saves the evidence rounds.
    `pool` has the features of all arms, if the totals leave some out.
    """

    def __init__(
        self, spec: ModelSpec, totals: Totals, earlier: Tuning | None = None, pool: Floats | None = None
    ) -> None:
        self._spec, self._live = spec, totals.live
        self._archive = archive = Archive(spec, totals.archive, int(totals.row_slot.max(initial=0)) + 1)
        self.rows, self.slot_effects, self._slot_parts = merge_slots(totals, spec.context_dim, archive)
        pooled = self.rows.sum(axis=0) + archive.row
        self.outcomes = float(pooled[COUNT])
        self._extended = np.concatenate([totals.features, np.ones((len(totals.arms), 1))], axis=1)
        self._used = np.ones(spec.arm_dim + spec.tunes_shared_prior)
        if not self.outcomes and spec.tunes_shared_prior:
            self._used[:-1] = 0.0
        self._features = self._extended[:, : len(self._used)] * self._used
        # Until the first outcome, arms that nothing tells apart are drawn at random. That spreads traffic
        # as evenly as counting open windows would, and gives every arm support in the log.
        pool = (totals.features if pool is None else pool) * self._used[: spec.arm_dim]
        self.counts_open = bool(self.outcomes or (pool != pool[:1]).any())

        grams, b = unpack(self.rows, spec.context_dim)
        solve = partial(_Solution, grams=grams, b=b, features=self._features, archive=archive)
        self._evidence = np.zeros((len(b), 2, 2))
        if earlier and earlier.room(self.outcomes) > 0:
            self._solution, self.tuning = solve(earlier.prior), earlier
        else:
            moments = archive.feature_moments + np.stack([self._extended, self._extended**2]).sum(axis=1)
            scales = Scales(spec, pooled, moments)
            self._solution = solve(scales.prior(None))
            for _ in range(_EVIDENCE_ROUNDS if spec.tunes_priors and self.outcomes else 0):
                self._solution = solve(scales.prior(self._weigh(scales)))
            self.tuning = Tuning(self._solution.prior, scales.alpha, self.outcomes)
        self.alpha = self.tuning.alpha

    def _weigh(self, scales: Scales) -> Floats:
        """All the evidence in the latest solution. Each arm's part is kept, for when it is folded."""
        solution, evidence = self._solution, np.zeros((3, 2, 2))
        if self._spec.tunes_shared_prior:
            evidence[:OWN] = scales.shared_evidence(solution.prior, solution.beta, solution.by_pair)
        if self._spec.ridge is None:
            covariances = solution.deviation_covariances()
            self._evidence = scales.own_evidence(solution.prior, solution.deviations, covariances)
            evidence[OWN] = self._archive.evidence + self._evidence.sum(axis=0)
        return evidence

    @property
    def has_open_windows(self) -> bool:
        return self.counts_open and bool(self.rows[:, OPEN].any())

    def scoring_state(self, alpha: float) -> Floats:
        """A state for the kernels that score and decide."""
        return new_state(self._solution.theta[: self._live], self._widths().covariances(self._live), alpha)

    def arm_terms(self) -> ArmTerms:
        means, widths = self._solution, self._widths()
        return ArmTerms(
            means.own, means.carried, means.beta, widths.inverses, widths.carried, widths.by_pair, self._used
        )

    def _widths(self) -> _Solution:
        means, dim = self._solution, self._spec.context_dim
        if not self.has_open_windows:
            return means
        grams = means.grams + to_squares(self.rows[:, columns(dim).open_gram], dim)
        return _Solution(means.prior, grams, means.b, self._features, self._archive)

    def learning_state(self) -> Floats:
        """A state that rank-one updates can also keep current. Open windows are left out."""
        solution, live, (d, m) = self._solution, self._live, (self._spec.context_dim, self._features.shape[1])
        state = new_state(solution.theta[:live], solution.covariances(live), self.alpha, m)
        if m:
            # The kernels hold Λβ in place of β, which keeps Λ out of every update.
            covariance = solution.shared_covariance
            for _ in range(2):
                covariance = (solution.ridge @ covariance.reshape(d, -1)).reshape(d * m, d * m).T
            beta = (solution.ridge @ solution.beta).ravel()
            set_shared(
                state, solution.b[:live], solution.inverses[:live], self._features[:live], covariance, beta
            )
        return state

    def fold(self, arms: Ints) -> Floats:
        """The archive with these arms in it. Their terms are fixed at today's prior."""
        archive = Archive(self._spec, self._archive.flat)
        precision, target = self._solution.shared_terms(self._extended, arms)
        archive.precision += precision
        archive.target += target
        rows = self.rows[arms]
        clear_open(rows, np.arange(len(rows)))
        archive.row += rows.sum(axis=0)
        archive.feature_moments += np.stack([self._extended[arms], self._extended[arms] ** 2]).sum(axis=1)
        archive.evidence += self._evidence[arms].sum(axis=0)
        archive.slot_rewards += self._slot_parts.of(arms)
        return archive.flat
