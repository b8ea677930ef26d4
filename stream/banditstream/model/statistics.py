"""Additive statistics. A row is one flat float64 vector for one arm in one slot, and a stored format:

    COUNT, REWARD, OPEN, SQUARES | b = Σrx | Σx | G = Σxxᵀ | Σxxᵀ over open windows

Matrices are lower triangles, row by row. Rows from any number of learners sum to one learner's.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numba import njit

from banditstream.arrays import Floats, Ints
from banditstream.kernel_cache import CACHE

COUNT, REWARD, OPEN, SQUARES = range(4)  # outcomes (weighted), Σr, windows still open, Σr²
_HEAD = 4

LIMIT = 1e12  # the largest magnitude of a feature or a reward


class Columns(NamedTuple):
    b: slice
    x: slice
    gram: slice
    open_gram: slice


@cache
def columns(context_dim: int) -> Columns:
    gram, size = _HEAD + 2 * context_dim, context_dim * (context_dim + 1) // 2
    return Columns(
        slice(_HEAD, _HEAD + context_dim),
        slice(_HEAD + context_dim, gram),
        slice(gram, gram + size),
        slice(gram + size, gram + 2 * size),
    )


def row_width(context_dim: int) -> int:
    return int(columns(context_dim).open_gram.stop)


def _open_start(rows: Floats) -> int:
    context_dim = round((rows.shape[1] - 1.75) ** 0.5 - 1.5)  # the width is (d + 1.5)² + 1.75
    return int(columns(context_dim).open_gram.start)


@cache
def _triangle(dim: int) -> tuple[Ints, Ints]:
    """Where each entry of a triangle lies in its flattened square, and the reverse."""
    i, j = np.tril_indices(dim)
    places = np.empty((dim, dim), np.int64)
    places[i, j] = places[j, i] = np.arange(len(i))
    return i * dim + j, places


def to_squares(triangles: Floats, dim: int) -> Floats:
    return triangles.take(_triangle(dim)[1], axis=-1)


def to_triangles(squares: Floats) -> Floats:
    dim = squares.shape[-1]
    return squares.reshape(*squares.shape[:-2], dim * dim).take(_triangle(dim)[0], axis=-1)


def unpack(row: Floats, context_dim: int) -> tuple[Floats, Floats]:
    """G and b of a row, or of each of several rows."""
    at = columns(context_dim)
    return to_squares(row[..., at.gram], context_dim), row[..., at.b]


@njit(cache=CACHE, forceinline=True, fastmath={"contract"})
def _add_triangle(rows: Floats, row: int, start: int, contexts: Floats, event: int, weight: float) -> None:
    # Unsigned indices spare numba's check for negative ones, which would stop vectorisation.
    at = np.uint64(start)
    for i in range(contexts.shape[1]):
        scaled = weight * contexts[event, i]
        for j in range(np.uint64(i + 1)):
            rows[row, at + j] += scaled * contexts[event, j]
        at += np.uint64(i + 1)


@njit(cache=CACHE, nogil=True, fastmath={"contract"})
def add_outcomes(rows: Floats, index: Ints, contexts: Floats, rewards: Floats, weights: Floats) -> None:
    """`rows[index[i]]` takes in event i."""
    dim = contexts.shape[1]
    for event in range(len(index)):
        row, weight, reward = index[event], weights[event], rewards[event]
        rows[row, COUNT] += weight
        rows[row, REWARD] += weight * reward
        rows[row, SQUARES] += weight * reward * reward
        for i in range(dim):
            scaled = weight * contexts[event, i]
            rows[row, np.uint64(_HEAD + i)] += reward * scaled
            rows[row, np.uint64(_HEAD + dim + i)] += scaled
        _add_triangle(rows, row, _HEAD + 2 * dim, contexts, event, weight)


@njit(cache=CACHE, nogil=True)
def add_open(rows: Floats, index: Ints, contexts: Floats, sign: float) -> None:
    """Open (+1) or close (-1) a window for each event. Closing a row's last one leaves exact zeros."""
    dim = contexts.shape[1]
    start = rows.shape[1] - dim * (dim + 1) // 2
    for event in range(len(index)):
        row = index[event]
        rows[row, OPEN] += sign
        if rows[row, OPEN] > 0:
            _add_triangle(rows, row, start, contexts, event, sign)
        else:
            rows[row, OPEN] = 0.0
            for column in range(start, rows.shape[1]):
                rows[row, column] = 0.0


def clear_open(rows: Floats, index: Ints) -> None:
    rows[index, OPEN] = 0.0
    rows[index, _open_start(rows) :] = 0.0


def decay(rows: Floats, factors: Floats) -> None:
    """Scale each row's outcomes by its factor, in place. Open windows are left alone."""
    rows[:, :OPEN] *= factors[:, None]
    rows[:, SQUARES : _open_start(rows)] *= factors[:, None]


@njit(cache=CACHE, nogil=True)
def add_rows(sums: Floats, index: Ints, rows: Floats) -> None:
    """`sums[index] += rows`, where an index may repeat."""
    for row in range(len(index)):
        for column in range(rows.shape[1]):
            sums[index[row], column] += rows[row, column]


@njit(cache=CACHE)
def _all_usable(values: Floats) -> bool:
    bad = 0
    for i in range(len(values)):
        bad += not abs(values[i]) <= LIMIT
    return bad == 0


def unusable(values: Floats) -> dict[int, str]:
    """For each row of a matrix that cannot be learned from, the cause, naming the feature."""
    if _all_usable(values.ravel()):
        return {}
    bad = ~(np.abs(values) <= LIMIT)
    causes = {}
    for row in np.flatnonzero(bad.any(axis=1)).tolist():
        feature = int(bad[row].argmax())
        causes[row] = f"[{feature}] {fault(values[row, feature])}"
    return causes


def fault(value: float) -> str:
    """Why a number that `unusable` found is refused."""
    if np.isfinite(value):
        return f"is {value:.3g}, too large to learn from (the limit is {LIMIT:g}); rescale it"
    return "is not finite"
