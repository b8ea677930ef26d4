"""Compiles the `where` and `fields` of a mapping. What a rule may be follows from its native field's type."""

import difflib
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Raw, inspect

from banditstream.errors import SettingsError
from banditstream.formats.events import EARLIEST_MS, Time
from banditstream.formats.mapping.paths import (
    NULL,
    UNREADABLE,
    Batch,
    Column,
    Path,
    decoded,
    encloses,
    parse_path,
    scope_of,
)

Rule = Callable[[Batch, Path], Column]  # gives a value for each item of a scope
Types = Mapping[str, inspect.Type]

_EMPTY = Raw(b'""')
_ABSENT: tuple[object, ...] = (NULL, _EMPTY, Raw(b"[]"), [])
_NUMBERS = {inspect.IntType, inspect.FloatType}
_SCALARS = {*_NUMBERS, inspect.StrType, inspect.BoolType}
_TIME, _ANY = inspect.type_info(Time | None), inspect.AnyType()
_EARLIEST_S = EARLIEST_MS // 1000
_zoned = msgspec.json.Decoder(Annotated[datetime, Meta(tz=True)]).decode
_milliseconds = msgspec.json.Decoder(Annotated[int, Meta(ge=EARLIEST_MS, lt=1000 * EARLIEST_MS)]).decode


def field_types(kind: inspect.Type) -> dict[str, inspect.Type]:
    """Those of the struct that a value, or each of its items, may be. Empty if any names will do."""
    for option in _options(kind):
        if isinstance(option, inspect.StructType):
            return {field.name: field.type for field in option.fields}
        if isinstance(option, inspect.ListType) and (fields := field_types(option.item_type)):
            return fields
    return {}


def _options(kind: inspect.Type) -> list[inspect.Type]:
    every = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    return [each for each in every if not isinstance(each, inspect.NoneType)]


def _forms(kind: inspect.Type) -> set[type]:
    return set(map(type, _options(kind)))


def flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted `a.b` as nested tables."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


@contextmanager
def naming(setting: str) -> Iterator[None]:
    try:
        yield
    except SettingsError as error:
        text = str(error)
        raise SettingsError(text if text.startswith("setting ") else f"setting {setting}: {text}") from None


class Compiler:
    """Makes rules, and notes in `paths` all that they read. Raises `SettingsError`."""

    def __init__(self) -> None:
        self.paths: list[Path] = []

    def test(self, table: Mapping[str, Any]) -> Rule:
        """Whether each path has its value, or one of its values."""
        wanted = []
        for text, value in flattened(table):
            values = tuple(value) if isinstance(value, list) else (value,)
            if not values or not all(isinstance(each, str | int | float) for each in values):
                raise SettingsError(f"{text} needs a string, a number, true or false, or a list of them")
            if scope_of(path := self._path(text)):
                raise SettingsError(f"{text} has many values: pick one, as in a[0] or a[key=value]")
            wanted.append((path, values))

        def run(batch: Batch, scope: Path) -> Column:
            each = [
                list(map(values.__contains__, decoded(batch.raw(path, scope)))) for path, values in wanted
            ]
            return each[0] if len(each) == 1 else list(map(all, zip(*each, strict=True)))

        return run

    def table(self, fields: Mapping[str, Any], types: Types, setting: str) -> tuple[Rule, Path]:
        """A rule for objects, and the list for whose items their single values would repeat them."""
        rules, scope = [], Path()
        for name, spec in fields.items():
            with naming(f"{setting}.{name}"):
                if types and name not in types:
                    guess = difflib.get_close_matches(name, list(types), n=1, cutoff=0)[0]
                    raise SettingsError(f"there is no such field; did you mean {guess}?")
                first, kind = len(self.paths), types.get(name, _ANY)
                rules.append(self._rule(spec, kind, f"{setting}.{name}"))
                for own in map(scope_of, self.paths[first:] if _forms(kind) <= _SCALARS else ()):
                    if not (encloses(own, scope) or encloses(scope, own)):
                        raise SettingsError("it goes through another list than the fields before it")
                    scope = max(own, scope, key=len)
        names = {f"f{at}": name for at, name in enumerate(fields)}
        attributes: list[Any] = [(attribute, Any, NULL) for attribute in names]
        made = msgspec.defstruct("Native", attributes, rename=names, omit_defaults=True, gc=False)
        return lambda batch, within: list(
            map(made, *(rule(batch, within) for rule in rules), strict=True)
        ), scope

    def _rule(self, spec: Any, kind: inspect.Type, setting: str) -> Rule:
        forms = _forms(kind)
        if spec in ([], {}):
            raise SettingsError("it is empty")
        if not isinstance(spec, Mapping):
            choices = [self._value(each, forms) for each in (spec if isinstance(spec, list) else [spec])]
            rule = choices[0] if len(choices) == 1 else _first_present(choices)
            if kind == _TIME:
                return lambda batch, scope: _times(rule(batch, scope))
            return _without_blanks(rule) if forms <= _SCALARS else rule
        if forms == {inspect.BoolType}:
            return self.test(spec)
        if forms <= _SCALARS or (forms == {inspect.ListType} and not field_types(kind)):
            raise SettingsError("it takes a path or a list of paths, and not a table")
        rule, items = self.table(spec, field_types(kind), setting)
        if forms != {inspect.ListType}:
            return rule
        if not items:
            raise SettingsError('it is a list, so its id needs a path through one, as in "products[].sku"')
        return lambda batch, scope: batch.moved(rule(batch, items), items, scope)

    def _value(self, spec: Any, forms: set[type]) -> Rule:
        if not isinstance(spec, str | int | float):
            raise SettingsError("a list of choices may hold only paths and constants")
        if not isinstance(spec, str) or spec.startswith("="):
            constant = Raw(msgspec.json.encode(spec[1:] if isinstance(spec, str) else spec))
            return lambda batch, scope: [constant] * batch.size(scope)
        if forms <= _NUMBERS:
            return self._product(spec)
        path = self._path(spec)
        return lambda batch, scope: batch.raw(path, scope)

    def _product(self, text: str) -> Rule:
        """Numbers, which may be in quotes, and may be multiplied: "price * quantity * 0.01"."""
        paths, factors = [], []
        for part in text.split(" * "):
            try:
                factors.append(float(part))
            except ValueError:
                paths.append(self._path(part.strip()))

        def multiplied(*values: Any) -> Any:
            """What is not a number is passed on, to be refused with its cause."""
            for value in values:
                if value is None or isinstance(value, Raw):
                    return NULL if value is None else value
            return math.prod((*values, *factors))

        def run(batch: Batch, scope: Path) -> Column:
            columns = [decoded(batch.raw(path, scope), int | float | None) for path in paths]
            return (
                list(map(multiplied, *columns, strict=True))
                if columns
                else [multiplied()] * batch.size(scope)
            )

        return run

    def _path(self, text: str) -> Path:
        self.paths.append(parse_path(text))
        return self.paths[-1]


def _first_present(choices: list[Rule]) -> Rule:
    def run(batch: Batch, scope: Path) -> Column:
        column = choices[0](batch, scope)
        for choice in choices[1:]:
            pairs = zip(column, choice(batch, scope), strict=True)
            column = [value if value not in _ABSENT or other is NULL else other for value, other in pairs]
        return column

    return run


def _without_blanks(rule: Rule) -> Rule:
    """Protobuf has an empty string for one that is missing, and so have many trackers."""

    def run(batch: Batch, scope: Path) -> Column:
        column = rule(batch, scope)
        return [NULL if value == _EMPTY else value for value in column] if _EMPTY in column else column

    return run


def _times(column: Column) -> Column:
    """As `_epoch_ms`, but quicker where all are RFC 3339 or all are milliseconds."""
    with suppress(*UNREADABLE):
        seconds = np.fromiter(map(datetime.timestamp, map(_zoned, column)), np.float64, len(column))
        return list(np.rint(1000 * seconds).astype(np.int64).tolist())
    with suppress(*UNREADABLE):
        return list(map(_milliseconds, column))
    return list(map(_epoch_ms, decoded(column)))


def _epoch_ms(value: Any) -> Any:
    """From ISO 8601, or from seconds down to nanoseconds, which no two dates since 1973 confuse.

    Anything else is passed on, to be refused with its cause.
    """
    if type(value) is str:
        if value[4:5] == "-":
            try:
                moment = datetime.fromisoformat(value.removesuffix(" UTC"))
            except ValueError:
                return value
            return round((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp() * 1000)
        with suppress(ValueError):
            value = float(value) if value[:1].isdecimal() else value
    if type(value) in (int, float):
        for per_s in (1000, 1, 10**6, 10**9):
            if _EARLIEST_S * per_s <= value < EARLIEST_MS * per_s:
                return round(value * 1000 / per_s)
    return value or NULL
