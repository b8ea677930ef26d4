"""Priors and exploration that follow the rewards' scale and the features' units.

An arm differs from what the shared block predicts in its level (its reward at the average context)
and in its slopes (along standardised features). The shared block has levels and slopes too. The variance
of each is estimated by MacKay's evidence updates, as a function of the statistics, so learners agree.
"""

from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats
from banditstream.model.spec import ModelSpec
from banditstream.model.statistics import COUNT, OPEN, REWARD, SQUARES, columns, diagonals

# Chosen on the regret benchmark's problems that are not held out.
EXPLORATION = 2.0  # alpha, in standard deviations of the reward
# Before any evidence, the variances over the noise are these times the odds of the rarer reward.
_GUESSES = 0.1 * np.array([[1.0, 1.0], [1.0, 4.0], [1.0, 1.0]])
_GUESS_WEIGHT = 2.0  # and that counts as this many well-measured coefficients
_MEAN_REWARD = 10.0  # the same for the common level, which must reach the mean however little that varies
_DOUBT = 0.05  # the search starts wider by this times the noise, since too narrow a start confirms itself
_CLEAR = 0.05  # arms whose variance passes this times the noise differ clearly
_FEW = 16  # context features. With more, the evidence is itself noisier, so that bar rises with their number
_WIDEST = 3.0  # the most that an arm's own variances can be, over the noise
_RAREST = 1e-3  # the least odds, so that rewards which average zero still get a prior

OWN = 2  # the last row of evidence and ratios; the two before it are shared


class Prior(NamedTuple):
    """Precisions, in units of the reward noise."""

    terms: Floats  # (n, d, d), which sum to Λ: the ridge, or the levels' and the slopes'
    shared: Floats  # of the flattened β
    ratios: Floats  # the tuned variances over the noise, laid out as the evidence is


def reward_variance(row: Floats) -> float:
    """The variance of the rewards in a row. Until they vary, any positive number serves."""
    count = max(row[COUNT], 1e-300)
    mean_square = row[SQUARES] / count
    variance = mean_square - (row[REWARD] / count) ** 2
    return float(variance if variance > 1e-11 * mean_square else mean_square / (1.0 + count) or 1.0)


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

    Evidence is a (3, 2, 2) array. For what all arms have in common, what their features explain and
    what is each one's own, and for levels and slopes, it holds the squared coefficients and the
    number of them that the data have determined.
    """

    def __init__(self, spec: ModelSpec, row: Floats, feature_moments: Floats, absent: Floats | None) -> None:
        self._spec = spec
        self.noise = reward_variance(row)
        self.alpha = EXPLORATION * self.noise**0.5 if spec.alpha is None else spec.alpha
        if not spec.tunes_priors:
            return
        at = columns(spec.context_dim)
        squares, waiting = (diagonals(row[part], spec.context_dim) for part in (at.gram, at.open_gram))
        mean, units, spread = _standardise(row[COUNT], row[at.x], squares)
        if absent is not None:  # the zeros that stand for its past would make a new column's unit tiny
            since = (squares + waiting - row[at.x] * mean) / np.maximum(row[COUNT] - absent + row[OPEN], 1)
            units = np.where(absent > 0, np.maximum(units, since), units)
        self.mean = mean
        self.penalties = np.stack([np.outer(mean, mean), np.diag(units * spread)])
        self._overlap = float((mean**2 / (units * spread)).sum())  # of the level with the slopes
        mean, units, spread = _standardise(feature_moments[0, -1], *feature_moments)
        mean[-1], units[-1] = 1.0, 0.0
        self.arm_penalties = np.stack([np.outer(mean, mean), np.diag(units * spread)]).reshape(2, -1)
        odds = max((row[REWARD] / max(row[COUNT], 1e-300)) ** 2 / self.noise, _RAREST)  # of a click
        self._guess = _GUESSES * max(min(odds, 1 / odds), _RAREST)
        self._mean_reward = _MEAN_REWARD * odds
        # A given shared prior has no common level, so each arm's own may have to reach the mean.
        self._least_level = 0.0 if spec.tunes_shared_prior else odds - 1

    def prior(self, evidence: Floats | None) -> Prior:
        """Without evidence, the prior that the search for it starts from."""
        spec, d, m = self._spec, self._spec.context_dim, self._spec.arm_dim
        ratios = self.ratios(evidence) if spec.tunes_priors else np.empty(0)
        if spec.ridge is None:
            arm = self.penalties / ratios[OWN, :, None, None]
        else:
            arm = spec.ridge * np.eye(d)[None]
        if not spec.tunes_shared_prior:
            return Prior(arm, (spec.shared_ridge or 1.0) * np.eye(d * m), ratios)
        by_pair = self.penalties.reshape(2, -1).T @ (self.arm_penalties.T @ (1 / ratios[:OWN])).T
        shared = by_pair.reshape(d, d, m + 1, m + 1).transpose(0, 2, 1, 3).reshape(d * (m + 1), -1)
        return Prior(arm, shared, ratios)

    def ratios(self, evidence: Floats | None) -> Floats:
        """The variances over the noise that this evidence gives."""
        ratios: Floats = self._guess + _DOUBT
        if evidence is not None:
            squares, determined = evidence[..., 0] / self.noise, evidence[..., 1]
            ratios = (squares + _GUESS_WEIGHT * self._guess) / (determined + _GUESS_WEIGHT)
        # Shrinking pays while noise dominates. Past that, the error is the model's own, which a wide
        # prior guards against: it keeps exploring where a straight line has written an arm off.
        clear = _CLEAR * max(self._spec.context_dim / _FEW, 1)
        ratios[OWN] = np.minimum(ratios[OWN] * (1 + (ratios[OWN].sum() / clear) ** 2), _WIDEST)
        ratios[OWN, 0] = max(ratios[OWN, 0], self._least_level)
        ratios[0, 0] = self._mean_reward
        return ratios

    def own_evidence(self, prior: Prior, deviations: Floats, covariances: Floats) -> Floats:
        """Each arm's evidence, given its fitted deviation (arms, d) and that one's covariance."""
        squares = np.einsum("kaj,aj->ak", deviations @ self.penalties, deviations)
        unknown = covariances.reshape(-1, prior.terms[0].size) @ prior.terms.reshape(2, -1).T
        return _evidence(squares, self._coefficients(prior.ratios[OWN]) - unknown)

    def shared_evidence(self, prior: Prior, beta: Floats, covariance: Floats) -> Floats:
        """The evidence in β (d, m), whose covariance is by pairs: (m², d²)."""
        ratios = prior.ratios[:OWN]
        squares = self.arm_penalties @ (beta.T @ self.penalties @ beta).reshape(2, -1).T
        unknown = self.arm_penalties @ covariance @ self.penalties.reshape(2, -1).T / ratios
        return _evidence(squares, self._coefficients(ratios) * [[1], [self._spec.arm_dim]] - unknown)

    def _coefficients(self, ratios: Floats) -> Floats:
        """How many of d coefficients a prior of levels and slopes governs through each of the two."""
        levels = self._overlap / (self._overlap + ratios[..., :1] / ratios[..., 1:])
        return np.concatenate([levels, self._spec.context_dim - levels], axis=-1)


def _evidence(squares: Floats, determined: Floats) -> Floats:
    return np.concatenate([squares[..., None], np.maximum(determined, 0.0)[..., None]], axis=-1)
