"""Paths into JSON events, and their values for a whole batch at a time.

Each level is decoded into a struct that has only the keys which some path wants, with their values left as
raw JSON. So nothing is parsed that is not used, and what is passed on is copied and not rebuilt.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import accumulate, chain, pairwise, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from banditstream.errors import SettingsError

NULL = Raw(b"null")
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class Having(NamedTuple):
    """The first item of a list whose `key` is `value` or, if that ends in `*`, starts with the rest."""

    key: str
    value: str


EACH = None
Step = str | int | Having | None
Path = tuple[Step, ...]
Column = list[Any]

_STEP = re.compile(r'(?:^|\.)(?:"([^"]+)"|([^.\[\]"]+))|\[(-?\d+)?\]|\[([^=\]]+)=([^\]]*)\]')


def parse_path(text: str) -> Path:
    """`a.b`, `a."b.c"`, `a[0]`, `a[]` for each item, or `a[key=value]`. Raises `SettingsError`."""
    steps: list[Step] = []
    at = 0
    while (found := _STEP.match(text, at)) and (at or text[0] not in ".["):
        quoted, bare, index, key, value = found.groups()
        steps.append(quoted or bare or (Having(key, value) if key else int(index) if index else EACH))
        at = found.end()
    if not steps or at < len(text):
        raise SettingsError(f'{text!r} is not a path such as "a.b", "a[0].b", "a[].b" or "a[key=value].b"')
    return tuple(steps)


def scope_of(path: Path) -> Path:
    """The path up to its last `[]`. It has a value for each item of that list, or else for each event."""
    return path[: max((at + 1 for at, step in enumerate(path) if step is EACH), default=0)]


def encloses(outer: Path, inner: Path) -> bool:
    return inner[: len(outer)] == outer


class Shape:
    """The structs that decode these paths."""

    def __init__(self, paths: Iterable[Path]) -> None:
        keys: dict[Path, dict[str, str]] = {(): {}}
        for path in paths:
            for at, step in enumerate(path):
                if isinstance(step, str):
                    known = keys.setdefault(path[:at], {})
                    known.setdefault(step, f"f{len(known)}")
        self.attributes = keys
        self.structs = {path: _struct(names) for path, names in keys.items()}
        self.decode: Callable[[bytes], Any] = msgspec.json.Decoder(self.structs[()]).decode


def _struct(names: dict[str, str]) -> Any:
    fields = [(attribute, Raw, NULL) for attribute in names.values()]
    return msgspec.defstruct("Event", fields, rename={names[key]: key for key in names}, gc=False)


class Batch:
    """Events that `shape.decode` has read. What an event lacks, or has in another form, is `NULL`.

    The lists that `padded` goes through have one `NULL` item where they are missing or empty.
    """

    def __init__(self, shape: Shape, events: Column, padded: Path = ()) -> None:
        self._shape, self._padded = shape, padded
        self._objects: dict[Path, Column] = {(): events}
        self._lists: dict[Path, list[list[Raw] | None]] = {}
        self._columns: dict[Path, Column] = {}

    def size(self, scope: Path) -> int:
        return len(self._column(scope) if scope else self._objects[()])

    def raw(self, path: Path, scope: Path = ()) -> Column:
        """A value for each item of `scope`. A path through some other list gives a list."""
        return self.moved(self._column(path), scope_of(path), scope)

    def moved(self, column: Column, source: Path, target: Path) -> Column:
        """Values by the items of one scope, gathered or repeated so that they go by those of another."""
        if source == target:
            return column
        if not encloses(source, target):
            lists = self._items(source[:-1])
            bounds = pairwise(accumulate((len(items or ()) for items in lists), initial=0))
            column = [NULL if x is None else column[a:b] for x, (a, b) in zip(lists, bounds, strict=True)]
            return self.moved(column, scope_of(source[:-1]), target)
        counts = (len(items or ()) for items in self._items(target[:-1]))
        return list(
            chain.from_iterable(
                map(repeat, self.moved(column, source, scope_of(target[:-1])), counts, strict=True)
            )
        )

    def _column(self, path: Path) -> Column:
        if path not in self._columns:
            self._columns[path] = self._step(path[:-1], path[-1])
        return self._columns[path]

    def _step(self, parent: Path, step: Step) -> Column:
        if isinstance(step, str):
            if parent not in self._objects:
                kind = self._shape.structs[parent]
                empty = kind()
                self._objects[parent] = [each or empty for each in _opened(self._column(parent), kind)]
            return list(map(attrgetter(self._shape.attributes[parent][step]), self._objects[parent]))
        lists = self._items(parent)
        if step is None:
            return list(chain.from_iterable(filter(None, lists)))
        if isinstance(step, int):
            return [items[step] if items and -len(items) <= step < len(items) else NULL for items in lists]
        return [_first_having(items or [], step) for items in lists]

    def _items(self, path: Path) -> list[list[Raw] | None]:
        if path not in self._lists:
            lists = _opened(self._column(path), list[Raw])
            padded = encloses((*path, EACH), self._padded)
            self._lists[path] = [items or [NULL] for items in lists] if padded else lists
        return self._lists[path]


@cache
def _decoder(kind: Any, strict: bool = True) -> Callable[[Any], Any]:
    return msgspec.json.Decoder(kind, strict=strict).decode


def decoded(column: Column, kind: Any = Any, otherwise: Callable[[Raw], Any] = lambda raw: raw) -> Column:
    """Each raw value as a `kind`, or what `otherwise` makes of one that is not. Numbers may be in quotes."""
    decode = _decoder(kind, False)
    try:
        return list(map(decode, column))
    except UNREADABLE:
        values = []
    for raw in column:
        try:
            values.append(decode(raw))
        except UNREADABLE:
            values.append(otherwise(raw))
    return values


def _opened(column: Column, kind: Any) -> Column:
    """Objects or lists, or None. Trackers often put JSON in a string, so that is opened too."""

    def from_string(raw: Raw) -> Any:
        try:
            return _decoder(kind)(_decoder(str)(raw))
        except UNREADABLE:
            return None

    return decoded(column, kind | None, from_string)


def _first_having(items: Sequence[Raw], wanted: Having) -> Raw:
    prefix = wanted.value[:-1] if wanted.value.endswith("*") else None
    for item, fields in zip(items, _opened(list(items), dict[str, Raw]), strict=True):
        value = str(decoded([fields[wanted.key]])[0]) if fields and wanted.key in fields else None
        if value is not None and (value == wanted.value if prefix is None else value.startswith(prefix)):
            return item
    return NULL
