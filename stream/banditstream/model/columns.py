"""Carries statistics from one order or choice of columns to another."""

from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.model.archive import Archive
from banditstream.model.past import Past
from banditstream.model.spec import ModelSpec, Totals
from banditstream.model.statistics import SQUARES, columns, to_squares, to_triangles


def _picked(values: Floats, *places: Ints) -> Floats:
    """Along each of the last axes, the entries at these places, and zeros for -1."""
    for axis, own in enumerate(places, -len(places)):
        padding = [(0, int(at == axis)) for at in range(-values.ndim, 0)]
        values = np.pad(values, padding).take(own, axis=axis)
    return values


class Recast(NamedTuple):
    """For each new column its place among the old, or -1 if it is new, which reads as having been 0."""

    context_dim: int  # of the old columns
    arm_dim: int
    context: Ints
    arm: Ints

    def contexts(self, contexts: Floats) -> Floats:
        return _picked(contexts.reshape(-1, self.context_dim), self.context)

    def features(self, features: Floats, arms: int) -> Floats:
        return _picked(features.reshape(arms, self.arm_dim), self.arm)

    def rows(self, rows: Floats) -> Floats:
        at, own = columns(self.context_dim), self.context
        rows = rows.reshape(-1, at.open_gram.stop)
        vectors = (_picked(rows[:, part], own) for part in (at.b, at.x))
        grams = (to_squares(rows[:, part], self.context_dim) for part in (at.gram, at.open_gram))
        triangles = (to_triangles(_picked(gram, own, own)) for gram in grams)
        return np.hstack([rows[:, : SQUARES + 1], *vectors, *triangles])

    def past(self, past: Past) -> Past:
        return past._replace(offset=self.features(past.offset, 1)[0], rows=self.rows(past.rows))

    def archive(self, flat: Floats) -> Floats:
        if not len(flat):
            return flat
        old, extended = (
            Archive(ModelSpec(self.context_dim, self.arm_dim), flat),
            np.append(self.arm, self.arm_dim),
        )
        new = Archive(ModelSpec(len(self.context), len(self.arm)), np.zeros(0), len(old.slot_rewards))
        new.precision[...] = _picked(old.precision, self.context, extended, self.context, extended)
        new.target[...] = _picked(old.target, self.context, extended)
        new.feature_moments[...] = _picked(old.feature_moments, extended)
        new.row[...], new.evidence[...] = self.rows(old.row)[0], old.evidence
        new.slot_rewards[...] = old.slot_rewards
        return new.flat

    def totals(self, totals: Totals) -> Totals:
        return totals._replace(
            features=self.features(totals.features, len(totals.arms)),
            rows=self.rows(totals.rows),
            archive=self.archive(totals.archive),
            past={arm: self.past(past) for arm, past in totals.past.items()},
            absent=None if totals.absent is None else self.contexts(totals.absent)[0],
        )
