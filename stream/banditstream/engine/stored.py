"""The format of the model topic, and of the bookmark beside each committed offset. See docs/formats.md."""

import struct
import zlib
from typing import NamedTuple

import msgspec
import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.errors import ClusterError, SettingsError

FORMAT = 1
ARCHIVE_PART = 1 << 20  # numbers in one record: a wide hybrid model's archive outgrows any message
_HEADER = struct.Struct("<HHHIqq")  # format, the three fields of `Shape`, serial, event time
_CELL = struct.Struct("<q")  # version of the features
_NEW_MODEL = (
    "Put the settings back, or start a new model beside the old one with its own kafka.group_id and its own "
    "decisions, outcomes, model and sidecar topics (see docs/operations.md)"
)


class Shape(NamedTuple):
    """What the statistics mean. Rows of different shapes must never be added."""

    context_dim: int
    arm_dim: int
    features: int  # a checksum of the feature definitions


class Bookmark(msgspec.Struct, frozen=True):
    """Committed with a partition's impression offset: all that is needed to find its state."""

    serial: int = 0  # of its latest checkpoint
    model_from: int = 0  # its live records all stand at or after this offset of the model topic
    head: int = 0  # its open windows are the decisions numbered from `head` up to `tail`...
    tail: int = 0
    decisions_from: int = 0  # ...which stand at or after this offset
    v: int = FORMAT


class Retired(msgspec.Struct, frozen=True):
    """What retired arms had left in the model topic. Only the owner of partition 0 takes any of it away."""

    archive: int = -1  # the serial that wrote it, or -1 while it is empty
    sealed: dict[int, tuple[int, int]] = {}  # by partition: its latest seal, and its number of sealed rows


class Checkpoint(msgspec.Struct, frozen=True):
    """The last record that a partition writes to the model topic in each transaction."""

    bookmark: Bookmark
    partitions: int
    impressions_next: int
    clicks_next: int
    live_clicks: bytes  # see `pack_offsets`
    cells: int  # how many unsealed rows it has
    learned: int
    pool_progress: tuple[int, int]
    arms_reported: dict[int, int]  # partition 0 only: bad arm records before these offsets are dead letters
    retired: Retired = Retired()  # partition 0 only


class CellRecord(NamedTuple):
    features_version: int
    features: Floats
    row: Floats


def cell_key(partition: int, slot: int, seal: int, arm: str) -> bytes:
    return b"cell/%d/%d/%d/%s" % (partition, slot, seal, arm.encode())


def archive_entries(head: bytes, archive: Floats) -> list[tuple[bytes, bytes]]:
    """Each part's key says which it is, and its first number how many there are."""
    parts = np.split(archive, range(ARCHIVE_PART, len(archive), ARCHIVE_PART))
    return [
        (b"archive/%d" % at, head + np.append(len(parts), part).tobytes()) for at, part in enumerate(parts)
    ]


def checkpoint_key(partition: int) -> bytes:
    return b"partition/%d" % partition


def header(shape: Shape, serial: int, clock_ms: int) -> bytes:
    return _HEADER.pack(FORMAT, *shape, serial, clock_ms)


def cell_body(record: CellRecord) -> bytes:
    return _CELL.pack(record.features_version) + record.features.tobytes() + record.row.tobytes()


def read_header(value: bytes, shape: Shape) -> tuple[int, int, memoryview]:
    """The serial, event time and body. Raises if the record is of another format or shape."""
    version, context_dim, arm_dim, features, serial, clock_ms = _HEADER.unpack_from(value)
    check_format(version, "the model topic")
    if (context_dim, arm_dim) != shape[:2]:
        raise SettingsError(
            f"the stored model has context_dim {context_dim} and arm_dim {arm_dim}, but the settings give "
            f"{shape.context_dim} and {shape.arm_dim}. {_NEW_MODEL}"
        )
    if features != shape.features:
        raise SettingsError(f"the stored model was learned with other [features] settings. {_NEW_MODEL}")
    return serial, clock_ms, memoryview(value)[_HEADER.size :]


def read_cell(body: memoryview, shape: Shape) -> CellRecord:
    numbers = np.frombuffer(body, np.float64, offset=_CELL.size)
    (version,) = _CELL.unpack_from(body)
    return CellRecord(version, numbers[: shape.arm_dim], numbers[shape.arm_dim :])


def read_bookmark(metadata: str) -> Bookmark | None:
    """None where the offset was not committed by a worker."""
    try:
        bookmark = msgspec.json.decode(metadata, type=Bookmark)
    except msgspec.DecodeError:
        return None
    check_format(bookmark.v, "the consumer group")
    return bookmark


def check_format(version: int, where: str) -> None:
    if version != FORMAT:
        raise ClusterError(
            f"{where} holds format {version}, and this banditstream reads format {FORMAT}: "
            "upgrade it, or check that nothing else writes there"
        )


def pack_offsets(offsets: Ints, end: int) -> bytes:
    """A set of offsets below `end`, as a compressed bitmap that counts back from it."""
    if not len(offsets):
        return b""
    bits = np.zeros(end - int(offsets.min()), np.bool_)
    bits[end - 1 - offsets] = True
    packer = zlib.compressobj(
        1, wbits=9, memLevel=2
    )  # setting up the default tables costs more than the work
    return packer.compress(np.packbits(bits).tobytes()) + packer.flush()


def unpack_offsets(packed: bytes, end: int) -> Ints:
    """The offsets, ascending."""
    bits = np.unpackbits(np.frombuffer(zlib.decompress(packed) if packed else b"", np.uint8))
    return end - 1 - np.flatnonzero(bits)[::-1]
