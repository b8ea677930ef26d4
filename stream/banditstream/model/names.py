"""Features that come with names go by name: frames, pandas rows, dicts and named tuples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from banditstream import frames
from banditstream.arrays import Floats, Ints
from banditstream.errors import InputError, SettingsError
from banditstream.model import checks

Names = tuple[str, ...] | None  # None until a model learns from named features


def rows(what: str, values: Any, width: int, known: Names) -> tuple[Floats, Names]:
    """Checked rows in the order of the `known` names, and the names that a model which learns them has."""
    if type(values) is np.ndarray:
        names = known
    elif frames.is_frame(values):
        given = frames.names(values)
        names = _order(what, given, known) if known is None or _are_names(values.columns, known) else None
        values = frames.numbers(values, names or given)
    elif isinstance(values, list | tuple) and len(values) and _by_name(values[0], known) is not None:
        names, listed = known, []
        for at, row in enumerate(values):
            cells, names = _arranged(f"{what}[{at}]", row, names)
            listed.append(cells)
        values = listed
    else:
        values, names = _arranged(what, values, known)
    return checks.matrix(what, values, width, names or known), names or known


def row(what: str, values: Any, width: int, known: Names) -> tuple[Floats, Names]:
    """The same for one row."""
    if frames.is_frame(values):
        if len(values) != 1:
            raise InputError(f"{what} must be one row, not a frame of {len(values):,}")
        matrix, names = rows(what, values, width, known)
        return matrix[0], names
    values, names = _arranged(what, values, known)
    return checks.vector(what, values, width, names), names


def places(what: str, mine: Names, theirs: Names, width: int) -> Ints:
    """Where each of my features lies among theirs. Raises `SettingsError` if they are other features."""
    if mine is None or theirs is None:
        return np.arange(width)
    if odd := sorted(set(mine) ^ set(theirs)):
        raise SettingsError(f"models with different {what} cannot merge: only one of them has {odd[0]!r}")
    return np.array([theirs.index(name) for name in mine], np.int64)


def _arranged(what: str, values: Any, known: Names) -> tuple[Any, Names]:
    pairs = _by_name(values, known)
    if pairs is None:
        return values, known
    names, cells = _order(what, [name for name, _ in pairs], known), dict(pairs)
    return [cells[name] for name in names], names


def _by_name(values: Any, known: Names) -> list[tuple[str, Any]] | None:
    """Each name and value of a row, or None if it goes by position."""
    if isinstance(values, Mapping):
        return [(str(name), cell) for name, cell in values.items()]
    if frames.is_series(values) and hasattr(values, "keys") and _are_names(values.keys(), known):
        return list(zip(map(str, values.keys()), frames.cells(values), strict=True))
    # pandas turns a column's name into _1 where a named tuple could not have it.
    if isinstance(values, tuple) and not any(name[0] == "_" for name in getattr(values, "_fields", "_")):
        return list(zip(values._fields, values, strict=True))  # type: ignore[attr-defined]
    return None


def _are_names(labels: Any, known: Names) -> bool:
    """Numbers as labels are mere positions, unless the model learned from a frame with those numbers."""
    return any(isinstance(label, str) for label in labels) or set(map(str, labels)) == set(known or ())


def _order(what: str, given: list[str], known: Names) -> tuple[str, ...]:
    if len(set(given)) < len(given):
        raise InputError(f"{what} names {max(given, key=given.count)!r} twice")
    if known is None:
        return tuple(given)
    sides = (("lacks", set(known) - set(given)), ("has the unknown", set(given) - set(known)))
    if faults := [f"{verb} {', '.join(map(repr, sorted(names)))}" for verb, names in sides if names]:
        raise InputError(f"{what} {' and '.join(faults)}; the model learned from {', '.join(known)}")
    return known
