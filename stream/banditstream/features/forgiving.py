"""Encoding for a schema that was proposed from the data, which nobody promised to keep to."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from banditstream.arrays import Floats
from banditstream.features.drops import MISFIT
from banditstream.features.encoders import Named, Value
from banditstream.features.schema import Field


class Forgiving(Named):
    """It refuses no row: a value that does not suit its field counts as missing, and is noted in `drops`."""

    def encode(self, values: Sequence[Value]) -> tuple[Floats, dict[int, str]]:
        matrix, causes = super().encode(values)
        if causes:  # not objects, or with a number too large for any model
            self.drops.add(MISFIT, "(all)", len(causes))
            matrix[list(causes)] = super().encode([None])[0]
        return matrix, {}

    def _fill(self, name: str, field: Field, column: list[Any], out: Floats) -> dict[int, str]:
        if rows := list(super()._fill(name, field, column, out)):
            self.drops.add(MISFIT, name, len(rows))
            missing = np.zeros((1, field.width))
            field.fill([None], missing)
            out[rows] = missing
        return {}
