"""The schema of named features: what each kind of field accepts, and the columns that it becomes."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import orjson
from msgspec import Meta, Struct

from banditstream import frames
from banditstream.arrays import Floats
from banditstream.errors import SettingsError
from banditstream.features.survey import BUCKETS, Survey
from banditstream.features.values import FieldPath, dotted, is_blank, kind_of, label

_Finite = Annotated[float, Meta(ge=-1e300, le=1e300)]
_NONE = type(None)
_BOOLEANS = {True: 1.0, False: -1.0, None: 0.0}  # 1 and 0 are the same keys


class _Field(Struct, frozen=True, tag_field="type", forbid_unknown_fields=True):
    """`fill` writes one value a row into zeroed columns, and returns row -> what is wrong with the value."""


class Number(_Field, frozen=True, tag="number"):
    center: _Finite = 0.0
    scale: Annotated[float, Meta(gt=0, le=1e300)] = 1.0
    log: bool = False
    missing: Literal["flag", "center", "refuse"] = "flag"

    @property
    def width(self) -> int:
        return 2 if self.missing == "flag" else 1

    def fill(self, values: list[Any], out: Floats) -> dict[int, str]:
        causes = {}
        if not set(map(type, values)) <= {float, int, _NONE}:
            values = [None if is_blank(value) else value for value in values]
            causes = _wrong_types(values, {float, int, _NONE}, "a number")
            values = [0.0 if row in causes else value for row, value in enumerate(values)]
        try:
            numbers = np.array(values, np.float64)
        except OverflowError:  # JSON integers have no limit; the size check names them later
            numbers = np.array([value and max(-1e308, min(value, 1e308)) for value in values], np.float64)
        absent = [row for row in np.flatnonzero(np.isnan(numbers)).tolist() if values[row] is None]
        if self.log:
            numbers = np.sign(numbers) * np.log1p(np.abs(numbers))
        with np.errstate(over="ignore"):
            out[:, 0] = (numbers - self.center) / self.scale
        out[absent, 0] = 0
        out[absent, 1:] = 1
        return causes | dict.fromkeys(absent if self.missing == "refuse" else (), "is missing")


class Boolean(_Field, frozen=True, tag="boolean"):
    @property
    def width(self) -> int:
        return 1

    def fill(self, values: list[Any], out: Floats) -> dict[int, str]:
        if not set(map(type, values)).isdisjoint((list, dict, str)):
            values = ["?" if isinstance(v, list | dict) else None if is_blank(v) else v for v in values]
        out[:, 0] = np.array(list(map(_BOOLEANS.get, values)), np.float64)
        return dict.fromkeys(np.flatnonzero(np.isnan(out[:, 0])).tolist(), "must be true or false")


class _Labels(_Field, frozen=True):
    """A field whose value is one label or a list of them, each of which sets one column to 1."""

    def _columns(self, labels: list[str]) -> list[int]:
        """The column of each label, or -1."""
        raise NotImplementedError

    def fill(self, values: list[Any], out: Floats, unlisted: Counter[str] | None = None) -> dict[int, str]:
        """Labels that have no column are counted in `unlisted`."""
        rows, causes = np.arange(len(values)), {}
        if not set(map(type, values)) <= {str, int, _NONE}:
            pairs = [
                (r, v) for r, value in enumerate(values) for v in (value if type(value) is list else [value])
            ]
            causes = {
                r: "must be a label or a list of labels" for r, v in pairs if isinstance(v, list | dict)
            }
            rows = np.array([row for row, _ in pairs], np.int64)
            values = [None if row in causes or value is None else label(value) for row, value in pairs]
        distinct = list(set(values) - {None})
        column_of = dict(zip(distinct, self._columns(list(map(str, distinct))), strict=True)) | {None: -1}
        columns = np.fromiter(map(column_of.__getitem__, values), np.int64, len(values))
        known = columns >= 0
        if unlisted is not None and not known.all():
            strays = {each for each in distinct if column_of[each] < 0 and not is_blank(each)}
            unlisted.update(map(str, filter(strays.__contains__, values)) if strays else ())
        out[rows[known], columns[known]] = 1
        return causes


class Category(_Labels, frozen=True, tag="category"):
    values: Annotated[list[str | int | float | bool], Meta(min_length=1)]

    def __post_init__(self) -> None:
        self.values[:] = sorted({label(value) for value in self.values})

    @property
    def width(self) -> int:
        return len(self.values)

    def _columns(self, labels: list[str]) -> list[int]:
        column_of = {value: column for column, value in enumerate(self.values)}
        return [column_of.get(text, -1) for text in labels]


class Hashed(_Labels, frozen=True, tag="hashed"):
    buckets: Annotated[int, Meta(ge=2, le=1023)] = BUCKETS

    @property
    def width(self) -> int:
        return self.buckets

    def _columns(self, labels: list[str]) -> list[int]:
        # Stored models depend on this hash. The odd factor mixes CRC32, which is linear, before the cut.
        return [(zlib.crc32(text.encode()) * 0x9E3779B1 & 0xFFFFFFFF) * self.buckets >> 32 for text in labels]


Field = Number | Boolean | Category | Hashed


def is_group(entry: object) -> bool:
    """Whether an entry of a settings table holds nested fields, and is not one itself."""
    return isinstance(entry, Mapping) and bool(entry) and not isinstance(entry.get("type"), str)


def entries(table: Mapping[str, Any], parent: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Each field's entry in a settings table, with its path."""
    for key, entry in table.items():
        yield from entries(entry, (*parent, key)) if is_group(entry) else [((*parent, key), entry)]


def parse_schema(table: Mapping[str, Any], section: str) -> dict[str, Field]:
    """The fields of a settings table such as `features.context`, sorted by their dotted names.

    Raises `SettingsError`.
    """
    fields = {}
    for path, entry in entries(table):
        if (name := dotted(path)) in fields:
            raise SettingsError(f"setting {section}.{name} is given twice, with quotes and without")
        if isinstance(entry, str):
            entry = {"type": entry}
        elif isinstance(entry, list):
            entry = {"type": "category", "values": entry}
        try:
            fields[name] = msgspec.convert(entry, Field)
        except msgspec.ValidationError as error:
            raise SettingsError(
                f'setting {section}.{name}: {str(error).replace("`$.", "`")}. Write "number", "boolean", '
                '"hashed", a list of categories, or a table such as {type = "hashed", buckets = 32}'
            ) from None
    return dict(sorted(fields.items()))


def propose(samples: Iterable[Mapping[str, Any]] | Any) -> dict[str, Any]:
    """A settings table that fits these objects, or a data frame's rows. Fields that no kind suits are
    left out."""
    survey = Survey()
    survey.add(frames.records(samples) if frames.is_frame(samples) else samples)
    return survey.schema()


def to_toml(table: Mapping[str, Any], section: str) -> str:
    """A table from `propose` as the text of `[section]`."""
    lines = (f"{'.'.join(map(_toml_key, path))} = {_toml(entry)}\n" for path, entry in entries(table))
    return "".join([f"[{section}]\n", *lines])


def _toml_key(name: str) -> str:
    return name if name.isascii() and name.replace("-", "_").isidentifier() else _toml(name)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_toml_key(key)} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return orjson.dumps(value).decode().replace("\x7f", "\\u007f")


def _wrong_types(values: list[Any], allowed: set[type], wanted: str) -> dict[int, str]:
    return {
        row: f"is {kind_of(value)}, not {wanted}"
        for row, value in enumerate(values)
        if type(value) not in allowed
    }
