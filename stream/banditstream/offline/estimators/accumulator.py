"""IPS, SNIPS, the direct method and doubly robust, from sums that stream and merge."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from banditstream import frames
from banditstream.arrays import Floats, Hashes
from banditstream.errors import InputError
from banditstream.offline.estimators.estimate import Estimate
from banditstream.offline.estimators.groups import CONFIDENCE, GROUPS, Ratio, group_of

ESTIMATORS = ("ips", "snips", "dm", "dr")
MIN_EFFECTIVE_ROWS = 100
MIN_EFFECTIVE_REWARDS = 10
MIN_GROUPS = 30
MAX_UNSUPPORTED = 0.05
_MAX_WEIGHT = 1e50  # keeps cubes finite; such an estimate is flagged in any case

_ROWS, _REWARD, _WEIGHT, _WEIGHTED, _DIRECT, _ROBUST = range(6)


class Predictions(NamedTuple):
    """A reward model's view of each row. The model must not have been fitted to that row."""

    shown: Floats  # the reward it expects of the arm shown
    policy: Floats  # and of the policy under test


def check_feedback(rewards: Floats, propensities: Floats, first_row: int = 1) -> None:
    """Raises InputError naming the first row whose reward or propensity is unusable."""
    if len(rewards) and not (propensities.min() > 0 and propensities.max() <= 1):
        row = np.flatnonzero(~((propensities > 0) & (propensities <= 1)))[0]
        found = "missing" if np.isnan(propensities[row]) else f"{propensities[row]:g}"
        raise InputError(
            f"row {row + first_row}: the propensity is {found}; it must be above 0 and at most 1"
        )
    for row in np.flatnonzero(~(np.abs(rewards) < 1e30))[:1]:
        raise InputError(f"row {row + first_row}: the reward is missing, too large or not finite")


def as_floats(name: str, values: ArrayLike) -> Floats:
    """A series goes by position, with NaN where a value is missing."""
    try:
        return np.asarray(frames.cells(values) if _holds_objects(values) else values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}") from None


def _holds_objects(values: Any) -> bool:
    return frames.is_series(values) and values.to_numpy().dtype == object


def user_keys(users: ArrayLike, first_row: int = 0) -> Hashes:
    """A number for each row's user. A row whose user is missing stands alone."""
    ids = np.asarray(users)
    if ids.dtype.kind in "iu" or ids.ndim != 1:
        return ids.astype(np.uint64, copy=False) if ids.ndim == 1 else np.zeros(ids.shape, np.uint64)
    from banditstream.offline.logs.log import user_hashes  # loads numba, which nothing else here needs

    cells = frames.cells(users) if frames.is_series(users) else ids.tolist()
    return user_hashes(
        [
            f"\0{row}" if cell is None or cell != cell else str(cell)
            for row, cell in enumerate(cells, first_row)
        ]
    )


class Accumulator:
    """The evidence about one policy. Memory is fixed, and accumulators of parts of a log `merge`."""

    def __init__(self) -> None:
        self.rows = 0
        self._sums = np.zeros((6, GROUPS))
        self._weight_squares = 0.0
        self._reward_size = 0.0  # Σ|wr|
        self._reward_squares = 0.0  # Σ(wr)²
        self._unsupported = 0.0
        self._predicted = 0
        self._lowest, self._highest = math.inf, -math.inf

    def add(
        self,
        rewards: ArrayLike,
        propensities: ArrayLike,
        probabilities: ArrayLike,
        users: ArrayLike | None = None,
        predictions: Predictions | None = None,
    ) -> None:
        """Take in rows. `probabilities` are the tested policy's for the arms that were shown.

        For a replay, they are 1 where the policy chose the logged arm and 0 elsewhere. `users` are
        ids or hashes, equal for rows that are not independent. Raises InputError, naming the row, for an
        unusable value, and is then unchanged.
        """
        reward, logged, target = (
            as_floats(name, values)
            for name, values in (
                ("rewards", rewards),
                ("propensities", propensities),
                ("probabilities", probabilities),
            )
        )
        if predictions is not None:
            predictions = Predictions(*(as_floats("predictions", values) for values in predictions))
        keys = np.arange(self.rows, self.rows + reward.size) if users is None else user_keys(users, self.rows)
        columns = [reward, logged, target, keys, *(predictions or ())]
        if any(np.shape(column) != (reward.size,) for column in columns):
            raise InputError("rewards, propensities, probabilities and users must be flat and equally long")
        if not reward.size:
            return
        check_feedback(reward, logged, self.rows + 1)
        if not (target.min() >= 0 and target.max() <= 1 + 1e-6):
            row = np.flatnonzero(~((target >= 0) & (target <= 1 + 1e-6)))[0]
            raise InputError(f"row {self.rows + row + 1}: the policy's probability is {target[row]:g}")

        weights = target / np.maximum(logged, 1 / _MAX_WEIGHT)
        weighted = weights * reward
        groups = group_of(keys.astype(np.uint64, copy=False))
        terms: list[Floats | None] = [None, reward, weights, weighted]
        if predictions is not None:
            terms += [predictions.policy, predictions.policy + weighted - weights * predictions.shown]
            self._predicted += len(reward)
        for sums, term in zip(self._sums, terms, strict=False):
            sums += np.bincount(groups, term, GROUPS)
        self.rows += len(reward)
        self._weight_squares += float(weights @ weights)
        self._reward_size += float(np.abs(weighted).sum())
        self._reward_squares += float(weighted @ weighted)
        # Where the logging policy was certain, nothing else the tested policy does can ever be seen.
        self._unsupported += float((1 - target[logged > 1 - 1e-9]).sum())
        self._lowest = min(self._lowest, float(reward.min()))
        self._highest = max(self._highest, float(reward.max()))

    def merge(self, other: Accumulator) -> None:
        """Take in everything that `other` has seen."""
        self.rows += other.rows
        self._sums += other._sums
        self._weight_squares += other._weight_squares
        self._reward_size += other._reward_size
        self._reward_squares += other._reward_squares
        self._unsupported += other._unsupported
        self._predicted += other._predicted
        self._lowest, self._highest = min(self._lowest, other._lowest), max(self._highest, other._highest)

    def mean_weight(self) -> Ratio:
        """S, whose expectation is 1 when the log covers the policy. Needs at least one row."""
        return self._ratio(_WEIGHT, _ROWS)

    def mean_reward(self) -> Ratio:
        """The `snips` value, with each group's error. Needs a row that has weight."""
        return self._ratio(_WEIGHTED, _WEIGHT)

    def estimate(self, estimator: str, policy: str = "", confidence: float = CONFIDENCE) -> Estimate:
        """One of ESTIMATORS. `dm` and `dr` need predictions for every row."""
        if estimator not in ESTIMATORS:
            raise InputError(f"unknown estimator {estimator!r}; choose from {', '.join(ESTIMATORS)}")
        if estimator in ("dm", "dr") and self._predicted < self.rows:
            raise InputError(f"{estimator} needs a reward model's predictions for every row")
        if not self.rows:
            return Estimate(policy=policy, estimator=estimator, status="unsupported", flag="no rows")
        mean_weight, logged = self.mean_weight(), self._ratio(_REWARD, _ROWS)
        effective = (
            (mean_weight.value * self.rows) ** 2 / self._weight_squares if self._weight_squares else 0.0
        )
        known = Estimate(
            policy=policy,
            estimator=estimator,
            mean_weight=mean_weight.value,
            effective_rows=effective,
            rows=self.rows,
            logged=logged.value,
        )
        if refusal := self._refusal(mean_weight, effective):
            return replace(known, status="unsupported", flag=f"no support: {refusal}")

        column = {"dm": _DIRECT, "dr": _ROBUST}.get(estimator, _WEIGHTED)
        ratio = self._ratio(column, _WEIGHT if estimator == "snips" else _ROWS)
        # The direct method's own spread says nothing of the reward model's bias, which dr measures.
        witnesses = [ratio, self._ratio(_ROBUST, _ROWS)] if estimator == "dm" else [ratio]
        clicks = self._lowest >= 0 and self._highest <= 1
        lowest, highest = self._lowest, self._highest
        if clicks and lowest == highest:  # no click yet, or nothing else
            lowest, highest = 0.0, 1.0
        fall, rise = max(ratio.value - lowest, 0.0), max(highest - ratio.value, 0.0)
        step = 1 / effective
        gain_step = max(step - 1 / self.rows, 0.0)  # a row of weight 1 moves both sides alike
        ends = [end for each in witnesses for end in each.interval(fall * step, rise * step, confidence)]
        gains = [
            end
            for each in witnesses
            for end in each.minus(logged).interval(fall * gain_step, rise * gain_step, confidence)
        ]
        low, high, gain_low = min(ends), max(ends), min(gains)
        if self._lowest >= 0:
            floor = min(ratio.value, 0.0)
            low, gain_low = max(low, floor), max(gain_low, floor - logged.value)
        if clicks:
            high = min(high, max(ratio.value, 1.0))
        doubts = self._doubts(mean_weight, effective)
        return replace(
            known,
            value=ratio.value,
            low=low,
            high=high,
            gain=ratio.minus(logged).value,
            gain_low=gain_low,
            gain_high=max(gains),
            status="weak" if doubts else "ok",
            flag="; ".join(doubts) or None,
        )

    def _ratio(self, numerator: int, denominator: int) -> Ratio:
        used = self._sums[_ROWS] > 0
        return Ratio.of(self._sums[numerator, used], self._sums[denominator, used])

    def _refusal(self, mean_weight: Ratio, effective: float) -> str | None:
        share = self._unsupported / self.rows
        if share > MAX_UNSUPPORTED:
            return f"the log is deterministic, and the policy departs from it on {share:.0%} of rows"
        if not effective:
            return "the log never shows an arm that the policy would choose"
        if len(mean_weight.errors) < 2:
            return "the log has only one user or row"
        if mean_weight.value + 4 * mean_weight.standard_error < 0.5:
            return (
                f"the mean weight is {mean_weight.value:.2g}, so the log lacks most of the policy's choices"
            )
        return None

    def _doubts(self, mean_weight: Ratio, effective: float) -> list[str]:
        doubts = []
        if effective < MIN_EFFECTIVE_ROWS:
            doubts.append(f"only {effective:,.0f} effective rows of {self.rows:,}")
        elif self._reward_size**2 <= MIN_EFFECTIVE_REWARDS * self._reward_squares:
            doubts.append(f"at most {MIN_EFFECTIVE_REWARDS} effective rewards")
        if abs(mean_weight.value - 1) > 4 * mean_weight.standard_error + 0.01:
            doubts.append(
                f"the mean weight is {mean_weight.value:.3g}, not 1: check the propensities and candidates"
            )
        if self._unsupported > 1e-3 * self.rows:
            doubts.append(f"no support on {self._unsupported / self.rows:.1%} of rows")
        if len(mean_weight.errors) < min(MIN_GROUPS, self.rows / 2):
            doubts.append(f"only {len(mean_weight.errors)} users")
        return doubts
