"""The schema of named features: what each kind of field accepts, and the columns that it becomes."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import orjson
from msgspec import Meta, Struct

from banditstream.arrays import Floats
from banditstream.errors import SettingsError

_Finite = Annotated[float, Meta(ge=-1e300, le=1e300)]
_NONE = type(None)
_KINDS = {
    str: "text",
    list: "a list",
    dict: "an object",
    float: "a number",
    int: "a number",
    bool: "a boolean",
}
_MAX_LISTED = 20
_SENTINEL = 1e30  # larger numbers stand for something else, as the largest float does for "none"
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
            values = [None if _is_blank(value) else value for value in values]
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
            values = ["?" if isinstance(v, list | dict) else None if _is_blank(v) else v for v in values]
        out[:, 0] = np.array(list(map(_BOOLEANS.get, values)), np.float64)
        return dict.fromkeys(np.flatnonzero(np.isnan(out[:, 0])).tolist(), "must be true or false")


class _Labels(_Field, frozen=True):
    """A field whose value is one label or a list of them, each of which sets one column to 1."""

    def _columns(self, labels: list[str]) -> list[int]:
        """The column of each label, or -1."""
        raise NotImplementedError

    def fill(self, values: list[Any], out: Floats) -> dict[int, str]:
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
    buckets: Annotated[int, Meta(ge=2, le=1023)] = 16

    @property
    def width(self) -> int:
        return self.buckets

    def _columns(self, labels: list[str]) -> list[int]:
        # Stored models depend on this hash. The odd factor mixes CRC32, which is linear, before the cut.
        return [(zlib.crc32(text.encode()) * 0x9E3779B1 & 0xFFFFFFFF) * self.buckets >> 32 for text in labels]


Field = Number | Boolean | Category | Hashed


def label(value: object) -> str:
    """A category as text: 7, 7.0 and "7" are one label."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def parse_schema(table: Mapping[str, Any], section: str) -> dict[str, Field]:
    """The fields of a settings table such as `features.context`, sorted by name. Raises `SettingsError`."""
    fields = {}
    for name, entry in sorted(table.items()):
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
    return fields


def propose(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A settings table that fits these objects. Fields that no kind suits are left out."""
    names = sorted({name for sample in samples for name in sample})
    entries = {name: _propose_field([sample.get(name) for sample in samples]) for name in names}
    return {name: entry for name, entry in entries.items() if entry}


def to_toml(table: Mapping[str, Any], section: str) -> str:
    """A table from `propose` as the text of `[section]`."""
    return "".join([f"[{section}]\n", *(f"{_toml_key(k)} = {_toml(v)}\n" for k, v in table.items())])


def _propose_field(values: list[Any]) -> Any:
    present = [value for value in values if value is not None and not _is_blank(value)]
    numbers = [value for value in present if type(value) in (int, float)]
    # Among many different numbers, a few other values are faults, and must not make labels of them all.
    if len(numbers) == len(present) or (
        len(numbers) > 0.9 * len(present) and len(set(numbers)) > _MAX_LISTED
    ):
        sane = [number for number in numbers if abs(number) < _SENTINEL]
        return sane and _propose_number(np.array(sane, np.float64), len(present) < len(values))
    if all(type(value) is bool for value in present):
        return "boolean"
    items = [item for value in present if type(value) is list for item in value if item is not None]
    singles = [value for value in present if type(value) is not list]
    if any(isinstance(item, list | dict) for item in items + singles):
        return None
    if any(type(item) is float and not item.is_integer() for item in items):
        return None  # a vector, such as an embedding
    distinct = set(map(label, items + singles))
    return "hashed" if len(distinct) > _MAX_LISTED else sorted(distinct)


def _propose_number(numbers: Floats, sometimes_missing: bool) -> dict[str, Any]:
    entry: dict[str, Any] = {"type": "number"}
    if numbers.min() >= 0 and numbers.max() > 20 * max(1, np.median(numbers)):
        entry["log"] = True
        numbers = np.log1p(numbers)
    varies = numbers.std() > 1e-14 * np.abs(numbers).max()  # by more than rounding
    scale = float(f"{numbers.std():.3g}") if varies else 1.0
    center = round(float(numbers.mean() if varies else numbers[0]), 2 - int(np.floor(np.log10(scale))))
    return entry | {"center": center, "scale": scale} | ({} if sometimes_missing else {"missing": "center"})


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()


def _toml_key(name: str) -> str:
    return name if name.isascii() and name.replace("-", "_").isidentifier() else _toml(name)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return orjson.dumps(value).decode().replace("\x7f", "\\u007f")


def _wrong_types(values: list[Any], allowed: set[type], wanted: str) -> dict[int, str]:
    return {
        row: f"is {kind_of(value)}, not {wanted}"
        for row, value in enumerate(values)
        if type(value) not in allowed
    }


def kind_of(value: object) -> str:
    """A JSON value's type, in words."""
    return _KINDS.get(type(value), "null")
