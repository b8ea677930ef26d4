"""Columns of byte strings, held in two arrays, and the stable hash of ids."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numba import njit

from banditstream.arrays import Bytes, Hashes, Ints

_ENCODER = msgspec.json.Encoder()
_NEWLINE = 10


class Text(NamedTuple):
    """Row `i` is `data[starts[i]:starts[i + 1]]`. Each row ends with a newline and holds no other."""

    data: Bytes
    starts: Ints

    def take(self, rows: Ints) -> "Text":
        return Text(*_take(self.data, self.starts, rows))


def from_lines(lines: bytes) -> Text:
    data = np.frombuffer(lines, np.uint8).copy()
    return Text(data, _line_starts(data))


def json_column(values: Sequence[object]) -> Text:
    """Each value as compact JSON."""
    return from_lines(_ENCODER.encode_lines(values))


def hash_ids(ids: Text, seed: int) -> Hashes:
    """A 64-bit hash of each row of a `json_column` of ids. `7` and `"7"` hash alike.

    Bucket assignment and stored sidecar counts depend on these values: they must never change.
    """
    return _hash_ids(ids.data, ids.starts, np.uint64(seed))


@njit(cache=True)
def _line_starts(data: Bytes) -> Ints:
    count = 0
    for byte in data:
        count += byte == _NEWLINE
    starts = np.zeros(count + 2, np.int64)
    row = 1
    for at in range(len(data)):
        starts[row] = at + 1
        row += data[at] == _NEWLINE
    return starts[: count + 1]


@njit(cache=True)
def _take(data: Bytes, starts: Ints, rows: Ints) -> tuple[Bytes, Ints]:
    new_starts = np.zeros(len(rows) + 1, np.int64)
    for at, row in enumerate(rows):
        new_starts[at + 1] = new_starts[at] + starts[row + 1] - starts[row]
    new_data = np.empty(new_starts[-1], np.uint8)
    for at, row in enumerate(rows):
        for step in range(starts[row + 1] - starts[row]):
            new_data[new_starts[at] + step] = data[starts[row] + step]
    return new_data, new_starts


@njit(cache=True, inline="always")
def _mix(value: np.uint64) -> np.uint64:
    """The SplitMix64 finaliser: a bijection in which every input bit reaches every output bit."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@njit(cache=True)
def _hash_ids(data: Bytes, starts: Ints, seed: np.uint64) -> Hashes:
    hashes = np.empty(len(starts) - 1, np.uint64)
    for row in range(len(hashes)):
        quoted = int(data[starts[row]] == 34)
        first, last = starts[row] + quoted, starts[row + 1] - 1 - quoted
        state = _mix(_mix(seed + np.uint64(0x9E3779B97F4A7C15)) ^ np.uint64(last - first))
        for start in range(first, last, 8):
            word = np.uint64(0)
            for at in range(start, min(start + 8, last)):
                word = (word << np.uint64(8)) | np.uint64(data[at])
            state = _mix(state ^ word)
        hashes[row] = state
    return hashes
