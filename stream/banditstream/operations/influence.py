"""What each feature does to a linear model's estimates, by name.

An arm's coefficients are `θ = βv + own`: what its features `v` predict, and what only its own outcomes do.
Every figure is a difference between arms, for a visitor's difference from the average one. So it does not
depend on how the model happened to share a weight among columns that always go together.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from banditstream.arrays import Floats
from banditstream.features.encoders import Encoder, Named
from banditstream.features.schema import Boolean, Category, Field, Number
from banditstream.model import ModelSpec, Totals
from banditstream.model.solved import Solved
from banditstream.model.statistics import COUNT, columns, to_squares

OWN = "its own record"
_WEIGHED_ARMS = 2000
_AT_ONCE = 1 << 21  # numbers in each temporary array


class Feature(NamedTuple):
    name: str
    columns: slice
    field: Field | None = None

    def with_value(self, vector: Floats) -> str:
        """Such as `device=phone`. A hashed label cannot be told from its column."""
        field, own = self.field, vector[self.columns].tolist()
        if isinstance(field, Category):
            value = ",".join(str(label) for label, on in zip(field.values, own, strict=True) if on) or "none"
        elif isinstance(field, Boolean):
            value = {1: "true", -1: "false", 0: "none"}[round(own[0])]
        elif isinstance(field, Number):
            number = own[0] * field.scale + field.center
            number = math.copysign(math.expm1(abs(number)), number) if field.log else number
            value = "none" if any(own[1:]) else f"{round(number, 9):.6g}"
        elif field is None:
            value = f"{own[0]:.3g}"
        else:
            return self.name
        return f"{self.name}={value}"


def features_of(encoder: Encoder, list_name: str) -> list[Feature]:
    """A schema's fields, or else each place of the list."""
    if not isinstance(encoder, Named):
        return [Feature(f"{list_name}[{at}]", slice(at, at + 1)) for at in range(encoder.dim)]
    starts = np.cumsum([1, *(field.width for field in encoder.fields.values())]).tolist()
    return [
        Feature(name, slice(start, start + field.width), field)
        for (name, field), start in zip(encoder.fields.items(), starts, strict=False)
    ]


class Influence:
    """For a linear policy. Arms are given by their places in `totals.arms`."""

    def __init__(self, spec: ModelSpec, totals: Totals, context: Encoder, arm: Encoder) -> None:
        self._totals, self._solved = totals, Solved(spec, totals._replace(live=0))
        self._context, self._arm = features_of(context, "context"), features_of(arm, "features")
        pooled, at = totals.rows.sum(axis=0), columns(spec.context_dim)
        self._mean = pooled[at.x] / (pooled[COUNT] or 1)
        self._moments = to_squares(pooled[at.gram], spec.context_dim) / (pooled[COUNT] or 1)
        self._step = max(1, _AT_ONCE // (spec.context_dim + spec.arm_dim) ** 2)

    def scores(self, x: Floats, arms: list[int]) -> tuple[Floats, Floats, Floats]:
        """Each arm's coefficients, and for this context its estimate and its exploration bonus."""
        thetas, variances = [], []
        for first in range(0, len(arms), self._step):
            some = arms[first : first + self._step]
            ids = [self._totals.arms[arm] for arm in some]
            theta, covariances = self._solved.coefficients(ids, self._totals.features[some])
            thetas.append(theta)
            variances.append(covariances @ x @ x)
        theta = np.concatenate(thetas)
        return theta, theta @ x, self._solved.alpha * np.sqrt(np.maximum(np.concatenate(variances), 0))

    def effects(self, x: Floats, arms: list[int], theta: Floats, rows: list[int]) -> list[dict[str, float]]:
        """For `arms[row]`: named parts, the largest first, that sum to its estimate less the mean of all."""
        v, own = self._differences(arms, theta)
        visitors = [self._mean] + [_only(x - self._mean, each.columns) for each in self._context]
        visitors[0] = x - np.sum(visitors[1:], axis=0)
        prefixes = ["", *(f"{each.with_value(x)} × " for each in self._context)]
        found = []
        for row in rows:
            names = [*(each.with_value(self._totals.features[arms[row]]) for each in self._arm), OWN]
            parts = [self._solved.beta[:, each.columns] @ v[row, each.columns] for each in self._arm]
            table = np.array(visitors) @ np.transpose([*parts, own[row]])
            order = zip(*np.unravel_index(np.argsort(-np.abs(table), axis=None), table.shape), strict=True)
            found.append({prefixes[i] + names[j]: table[i, j].item() for i, j in order if table[i, j]})
        return found

    def importance(self) -> list[dict[str, Any]]:
        """How far each feature typically moves an arm's estimate against the others': the largest first."""
        totals = self._totals
        outcomes = np.bincount(totals.row_arm, totals.rows[:, COUNT], len(totals.arms))[: totals.live]
        if not outcomes.any():
            return []
        arms = np.argsort(-outcomes, kind="stable")[:_WEIGHED_ARMS].tolist()
        theta = self.scores(self._mean, arms)[0]
        v, theta = self._differences(arms, theta)[0], theta - theta.mean(axis=0)
        spread = self._moments - np.outer(self._mean, self._mean)
        found = [
            ("context", each.name, _typical(theta[:, each.columns], spread[each.columns, each.columns]))
            for each in self._context
        ] + [
            (
                "arm",
                each.name,
                _typical(v[:, each.columns] @ self._solved.beta[:, each.columns].T, self._moments),
            )
            for each in self._arm
        ]
        found.sort(key=lambda each: -each[2])
        return [{"name": name, "of": side, "effect": effect} for side, name, effect in found]

    def _differences(self, arms: list[int], theta: Floats) -> tuple[Floats, Floats]:
        """Of the features, and of the arms' own coefficients, from their means over these arms."""
        v = self._totals.features[arms]
        v = v - v.mean(axis=0)
        return v, theta - theta.mean(axis=0) - v @ self._solved.beta[:, : v.shape[1]].T


def _only(vector: Floats, kept: slice) -> Floats:
    part = np.zeros_like(vector)
    part[kept] = vector[kept]
    return part


def _typical(coefficients: Floats, moments: Floats) -> float:
    """The root mean square of their product with a context, over arms and visitors."""
    return math.sqrt(max(0.0, float(np.sum(coefficients @ moments * coefficients)) / len(coefficients)))
