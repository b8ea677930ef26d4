"""Lay a solved model out as the one array that the kernels read."""

from typing import Any, cast

import numpy as np

from banditstream.arrays import Floats
from banditstream.model import kernels
from banditstream.model.lanes import WIDTH
from banditstream.model.statistics import to_triangles

_bounds = cast(Any, kernels.bounds).py_func


def _interleave(target: Floats, by_arm: Floats) -> None:
    """Write (arms, n) values as (blocks, n, lanes)."""
    whole, rest = divmod(len(by_arm), WIDTH)
    blocks = target.reshape(-1, by_arm.shape[1], WIDTH).transpose(0, 2, 1)
    blocks[:whole] = by_arm[: whole * WIDTH].reshape(whole, WIDTH, by_arm.shape[1])
    blocks[whole:, :rest] = by_arm[whole * WIDTH :]


def _with_floor(vectors: Floats, matrices: Floats) -> Floats:
    return np.concatenate([np.zeros((len(vectors), 1)), vectors, to_triangles(matrices)], axis=1)


def new_state(theta: Floats, covariances: Floats, alpha: float, shared_dim: int = 0) -> Floats:
    """A state that scores arms with these coefficients (arms, d) and their covariances (arms, d, d)."""
    arms, dim = theta.shape
    ends = _bounds(dim, shared_dim, arms)
    memory = np.zeros(ends[-1] + WIDTH)
    skip = -memory.ctypes.data // 8 % WIDTH  # so that no load straddles a cache line
    state = memory[skip : skip + ends[-1]]
    state[: kernels.ROOM] = dim, shared_dim, arms, alpha
    values = _with_floor(theta, covariances)
    _interleave(state[WIDTH : ends[0]], values)
    if arms % WIDTH:
        state[ends[0] - WIDTH * values.shape[1] :][arms % WIDTH : WIDTH] = kernels.NEVER
    return state


def set_shared(
    state: Floats, b: Floats, inverses: Floats, features: Floats, covariance: Floats, beta: Floats
) -> None:
    """Add what rank-one updates of a hybrid model need. `beta` is flat, and `covariance` is its own."""
    ends = _bounds(b.shape[1], features.shape[1], len(b))
    _interleave(state[ends[0] : ends[1]], _with_floor(b, inverses))
    _interleave(state[ends[1] : ends[2]], features)
    side = ends[4] - ends[3]
    state[ends[2] : ends[3]].reshape(side, side)[: len(beta), : len(beta)] = covariance
    state[ends[3] : ends[3] + len(beta)] = beta
