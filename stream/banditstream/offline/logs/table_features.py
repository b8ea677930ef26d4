"""A table's feature columns as vectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from banditstream import tables
from banditstream.arrays import Floats
from banditstream.errors import InputError
from banditstream.features.encoders import Encoder, Named, Value
from banditstream.features.schema import Boolean, Number
from banditstream.offline.logs.encoding import Schema, fitting_encoder
from banditstream.offline.logs.table_file import TableFile


class TableFeatures:
    """Columns of numbers alone are taken as they are. With any category among them, a schema encodes all.

    `encoder` is the one that the settings state, if any. With no columns, the vector is the constant 1.
    """

    def __init__(self, file: TableFile, columns: Sequence[str], encoder: Encoder | None, side: str) -> None:
        self.columns = list(encoder.fields if isinstance(encoder, Named) else columns)
        self.schema: Schema | None = None
        sample = next(file.frames(self.columns), None)
        if isinstance(encoder, Named):
            self._numeric = {
                name for name, kind in encoder.fields.items() if isinstance(kind, Number | Boolean)
            }
        elif encoder or sample is None:
            self._numeric = set(self.columns)
        else:
            self._numeric = {name for name in self.columns if _mostly_numbers(file, sample, name)}
            if len(self._numeric) < len(self.columns):
                encoder, self.schema = fitting_encoder(self._objects(file, sample), side)
        if encoder and encoder.plain:
            if encoder.dim != len(self.columns):
                raise InputError(
                    f"{file.path} has {len(self.columns)} feature columns, "
                    f"but model.{side}_dim is {encoder.dim}"
                )
            encoder = None
        self._encoder = encoder
        self.dim = encoder.dim if encoder else max(1, len(self.columns))
        self.names = () if encoder else tuple(self.columns)

    def encode(self, file: TableFile, frame: pl.DataFrame) -> Floats:
        values: Sequence[Value]
        if isinstance(self._encoder, Named):
            values = self._objects(file, frame)
        elif not self.columns:
            return np.ones((len(frame), 1))
        else:
            matrix = np.ascontiguousarray(np.array([file.numbers(frame, name) for name in self.columns]).T)
            for row, column in np.argwhere(~np.isfinite(matrix))[:1].tolist():
                cause = "is missing or not finite; a feature schema in --config can allow missing values"
                raise file.refusal(frame, row, f"{self.columns[column]} {cause}")
            if self._encoder is None:
                return matrix
            values = matrix.tolist()
        vectors, refused = self._encoder.encode(values)
        for row, cause in sorted(refused.items())[:1]:
            raise file.refusal(frame, row, cause)
        return vectors

    def _objects(self, file: TableFile, frame: pl.DataFrame) -> list[dict[str, Any]]:
        columns = []
        for name in self.columns:
            if name in self._numeric:
                numbers = file.numbers(frame, name)
                for row in np.flatnonzero(np.isinf(numbers))[:1].tolist():
                    raise file.refusal(frame, row, f"{name} is not finite")
                columns.append(pl.Series(name, numbers, nan_to_null=True))
            else:
                columns.append(file.ids(frame, name))
        return pl.DataFrame(columns).to_dicts()


def other_columns(file: TableFile, taken: Sequence[str]) -> list[str]:
    """All but those `taken`, and any index that a data frame left without a name."""
    keys = {tables.key(name) for name in (*taken, "", "Unnamed: 0", "__index_level_0__")}
    return [name for name in file.layout.columns if tables.key(name) not in keys]


def _mostly_numbers(file: TableFile, sample: pl.DataFrame, name: str) -> bool:
    """A mistyped cell or thousands marks must be reported, and not turn the column into a category."""
    values, wrong = file.try_numbers(sample, name)
    if np.count_nonzero(~np.isnan(values)) >= len(wrong):
        return True
    return all(map(tables.resembles_number, file.ids(sample, name).gather(wrong)))
