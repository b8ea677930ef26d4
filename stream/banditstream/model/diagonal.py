"""Solve a self-tuned model of many features without inverting its matrices.

The means are those of `posterior`, found by conjugate gradients. Variances come from a simpler model, in
which each direction of the context is a problem of its own. docs/mathematics.md has the same symbols.
"""

from collections.abc import Sequence

import numpy as np

from banditstream.arrays import Floats
from banditstream.model.archive import Archive
from banditstream.model.linalg import invert
from banditstream.model.posterior import EVIDENCE_ROUNDS, Pasts, Tuning, arm_columns
from banditstream.model.priors import OWN, Prior, Scales
from banditstream.model.spec import ModelSpec, Totals
from banditstream.model.state import diagonal_state
from banditstream.model.statistics import COUNT, OPEN, columns, diagonals, unpack

_MOST_STEPS = 60
_CLOSE = 0.01  # the squared error left in each arm's fit, over the noise


class _Apart:
    """The hybrid model if G and Λ were diagonal. `information` is that of G: (arms, directions)."""

    def __init__(
        self,
        penalties: Floats,
        shares: Floats,
        ratios: Floats,
        information: Floats,
        v: Floats,
        known: Floats | float = 0.0,
    ):
        """`penalties` are (2, directions), of levels and slopes; `shares` (2, m, m), as `Scales` has them."""
        self.v, self.information = v, information
        self.ridge = (1 / ratios[OWN]) @ penalties  # λ
        self.prior = np.einsum("gi,gpq->ipq", (1 / ratios[:OWN]) @ penalties, shares)  # of β, by direction
        self.inverses = 1 / (information + self.ridge)  # c
        self._pairs = (v[:, :, None] * v[:, None, :]).reshape(len(v), v.shape[1] ** 2)
        learned = (self.ridge * information * self.inverses).T @ self._pairs
        self.covariance = invert(self.prior + known + learned.reshape(self.prior.shape))  # S

    def variances(self, carried: Floats) -> Floats:
        """Of each arm's own coefficient and this much of the shared one."""
        shared = self._pairs @ self.covariance.reshape(len(self.ridge), -1).T
        return np.asarray(self.inverses + carried**2 * shared)

    def solve(self, own: Floats, shared: Floats) -> tuple[Floats, Floats]:
        target = shared - (self.information * self.inverses * own).T @ self.v
        beta = np.einsum("ipq,iq->ip", self.covariance, target)
        return self.inverses * (own - self.information * (self.v @ beta.T)), beta


def _dot(left: Sequence[Floats], right: Sequence[Floats]) -> float:
    return float(sum(map(np.vdot, left, right, strict=True)))


def _directions(mean: Floats, slopes: Floats, moments: Floats) -> tuple[Floats, Floats]:
    """A basis in which x̄x̄ᵀ + diag(slopes) is the identity and the contexts' moments are diagonal."""
    scale = slopes**-0.5
    level = mean * scale
    length = np.sqrt(1 + level @ level)
    basis = scale[:, None] * (np.eye(len(mean)) - np.outer(level, level) / (length * (1 + length)))
    sizes, rotation = np.linalg.eigh(basis.T @ moments @ basis)
    return basis @ rotation, np.maximum(sizes, 0.0)


class Diagonal:
    """As `Posterior`, for totals with one row an arm and a spec that `adapts`."""

    def __init__(self, spec: ModelSpec, totals: Totals, earlier: Tuning | None = None) -> None:
        self._totals, self._dim = totals, (dim := spec.context_dim)
        self._archive = archive = Archive(spec, totals.archive)
        pooled = totals.rows.sum(axis=0) + archive.row
        self.outcomes = float(pooled[COUNT])
        extended, used = arm_columns(spec, totals, self.outcomes)
        self._v, self._pasts = extended * used, Pasts.of(spec, totals, np.ones(1))
        self._scales = scales = Scales(spec, pooled, archive.moments_with(extended), totals.absent)
        self._shares = scales.arm_penalties.reshape(2, len(used), len(used))
        self._slopes, moments = scales.penalties[1].diagonal(), unpack(pooled, dim)[0] / (self.outcomes or 1)
        self._basis, sizes = _directions(scales.mean, self._slopes, moments)
        self._grams, b = unpack(totals.rows, dim)
        levels = np.minimum((scales.mean @ self._basis) ** 2, 1.0)
        self._penalties, information = np.stack([levels, 1 - levels]), np.outer(totals.rows[:, COUNT], sizes)
        target = b.T @ self._v + archive.target + self._pasts.b.T @ self._pasts.offsets
        self._targets = b @ self._basis, self._basis.T @ target
        self._own, self._beta = np.zeros_like(b), np.zeros_like(target)
        # An arm with a past counts at its mean features, and the contrast within it informs β alone.
        pasts, mean_v = self._pasts, self._v.copy()
        share = pasts.counts / np.maximum(totals.rows[pasts.arms, COUNT], 1e-300)
        mean_v[pasts.arms] += share[:, None] * pasts.offsets
        known = np.multiply.outer(sizes, (pasts.counts * (1 - share) * pasts.offsets.T) @ pasts.offsets)
        if len(totals.archive):
            known += np.einsum("ji,jpqi->ipq", self._basis, archive.precision.swapaxes(2, 3) @ self._basis)

        def fit(ratios: Floats) -> _Apart:
            apart = _Apart(self._penalties, self._shares, ratios, information, mean_v, known)
            self._descend(apart)
            return apart

        if earlier and earlier.room(self.outcomes) > 0:
            self.tuning = earlier
            fit(earlier.prior.ratios)
        else:
            apart = fit(ratios := scales.ratios(None))
            for _ in range(EVIDENCE_ROUNDS if self.outcomes else 0):
                apart = fit(ratios := scales.ratios(self._weigh(apart, ratios)))
            self.tuning = Tuning(Prior(np.zeros(0), np.zeros(0), ratios), scales.alpha, self.outcomes)
        self.alpha = self.tuning.alpha
        self.theta: Floats = (self._own + self._v @ self._beta.T) @ self._basis.T

    def _product(self, apart: _Apart, own: Floats, beta: Floats) -> tuple[Floats, Floats]:
        """The precision of all coefficients, times these."""
        pasts, plain = self._pasts, self._basis @ beta
        theta = own @ self._basis.T + self._v @ plain.T
        by_arm, moved = np.matvec(self._grams, theta), pasts.offsets @ plain.T
        by_arm[pasts.arms] += np.matvec(pasts.grams, moved)
        shared = by_arm.T @ self._v + np.matvec(pasts.grams, theta[pasts.arms] + moved).T @ pasts.offsets
        if len(self._totals.archive):
            shared += np.tensordot(self._archive.precision, plain)
        return by_arm @ self._basis + apart.ridge * own, self._basis.T @ shared + np.matvec(apart.prior, beta)

    def _descend(self, apart: _Apart) -> None:
        """Conjugate gradients from the last fit, with the simpler model as the preconditioner."""
        fit, close = (self._own, self._beta), _CLOSE * self._scales.noise * len(self._v)
        left = [a - b for a, b in zip(self._targets, self._product(apart, *fit), strict=True)]
        way, last = [np.zeros_like(part) for part in fit], 1.0
        for _ in range(_MOST_STEPS):
            step = apart.solve(*left)
            if (error := _dot(step, left)) <= close:
                break
            way = [new + error / last * old for new, old in zip(step, way, strict=True)]
            bent = self._product(apart, *way)
            length, last = error / _dot(way, bent), error
            for part in range(2):
                fit[part][...] += length * way[part]
                left[part] -= length * bent[part]

    def _weigh(self, apart: _Apart, ratios: Floats) -> Floats:
        """The evidence, as `Scales` lays it out."""
        evidence, penalties = np.zeros((3, 2, 2)), self._penalties.T
        narrowed = 1 / apart.ridge - apart.variances(apart.information * apart.inverses)
        evidence[OWN, :, 0] = (self._own**2).sum(axis=0) @ penalties
        evidence[OWN, :, 1] = narrowed.sum(axis=0) @ penalties / ratios[OWN]
        squares = np.einsum("ip,gpq,iq->gi", self._beta, self._shares, self._beta)
        narrowed = np.einsum("gpq,ipq->gi", self._shares, invert(apart.prior) - apart.covariance)
        evidence[:OWN] = np.stack([squares @ penalties, narrowed @ penalties / ratios[:OWN]], axis=-1)
        evidence[OWN] += self._archive.evidence
        return np.maximum(evidence, 0.0)

    def state(self) -> Floats:
        """Widths are taken about each arm's own mean context, where open windows are taken to lie too."""
        totals, at, ratios = self._totals, columns(self._dim), self.tuning.prior.ratios
        rows, mean, weight = totals.rows, self._scales.mean, 1 / ratios[OWN, 0]
        count, waiting = rows[:, COUNT, None], rows[:, OPEN, None] * bool(self.outcomes)
        centres = (rows[:, at.x] + weight * mean) / (count + weight)
        squares = diagonals(rows[:, at.gram], self._dim) + weight * mean**2 - (count + weight) * centres**2
        opened = np.maximum(diagonals(rows[:, at.open_gram], self._dim) - waiting * centres**2, 0)
        information = np.hstack([count + waiting, np.maximum(squares, 0) + opened * (waiting > 0)])
        penalties = np.stack([np.r_[1, 0 * mean], np.r_[0, self._slopes]])
        apart = _Apart(penalties, self._shares, ratios, information, self._v)
        variances = apart.variances(apart.ridge * apart.inverses)
        levels = np.vecdot(self.theta, centres)
        table = np.c_[levels, self.theta, centres, variances[:, 1:], variances[:, 0]]
        return diagonal_state(table[: totals.live], self.alpha)
