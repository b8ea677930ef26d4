"""The reward model behind the direct method and doubly robust: ridge regression, cross-fitted.

One pass sums each arm's statistics in three folds, by user. A row is then predicted from the other
two folds, so its own reward never reaches its prediction.
"""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.model import statistics
from banditstream.offline import choosing
from banditstream.offline.estimators.groups import group_of
from banditstream.offline.logs import Batch

_FOLDS = 3
_MAX_FEATURES = 64  # wider contexts keep their leading principal components
_MAX_ARM_FEATURES = 8  # and as many of a candidate
_MAX_BYTES = 256 << 20  # arms past what fits share one model
_RIDGES = (1.0, 10.0, 100.0, 1e3, 1e4, 1e6)
_MAX_CONSTANT_RIDGE = 100.0
_CLIP = 10.0


class _Whitening(NamedTuple):
    """A mean and a projection that give uncorrelated features of unit variance, whatever their scale."""

    mean: Floats
    axes: Floats

    @classmethod
    def of(cls, values: Floats, most: int) -> _Whitening:
        mean, deviation = values.mean(axis=0), values.std(axis=0)
        scale = np.where(deviation > 1e-12 * np.abs(mean), deviation, np.inf)
        standard = (values - mean) / scale
        variances, axes = np.linalg.eigh(standard.T @ standard / len(values))
        kept = np.flatnonzero(variances > 1e-6)[-most:]
        return cls(mean, axes[:, kept] / np.sqrt(variances[kept]) / scale[:, None])

    def apply(self, values: Floats) -> Floats:
        return ((values - self.mean) @ self.axes).clip(-_CLIP, _CLIP)


class RewardModel:
    def __init__(self, batches: Iterable[Batch], typical: Floats | None = None) -> None:
        """Reads `batches` once. There must be at least one, and they must have `users`.

        `typical` contexts, from all over the log, set the features' scales. By default the first rows do.
        """
        batches = iter(batches)
        first = next(batches)
        self._context = _Whitening.of(first.contexts[:4096] if typical is None else typical, _MAX_FEATURES)
        offered = np.zeros((1, 0)) if first.candidate_features is None else first.candidate_features
        self._candidate = _Whitening.of(offered, _MAX_ARM_FEATURES)
        self._arm = _Whitening.of(first.arm_features, _MAX_ARM_FEATURES)
        dim = 2 + sum(each.axes.shape[1] for each in (self._context, self._arm, self._candidate))
        width = statistics.row_width(dim)
        self._last = _MAX_BYTES // (8 * _FOLDS * width)
        self._range = (np.inf, -np.inf)
        rows = np.zeros((0, width))
        for batch in chain([first], batches):
            needed = _FOLDS * min(len(batch.arm_ids), self._last + 1)
            if needed > len(rows):
                rows = np.pad(rows, ((0, needed - len(rows)), (0, 0)))
            index = np.minimum(batch.arms, self._last) * _FOLDS + _folds(batch)
            features = np.hstack([self._features(batch), self._arm.apply(batch.arm_features[batch.arms])])
            if offers := choosing.offers(batch):
                shown = np.asarray(offers.features)[offers.arms == batch.live.shown[offers.rows]]
                features = np.hstack([features, self._candidate.apply(shown)])
            statistics.add_outcomes(rows, index, features, batch.rewards, np.ones(len(batch)))
            self._range = min(self._range[0], batch.rewards.min()), max(self._range[1], batch.rewards.max())
        grams, moments = statistics.unpack(rows.reshape(-1, _FOLDS, width).swapaxes(0, 1), dim)
        self._weights = np.stack([_without_fold(grams, moments, fold) for fold in range(_FOLDS)])

    def predict(self, batch: Batch) -> Floats:
        """(rows, arms of `batch.live`): each arm's expected reward in the row's context and slot."""
        features, folds = self._features(batch), _folds(batch)
        arms = np.minimum(batch.live.arms, self._weights.shape[1] - 1)
        expected = np.empty((len(batch), len(arms)))
        described = self._arm.apply(batch.arm_features[batch.live.arms])
        ends = np.cumsum([features.shape[1], described.shape[1]])
        on_context, on_arm, on_candidate = np.split(self._weights[:, arms], ends, axis=2)
        for fold in range(_FOLDS):
            rows = np.flatnonzero(folds == fold)
            expected[rows] = features[rows] @ on_context[fold].T + (described * on_arm[fold]).sum(axis=1)
        if offers := choosing.offers(batch):
            slopes = on_candidate[folds[offers.rows], offers.arms]
            terms = self._candidate.apply(np.asarray(offers.features)) * slopes
            expected[offers.rows, offers.arms] += terms.sum(axis=1)
        return expected.clip(*self._range, out=expected)

    def _features(self, batch: Batch) -> Floats:
        features = np.ones((len(batch), self._context.axes.shape[1] + 2))
        features[:, 1] = batch.slots / (1 + batch.slots)
        features[:, 2:] = self._context.apply(batch.contexts)
        return features


def _folds(batch: Batch) -> Ints:
    return group_of(np.asarray(batch.users)) % _FOLDS


def _without_fold(grams: Floats, moments: Floats, left_out: int) -> Floats:
    """Each arm's weights from the other two folds, with the ridge at which one best predicts the other."""
    one, other = (fold for fold in range(_FOLDS) if fold != left_out)

    def squared_error(ridge: float) -> float:
        weights = _solve(grams[one], moments[one], ridge)
        return float(np.sum(weights * ((grams[other] @ weights[..., None])[..., 0] - 2 * moments[other])))

    return _solve(grams[one] + grams[other], moments[one] + moments[other], min(_RIDGES, key=squared_error))


def _solve(grams: Floats, moments: Floats, ridge: float) -> Floats:
    """Each arm's weights, shrunk toward those of all arms together."""
    penalty = ridge * np.eye(grams.shape[-1])
    penalty[0, 0] = 1e-6
    common = np.linalg.solve(
        grams.sum(axis=0) + np.minimum(penalty, _MAX_CONSTANT_RIDGE), moments.sum(axis=0)
    )
    penalty[0, 0] = min(ridge, _MAX_CONSTANT_RIDGE)
    own = np.linalg.solve(grams + penalty, (moments - grams @ common)[..., None])[..., 0]
    return np.asarray(own + common, np.float64)
