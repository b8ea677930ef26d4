"""Take a schema's fields out of nested objects, one list of values for each, and notice what is left."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from banditstream.features.drops import ABSENT, UNNAMED, Drops
from banditstream.features.values import FieldPath, dotted, is_blank

_Objects = Sequence[dict[str, Any]]
_NOTHING: dict[str, Any] = {}


class Picker:
    """`paths` leads from each field's name to its place. A nested field may also come as one key, "a.b",
    as it does in a table. A field counts as absent once `patience` objects have gone by without it.
    """

    def __init__(self, paths: Mapping[str, FieldPath], drops: Drops, patience: int) -> None:
        self._paths, self._drops, self._patience = paths, drops, patience
        self._known: dict[FieldPath, set[str]] = defaultdict(set, {(): set(paths)})  # parents come first
        for path in paths.values():
            for depth, key in enumerate(path):
                self._known[path[:depth]].add(key)
        self.restart()

    def restart(self) -> None:
        self.absent = list(self._paths)
        self._rows = 0
        self._drops.clear()

    def columns(self, objects: _Objects) -> dict[str, list[Any]]:
        """Each field's values, with None where an object lacks it."""
        levels: dict[FieldPath, _Objects] = {}
        keys = {}
        for group, known in self._known.items():
            levels[group] = self._within(levels[group[:-1]], group) if group else objects
            keys[group] = set().union(*levels[group])
            if unnamed := keys[group] - known:
                self._count_unnamed(levels[group], group, unnamed)
        columns = {}
        for name, path in self._paths.items():
            column = list(map(dict.get, levels[path[:-1]], repeat(path[-1])))
            if len(path) > 1 and name in keys[()]:
                column = [each.get(name) if v is None else v for v, each in zip(column, objects, strict=True)]
            columns[name] = column
        if self.absent:
            self._count_absent(columns, len(objects))
        return columns

    def _within(self, parents: _Objects, group: FieldPath) -> _Objects:
        values: list[Any] = list(map(dict.get, parents, repeat(group[-1])))
        if set(map(type, values)) <= {dict}:
            return values
        if others := sum(not (v is None or isinstance(v, dict) or is_blank(v)) for v in values):
            self._drops.add(UNNAMED, dotted(group), others)
        return [value if isinstance(value, dict) else _NOTHING for value in values]

    def _count_unnamed(self, objects: _Objects, group: FieldPath, unnamed: set[str]) -> None:
        for key, count in Counter(filter(unnamed.__contains__, chain.from_iterable(objects))).items():
            self._drops.add(UNNAMED, dotted((*group, key)), count)

    def _count_absent(self, columns: Mapping[str, list[Any]], rows: int) -> None:
        self.absent = [name for name in self.absent if columns[name].count(None) == rows]
        before, self._rows = self._rows, self._rows + rows
        if self._rows >= self._patience:
            for name in self.absent:
                self._drops.add(ABSENT, name, rows if before >= self._patience else self._rows)
