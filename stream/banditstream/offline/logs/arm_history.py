"""A recording's arms.jsonl: which arms were in the pool when, and with which features."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from banditstream.arrays import Ints
from banditstream.engine.events import parse_time
from banditstream.errors import InputError
from banditstream.offline.logs.files import json_lines

Time = int | float | str | None
Features = list[float] | dict[str, Any] | None


class _Arm(msgspec.Struct):
    id: int | str
    ts: Time = None
    features: Features = None
    retired: bool = False
    expires: Time = None


class Change(NamedTuple):
    time_ms: int
    arm: str
    live: bool
    features: Features
    line: int


def time_ms(value: Time, path: Path, line: int) -> int:
    """0 when there is none. Times only put things in order here, so any whole number will do."""
    if value is None or (isinstance(value, int) and abs(value) < 2**62):
        return value or 0
    try:
        return parse_time(value)
    except ValueError as error:
        raise InputError(f"{path}, line {line}: the time {error}") from None


def times_ms(values: list[Time], path: Path, lines: list[int]) -> Ints:
    if set(map(type, values)) == {int} and (times := np.array(values)).dtype == np.int64:
        return times
    return np.array([time_ms(value, path, line) for value, line in zip(values, lines, strict=True)], np.int64)


def read_changes(path: Path) -> list[Change]:
    """In time order. An expiry is a change too, unless a later record of that arm came first."""
    records = [
        (time_ms(arm.ts, path, line), line, arm)
        for lines, arms in json_lines(path, _Arm)
        for line, arm in zip(lines, arms, strict=True)
    ]
    changes: list[Change] = []
    replaced_at: dict[str, int] = {}
    for time, line, record in sorted(records, reverse=True):
        arm = str(record.id)
        if record.expires is not None:
            expiry = max(time, time_ms(record.expires, path, line))
            if expiry < replaced_at.get(arm, expiry + 1):
                changes.append(Change(expiry, arm, False, None, line))
        changes.append(Change(time, arm, not record.retired, record.features, line))
        replaced_at[arm] = time
    changes.reverse()  # so that changes at one time keep the file's order
    return sorted(changes, key=lambda change: change.time_ms)


def pools_over_time(changes: list[Change]) -> Iterator[tuple[int, set[str]]]:
    """The pool after each change. It is the same set each time, changed in place."""
    live: set[str] = set()
    for change in changes:
        if change.live:
            live.add(change.arm)
        else:
            live.discard(change.arm)
        yield change.time_ms, live
