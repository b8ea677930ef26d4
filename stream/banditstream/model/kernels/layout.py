"""The one array that holds a solved model.

Arms lie in blocks of eight, one a lane. A block of the table holds a floor (0, or `NEVER` in a lane
without an arm), θ and the lower triangle of Q: an arm's mean is xᵀθ and its variance xᵀQx, in the
disjoint and the hybrid model alike.

A diagonal table holds instead a level, θ, a centre μ, the variance q of each of θ, and the level's own.
With z = x − μ, the mean is the level + zᵀθ, and the variance is the level's + Σqz².
"""

from typing import NamedTuple

from banditstream.arrays import Floats
from banditstream.model.compiling import inline, int64
from banditstream.model.lanes import WIDTH

# The state is one array, because each array argument costs more than scoring an event. Its header:
DIM, SHARED_DIM, ARMS, ALPHA, ROOM, SEED, DRAWS, DIAGONAL = range(8)  # ROOM: updates left until a refactor
NEVER = -1e290
OWN_ROW, SPARE_ROW = WIDTH, WIDTH + 1  # rows of `means` and `variances` after a tile's eight
ZERO, NO_TILE = int64(0), int64(-WIDTH)


class State(NamedTuple):
    """Views into the state array. Those from `inverses` to `credit` are empty in a disjoint model."""

    dim: int
    shared_dim: int
    arms: int
    padded: int
    block_size: int
    diagonal: bool
    header: Floats
    table: Floats
    inverses: Floats  # by block: b and the triangle of C = A⁻¹, as in the table; then a spare
    features: Floats  # by block: v; then a spare
    covariance: Floats  # S, with padded rows
    beta: Floats
    credit: Floats  # by block, negative once its part of the table is out of date; and last, the largest
    means: Floats
    variances: Floats
    work: Floats


@inline
def pad(count: int) -> int:
    return (count + WIDTH - 1) & -WIDTH


@inline
def bounds(dim: int, shared_dim: int, arms: int, diagonal: bool = False) -> tuple[int, ...]:
    """Where each array of `State` ends, and the size of a block."""
    padded, shared = (arms + WIDTH - 1) & -WIDTH, (dim * shared_dim + WIDTH - 1) & -WIDTH
    each = 2 + 3 * dim if diagonal else 1 + dim + dim * (dim + 1) // 2
    table = WIDTH + padded * each
    inverses = table + ((padded + WIDTH) * each if shared else 0)
    features = inverses + (padded + WIDTH) * shared_dim
    covariance = features + shared * shared
    beta = covariance + shared
    credit = beta + (padded if shared else 0)
    means = credit + (SPARE_ROW + 1) * padded
    variances = means + (SPARE_ROW + 1) * padded
    work = variances + padded + 2 * shared + WIDTH * dim * (4 + (max(dim, shared_dim) if shared else 0))
    return table, inverses, features, covariance, beta, credit, means, variances, work, WIDTH * each


@inline
def opened(state: Floats) -> State:
    dim, shared_dim, arms = int(state[DIM]), int(state[SHARED_DIM]), int(state[ARMS])
    diagonal = state[DIAGONAL] > 0
    a, b, c, d, e, f, g, h, i, size = bounds(dim, shared_dim, arms, diagonal)
    return State(
        dim, shared_dim, arms, pad(arms), size, diagonal, state, state[WIDTH:a], state[a:b], state[b:c],
        state[c:d], state[d:e], state[e:f], state[f:g], state[g:h], state[h:i],
    )  # fmt: skip


@inline
def vectors(s: State) -> tuple[int, int, int, int]:
    """Where four vectors lie in `work`. Each is `dim` Lanes: one d-vector for each arm of a block."""
    first, size = s.padded + 2 * len(s.beta), WIDTH * s.dim
    return first, first + size, first + 2 * size, first + 3 * size


class Estimates(NamedTuple):
    """What choosing needs of either model: padded means and halved variances, and room to work."""

    means: Floats
    variances: Floats
    alpha: float
    deviations: Floats
