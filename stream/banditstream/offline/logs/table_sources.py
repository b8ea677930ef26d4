"""Where a table's rows come from, other than one file: a folder of parts, or a data frame."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import orjson
import polars as pl

from banditstream import frames, tables
from banditstream.errors import InputError


def partition_values(part: Path, folder: Path) -> dict[str, str | None]:
    """The columns that Spark, Hive and pandas keep in the names of folders, such as `arm=shoes`."""
    pairs = (re.fullmatch("([^=]+)=(.*)", name) for name in part.parent.relative_to(folder).parts)
    return {
        unquote(pair[1]): None if pair[2] == "__HIVE_DEFAULT_PARTITION__" else unquote(pair[2])
        for pair in pairs
        if pair
    }


def polars_frame(frame: Any, expected: Collection[str]) -> pl.DataFrame:
    """A pandas index counts only where it is named as one of the `expected` columns, such as `user`."""
    if isinstance(frame, pl.LazyFrame | pl.DataFrame):
        return frame.lazy().collect()
    names = frames.names(frame)
    columns = [_series(name, frame[label]) for name, label in zip(names, frame.columns, strict=True)]
    wanted = set(map(tables.key, expected)) - set(map(tables.key, names))
    for level in getattr(getattr(frame, "index", None), "names", ()):
        if isinstance(level, str) and tables.key(level) in wanted:
            columns.append(_series(level, frame.index.get_level_values(level).to_series()))
    return pl.DataFrame(columns)


def _series(name: str, column: Any) -> pl.Series:
    """Polars' own conversion would need PyArrow."""
    values = column.to_numpy()
    if values.dtype.kind in "biuf":
        return pl.Series(name, values, nan_to_null=True)
    cells = [
        list(cell) if isinstance(cell, tuple | set | frozenset) else cell for cell in frames.cells(column)
    ]
    try:
        if any(isinstance(cell, dict) for cell in cells):  # rows may differ in their keys
            return pl.Series(name, [None if cell is None else _json(cell) for cell in cells], pl.String)
        series = pl.Series(name, cells, strict=False)
    except (TypeError, ValueError, OverflowError, pl.exceptions.PolarsError) as error:
        raise InputError(f"column {name!r} of the data frame cannot be read: {error}") from None
    if series.dtype == pl.Object or series.null_count() > cells.count(None):
        return pl.Series(name, [None if cell is None else str(cell) for cell in cells], pl.String)
    return series


def _json(value: object) -> str:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS).decode()
