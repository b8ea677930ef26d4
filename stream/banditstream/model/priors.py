"""Priors and exploration that follow the rewards' scale and the features' units.

An arm differs from what the shared block predicts in its level (its reward at the average context)
and in its slopes (along standardised features). The variance of each is estimated from the arms seen
so far, by MacKay's evidence updates. All of it is a function of the statistics, so learners agree.
"""

from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats
from banditstream.model.linalg import invert
from banditstream.model.spec import ModelSpec
from banditstream.model.statistics import COUNT, REWARD, SQUARES, columns, unpack

# Chosen on the regret benchmark's problems that are not held out.
EXPLORATION = 1.6  # alpha, in standard deviations of the reward
_GUESS = 0.1  # before any evidence, arms differ by a variance of this times the mean reward squared
_DOUBT = 0.05  # plus this times the noise, since a prior that starts too narrow confirms itself
_GUESS_WEIGHT = 2.0  # and that counts as this many well-measured coefficients
_SHARED = 4.0  # the prior variance that arm features explain, over the guess
_COMMON = 100.0  # the prior variance of what all arms have in common, over the guess
_CLEAR = 0.05  # arms whose variance passes this times the noise differ clearly
_WIDEST = 100.0  # no prior variance passes this times the noise


class Prior(NamedTuple):
    """Precisions, in units of the reward noise."""

    terms: Floats  # (n, d, d), which sum to Λ: the ridge, or the levels' and the slopes'
    shared: Floats  # of the flattened β


def reward_variance(row: Floats) -> float:
    """The variance of the rewards in a row. Until they vary, any positive number serves."""
    count = max(row[COUNT], 1e-300)
    mean_square = row[SQUARES] / count
    return float(max(mean_square - (row[REWARD] / count) ** 2, mean_square / (1.0 + count)) or 1.0)


def _standardise(count: float, sums: Floats, squares: Floats) -> tuple[Floats, Floats, float]:
    """Each feature's mean and squared unit, and the total variance in those units."""
    mean, mean_square = sums / max(count, 1e-300), squares / max(count, 1e-300)
    variance = np.maximum(mean_square - mean**2, 0.0)
    # A category keeps one unit however rare it is, or its few visits would be fitted as if they were many.
    category = (np.abs(mean_square - mean) <= 1e-9 * mean) & (mean < 1 - 1e-9) | (mean_square < 1e-200)
    units = np.where(category, 0.25, variance + mean_square * (1e-6 + 1.0 / (1.0 + count) ** 2))
    return mean, units, max(float((variance / units).sum()), 1.0)


class Scales:
    """The scales of the data, from all arms' statistics summed and the moments of their features.

    Evidence is a (2, 2) array: for levels and for slopes, the arms' squared deviations and the
    number of coefficients that the data have determined.
    """

    def __init__(self, spec: ModelSpec, row: Floats, feature_moments: Floats) -> None:
        self._spec = spec
        self.noise = reward_variance(row)
        self.alpha = EXPLORATION * self.noise**0.5 if spec.alpha is None else spec.alpha
        if spec.ridge is not None and not spec.tunes_shared_prior:
            return
        squares = unpack(row, spec.context_dim)[0].diagonal()
        mean, units, spread = _standardise(row[COUNT], row[columns(spec.context_dim).x], squares)
        self._penalties = np.stack([np.outer(mean, mean), np.diag(units * spread)])
        level = _GUESS * max((row[REWARD] / max(row[COUNT], 1e-300)) ** 2, 1e-3 * self.noise)
        self._guess = min(level, _GUESS * self.noise)
        mean, units, spread = _standardise(feature_moments[0, -1], *feature_moments)
        mean[-1], units[-1] = 1.0, 0.0
        common = _COMMON * level / self._guess  # it must reach the mean reward, however little that varies
        self._arm_penalty = np.outer(mean, mean) / common + np.diag(units * spread) / _SHARED

    def prior(self, evidence: Floats) -> Prior:
        spec, d = self._spec, self._spec.context_dim
        if spec.ridge is None:
            guess = self._guess + _DOUBT * self.noise
            ratios = (evidence[:, 0] + _GUESS_WEIGHT * guess) / (evidence[:, 1] + _GUESS_WEIGHT) / self.noise
            # Shrinking pays while noise dominates. Past that, the error is the model's own, which a wide
            # prior guards against: it keeps exploring where a straight line has written an arm off.
            ratios = np.minimum(ratios * (1 + (ratios.sum() / _CLEAR) ** 2), _WIDEST)
            arm = self._penalties / ratios[:, None, None]
        else:
            arm = spec.ridge * np.eye(d)[None]
        if not spec.tunes_shared_prior:
            return Prior(arm, (spec.shared_ridge or 1.0) * np.eye(d * spec.arm_dim))
        return Prior(arm, np.kron(self._penalties.sum(axis=0) * self.noise / self._guess, self._arm_penalty))

    def evidence(self, prior: Prior, deviations: Floats, covariances: Floats) -> Floats:
        """Each arm's evidence, given its fitted deviation (arms, d) and that one's covariance."""
        explained = (invert(prior.terms.sum(axis=0)) - covariances).reshape(-1, prior.terms[0].size)
        squares = np.einsum("kaj,aj->ak", deviations @ self._penalties, deviations)
        determined = explained @ prior.terms.reshape(2, -1).T
        return np.stack([squares, np.maximum(determined, 0.0)], axis=-1)
