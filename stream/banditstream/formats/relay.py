"""The records of the relay topic, and the bookmarks beside the group's offsets. See docs/formats.md."""

import zlib
from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct

from banditstream.arrays import Ints, Mask
from banditstream.formats.ledger import Deed, Erasure, Place, Touch
from banditstream.formats.records import Origin, Records, check_version, decode_own

VERSION = 2


class Parcel(Struct, array_like=True, omit_defaults=True, gc=False):
    """An input record for another shard: where it stood, when it came, its time, and the record itself."""

    partition: int
    offset: int
    arrived_ms: int
    ts: int
    key: bytes | None
    value: bytes | None
    origin: Origin | None = None  # of a mapped role: the real topic and partition


class ImpressionParcel(Parcel, tag=f"impression/{VERSION}", gc=False):
    pass


class ClickParcel(Parcel, tag=f"click/{VERSION}", gc=False):
    pass


class Touched(Struct, array_like=True, tag=f"touched/{VERSION}", gc=False):
    """For the shard of a user and an arm: the user has clicked it."""

    shopper: bytes
    touch: Touch


class Credit(Struct, array_like=True, tag=f"credit/{VERSION}", gc=False):
    """From that shard: an event that belongs to this slot, or no longer does."""

    place: Place
    deed: Deed
    taken_back: bool = False


class Tide(Struct, array_like=True, tag=f"tide/{VERSION}", gc=False):
    """A shard has sent each `Touched` for what Kafka held at one time, and each `Credit` for the other."""

    shard: int
    joined_ms: int
    assigned_ms: int


class Vote(Struct, array_like=True, tag=f"vote/{VERSION}"):
    """Proposes a layout. The first in partition 0 stands."""

    shards: int
    partitioner: Literal["crc32", "murmur2"] | None


class Bookmark(Struct, frozen=True, omit_defaults=True):
    """Committed with a shard's relay offset: where its state is, and what it asks of the others."""

    v: int
    shards: int
    partitioner: Literal["crc32", "murmur2"] | None = None
    serial: int = 0  # of its latest checkpoint...
    relay_from: int = 0  # ...which stands at or after this offset, as do the clicks that it lists
    head: int = 0  # its open windows are among the decisions numbered from `head` up to `tail`...
    tail: int = 0
    decisions_from: int = 0  # ...which stand at or after this offset
    crowded: bool = False  # too many clicks wait for their impressions
    needs_ms: int = 0  # a backlog has filled its memory, until the clicks up to this event time have come


class Checkpoint(Struct, array_like=True, tag=f"checkpoint/{VERSION}"):
    """What a shard writes to its own partition whenever it has joined or closed anything."""

    bookmark: Bookmark
    relay_next: int  # clicks from here on have not been looked at
    live_clicks: bytes  # see `pack_offsets`: those that are held, or that changed an open window
    open_runs: bytes  # see `pack_runs`: the numbers of the open windows, all of which the learner knows
    inputs: dict[str, dict[int, int]]  # by topic: the next offset of each input partition that it reads
    clock_ms: int
    skew_ms: int
    outages: list[tuple[int, int]] = []  # when rewards could not be stored, while that concerns any window
    taught_ms: int = 0  # the latest `ts` of a logged decision that has taught the model
    ledger: int = 0  # the serial of the latest seal in its partition of the ledger


class InputMark(Struct, frozen=True):
    """Committed with an input partition's offset."""

    v: int
    clock_ms: int = 0


class ModelMark(Struct, frozen=True):
    """Committed with the learner's offset: the latest change, and where the snapshot before it begins."""

    v: int
    serial: int
    model_from: int
    commits: int = 0  # counts transactions, also those of a change that was never finished


class _Versioned(Struct):
    v: int


Note = Touched | Credit | Tide | Erasure
Message = ImpressionParcel | ClickParcel | Note | Vote | Checkpoint
encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Message).decode


def decode(records: Records) -> list[Message]:
    return decode_own(records, _decode)


def write_mark(mark: Struct) -> str:
    return msgspec.json.encode(mark).decode()


def read_mark[M: Struct](metadata: str, kind: type[M], version: int = VERSION) -> M | None:
    """None where the offset was not committed by a worker, or was in another version."""
    try:
        found = msgspec.json.decode(metadata, type=_Versioned).v
        check_version(found, VERSION, "the consumer group")
        return msgspec.json.decode(metadata, type=kind) if found == version else None
    except msgspec.DecodeError:
        return None


def pack_offsets(offsets: Ints, end: int) -> bytes:
    """A set of offsets below `end`, as a compressed bitmap that counts back from it."""
    if not len(offsets):
        return b""
    bits = np.zeros(end - int(offsets.min()), np.bool_)
    bits[end - 1 - offsets] = True
    return _compress(np.packbits(bits).tobytes())


def unpack_offsets(packed: bytes, end: int) -> Ints:
    """The offsets, ascending."""
    bits = np.unpackbits(np.frombuffer(zlib.decompress(packed) if packed else b"", np.uint8))
    return end - 1 - np.flatnonzero(bits)[::-1]


def pack_runs(bounds: Ints) -> bytes:
    """Ascending numbers, at which runs begin and end in turn."""
    return _compress(np.diff(bounds, prepend=0).astype("<i8").tobytes())


def unpack_runs(packed: bytes) -> Ints:
    return np.frombuffer(zlib.decompress(packed), "<i8").cumsum()


def in_runs(bounds: Ints, numbers: Ints) -> Mask:
    return np.asarray(bounds.searchsorted(numbers, "right") % 2 == 1)


def _compress(data: bytes) -> bytes:
    packer = zlib.compressobj(
        1, wbits=9, memLevel=2
    )  # setting up the default tables costs more than the work
    return packer.compress(data) + packer.flush()
