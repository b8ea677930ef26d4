"""Fit a schema to any number of objects, in memory that does not grow with them."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from banditstream.arrays import Floats
from banditstream.features.values import FieldPath, dotted, is_blank, label
from banditstream.formats.events import MAX_DEPTH

MAX_COLUMNS = 1024
BUCKETS = 16

_MAX_LISTED = 20
_MAX_FIELDS = 20_000  # past twice as many, the rarest are forgotten
_MEDIAN_OF = 4096  # so many numbers from the start stand for the rest
_SENTINEL = 1e30  # larger numbers stand for something else, as the largest float does for "none"


class _Moments:
    def __init__(self) -> None:
        self.count, self.mean, self._squares = 0, 0.0, 0.0

    def add(self, numbers: Floats) -> None:
        mean, share = float(numbers.mean()), len(numbers) / (self.count + len(numbers))
        self._squares += float(((numbers - mean) ** 2).sum()) + (mean - self.mean) ** 2 * self.count * share
        self.mean += (mean - self.mean) * share
        self.count += len(numbers)

    @property
    def deviation(self) -> float:
        return float(np.sqrt(self._squares / self.count))


class _Seen:
    """What one field has held."""

    def __init__(self) -> None:
        self.present = self._numbers = self._booleans = 0
        self._no_labels = False  # it held objects, or lists of them, of lists or of fractions
        self._labels: set[str] = set()
        self._different_numbers: set[float] = set()
        self._plain, self._logs = _Moments(), _Moments()
        self._least, self._most = np.inf, -np.inf
        self._first = np.zeros(0)

    def add(self, values: list[Any]) -> None:
        """None of `values` is null or blank."""
        numbers = [value for value in values if type(value) in (int, float)]
        self.present += len(values)
        self._numbers += len(numbers)
        self._add_numbers(numbers)
        if len(numbers) < len(values):
            self._booleans += sum(type(value) is bool for value in values)
            items = [item for value in values if type(value) is list for item in value if item is not None]
            self._no_labels |= dict in map(type, values) or any(
                isinstance(item, list | dict) or (type(item) is float and not item.is_integer())
                for item in items
            )
            values = [value for value in values if type(value) is not list] + items
        for value in set(values) if set(map(type, values)) in ({str}, {int}, {float}) else values:
            if self._no_labels or len(self._labels) > _MAX_LISTED:
                break
            self._labels.add(label(value))

    def _add_numbers(self, numbers: list[float]) -> None:
        if len(self._different_numbers) <= _MAX_LISTED:
            self._different_numbers.update(list(set(numbers))[: _MAX_LISTED + 1])
        sane = np.array([number for number in numbers if abs(number) < _SENTINEL], np.float64)
        if len(sane):
            self._plain.add(sane)
            self._logs.add(np.log1p(np.abs(sane)))
            self._least, self._most = min(self._least, sane.min()), max(self._most, sane.max())
            self._first = np.append(self._first, sane[: _MEDIAN_OF - len(self._first)])

    def entry(self, rows: int, absent_is_zero: bool) -> tuple[Any, int]:
        """The field's entry in a settings table, or None if no kind suits it, and its columns."""
        # Among many different numbers, a few other values are faults, and must not make labels of them all.
        if self._numbers == self.present or (
            self._numbers > 0.9 * self.present and len(self._different_numbers) > _MAX_LISTED
        ):
            if not self._plain.count:
                return None, 0
            gaps = self.present < rows
            entry = self._number(uncentred=gaps and absent_is_zero)
            return (entry, 2) if gaps and not absent_is_zero else (entry | {"missing": "center"}, 1)
        if self._booleans == self.present:
            return "boolean", 1
        if self._no_labels or not self._labels:
            return None, 0
        if len(self._labels) > _MAX_LISTED:
            return "hashed", BUCKETS
        return sorted(self._labels), len(self._labels)

    def _number(self, uncentred: bool) -> dict[str, Any]:
        entry: dict[str, Any] = {"type": "number"}
        moments, least, largest = self._plain, self._least, max(-self._least, self._most)
        if least >= 0 and largest > 20 * max(1, np.median(self._first)):
            entry["log"] = True
            moments, least, largest = self._logs, np.log1p(least), np.log1p(largest)
        if uncentred:
            size = float(f"{np.hypot(moments.mean, moments.deviation):.3g}")
            return entry | {"center": 0.0, "scale": size or 1.0}
        varies = moments.deviation > 1e-14 * largest  # by more than rounding
        scale = float(f"{moments.deviation:.3g}") if varies else 1.0
        center = round(float(moments.mean if varies else least), 2 - int(np.floor(np.log10(scale))))
        return entry | {"center": center, "scale": scale}


class Survey:
    """Give it every object with `add`, in runs of any length, and then take its `schema`.

    With `absent_is_zero`, as in a sparse format, a number that is left out is 0 and not unknown.
    """

    def __init__(self, absent_is_zero: bool = False) -> None:
        self._absent_is_zero = absent_is_zero
        self._rows = 0
        self._seen: dict[FieldPath, _Seen] = defaultdict(_Seen)

    def add(self, objects: Iterable[Mapping[str, Any]]) -> None:
        objects = list(objects)
        self._rows += len(objects)
        self._add(_columns(objects), ())

    def add_columns(self, columns: Mapping[str, list[Any]], rows: int) -> None:
        """As `add`, for objects whose values are already apart by key."""
        self._rows += rows
        self._add(columns, ())

    def _add(self, columns: Mapping[str, list[Any]], parent: FieldPath) -> None:
        for key, values in columns.items():
            kinds = set(map(type, values))
            if dict in kinds and len(parent) < MAX_DEPTH:
                self._add(_columns(value for value in values if type(value) is dict), (*parent, key))
            if not kinds <= {int, float, bool}:
                values = [v for v in values if v is not None and not is_blank(v)]
            if values:
                self._seen[*parent, key].add(values)
            if len(self._seen) > 2 * _MAX_FIELDS:
                for path in self._commonest()[_MAX_FIELDS:]:
                    del self._seen[path]

    def _commonest(self) -> list[FieldPath]:
        return sorted(self._seen, key=lambda path: (-self._seen[path].present, path))

    def schema(
        self, max_columns: int = MAX_COLUMNS, only: Container[FieldPath] | None = None
    ) -> dict[str, Any]:
        """A settings table. The commonest fields come in first, for as long as they fit beside a constant.

        With `only`, it has no other fields than those.
        """
        entries: dict[FieldPath, Any] = {}
        taken: set[str] = set()
        groups: set[FieldPath] = set()
        room = max_columns - 1
        for path in self._commonest():
            entry, width = self._seen[path].entry(self._rows, self._absent_is_zero)
            parents = [path[:depth] for depth in range(1, len(path))]
            # A name is a field or a group of them, so where the data has both, the commoner stands.
            clashes = path in groups or dotted(path) in taken or any(each in entries for each in parents)
            if entry and width <= room and not clashes and (only is None or path in only):
                entries[path], room = entry, room - width
                taken.add(dotted(path))
                groups.update(parents)
        table: dict[str, Any] = {}
        for path, entry in sorted(entries.items()):
            group = table
            for key in path[:-1]:
                group = group.setdefault(key, {})
            # Text under the key `type` would make a field of its group.
            ambiguous = len(path) > 1 and path[-1] == "type" and isinstance(entry, str)
            group[path[-1]] = {"type": entry} if ambiguous else entry
        return table


def usual_form(runs: Iterable[Sequence[Any]], max_columns: int = MAX_COLUMNS) -> int | dict[str, Any] | None:
    """The length of these values if they are lists, a schema for all of them if objects, and None if empty.

    The commonest form in the first run that has any is the rule, so that one faulty value does not set it.
    """
    survey, has_objects = Survey(), False
    for run in runs:
        if not has_objects:
            forms = Counter(len(value) if isinstance(value, list) else 0 for value in run if value)
            for length, _ in forms.most_common(1):
                if length:
                    return length
                has_objects = True
        survey.add(value if isinstance(value, dict) else {} for value in run)
    return survey.schema(max_columns) if has_objects else None


def _columns(objects: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    columns = defaultdict(list)
    for each in objects:
        for key, value in each.items():
            columns[key].append(value)
    return columns
