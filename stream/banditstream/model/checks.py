"""Turn a caller's values into arrays that the kernels can trust, or say what is wrong with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from banditstream import frames
from banditstream.arrays import Floats, Ints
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


def _as_series(name: str, values: Any) -> Any:
    """A frame of one column stands for that column."""
    if type(values) is np.ndarray or not frames.is_frame(values):
        return values
    if len(found := frames.names(values)) != 1:
        raise InputError(f"{name} must be one column, not a frame of {len(found)}")
    return frames.column(values, found[0])


def listed(name: str, values: Any) -> list[Any]:
    """The items of a collection, by position."""
    if isinstance(values, np.ndarray) and values.ndim:
        return values.tolist()  # type: ignore[no-any-return]
    if frames.is_series(values := _as_series(name, values)):
        return frames.cells(values)
    if isinstance(values, str | bytes | np.ndarray) or not hasattr(values, "__iter__"):
        raise InputError(f"{name} must be a list of arm ids, not {values!r}")
    return list(values)


def whole_numbers(name: str, values: ArrayLike) -> Ints:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"{name} must be whole numbers, not {array.dtype} values")
    return np.array(array, np.int64)


def _floats(name: str, values: ArrayLike) -> Floats:
    try:
        if isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(np.float64), np.nan)
        array = np.asarray(values, np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be numbers: {error}") from None
    return array if array.flags.writeable else array.copy()  # numba would compile again for read-only


def vector(name: str, values: ArrayLike, size: int, features: Sequence[str] | None = None) -> Floats:
    array = np.atleast_1d(_floats(name, _as_series(name, values)))
    if array.shape != (size,):
        raise InputError(f"{name} must be {size} numbers, not an array of shape {array.shape}")
    for cause in unusable(array[None]).values():
        raise InputError(f"{name}{_named(cause, features)}")
    return array


def number(name: str, value: float) -> float:
    array = _floats(name, value)
    if array.ndim:
        raise InputError(f"{name} must be one number, not an array of shape {array.shape}")
    if unusable(array.reshape(1, 1)):
        raise InputError(f"{name} {fault(float(array))}")
    return float(array)


def matrix(name: str, values: ArrayLike, width: int, features: Sequence[str] | None = None) -> Floats:
    """Rows of `width` numbers. A single vector counts as one row."""
    array = _floats(name, values)
    if array.shape in ((0,), (width,)):
        array = array.reshape(-1, width)
    if array.ndim != 2 or array.shape[1] != width:
        raise InputError(f"{name} must be rows of {width} numbers, not an array of shape {array.shape}")
    for row, cause in unusable(array).items():
        raise InputError(f"{name}[{row}]{_named(cause, features)}")
    return array


def _named(cause: str, features: Sequence[str] | None) -> str:
    """A cause from `unusable`, with the feature's name in place of its position."""
    position, _, rest = cause[1:].partition("]")
    return f"[{features[int(position)]!r}]{rest}" if features else cause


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
