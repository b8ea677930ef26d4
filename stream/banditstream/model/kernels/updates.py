"""Rank-one updates, which keep a state current between solves."""

import math
from typing import Any

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.model import lanes
from banditstream.model.compiling import helper, inline
from banditstream.model.kernels.layout import (
    NEVER,
    OWN_ROW,
    ROOM,
    State,
    opened,
    pad,
    vectors,
)
from banditstream.model.kernels.scoring import score_one
from banditstream.model.lanes import WIDTH, broadcast, fma, load, spread, store

_CREDIT = 16.0  # unread updates after which rebuilding a block is cheaper than keeping it current
_SURPRISE = 1e5  # an update that divides a variance by more than this loses digits, so refactor


@inline
def _multiply(s: State, blocks: Floats, block: int, vector: int, product: int) -> None:
    """The block's symmetric matrices times a vector."""
    cell = block * s.block_size + WIDTH * (1 + s.dim)
    for i in range(s.dim):
        value = load(s.work, vector + WIDTH * i)
        row = load(blocks, cell + WIDTH * i) * value
        for j in range(0, WIDTH * i, WIDTH):
            element = load(blocks, cell + j)
            row = fma(element, load(s.work, vector + j), row)
            store(s.work, product + j, fma(element, value, load(s.work, product + j)))
        store(s.work, product + WIDTH * i, row)
        cell += WIDTH * (i + 1)


@inline
def downdate(s: State, blocks: Floats, block: int, vector: int, scale: float, step: float) -> None:
    """With h the vector: the block's matrices lose scale × hhᵀ, and its vectors gain step × h."""
    theta = block * s.block_size + WIDTH
    cell = theta + WIDTH * s.dim
    for i in range(0, WIDTH * s.dim, WIDTH):
        value = load(s.work, vector + i)
        store(blocks, theta + i, fma(spread(step), value, load(blocks, theta + i)))
        value = value * spread(-scale)
        for j in range(0, i + WIDTH, WIDTH):
            store(blocks, cell + j, fma(value, load(s.work, vector + j), load(blocks, cell + j)))
        cell += i + WIDTH


@inline
def project(s: State, blocks: Floats, arm: int, x: Floats, at: int) -> tuple[float, float]:
    """Put x, and the arm's matrix times x, in its lane of the first two vectors, with zeros elsewhere.

    Returns x's product with that, and with the arm's own vector.
    """
    masked, product, _, _ = vectors(s)
    block, lane = arm // WIDTH, lanes.only(arm % WIDTH)
    for i in range(s.dim):
        store(s.work, masked + WIDTH * i, lane * broadcast(x, at + i))
    _multiply(s, blocks, block, masked, product)
    quadratic = linear = spread(0.0)
    for i in range(0, WIDTH * s.dim, WIDTH):
        quadratic = fma(load(s.work, masked + i), load(s.work, product + i), quadratic)
        linear = fma(load(s.work, masked + i), load(blocks, block * s.block_size + WIDTH + i), linear)
    return lanes.total(quadratic), lanes.total(linear)


@inline
def _contract(s: State, block: int, shared: Floats, at: int) -> Any:
    """The product of each arm's v with `shared_dim` numbers of `shared`."""
    product = spread(0.0)
    for k in range(s.shared_dim):
        product = fma(
            broadcast(shared, at + k), load(s.features, WIDTH * (block * s.shared_dim + k)), product
        )
    return product


@helper
def _rebuild(state: Floats, block: int) -> None:
    """A hybrid block's table from scratch: θ = C(b + βv) and Q = C + CPC, with P = (I ⊗ v)ᵀS(I ⊗ v)."""
    s = opened(state)
    vector, product, _, _ = vectors(s)
    square, size, start = vector + 4 * WIDTH * s.dim, WIDTH * s.dim, block * s.block_size + WIDTH
    for i in range(s.dim):
        shared = _contract(s, block, s.beta, i * s.shared_dim)
        store(s.work, vector + WIDTH * i, load(s.inverses, start + WIDTH * i) + shared)
    _multiply(s, s.inverses, block, vector, product)
    for i in range(0, size, WIDTH):
        store(s.table, start + i, load(s.work, product + i))
    for i in range(s.dim):
        for j in range(s.dim):
            element = spread(0.0)
            for k in range(s.shared_dim):
                inner = _contract(
                    s, block, s.covariance, (i * s.shared_dim + k) * len(s.beta) + j * s.shared_dim
                )
                element = fma(inner, load(s.features, WIDTH * (block * s.shared_dim + k)), element)
            store(s.work, vector + WIDTH * j, element)
        _multiply(s, s.inverses, block, vector, square + size * i)
    cell = start + size
    for i in range(s.dim):
        for j in range(s.dim):
            store(s.work, vector + WIDTH * j, load(s.work, square + size * j + WIDTH * i))
        _multiply(s, s.inverses, block, vector, product)
        for j in range(0, WIDTH * (i + 1), WIDTH):
            store(s.table, cell + j, load(s.inverses, cell + j) + load(s.work, product + j))
        cell += WIDTH * (i + 1)


@inline
def freshen(s: State, candidates: Ints, first: int, count: int) -> None:
    """Bring the table up to date for these candidates, or for the pool if there are none."""
    if s.shared_dim:
        for i in range(count if count else s.padded // WIDTH):
            block = candidates[first + i] // WIDTH if count else i
            if s.credit[block] < 0:
                _rebuild(s.header, block)
            s.credit[block] = _CREDIT
        s.credit[s.padded - 1] = _CREDIT


@helper
def _score_gathered(state: Floats, x: Floats, at: int, candidates: Ints, first: int, count: int) -> None:
    """As `score_one`, without the table: the mean is uᵀb + wᵀβ, and the variance xᵀu + wᵀSw."""
    s = opened(state)
    vector, u, _, _ = vectors(s)
    spare, w, size = s.padded // WIDTH, vector + 4 * WIDTH * s.dim, s.dim * s.shared_dim
    for i in range(s.dim):
        store(s.work, vector + WIDTH * i, broadcast(x, at + i))
    for start in range(0, count, WIDTH):
        for lane in range(min(WIDTH, count - start)):
            _copy_lane(s.inverses, s.block_size, candidates[first + start + lane], s.padded + lane)
            _copy_lane(s.features, WIDTH * s.shared_dim, candidates[first + start + lane], s.padded + lane)
        _multiply(s, s.inverses, spare, vector, u)
        mean = half = spread(0.0)
        for i in range(s.dim):
            value = load(s.work, u + WIDTH * i)
            mean = fma(value, load(s.inverses, spare * s.block_size + WIDTH * (1 + i)), mean)
            half = fma(value, spread(0.5 * x[at + i]), half)
            for k in range(s.shared_dim):
                feature = load(s.features, WIDTH * (spare * s.shared_dim + k))
                store(s.work, w + WIDTH * (i * s.shared_dim + k), value * feature)
        for top in range(0, size, WIDTH):  # eight rows of S at a time, up to the diagonal
            rows, end = lanes.repeat(spread(0.0)), min(top + WIDTH, size)
            for j in range(end):
                value = load(s.work, w + WIDTH * j) * spread(1.0 if j < top else 0.5)
                rows = lanes.tile_fma(
                    s.covariance, top * len(s.beta) + j, len(s.beta), lanes.repeat(value), rows
                )
            for i in range(top, end):
                value = load(s.work, w + WIDTH * i)
                mean, half = fma(broadcast(s.beta, i), value, mean), fma(rows[i - top], value, half)
        store(s.means, OWN_ROW * s.padded + start, mean)
        store(s.variances, OWN_ROW * s.padded + start, half)
    for i in range(count, pad(count)):
        s.means[OWN_ROW * s.padded + i], s.variances[OWN_ROW * s.padded + i] = NEVER, 0.0


@inline
def _copy_lane(blocks: Floats, size: int, arm: int, to: int) -> None:
    source, target = arm // WIDTH * size + arm % WIDTH, to // WIDTH * size + to % WIDTH
    for at in range(0, size, WIDTH):
        blocks[np.uint64(target + at)] = blocks[np.uint64(source + at)]


@inline
def score_fresh(s: State, x: Floats, at: int, candidates: Ints, first: int, count: int) -> None:
    """`score_one` between updates. A few candidates cost less than keeping a large table current."""
    gathering = pad(count) * s.dim * (s.shared_dim**2 + 2 * WIDTH)
    if s.shared_dim and 0 < gathering < s.padded * (5 * s.dim + 2 * s.shared_dim):
        _score_gathered(s.header, x, at, candidates, first, count)
    else:
        freshen(s, candidates, first, count)
        score_one(s.header, x, at, candidates, first, count)


@inline
def _update_diagonal(s: State, arm: int, x: Floats, at: int, reward: float) -> float:
    """A rank-one step of this arm alone, kept to the diagonal."""
    level, size, table = arm // WIDTH * s.block_size + arm % WIDTH, WIDTH * s.dim, s.table
    last = level + s.block_size - WIDTH
    error, surprise = reward - table[level], 1.0 + table[last]
    for i in range(s.dim):
        theta = level + WIDTH * (1 + i)
        z = x[at + i] - table[theta + size]
        error, surprise = error - table[theta] * z, surprise + table[theta + 2 * size] * z * z
    scale = 1 / surprise
    for i in range(s.dim):
        theta = level + WIDTH * (1 + i)
        gain = table[theta + 2 * size] * (x[at + i] - table[theta + size])
        table[theta] += gain * error * scale
        table[theta + 2 * size] -= gain * gain * scale
    table[level] += table[last] * error * scale
    table[last] -= table[last] ** 2 * scale
    return float(surprise)


@inline
def _update_hybrid(s: State, arm: int, x: Floats, at: int, reward: float) -> float:
    masked, u, vector, h = vectors(s)
    size, own, lane = len(s.beta), arm // WIDTH, arm % WIDTH
    w, g = s.padded, s.padded + size
    c = 1.0 + project(s, s.inverses, arm, x, at)[0]
    mean, spread_of_reward = 0.0, c
    for i in range(s.dim):
        value = s.work[u + WIDTH * i + lane]
        mean += value * s.inverses[own * s.block_size + WIDTH * (1 + i) + lane]
        for k in range(s.shared_dim):
            s.work[w + i * s.shared_dim + k] = value * s.features[WIDTH * (own * s.shared_dim + k) + lane]
    for column in range(0, size, WIDTH):
        product = spread(0.0)
        for row in range(s.dim * s.shared_dim):
            product = fma(broadcast(s.work, w + row), load(s.covariance, row * size + column), product)
        store(s.work, g + column, product)
        spread_of_reward += lanes.total(product * load(s.work, w + column))
        mean += lanes.total(load(s.beta, column) * load(s.work, w + column))
    scale = 1.0 / spread_of_reward
    step = (reward - mean) * scale
    for column in range(0, size, WIDTH):
        store(s.beta, column, fma(spread(step), load(s.work, g + column), load(s.beta, column)))
    for row in range(s.dim * s.shared_dim):
        factor = broadcast(s.work, g + row) * spread(-scale)
        for column in range(size * row, size * (row + 1), WIDTH):
            gain = load(s.work, g + column - size * row)
            store(s.covariance, column, fma(factor, gain, load(s.covariance, column)))
    blocks = s.padded // WIDTH if s.credit[s.padded - 1] >= 0 else 0
    s.credit[s.padded - 1] -= 1
    for block in range(blocks):
        s.credit[block] -= 1
        if s.credit[block] >= 0:
            for i in range(s.dim):
                store(s.work, vector + WIDTH * i, _contract(s, block, s.work, g + i * s.shared_dim))
            if block == own:
                for i in range(0, WIDTH * s.dim, WIDTH):
                    store(s.work, vector + i, load(s.work, vector + i) + load(s.work, masked + i))
            _multiply(s, s.inverses, block, vector, h)
            downdate(s, s.table, block, h, scale, step)
    downdate(s, s.inverses, own, u, 1.0 / c, 0.0)
    for i in range(s.dim):
        s.inverses[own * s.block_size + WIDTH * (1 + i) + lane] += reward * x[at + i]
    return spread_of_reward


@helper
def update(state: Floats, arm: int, x: Floats, at: int, reward: float) -> None:
    """Take in one outcome by Sherman-Morrison, or leave ROOM negative to ask for a refactor."""
    state[ROOM] -= 1
    if state[ROOM] < 0:
        return
    s = opened(state)
    if arm >= s.arms:  # retired: it has no lane, but it informs the shared block
        surprise = math.inf if s.shared_dim else 1.0
    elif s.diagonal:
        surprise = _update_diagonal(s, arm, x, at, reward)
    elif s.shared_dim:
        surprise = _update_hybrid(s, arm, x, at, reward)
    else:
        variance, mean = project(s, s.table, arm, x, at)
        surprise = 1.0 + variance
        downdate(s, s.table, arm // WIDTH, vectors(s)[1], 1.0 / surprise, (reward - mean) / surprise)
    if not 0.5 < surprise < _SURPRISE:
        state[ROOM] = -1


@helper
def shrink(state: Floats, arm: int, x: Floats, at: int, information: float) -> None:
    """Narrow an arm as if by enough visits like x to carry this much information. Means stay."""
    s = opened(state)
    variance = project(s, s.table, arm, x, at)[0]
    if variance > 0:
        kept = max(1.0 / (1.0 + information), 1e-9)  # any less would be rounding error
        downdate(s, s.table, arm // WIDTH, vectors(s)[1], (1.0 - kept) / variance, 0.0)
