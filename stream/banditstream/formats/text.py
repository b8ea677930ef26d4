"""Columns of byte strings, held in two arrays: how they are built and hashed."""

from collections.abc import Sequence, Sized
from typing import NamedTuple

import msgspec
import numpy as np
import orjson

from banditstream.arrays import Bytes, Floats, Hashes, Ints, starts_of
from banditstream.kernel_cache import kernel

_ENCODER = msgspec.json.Encoder()
_NEWLINE, _COMMA = b"\n,"


class Text(NamedTuple):
    """Row `i` is `data[starts[i]:starts[i + 1]]`, whose last byte is a separator and not part of it."""

    data: Bytes
    starts: Ints

    def take(self, rows: Ints) -> Text:
        return Text(*_take(self.data, self.starts, rows))

    def between(self, first: int, last: int) -> Text:
        starts = self.starts[first : last + 1]
        return Text(self.data[starts[0] : starts[-1]], starts - starts[0])

    def grouped(self, starts: Ints) -> Text:
        """Runs of rows as single rows, with the separators left between them."""
        return Text(self.data, self.starts[starts])

    def with_commas(self) -> Text:
        data = self.data.copy()
        data[self.starts[1:] - 1] = _COMMA
        return Text(data, self.starts)


def join_starts(parts: Sequence[Ints]) -> Ints:
    """The row starts of ragged arrays laid end to end."""
    shifted, base = [parts[0]], parts[0][-1]
    for starts in parts[1:]:
        shifted.append(starts[1:] + base)
        base += starts[-1]
    return np.concatenate(shifted)


def concat(parts: Sequence[Text]) -> Text:
    return Text(np.concatenate([part.data for part in parts]), join_starts([part.starts for part in parts]))


def from_rows(rows: Sequence[bytes]) -> Text:
    """No row may hold a newline."""
    return Text(np.frombuffer(bytearray(b"\n").join([*rows, b""]), np.uint8), starts_with_separators(rows))


def starts_with_separators(rows: Sequence[Sized]) -> Ints:
    return starts_of(np.fromiter(map(len, rows), np.int64, len(rows)) + 1)


def blank(rows: int) -> Text:
    return Text(np.full(rows, _NEWLINE, np.uint8), np.arange(rows + 1))


def json_column(values: Sequence[object]) -> Text:
    """Each value as compact JSON, on a line of its own."""
    return _split(bytearray(_ENCODER.encode_lines(values)), _NEWLINE, len(values))


def number_column(values: Ints | Floats) -> Text:
    """Each number of a non-empty array as JSON that reads back exactly, with commas between."""
    listed = bytearray(orjson.dumps(values.ravel(), option=orjson.OPT_SERIALIZE_NUMPY))
    del listed[0]
    listed[-1] = _COMMA
    return _split(listed, _COMMA, values.size)


def strings(column: Text) -> list[bytes]:
    """The UTF-8 bytes of each row of a `json_column` of strings."""
    lines = column.data.tobytes()
    if b"\\" in lines:
        return [text.encode() for text in msgspec.json.Decoder(str).decode_lines(lines)]
    return lines[1:-2].split(b'"\n"') if lines else []


def _split(buffer: bytearray, separator: int, rows: int) -> Text:
    data = np.frombuffer(buffer, np.uint8)
    return Text(data, _starts(data, separator, rows))


def hash_ids(ids: Text, seed: int) -> Hashes:
    """A 64-bit hash of each row of a `json_column` of ids. `7` and `"7"` hash alike.

    Bucket assignment and stored sidecar counts depend on these values: they must never change.
    """
    return _hash_ids(ids.data, ids.starts, np.uint64(seed))


@kernel()
def _starts(data: Bytes, separator: int, rows: int) -> Ints:
    starts = np.empty(rows + 1, np.int64)
    starts[0] = 0
    row = np.uint64(1)
    for at in range(len(data)):
        starts[row] = at + 1  # overwritten until the row ends: no branch to mispredict
        row += np.uint64(data[at] == separator)
    return starts


@kernel()
def _take(data: Bytes, starts: Ints, rows: Ints) -> tuple[Bytes, Ints]:
    new_starts = np.empty(len(rows) + 1, np.int64)
    new_starts[0] = 0
    for at, row in enumerate(rows):
        new_starts[at + 1] = new_starts[at] + starts[row + 1] - starts[row]
    new_data = np.empty(new_starts[-1], np.uint8)
    for at, row in enumerate(rows):
        to, start = new_starts[at], starts[row]  # read once, so that the copy is made in vectors
        for step in range(starts[row + 1] - start):
            # Unsigned indices spare numba's check for negative ones.
            new_data[np.uint64(to + step)] = data[np.uint64(start + step)]
    return new_data, new_starts


@kernel(inline="always")
def _mix(value: np.uint64) -> np.uint64:
    """The SplitMix64 finaliser: a bijection in which every input bit reaches every output bit."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel(inline="always")
def _hash_id(data: Bytes | bytes, first: int, last: int, seed: np.uint64) -> np.uint64:
    quoted = int(data[first] == 34)
    first, last = first + quoted, last - quoted
    state = _mix(_mix(seed + np.uint64(0x9E3779B97F4A7C15)) ^ np.uint64(last - first))
    for start in range(first, last, 8):
        word = np.uint64(0)
        for at in range(start, min(start + 8, last)):
            word = (word << np.uint64(8)) | np.uint64(data[at])
        state = _mix(state ^ word)
    return state


@kernel()
def _hash_ids(data: Bytes, starts: Ints, seed: np.uint64) -> Hashes:
    hashes = np.empty(len(starts) - 1, np.uint64)
    for row in range(len(hashes)):
        hashes[row] = _hash_id(data, starts[row], starts[row + 1] - 1, seed)
    return hashes


@kernel()
def hash_pair(seeds: Hashes, out: Hashes, pair: bytes, second: int) -> None:
    """As `hash_ids` for two ids laid end to end: one under the first seed, the other under the rest."""
    out[0] = _hash_id(pair, 0, second, seeds[0])
    for at in range(1, len(seeds)):
        out[at] = _hash_id(pair, second, len(pair), seeds[at])
