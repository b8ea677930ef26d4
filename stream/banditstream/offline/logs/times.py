"""The times of outcomes and arm records."""

from pathlib import Path

import numpy as np

from banditstream.arrays import Ints
from banditstream.errors import InputError
from banditstream.formats.events import Time, parse_time


def ordering_ms(value: Time | None) -> int:
    """0 when there is none. Any whole number will do to put things in order. Raises `InputError`."""
    if value is None or (isinstance(value, int) and abs(value) < 2**62):
        return value or 0
    try:
        return parse_time(value)
    except InputError as error:
        raise InputError(f"the time {error}") from None


def times_ms(values: list[Time | None], path: Path, lines: list[int]) -> Ints:
    if set(map(type, values)) == {int} and (times := np.array(values)).dtype == np.int64:
        return times
    parsed: list[int] = []
    try:
        parsed.extend(map(ordering_ms, values))
    except InputError as error:
        raise InputError(f"{path}, line {lines[len(parsed)]}: {error}") from None
    return np.array(parsed, np.int64)
