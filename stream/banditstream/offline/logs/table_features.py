"""A table's feature columns as vectors."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
import polars as pl

from banditstream import tables
from banditstream.arrays import Floats
from banditstream.errors import InputError
from banditstream.features.drops import some
from banditstream.features.encoders import Encoder, Named, Value
from banditstream.features.schema import Boolean, Field, Number
from banditstream.features.survey import Survey
from banditstream.offline.logs.encoding import Schema, column_names
from banditstream.offline.logs.table_file import TableFile
from banditstream.offline.logs.table_labels import labels
from banditstream.offline.logs.table_survey import ColumnSurvey


class TableFeatures:
    """Columns of numbers alone are taken as they are. With any category among them, a schema encodes all.

    `encoder` is the one that the settings state, if any. Without one, every row of `files` is looked at
    first. With no columns, the vector is the constant 1. `oddities` holds what was left out or added.
    """

    def __init__(
        self,
        files: Sequence[TableFile],
        columns: Sequence[str],
        encoder: Encoder | None,
        side: str,
        may_add_constant: bool = False,
    ) -> None:
        self.columns, self._numeric = list(columns), set(columns)
        self.schema: Schema | None = None
        self.oddities: dict[str, int] = {}
        self._stated: dict[str, Field] = {}
        self._constant = False
        self._booleans: set[str] = set()
        if isinstance(encoder, Named):
            self._follow(encoder, files, side)
        elif encoder and encoder.plain:
            if encoder.dim != len(columns):
                raise InputError(
                    f"{files[0].path} has {len(columns)} feature columns, "
                    f"but model.{side}_dim is {encoder.dim}"
                )
            encoder = None
        elif columns and not encoder:
            found = ColumnSurvey(files, columns)
            if found.empty:
                empty = [repr(name) for name in columns if name in found.empty]
                self.oddities[f"columns left out, as they hold nothing ({some(empty)})"] = len(empty)
                self.columns = columns = [name for name in columns if name not in found.empty]
                found = ColumnSurvey(files, columns)
            self._numeric, self._booleans = found.numeric, found.booleans
            if len(found.numeric) < len(columns) or not found.everywhere:
                self.schema = self._proposed(files)
                encoder = Named(self.schema, side)
            elif may_add_constant and columns and not found.spans_constant:
                self._constant = found.only_flags or found.has_zero_row
                if not self._constant:
                    what = "feature columns without a constant, so a linear policy has no intercept"
                    self.oddities[f"{what} (add a column of 1s)"] = len(columns)
        self.encoder, self._constant = encoder, self._constant or not columns
        self.names = [] if encoder or not columns else [""] * self._constant + self.columns
        self.column_names = column_names(encoder) if encoder else self.names or [""]
        self.dim = encoder.dim if encoder else len(self.column_names)

    def _follow(self, encoder: Named, files: Sequence[TableFile], side: str) -> None:
        """A nested field is a column of its dotted name, or else inside the column named for its group."""
        offered, self._stated = self.columns, encoder.fields

        def exists(name: str) -> bool:
            return any(file.layout.find(name) is not None for file in files)

        sources = (
            name if exists(name) or not exists(path[0]) else path[0] for name, path in encoder.paths.items()
        )
        self.columns = list(dict.fromkeys(sources))
        self._numeric = {
            name for name in self.columns if isinstance(self._stated.get(name), Number | Boolean)
        }
        used = set(map(tables.key, self.columns))
        if unused := [repr(name) for name in offered if tables.key(name) not in used]:
            self.oddities[f"columns left out, as [features.{side}] does not name them ({some(unused)})"] = (
                len(unused)
            )

    def frames(self, file: TableFile, others: Sequence[str]) -> Iterator[pl.DataFrame]:
        """With the features and `others`. Under a proposed schema, a file may lack some features."""
        return file.frames(others, self.columns) if self.schema else file.frames([*others, *self.columns])

    def encode(self, file: TableFile, frame: pl.DataFrame, oddities: Counter[str]) -> Floats:
        """Cells whose meaning had to be assumed are counted in `oddities`."""
        values: Sequence[Value]
        if isinstance(self.encoder, Named):
            values = self._objects(file, frame, oddities)
        else:
            columns = [file.numbers(frame, name) for name in self.columns]
            constant = [np.ones(len(frame))] * (self._constant and not self.encoder)
            matrix = np.ascontiguousarray(np.array(constant + columns).reshape(-1, len(frame)).T)
            for row, column in np.argwhere(~np.isfinite(matrix))[:1].tolist():
                cause = "is missing or not finite; a feature schema in --config can allow missing values"
                raise file.refusal(frame, row, f"{self.columns[column - len(constant)]} {cause}")
            if self.encoder is None:
                return matrix
            values = matrix.tolist()
        vectors, refused = self.encoder.encode(values)
        for row, cause in sorted(refused.items())[:1]:
            raise file.refusal(frame, row, cause)
        return vectors

    def originals(self, file: TableFile, frame: pl.DataFrame) -> list[dict[str, Any]]:
        """Each row as an event's object, in which a dotted name is a nested field."""
        rows: list[dict[str, Any]] = [{} for _ in range(len(frame))]
        for name, values in self._typed(file, frame).items():
            is_nested = not any(name.startswith(f"{other}.") for other in self.columns)
            *groups, last = name.split(".") if is_nested else [name]
            for row, value in zip(rows, values, strict=True):
                if value is not None:
                    reduce(lambda inner, group: inner.setdefault(group, {}), groups, row)[last] = value
        return rows

    def _typed(self, file: TableFile, frame: pl.DataFrame) -> dict[str, list[Any]]:
        columns = dict(self._values(file, frame, Counter()))
        for name in self._booleans:
            columns[name] = [None if value is None else bool(value) for value in columns[name]]
        return columns

    def _proposed(self, files: Sequence[TableFile]) -> Schema:
        survey, with_lists = Survey(), set()
        for file in files:
            for frame in file.frames((), self.columns):
                columns = self._typed(file, frame)
                with_lists |= {
                    name for name in set(columns) - self._numeric if any(map(_has_items, columns[name]))
                }
                survey.add_columns(columns, len(frame))
        schema = survey.schema()
        for name in sorted(with_lists - set(schema))[:1]:
            raise InputError(
                f"{files[0].path}: column {name!r} holds neither single numbers nor labels. "
                "Give each number a column of its own, or leave it out with --ignore"
            )
        return schema

    def _values(
        self, file: TableFile, frame: pl.DataFrame, oddities: Counter[str]
    ) -> Iterator[tuple[str, list[Any]]]:
        for name in self.columns:
            if name in self._numeric:
                numbers = file.numbers(frame, name)
                for row in np.flatnonzero(np.isinf(numbers))[:1].tolist():
                    raise file.refusal(frame, row, f"{name} is not finite")
                yield name, pl.Series(name, numbers, nan_to_null=True).to_list()
            else:
                yield name, labels(file, frame, name, self._stated.get(name), oddities)

    def _objects(self, file: TableFile, frame: pl.DataFrame, oddities: Counter[str]) -> list[dict[str, Any]]:
        columns = [values for _, values in self._values(file, frame, oddities)]
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*columns, strict=True)]


def other_columns(files: Sequence[TableFile], taken: Sequence[str]) -> list[str]:
    """All but those `taken`, and any index that a data frame left without a name."""
    keys = {tables.key(name) for name in (*taken, "", "Unnamed: 0", "__index_level_0__")}
    spellings: dict[str, str] = {}
    for file in files:
        for name in file.layout.columns:
            spellings.setdefault(tables.key(name), name)
    return [name for key, name in spellings.items() if key not in keys]


def _has_items(value: object) -> bool:
    return isinstance(value, list) and any(item is not None for item in value)
