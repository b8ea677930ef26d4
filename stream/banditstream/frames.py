"""Read pandas and Polars frames and series by column name and row position, importing neither library.

A pandas index is never consulted, so a filtered, sorted or concatenated frame reads like a fresh one.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from banditstream.arrays import Floats
from banditstream.errors import InputError


def is_frame(value: object) -> bool:
    return hasattr(type(value), "columns") and hasattr(type(value), "to_numpy")


def is_series(value: object) -> bool:
    return hasattr(type(value), "to_list") and hasattr(type(value), "to_numpy")


def names(frame: Any) -> list[str]:
    """The columns' names, as text. Raises `InputError` if one repeats."""
    found = [str(label) for label in frame.columns]
    if len(set(found)) < len(found):
        raise InputError(f"two columns are named {Counter(found).most_common(1)[0][0]!r}")
    return found


def is_unnamed(frame: Any) -> bool:
    """Whether the columns have only the names that a frame made from an array gets, in their order."""
    return [name.removeprefix("column_") for name in names(frame)] == list(
        map(str, range(len(frame.columns)))
    )


def column(frame: Any, name: str) -> Any:
    """One column, as a series of the frame's own library. Raises `InputError` if it is missing."""
    return frame[_labels(frame, [name])[0]]


def cells(series: Any) -> list[Any]:
    """Plain Python values in row order. Whatever the library counts as missing is None."""
    if not hasattr(series, "isna"):
        return list(series.to_list())
    return [
        None if missing else value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        for value, missing in zip(series.to_list(), series.isna().to_list(), strict=True)
    ]


def records(frame: Any) -> list[dict[str, Any]]:
    """Each row as an object, as an event would carry it. Missing cells are left out."""
    found = names(frame)
    rows = zip(*(cells(frame[label]) for label in frame.columns), strict=True)
    return [{name: cell for name, cell in zip(found, row, strict=True) if cell is not None} for row in rows]


def numbers(frame: Any, wanted: Sequence[str]) -> Floats:
    """A new (rows, wanted) array, with NaN where a cell is missing.

    Raises `InputError` for a column that is missing or holds neither numbers nor booleans.
    """
    matrix = np.empty((len(frame), len(wanted)))
    for at, label in enumerate(_labels(frame, wanted)):
        values = frame[label].to_numpy()
        try:
            if values.dtype.kind in "mMc" or values.ndim != 1:
                raise TypeError(f"its type is {frame[label].dtype}")
            matrix[:, at] = cells(frame[label]) if values.dtype == object else values
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"column {wanted[at]!r} must be numbers: {error}") from None
    return matrix


def _labels(frame: Any, wanted: Sequence[str]) -> list[Any]:
    labels = dict(zip(names(frame), frame.columns, strict=True))
    for name in wanted:
        if name not in labels:
            raise InputError(f"there is no column {name!r}; the columns are {', '.join(labels)}")
    return [labels[name] for name in wanted]
