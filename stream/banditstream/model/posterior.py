"""Solve the model from its statistics, with LAPACK. docs/mathematics.md has the same symbols."""

from functools import partial
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats, Ints, Mask
from banditstream.model.archive import Archive
from banditstream.model.linalg import invert
from banditstream.model.priors import OWN, Prior, Scales
from banditstream.model.slots import merge_slots
from banditstream.model.spec import ModelSpec, Totals
from banditstream.model.state import new_state, set_shared
from banditstream.model.statistics import COUNT, OPEN, clear_open, columns, to_squares, unpack

EVIDENCE_ROUNDS = 3
_RETUNE_AFTER = 0.125  # the growth in outcomes after which tuned values are estimated again
_SETTLED = 10_000  # outcomes, from which that is only when they have doubled

_Term = tuple[Floats, Floats]  # for each arm a matrix M and features w, which stand for Mβw


def _pairs(left: Floats, right: Floats) -> Floats:
    """vwᵀ of each arm, flattened."""
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), left.shape[1] ** 2)


def _spread(by_pair: Floats, *terms: _Term) -> Floats:
    """The covariance that these terms' sum has from that of β."""
    parts = [m @ (_pairs(v, w) @ by_pair).reshape(m.shape) @ n.mT for m, v in terms for n, w in terms]
    return sum(parts[1:], parts[0])


def arm_columns(spec: ModelSpec, totals: Totals, outcomes: float) -> tuple[Floats, Floats]:
    """The arms' features and a constant. And for each that the shared block has: 1, or 0 if not yet."""
    used = np.ones(spec.arm_dim + spec.tunes_shared_prior)
    if not outcomes and spec.tunes_shared_prior:
        used[:-1] = 0.0
    return np.concatenate([totals.features, np.ones((len(totals.arms), 1))], axis=1), used


class Pasts(NamedTuple):
    """For the arms whose features have changed: u, and the parts Gₚ and bₚ that they earned before."""

    arms: Ints
    offsets: Floats
    grams: Floats
    b: Floats
    counts: Floats

    @classmethod
    def of(cls, spec: ModelSpec, totals: Totals, slot_effects: Floats) -> Pasts:
        past, dim = totals.past if spec.adapts else {}, spec.context_dim
        arms = [at for at, arm in enumerate(totals.arms) if arm in past] if past else []
        offsets, rows = np.zeros((len(arms), spec.arm_dim + 1)), np.zeros((len(arms), totals.rows.shape[1]))
        for at, arm in enumerate(arms):
            offsets[at, :-1], rows[at : at + 1], _ = past[totals.arms[arm]].in_first_slot(slot_effects, dim)
        return cls(np.array(arms, np.int64), offsets, *unpack(rows, dim), rows[:, COUNT])


class _Solution:
    """The posterior of every arm, given its G, b and v."""

    def __init__(
        self, prior: Prior, grams: Floats, b: Floats, features: Floats, archive: Archive, pasts: Pasts
    ) -> None:
        d, m = b.shape[1], features.shape[1]
        self.ridge = prior.terms.sum(axis=0)  # Λ
        self.prior, self.grams, self.b, self._features, self._pasts = prior, grams, b, features, pasts
        self.inverses = invert(grams + self.ridge)  # C
        self.carried = self.inverses @ self.ridge  # N = CΛ: how much of the shared estimate an arm keeps
        self.lagged = self.inverses[pasts.arms] @ pasts.grams  # H = CGₚ: how much of it rests on its past
        self.theta = self.own = np.matvec(self.inverses, b)
        self.beta: Floats = np.zeros(0)
        self.by_pair: Floats = np.zeros(0)
        self.deviations = self.theta
        if m:
            precision, target = self.shared_terms(features, slice(None))
            precision += archive.precision[:, :m, :, :m]
            self.shared_covariance = invert(precision.reshape(d * m, d * m) + prior.shared)  # A₀⁻¹
            self.beta = (self.shared_covariance @ (target + archive.target[:, :m]).ravel()).reshape(d, m)
            self.by_pair = self.shared_covariance.reshape(d, m, d, m).transpose(1, 3, 0, 2).reshape(m * m, -1)
            predicted = features @ self.beta.T
            self.theta = self.theta + np.matvec(self.carried, predicted)
            if len(pasts.arms):
                self.theta[pasts.arms] -= np.matvec(self.lagged, pasts.offsets @ self.beta.T)
            self.deviations = self.theta - predicted

    def covariances(self) -> Floats:
        """Q."""
        return self._widened(self.carried)

    def deviation_covariances(self) -> Floats:
        return self._widened(self.carried - np.eye(len(self.ridge)))

    def _widened(self, by: Floats) -> Floats:
        if not len(self.beta):
            return self.inverses
        spread, arms = _spread(self.by_pair, (by, self._features)), self._pasts.arms
        if len(arms):
            terms = (by[arms], self._features[arms]), (-self.lagged, self._pasts.offsets)
            spread[arms] = _spread(self.by_pair, *terms)
        return self.inverses + spread

    def shared_terms(self, features: Floats, arms: Ints | slice) -> tuple[Floats, Floats]:
        """These arms' terms of A₀, as (d, m, d, m), and of b₀, as (d, m)."""
        d, m, v = len(self.ridge), features.shape[1], features[arms]
        # Λ - ΛCΛ equals GCΛ. Entry by entry, one of the two forms has no cancellation.
        measured = self.grams[arms].diagonal(0, 1, 2) > self.ridge.diagonal()
        weak = self.grams[arms] @ self.carried[arms]
        weak = np.where(measured[:, :, None], weak.mT, weak)
        strong = self.ridge - self.ridge @ self.carried[arms]
        information = np.where(measured[:, :, None] & measured[:, None, :], strong, weak)
        precision = information.reshape(-1, d * d).T @ _pairs(v, v)
        target = np.vecmat(self.b[arms], self.carried[arms]).T @ v
        if len(self._pasts.arms):
            among = np.isin(self._pasts.arms, np.arange(len(features))[arms])
            moved, (u, grams, b) = self._pasts.arms[among], (each[among] for each in self._pasts[1:4])
            v, across = features[moved], self.carried[moved].mT @ grams
            within = self.lagged[among].mT @ (self.grams[moved] - grams + self.ridge)  # Gₚ - GₚCGₚ
            for part, left, right in ((within, u, u), (across, v, u), (across.mT, u, v)):
                precision += part.reshape(-1, d * d).T @ _pairs(left, right)
            target += (b - np.matvec(grams, self.own[moved])).T @ u
        return precision.reshape(d, d, m, m).transpose(0, 2, 1, 3).copy(), target


class ArmTerms(NamedTuple):
    """What gives any one arm its θ and Q, under any features. Those of the widths count open windows."""

    own: Floats  # Cb - Hβu
    carried: Floats  # N
    beta: Floats
    inverses: Floats  # C, of the widths
    carried_widths: Floats
    by_pair: Floats  # A₀⁻¹, of the widths
    used: Floats  # 1 for each feature that the shared block takes, the last being a constant, and else 0
    features: Floats  # v, as it was solved
    follows: Mask  # other features are a change, and not a correction
    past: Ints  # the arm's row in the next two, whose last is zeros
    lagged: Floats  # H, of the widths
    offsets: Floats

    def of(self, arms: Ints, features: Floats) -> tuple[Floats, Floats]:
        theta, covariances = self.own[arms], self.inverses[arms]
        if not (m := len(self.used)):
            return theta, covariances
        v, by = np.c_[features, np.ones(len(arms))][:, :m] * self.used, self.carried_widths[arms]
        step = (v - self.features[arms]) * self.follows[arms, None]
        theta += np.matvec(self.carried[arms], (v - step) @ self.beta.T) + step @ self.beta.T
        spread, past = _spread(self.by_pair, (by, v)), self.past[arms]
        if (moved := step.any(axis=1) | (past >= 0)).any():
            by, past = by[moved], past[moved]
            terms = (by, v[moved]), (np.eye(len(self.beta)) - by, step[moved])
            spread[moved] = _spread(self.by_pair, *terms, (-self.lagged[past], self.offsets[past]))
        return theta, covariances + spread


class Tuning(NamedTuple):
    """Tuned values, and the number of outcomes that they were estimated from."""

    prior: Prior
    alpha: float
    outcomes: float

    def room(self, outcomes: float) -> float:
        """How many more outcomes they will serve for."""
        return (1 + _RETUNE_AFTER if self.outcomes < _SETTLED else 2) * self.outcomes - outcomes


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
        self._extended, self._used = arm_columns(spec, totals, self.outcomes)
        self._features = self._extended[:, : len(self._used)] * self._used
        # Until the first outcome, arms that nothing tells apart are drawn at random. That spreads traffic
        # as evenly as counting open windows would, and gives every arm support in the log.
        pool = (totals.features if pool is None else pool) * self._used[: spec.arm_dim]
        self.counts_open = bool(self.outcomes or (pool != pool[:1]).any())

        grams, b = unpack(self.rows, spec.context_dim)
        self._pasts = pasts = Pasts.of(spec, totals, self.slot_effects)
        solve = partial(_Solution, grams=grams, b=b, features=self._features, archive=archive, pasts=pasts)
        self._evidence = np.zeros((len(b), 2, 2))
        if earlier and earlier.room(self.outcomes) > 0:
            self._solution, self.tuning = solve(earlier.prior), earlier
        else:
            scales = Scales(spec, pooled, archive.moments_with(self._extended), totals.absent)
            self._solution = solve(scales.prior(None))
            for _ in range(EVIDENCE_ROUNDS if spec.tunes_priors and self.outcomes else 0):
                self._solution = solve(scales.prior(self._weigh(scales)))
            self.tuning = Tuning(self._solution.prior, scales.alpha, self.outcomes)
        self.alpha, self.theta = self.tuning.alpha, self._solution.theta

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
        return new_state(self.theta[: self._live], self._widths().covariances()[: self._live], alpha)

    def arm_terms(self) -> ArmTerms:
        means, widths = self._solution, self._widths()
        own, past, (arms, offsets, *_) = means.own.copy(), np.full(len(self.rows), -1), self._pasts
        if len(arms):
            own[arms] -= np.matvec(means.lagged, offsets @ means.beta.T)
        past[arms], follows = np.arange(len(arms)), (self.rows[:, COUNT] > 0) & self._spec.adapts
        lagged, offsets = (np.append(a, np.zeros((1, *a.shape[1:])), 0) for a in (widths.lagged, offsets))
        return ArmTerms(
            own, means.carried, means.beta, widths.inverses, widths.carried, widths.by_pair, self._used,
            self._features, follows, past, lagged, offsets,
        )  # fmt: skip

    def _widths(self) -> _Solution:
        means, dim = self._solution, self._spec.context_dim
        if not self.has_open_windows:
            return means
        grams = means.grams + to_squares(self.rows[:, columns(dim).open_gram], dim)
        return _Solution(means.prior, grams, means.b, self._features, self._archive, self._pasts)

    def learning_state(self) -> Floats:
        """A state that rank-one updates can also keep current. Open windows are left out."""
        solution, live, (d, m) = self._solution, self._live, (self._spec.context_dim, self._features.shape[1])
        state = new_state(solution.theta[:live], solution.covariances()[:live], self.alpha, m)
        if m:
            # The kernels hold Λβ in place of β, which keeps Λ out of every update.
            covariance = solution.shared_covariance
            for _ in range(2):
                covariance = (solution.ridge @ covariance.reshape(d, -1)).reshape(d * m, d * m).T
            beta = (solution.ridge @ solution.beta).ravel()
            b, pasts = solution.b.copy(), self._pasts
            if len(pasts.arms):  # until the next solve, as if those outcomes had had the present features
                b[pasts.arms] -= np.matvec(pasts.grams, pasts.offsets @ solution.beta.T)
            set_shared(state, b[:live], solution.inverses[:live], self._features[:live], covariance, beta)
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
        archive.feature_moments[...] = archive.moments_with(self._extended[arms])
        archive.evidence += self._evidence[arms].sum(axis=0)
        archive.slot_rewards += self._slot_parts.of(arms)
        return archive.flat
