"""A pandas or Polars frame, as the vectors that a policy was trained on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from banditstream import frames
from banditstream.arrays import Floats, Mask
from banditstream.errors import InputError


def columns_by_name(
    frame: Any, columns: Sequence[str], schema: dict[str, Any] | None, is_read: Mask, side: str = "context"
) -> Floats:
    """The frame needs what lies behind each column that `is_read`, and may hold more. Raises `InputError`."""
    if frames.is_unnamed(frame) and not set(columns) & set(frames.names(frame)):
        return frames.numbers(frame, frames.names(frame))
    if schema:
        return _encoded(frame, schema, is_read, side)
    vectors, read = np.zeros((len(frame), len(is_read))), np.flatnonzero(is_read).tolist()
    if read and not columns:
        raise InputError(
            f"the policy does not know its {side} columns by name, so give it an array in the trained order"
        )
    vectors[:, read] = frames.numbers(frame, [columns[at] for at in read])
    return vectors


def _encoded(frame: Any, schema: dict[str, Any], is_read: Mask, side: str) -> Floats:
    from banditstream.features.encoders import Named  # loads numba, which nothing else here needs

    encoder, given = Named(schema, side), frames.names(frame)
    encoder.drops.quiet = True
    for name in (name for name, read in zip(encoder.names, is_read, strict=True) if name and read):
        if name not in given:
            frames.column(frame, encoder.paths[name][0])  # raises, unless its group has a column
    vectors, refused = encoder.encode(frame)
    for row, cause in sorted(refused.items())[:1]:
        raise InputError(f"row {row + 1}: {cause}")
    return vectors
