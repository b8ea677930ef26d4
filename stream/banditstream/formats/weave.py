"""Joins columns of text into records."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from banditstream.arrays import Bytes, Ints
from banditstream.formats.text import Text
from banditstream.kernel_cache import kernel

_STEP = 32  # bytes copied at a time; every buffer has this many to spare
_LIST, _BYTES = 0xDD, 0xC6  # MessagePack's marks, each followed by a 32-bit length
_NEWLINE = ord("\n")
_unpack = msgspec.msgpack.Decoder(list[bytes]).decode


def weave(pieces: Iterable[bytes | Text]) -> list[bytes]:
    """One record a row: the pieces in order, each fixed or a column. At least one must be a column."""
    # The kernel writes a MessagePack list, because msgspec makes bytes objects far faster than `split`.
    return _unpack(_woven(pieces, listed=True).data.data)


def weave_column(pieces: Iterable[bytes | Text]) -> Text:
    """As `weave`, into a column with a line for each record."""
    return _woven(pieces, listed=False)


def _woven(pieces: Iterable[bytes | Text], listed: bool) -> Text:
    fixed, columns = [b""], []
    for piece in pieces:
        if isinstance(piece, bytes):
            fixed[-1] += piece
        else:
            columns.append(piece)
            fixed.append(b"")
    datas = [column.data.data for column in columns]
    # The largest column, which may be nearly all of a record, is read where it lies.
    largest = max(range(len(datas)), key=lambda at: len(datas[at]))
    apart, datas[largest] = np.frombuffer(datas[largest].toreadonly(), np.uint8), memoryview(b"")
    parts: list[Any] = [*fixed, *datas, bytes(_STEP)]
    bounds = np.array([0, *accumulate(map(len, parts))])
    starts = np.array([column.starts for column in columns])
    rows = starts.shape[1] - 1
    packed = np.empty(5 + rows * (5 + bounds[len(fixed)]) + bounds[-1] + len(apart), np.uint8)
    source, ends = np.frombuffer(b"".join(parts), np.uint8), starts[0].copy()
    _weave(source, bounds, apart, largest, starts, listed, packed, ends)
    return Text(packed[: ends[-1]], ends)


def _typed_copy(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        into, out_of = (
            builder.gep(
                context.make_array(signature.args[at])(context, builder, arguments[at]).data,
                [arguments[at + 1]],
            )
            for at in (0, 2)
        )
        cgutils.raw_memcpy(builder, into, out_of, arguments[4], 1)  # type: ignore[no-untyped-call]

    return types.void(target, types.intp, source, types.intp, types.intp), generate


_copy: Any = intrinsic(_typed_copy)


@kernel(inline="always")
def _append(packed: Bytes, at: int, source: Bytes, start: int, count: int) -> int:
    """What is written past the end is overwritten by the next piece."""
    _copy(packed, at, source, start, _STEP)
    for done in range(_STEP, count, _STEP):
        _copy(packed, at + done, source, start + done, _STEP)
    return at + count


@kernel(inline="always")
def _mark(packed: Bytes, at: int, mark: int, length: int) -> None:
    packed[at] = mark
    for byte in range(4):
        packed[at + 4 - byte] = length >> 8 * byte & 0xFF


# Without numba's runtime, passing an array to a helper costs no reference counting.
@kernel(_nrt=False)
def _weave(
    source: Bytes,
    bounds: Ints,
    apart: Bytes,
    largest: int,
    starts: Ints,
    listed: bool,
    packed: Bytes,
    ends: Ints,
) -> None:
    """`bounds` divides `source` into the prefixes, the ending and each column's data but the `largest`."""
    columns, rows = len(starts), starts.shape[1] - 1
    _mark(packed, 0, _LIST, rows)
    at = ends[0] = 5 * listed
    for row in range(rows):
        record = at = at + 5 * listed
        for column in range(columns):
            at = _append(packed, at, source, bounds[column], bounds[column + 1] - bounds[column])
            start = int(starts[column, row])
            count = int(starts[column, row + 1]) - start - 1
            if column == largest:
                _copy(packed, at, apart, start, count)
                at += count
            else:
                at = _append(packed, at, source, int(bounds[columns + 1 + column]) + start, count)
        at = _append(packed, at, source, bounds[columns], bounds[columns + 1] - bounds[columns])
        if listed:
            _mark(packed, record - 5, _BYTES, at - record)
        else:
            packed[at], at = _NEWLINE, at + 1
        ends[row + 1] = at
