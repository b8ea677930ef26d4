"""Means and variances from the table. `x` is flat, with an event's context at `at`.

Variances are kept halved until they are ranked.
"""

from banditstream.arrays import Floats, Ints
from banditstream.model import lanes
from banditstream.model.compiling import helper, inline
from banditstream.model.kernels.layout import (
    NEVER,
    OWN_ROW,
    SPARE_ROW,
    ZERO,
    State,
    opened,
    pad,
)
from banditstream.model.lanes import WIDTH, broadcast, fma, load, spread, store


@inline
def _score_diagonal(s: State, block: int, x: Floats, at: int, row: int) -> None:
    start, size = block * s.block_size, WIDTH * s.dim
    mean, variance = load(s.table, start), load(s.table, start + s.block_size - WIDTH)
    for i in range(s.dim):
        theta = start + WIDTH * (1 + i)
        z = broadcast(x, at + i) - load(s.table, theta + size)
        mean = fma(load(s.table, theta), z, mean)
        variance = fma(load(s.table, theta + 2 * size) * z, z, variance)
    store(s.means, row * s.padded + WIDTH * block, mean)
    store(s.variances, row * s.padded + WIDTH * block, spread(0.5) * variance)


@inline
def _score_block(s: State, block: int, x: Floats, at: int, row: int) -> None:
    theta = block * s.block_size + WIDTH
    cell = theta + WIDTH * s.dim
    mean, half = load(s.table, theta - WIDTH), spread(0.0)
    for i in range(s.dim):
        value = broadcast(x, at + i)
        mean = fma(load(s.table, theta + WIDTH * i), value, mean)
        inner = spread(0.5) * load(s.table, cell + WIDTH * i) * value
        for j in range(i):
            inner = fma(load(s.table, cell + WIDTH * j), broadcast(x, at + j), inner)
        half = fma(inner, value, half)
        cell += WIDTH * (i + 1)
    store(s.means, row * s.padded + WIDTH * block, mean)
    store(s.variances, row * s.padded + WIDTH * block, half)


@inline
def _score_tile(s: State, block: int, x: Floats, at: int) -> None:
    """`_score_block` for eight events at once, into rows 0 to 7, reading the table only once."""
    theta = block * s.block_size + WIDTH
    cell = theta + WIDTH * s.dim
    zeros = lanes.repeat(spread(0.0))
    mean, half = lanes.repeat(load(s.table, theta - WIDTH)), zeros
    for i in range(s.dim):
        mean = lanes.tile_fma(x, at + i, s.dim, lanes.repeat(load(s.table, theta + WIDTH * i)), mean)
    lanes.store_tile(s.means, WIDTH * block, s.padded, mean)
    for i in range(s.dim):
        diagonal = lanes.repeat(spread(0.5) * load(s.table, cell + WIDTH * i))
        inner = lanes.tile_fma(x, at + i, s.dim, diagonal, zeros)
        for j in range(i):
            inner = lanes.tile_fma(x, at + j, s.dim, lanes.repeat(load(s.table, cell + WIDTH * j)), inner)
        half = lanes.tile_fma(x, at + i, s.dim, inner, half)
        cell += WIDTH * (i + 1)
    lanes.store_tile(s.variances, WIDTH * block, s.padded, half)


@helper
def score_eight(state: Floats, x: Floats, at: int, first_block: int, end_block: int) -> None:
    s = opened(state)
    for block in range(first_block, end_block):
        _score_tile(s, block, x, at)


@helper
def score_one(state: Floats, x: Floats, at: int, candidates: Ints, first: int, count: int) -> None:
    """One event into `OWN_ROW`: its `count` candidates in their order, or the pool if there are none."""
    s = opened(state)
    blocks = s.padded // WIDTH
    sparse = 0 < count < blocks
    for i in range(count if sparse else blocks):
        block = candidates[first + i] // WIDTH if sparse else i
        if s.diagonal:
            _score_diagonal(s, block, x, at, SPARE_ROW if count else OWN_ROW)
        else:
            _score_block(s, block, x, at, SPARE_ROW if count else OWN_ROW)
    own, spare = OWN_ROW * s.padded, SPARE_ROW * s.padded
    for i in range(pad(count)):
        s.means[own + i] = s.means[spare + candidates[first + i]] if i < count else NEVER
        s.variances[own + i] = s.variances[spare + candidates[first + i]] if i < count else 0.0


@inline
def score_event(
    s: State, x: Floats, event: int, tile: int, starts: Ints, candidates: Ints
) -> tuple[int, int]:
    """Score an event of a batch. `tile` is the first of the eight events already scored.

    Returns the event's offset in `means` and `variances`, and the new `tile`.
    """
    count = starts[event + 1] - starts[event] if len(candidates) else 0
    if count == 0 and event >= tile + WIDTH and (event + WIDTH) * s.dim <= len(x) and not s.diagonal:
        tile = event
        score_eight(s.header, x, event * s.dim, ZERO, s.padded // WIDTH)
    if count == 0 and event < tile + WIDTH:
        return (event - tile) * s.padded, tile
    score_one(s.header, x, event * s.dim, candidates, starts[event] if count else 0, count)
    return OWN_ROW * s.padded, tile
