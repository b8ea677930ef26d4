"""Turn a caller's values into arrays that the kernels can trust, or say what is wrong with them."""

import numpy as np
from numpy.typing import ArrayLike

from banditstream.arrays import Floats
from banditstream.errors import InputError
from banditstream.model.kernels import LoggedEvents
from banditstream.model.statistics import fault, unusable

NO_CONSTANT = (
    "a context is all zeros, so every arm scores 0 and the choice is random: "
    "the context lacks a constant; add a feature that is always 1"
)


def lacks_constant(contexts: Floats) -> bool:
    """Only the first row is read, which is free and is enough to notice a source of zeros."""
    return len(contexts) > 0 and not np.count_nonzero(contexts[0])


def _floats(name: str, values: ArrayLike) -> Floats:
    try:
        array = np.asarray(values, np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be numbers: {error}") from None
    return array if array.flags.writeable else array.copy()  # numba would compile again for read-only


def vector(name: str, values: ArrayLike, size: int) -> Floats:
    array = np.atleast_1d(_floats(name, values))
    if array.shape != (size,):
        raise InputError(f"{name} must be {size} numbers, not an array of shape {array.shape}")
    for cause in unusable(array[None]).values():
        raise InputError(f"{name}{cause}")
    return array


def number(name: str, value: float) -> float:
    array = _floats(name, value)
    if array.ndim:
        raise InputError(f"{name} must be one number, not an array of shape {array.shape}")
    if unusable(array.reshape(1, 1)):
        raise InputError(f"{name} {fault(float(array))}")
    return float(array)


def matrix(name: str, values: ArrayLike, width: int) -> Floats:
    """Rows of `width` numbers. A single vector counts as one row."""
    array = _floats(name, values)
    if array.shape in ((0,), (width,)):
        array = array.reshape(-1, width)
    if array.ndim != 2 or array.shape[1] != width:
        raise InputError(f"{name} must be rows of {width} numbers, not an array of shape {array.shape}")
    for row, cause in unusable(array).items():
        raise InputError(f"{name}[{row}]{cause}")
    return array


def walkable(log: LoggedEvents, live: int) -> None:
    count = len(log.rewards)
    if log.arms.shape != (count,) or log.learnable.shape != (count,):
        raise InputError(f"logged and learnable must have one entry for each of the {count} contexts")
    for name, positions in (("logged", log.arms), ("pools", log.pools)):
        if positions.size and not 0 <= positions.min() <= positions.max() < live:
            raise InputError(f"{name} must hold positions among the {live} live arms")
    if len(log.pools):
        sizes = np.diff(log.starts, prepend=0, append=len(log.pools))
        if len(sizes) != count + 2 or sizes.min() < 0 or sizes[1:-1].max(initial=0) > live:
            raise InputError("pool_starts must mark off one pool of distinct arms for each context")
