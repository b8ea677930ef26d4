"""A table's cells as the labels, or lists of labels, that events with the same data would hold."""

import ast
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import msgspec
import polars as pl

from banditstream.features.schema import Category, Field
from banditstream.features.values import label
from banditstream.offline.logs.table_file import TableFile
from banditstream.offline.logs.table_lists import listed

_FRACTION = re.compile(r"-?(0|[1-9]\d*)[.,]\d+")
_HALF_OPEN = r"^(\([-\w.+]+, ?[-\w.+]+]|\[[-\w.+]+, ?[-\w.+]+\))$"
_QUOTED_LIST = re.compile(r"""\[\s*['"].*]""", re.DOTALL)


def labels(
    file: TableFile, frame: pl.DataFrame, name: str, field: Field | None, oddities: Counter[str]
) -> list[Any]:
    """One JSON value for each row. `field` is None while a schema is still to be proposed.

    Parquet has types, so its 1.0 and "1.0" stay apart. CSV has none: see `_untyped`.
    """
    if file.has_types:
        column = _typed(file, frame[name])
        if column.dtype != pl.String:
            return column.to_list()
    else:
        column = frame[name].str.strip_chars().replace("", None)
    known = set(map(label, field.values)) if isinstance(field, Category) else set()
    binned = column.str.contains(_HALF_OPEN).any()  # so [10, 20] is a bin too, and not a list
    values: dict[str | None, Any] = {None: None}
    for cell, count in column.drop_nulls().alias("cell").value_counts().iter_rows():
        if cell in known or (binned and cell.startswith("[")):
            value = cell
        elif cell.startswith("[") or (cell.startswith("{") and not field):
            value = _nested(cell)
        else:
            value = cell if file.has_types else _untyped(file, cell, known)
            if field and not known and value != cell:
                what = "such as 1.0 or True, hashed as numbers or booleans and not as text"
                oddities[f"cells of {name!r} {what}"] += count
        values[cell] = value
    return list(map(values.__getitem__, column.to_list()))


def _typed(file: TableFile, column: pl.Series) -> pl.Series:
    """As text, but for fractions. They pass through text too, so that a 32-bit 0.1 stays 0.1."""

    def cells(values: pl.Expr, dtype: Any) -> pl.Expr:
        if dtype.is_nested() or dtype in (pl.Binary, pl.Duration):
            raise file.wrong_type(column)
        text = values.cast(pl.String)
        return text.cast(pl.Float64).fill_nan(None) if dtype.is_float() or dtype.is_decimal() else text

    if isinstance(column.dtype, pl.Struct):
        return column.struct.json_encode().replace("null", None)
    if isinstance(column.dtype, pl.List | pl.Array):
        return column.cast(pl.List(column.dtype.inner)).list.eval(cells(pl.element(), column.dtype.inner))
    return column.to_frame().select(cells(pl.first(), column.dtype)).to_series()


def _nested(cell: str) -> Any:
    """A list or an object as JSON, Python or NumPy writes it. Other text in brackets is a label."""
    try:
        return msgspec.json.decode(cell)
    except msgspec.DecodeError, RecursionError:
        if cell.startswith("{'"):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                if isinstance(value := ast.literal_eval(cell), dict):
                    return msgspec.json.decode(msgspec.json.encode(value))
        return listed(cell, ("None", "nan")) if _QUOTED_LIST.fullmatch(cell) else cell


def _untyped(file: TableFile, cell: str, known: Collection[str]) -> str:
    """True and 1.0 are how programs save a boolean and a whole number. No program saves 1.1 as 1.10."""
    if cell.lower() in ("true", "false"):
        return cell.lower()
    if _FRACTION.fullmatch(cell) and (number := file.layout.number(cell)) is not None:
        meant = label(number)
        if number.is_integer() or "," in cell or meant in known:
            return meant
    return cell
