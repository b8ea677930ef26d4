"""The array types that cross module boundaries, and how arrays grow and divide."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Hashes = NDArray[np.uint64]
Bytes = NDArray[np.uint8]
Mask = NDArray[np.bool_]


def with_room[A: NDArray[Any]](array: A, rows: int) -> A:
    """The array if it has this many rows. Otherwise a copy that has them and more, the new ones zeros."""
    if rows <= len(array):
        return array
    larger = np.zeros_like(array, shape=(rows + rows // 4 + 4, *array.shape[1:]))
    larger[: len(array)] = array
    return cast(A, larger)


def starts_of(counts: Ints | Sequence[int]) -> Ints:
    """Where each of these runs begins when they lie end to end, and where the last one ends."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def distinct(numbers: Ints) -> tuple[Ints, Ints]:
    """The distinct ones, ascending, and the place of each among them. None may be negative."""
    if numbers.max(initial=0) > 8 * len(numbers):
        return np.unique(numbers, return_inverse=True)
    places = np.bincount(numbers)  # while they are small, counting is several times quicker than sorting
    found = np.flatnonzero(places)
    places[found] = np.arange(len(found))
    return found, places[numbers]


def groups(labels: Ints) -> Iterator[tuple[int, Ints]]:
    """Each label that occurs, with its rows in order. Labels are from 0 to 65,535."""
    counts = np.bincount(labels)
    order, starts = np.argsort(labels.astype(np.uint16), kind="stable"), starts_of(counts).tolist()
    for label in np.flatnonzero(counts).tolist():
        yield label, order[starts[label] : starts[label + 1]]
