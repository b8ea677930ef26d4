"""Reads a file of events in blocks, with the time and id of each line, and without decoding the rest."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from banditstream.arrays import Bytes, Hashes, Ints
from banditstream.errors import InputError
from banditstream.files import open_bytes
from banditstream.formats import text
from banditstream.formats.events import Id, Time, parse_time
from banditstream.formats.records import Records
from banditstream.formats.text import Text
from banditstream.kernel_cache import kernel

TS, KEY, LINE = range(3)
UNUSABLE, UNDATED = -1, 0  # in place of a time
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, InputError)

_BLOCK_BYTES = 4 << 20
_LINE_BYTES = 16 << 20  # far more than an event may have; the rest of a longer line is passed over
_NEWLINE, _QUOTE, _BACKSLASH, _COLON, _COMMA, _SPACE, _ZERO, _NINE = b'\n"\\:, 09'
_OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST, _I, _D, _T, _S = b"{}[]idts"


class Lines(NamedTuple):
    """Lines of one file. `labels` has a row for each: its time, its id's key, and its number."""

    text: Text
    labels: Ints

    @property
    def size(self) -> int:
        return len(self.labels)

    @property
    def ts(self) -> Ints:
        return self.labels[:, TS]

    def between(self, first: int, last: int) -> Lines:
        return Lines(self.text.between(first, last), self.labels[first:last])

    def take(self, rows: Ints) -> Lines:
        return Lines(self.text.take(rows), self.labels.take(rows, axis=0))

    def value(self, row: int) -> bytes:
        return self.text.data[self.text.starts[row] : self.text.starts[row + 1] - 1].tobytes()

    def values(self) -> list[bytes]:
        """Each still ends in its newline."""
        return io.BytesIO(self.text.data.data).readlines()

    def records(self, name: str) -> Records:
        """As the engine takes them: a line's number is its offset, and its time the record's timestamp."""
        partitions = np.zeros(self.size, np.int64)
        return Records(name, self.values(), partitions, self.labels[:, LINE], lambda _: None, self.ts.item)


NO_LINES = Lines(text.blank(0), np.zeros((0, 3), np.int64))


def concat(parts: Sequence[Lines]) -> Lines:
    if len(parts) < 2:
        return parts[0] if parts else NO_LINES
    return Lines(text.concat([part.text for part in parts]), np.concatenate([part.labels for part in parts]))


def keys_of(ids: Text) -> Ints:
    """A 64-bit key for each row of a `json_column` of ids."""
    hashes: Hashes = text.hash_ids(ids, 0x4D5)
    return hashes.view(np.int64)


class Head(msgspec.Struct, gc=False):
    """What every kind of event has."""

    id: Id
    ts: Time | None = None


class _Nameless(msgspec.Struct, gc=False):
    id: None = None
    ts: Time | None = None
    user: Id | None = None
    arm: Id | None = None
    corrects: Head | None = None


_decode_head, _decode_nameless = msgspec.json.Decoder(Head).decode, msgspec.json.Decoder(_Nameless).decode
decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def decode_head(value: bytes) -> Head:
    """A correction has its outcome's. An event that names only a user and an arm has the id ""."""
    try:
        return _decode_head(value)
    except msgspec.ValidationError:
        found = _decode_nameless(value)
        if found.corrects is None and None in (found.user, found.arm):
            raise
        return found.corrects or Head("", found.ts)


def read_lines(path: Path) -> Iterator[Lines]:
    """The lines that are not blank, in the file's order. A time may be `UNUSABLE` or `UNDATED`."""
    first_line = 1
    with open_bytes(path) as file:
        while block := bytearray(file.read(_BLOCK_BYTES)):
            block += file.readline(_LINE_BYTES)
            if not block.endswith(b"\n"):
                while (rest := file.readline(_LINE_BYTES)) and not rest.endswith(b"\n"):
                    pass
                block += b"\n"
            data = np.frombuffer(block, np.uint8)
            starts = np.concatenate([[0], np.flatnonzero(data == _NEWLINE) + 1])
            yield _label(Text(data, starts), first_line)
            first_line += len(starts) - 1


def _label(rows: Text, first_line: int) -> Lines:
    times, spans = _scan(rows.data, rows.starts)
    keys = keys_of(Text(rows.data, spans).take(np.arange(0, len(spans), 2)))
    lines = Lines(rows, np.column_stack([times, keys, np.arange(len(times)) + first_line]))
    blank, named, ids = [], [], []
    for row in np.flatnonzero(times == UNUSABLE).tolist():
        value = lines.value(row)
        if not value.strip():
            blank.append(row)
            continue
        try:
            head = decode_head(value)
            lines.ts[row] = UNDATED if head.ts is None else parse_time(head.ts)
        except UNREADABLE:
            continue
        named.append(row)
        ids.append(head.id)
    if ids:
        lines.labels[named, KEY] = keys_of(text.json_column(ids))
    return lines.take(np.delete(np.arange(lines.size), blank)) if blank else lines


@kernel(inline="always")
def _after_string(data: Bytes, at: int, end: int) -> int:
    """From an opening quote to just past the closing one. `end` for one that has escapes or never closes."""
    for step in range(at + 1, end):
        if data[step] == _QUOTE:
            return step + 1
        if data[step] == _BACKSLASH:
            break
    return end


@kernel()
def _scan(data: Bytes, starts: Ints) -> tuple[Ints, Ints]:
    """Each line's `ts`, and where its `id` begins and ends (a byte further, as `Text` has it).

    It knows only an id without escapes and a time of 12 to 14 digits. Other lines get `UNUSABLE`.
    """
    times, spans = np.empty(len(starts) - 1, np.int64), np.empty(2 * len(starts) - 2, np.int64)
    for row in range(len(times)):
        at, end = starts[row], starts[row + 1] - 1
        spans[2 * row], spans[2 * row + 1] = end, end + 1
        depth, time, has_id = 0, UNUSABLE, False
        while at < end and not (has_id and time != UNUSABLE):
            byte = data[at]
            if byte != _QUOTE:
                depth += (byte == _OPEN) + (byte == _OPEN_LIST) - (byte == _CLOSE) - (byte == _CLOSE_LIST)
                at += 1
                continue
            name, at = at, _after_string(data, at, end)
            if depth != 1 or at - name != 4 or data[at] != _COLON:
                continue
            first = last = at + 1 + (data[at + 1] == _SPACE)
            number = 0
            while _ZERO <= data[last] <= _NINE and last - first < 18:
                number = number * 10 + (data[last] - _ZERO)
                last += 1
            whole = last > first and (data[last] == _COMMA or data[last] == _CLOSE)
            if data[name + 1] == _T and data[name + 2] == _S:
                if not (whole and 10**11 <= number < 10**14):
                    break
                time, at = number, last
            elif data[name + 1] == _I and data[name + 2] == _D:
                at = _after_string(data, first, end) if data[first] == _QUOTE else last if whole else end
                has_id = at < end
                spans[2 * row], spans[2 * row + 1] = first, at + 1
        times[row] = time if has_id else UNUSABLE
    return times, spans
