"""Lay a solved model out as the one array that the kernels read."""

from typing import Any, cast

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.model import kernels
from banditstream.model.lanes import WIDTH
from banditstream.model.statistics import to_triangles

_bounds = cast(Any, kernels.bounds).py_func
_END = 8  # the place of the last bound


def _interleave(target: Floats, by_arm: Floats) -> None:
    """Write (arms, n) values as (blocks, n, lanes)."""
    whole, rest = divmod(len(by_arm), WIDTH)
    blocks = target.reshape(-1, by_arm.shape[1], WIDTH).transpose(0, 2, 1)
    blocks[:whole] = by_arm[: whole * WIDTH].reshape(whole, WIDTH, by_arm.shape[1])
    blocks[whole:, :rest] = by_arm[whole * WIDTH :]


def lanes_of(vectors: Floats, matrices: Floats) -> Floats:
    """What the table holds of each arm: a floor, its vector and its matrix's triangle."""
    return np.concatenate([np.zeros((len(vectors), 1)), vectors, to_triangles(matrices)], axis=1)


def new_state(theta: Floats, covariances: Floats, alpha: float, shared_dim: int = 0) -> Floats:
    """A state that scores arms with these coefficients (arms, d) and their covariances (arms, d, d)."""
    state = blank_state(theta.shape[1], len(theta), alpha, shared_dim)
    _interleave(_table(state).ravel(), lanes_of(theta, covariances))
    return state


def diagonal_state(by_arm: Floats, alpha: float) -> Floats:
    """A state from each arm's 2 + 3d numbers, in the order of a diagonal table."""
    ends = _bounds(dim := by_arm.shape[1] // 3, 0, len(by_arm), True)
    state, spare = _aligned(ends[_END]), np.zeros((-len(by_arm) % WIDTH, by_arm.shape[1]))
    state[: kernels.ROOM], state[kernels.DIAGONAL] = (dim, 0, len(by_arm), alpha), 1
    spare[:, 0] = kernels.NEVER
    _interleave(state[WIDTH : ends[0]], np.concatenate([by_arm, spare]))
    return state


def _aligned(size: int) -> Floats:
    """Zeros in which no load straddles a cache line."""
    memory = np.zeros(size + WIDTH)
    skip = -memory.ctypes.data // 8 % WIDTH
    return memory[skip : skip + size]


def blank_state(dim: int, arms: int, alpha: float, shared_dim: int = 0, room: int = 0) -> Floats:
    """A state whose arms are all zeros. Without a shared block, it can be `resized` up to `room` arms."""
    state = _aligned(_bounds(dim, shared_dim, max(arms, room))[_END])
    state[: kernels.ROOM] = dim, shared_dim, arms, alpha
    _clear_spare_lanes(state)
    return state


def resized(state: Floats, arms: int) -> Floats:
    """The first arms of a state that only scores, in place if there is room. New lanes must then be set."""
    dim = int(state[kernels.DIM])
    if _bounds(dim, 0, arms)[_END] > len(state):
        old, state = _table(state), blank_state(dim, arms, state[kernels.ALPHA], room=arms + arms // 4)
        _table(state)[: len(old)] = old
    state[kernels.ARMS] = arms
    _clear_spare_lanes(state)
    return state


def get_lanes(state: Floats, arms: Ints) -> Floats:
    return _table(state)[arms // WIDTH, :, arms % WIDTH]


def set_lanes(state: Floats, arms: Ints, values: Floats) -> None:
    _table(state)[arms // WIDTH, :, arms % WIDTH] = values


def _table(state: Floats) -> Floats:
    """A view: (blocks, values, lanes)."""
    dim, arms = int(state[kernels.DIM]), int(state[kernels.ARMS])
    return state[WIDTH : _bounds(dim, 0, arms)[0]].reshape(-1, 1 + dim + dim * (dim + 1) // 2, WIDTH)


def _clear_spare_lanes(state: Floats) -> None:
    if used := int(state[kernels.ARMS]) % WIDTH:
        last = _table(state)[-1]
        last[0, used:], last[1:, used:] = kernels.NEVER, 0.0


def set_shared(
    state: Floats, b: Floats, inverses: Floats, features: Floats, covariance: Floats, beta: Floats
) -> None:
    """Add what rank-one updates of a hybrid model need. `beta` is flat, and `covariance` is its own."""
    ends = _bounds(b.shape[1], features.shape[1], len(b))
    _interleave(state[ends[0] : ends[1]], lanes_of(b, inverses))
    _interleave(state[ends[1] : ends[2]], features)
    side = ends[4] - ends[3]
    state[ends[2] : ends[3]].reshape(side, side)[: len(beta), : len(beta)] = covariance
    state[ends[3] : ends[3] + len(beta)] = beta
