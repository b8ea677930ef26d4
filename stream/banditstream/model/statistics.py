"""Additive statistics. A row is one flat float64 vector for one arm in one slot, and a stored format:

    COUNT, REWARD, OPEN, SQUARES | b = Σrx | Σx | G = Σxxᵀ | Σxxᵀ over open windows

Matrices are lower triangles, row by row. Rows from any number of learners sum to one learner's.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.kernel_cache import kernel
from banditstream.model import lanes
from banditstream.model.compiling import allocating, inline
from banditstream.model.lanes import WIDTH

COUNT, REWARD, OPEN, SQUARES = range(4)  # outcomes (weighted), Σr, windows still open, Σr²
_HEAD = 4
_BLOCK = 128  # events
_NONE = np.empty(0)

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


def diagonals(triangles: Floats, dim: int) -> Floats:
    return triangles.take(_triangle(dim)[1].diagonal(), axis=-1)


def unpack(row: Floats, context_dim: int) -> tuple[Floats, Floats]:
    """G and b of a row, or of each of several rows."""
    at = columns(context_dim)
    return to_squares(row[..., at.gram], context_dim), row[..., at.b]


def add_outcomes(rows: Floats, index: Ints, contexts: Floats, rewards: Floats, weights: Floats) -> None:
    """`rows[index[i]]` takes in event i, unless that index is negative."""
    _add_blocks(rows, index, contexts, rewards, weights, 0.0)


def add_open(rows: Floats, index: Ints, contexts: Floats, sign: float) -> None:
    """Likewise open (+1) or close (-1) windows. Closing a row's last one leaves exact zeros."""
    _add_blocks(rows, index, contexts, _NONE, _NONE, float(sign))


def change_rewards(
    rows: Floats, index: Ints, contexts: Floats, before: Floats, after: Floats, weights: Floats
) -> None:
    """Give other rewards to outcomes that the rows have taken in. No index may be negative."""
    change = weights * (after - before)
    np.add.at(rows[:, REWARD], index, change)
    np.add.at(rows[:, SQUARES], index, change * (after + before))
    np.add.at(rows[:, columns(contexts.shape[1]).b], index, change[:, None] * contexts)


@kernel(nogil=True)
def _by_row(index: Ints, rows: int) -> Ints:
    """The events that have a row, sorted by as many of its low bits as there is time for."""
    mask = 1
    while mask < min(rows, len(index)):
        mask = 2 * mask + 1
    starts = np.zeros(mask + 2, np.int64)
    for row in index:
        starts[(row & mask) + 1] += row >= 0
    for bucket in range(mask + 1):
        starts[bucket + 1] += starts[bucket]
    order = np.empty(starts[-1], np.int64)
    for event in range(len(index)):
        if index[event] >= 0:
            order[starts[index[event] & mask]] = event
            starts[index[event] & mask] += 1
    return order


@allocating
def _add_blocks(
    rows: Floats, index: Ints, contexts: Floats, rewards: Floats, weights: Floats, sign: float
) -> None:
    """Sum the moments of (x, r, 1) over each block of a row's events, and only then add them to the row.

    Added one by one, a repeated weight is rounded the same way each time, and collinear columns drift apart.
    With a `sign`, the events are open windows, which have only x.
    """
    dim, order, at = contexts.shape[1], _by_row(index, len(rows)), 0
    size = dim if sign else dim + 2
    stride, most = -(-size // WIDTH) * WIDTH, min(_BLOCK, len(order))
    block, factors, sums = np.zeros(most * stride), np.empty(most), np.empty(WIDTH * stride)
    gram = rows.shape[1] - dim * (dim + 1) // 2 if sign else _HEAD + 2 * dim
    while at < len(order):
        row, count = index[order[at]], 0
        while count < most and at < len(order) and index[order[at]] == row:
            # Unsigned indices spare numba's check for negative ones.
            event, start = np.uint64(order[at]), np.uint64(count * stride)
            for i in range(np.uint64(dim)):
                block[start + i] = contexts[event, i]
            if not sign:
                block[start + np.uint64(dim)], block[start + np.uint64(dim + 1)] = rewards[event], 1.0
            factors[count] = sign if sign else weights[event]
            count, at = count + 1, at + 1
        for top in range(0, size, WIDTH):
            _sum_strip(block, factors, count, stride, top, sums)
            for i in range(top, min(top + WIDTH, size)):
                to = np.uint64(gram + i * (i + 1) // 2 if i < dim else _HEAD + (i - dim) * dim)
                start = np.uint64((i - top) * stride)
                for j in range(np.uint64(min(i + 1, dim))):
                    rows[row, to + j] += sums[start + j]
                if i >= dim:
                    rows[row, SQUARES if i == dim else REWARD] += sums[start + np.uint64(dim)]
                if i > dim:
                    rows[row, COUNT] += sums[start + np.uint64(dim + 1)]
        if sign:
            rows[row, OPEN] += sign * count
            if rows[row, OPEN] <= 0:
                rows[row, OPEN], rows[row, gram:] = 0.0, 0.0


@inline
def _sum_strip(block: Floats, factors: Floats, count: int, stride: int, top: int, sums: Floats) -> None:
    """Eight rows of the block's weighted moments, from `top` down and up to the diagonal."""
    for left in range(0, top + 1, WIDTH):
        tile = lanes.repeat(lanes.spread(0.0))
        for event in range(count):
            weighed = lanes.load(block, event * stride + left) * lanes.broadcast(factors, event)
            tile = lanes.tile_fma(block, event * stride + top, 1, lanes.repeat(weighed), tile)
        lanes.store_tile(sums, left, stride, tile)


def clear_open(rows: Floats, index: Ints) -> None:
    rows[index, OPEN] = 0.0
    rows[index, _open_start(rows) :] = 0.0


def decay(rows: Floats, factors: Floats) -> None:
    """Scale each row's outcomes by its factor, in place. Open windows are left alone."""
    rows[:, :OPEN] *= factors[:, None]
    rows[:, SQUARES : _open_start(rows)] *= factors[:, None]


@kernel(nogil=True)
def add_rows(sums: Floats, index: Ints, rows: Floats) -> None:
    """`sums[index] += rows`, where an index may repeat."""
    for row in range(len(index)):
        for column in range(rows.shape[1]):
            sums[index[row], column] += rows[row, column]


@kernel()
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
