"""A table's feature columns as vectors."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from banditstream import tables
from banditstream.arrays import Floats
from banditstream.errors import InputError
from banditstream.features.encoders import Encoder, Named, Value
from banditstream.features.schema import Boolean, Field, Number
from banditstream.offline.logs.encoding import Schema, column_names, fitting_encoder
from banditstream.offline.logs.table_file import TableFile
from banditstream.offline.logs.table_labels import labels


class TableFeatures:
    """Columns of numbers alone are taken as they are. With any category among them, a schema encodes all.

    `encoder` is the one that the settings state, if any. With no columns, the vector is the constant 1.
    """

    def __init__(self, file: TableFile, columns: Sequence[str], encoder: Encoder | None, side: str) -> None:
        self.columns = list(encoder.fields if isinstance(encoder, Named) else columns)
        self.schema: Schema | None = None
        self._stated: dict[str, Field] = encoder.fields if isinstance(encoder, Named) else {}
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
                encoder, self.schema = self._proposed(file, sample, side)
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
        self.column_names = column_names(encoder) if encoder else self.columns or [""]

    def encode(self, file: TableFile, frame: pl.DataFrame, oddities: Counter[str]) -> Floats:
        """Cells whose meaning had to be assumed are counted in `oddities`."""
        values: Sequence[Value]
        if isinstance(self._encoder, Named):
            values = self._objects(file, frame, oddities)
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

    def _proposed(
        self, file: TableFile, sample: pl.DataFrame, side: str
    ) -> tuple[Encoder | None, Schema | None]:
        objects = self._objects(file, sample, Counter())
        for name in self._numeric:
            if file.holds_booleans(sample, name):
                for each in objects:
                    each[name] = None if each[name] is None else bool(each[name])
        encoder, schema = fitting_encoder(objects, side)
        for name in self.columns:
            if name not in (schema or ()) and any(_has_items(each[name]) for each in objects):
                raise InputError(
                    f"{file.path}: column {name!r} holds neither single numbers nor labels. "
                    "Give each number a column of its own, or leave it out with --ignore"
                )
        return encoder, schema

    def _objects(self, file: TableFile, frame: pl.DataFrame, oddities: Counter[str]) -> list[dict[str, Any]]:
        columns = []
        for name in self.columns:
            if name in self._numeric:
                numbers = file.numbers(frame, name)
                for row in np.flatnonzero(np.isinf(numbers))[:1].tolist():
                    raise file.refusal(frame, row, f"{name} is not finite")
                columns.append(pl.Series(name, numbers, nan_to_null=True).to_list())
            else:
                columns.append(labels(file, frame, name, self._stated.get(name), oddities))
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*columns, strict=True)]


def other_columns(file: TableFile, taken: Sequence[str]) -> list[str]:
    """All but those `taken`, and any index that a data frame left without a name."""
    keys = {tables.key(name) for name in (*taken, "", "Unnamed: 0", "__index_level_0__")}
    return [name for name in file.layout.columns if tables.key(name) not in keys]


def _has_items(value: object) -> bool:
    return isinstance(value, list) and any(item is not None for item in value)


def _mostly_numbers(file: TableFile, sample: pl.DataFrame, name: str) -> bool:
    """A mistyped cell or thousands marks must be reported, and not turn the column into a category."""
    if sample[name].dtype.is_nested():
        return False
    values, wrong = file.try_numbers(sample, name)
    if np.count_nonzero(~np.isnan(values)) >= len(wrong):
        return True
    return all(map(tables.resembles_number, file.ids(sample, name).gather(wrong)))
