"""The sidecar's whole state as one Kafka record: a line of JSON, then a NumPy archive of plain arrays.

The counts and the offsets that they reach are in the same record, so they cannot disagree.
"""

import io
import zipfile
import zlib

import msgspec
import numpy as np

from banditstream.errors import InputError
from banditstream.sidecar.relative import Shares
from banditstream.sidecar.tally import Tally

VERSION = 2


class Gap(msgspec.Struct):
    """The latest time that counts were lost."""

    ts: int
    message: str


class Progress(msgspec.Struct):
    topic: str
    offsets: dict[int, int] = {}  # the next to read, by partition
    last_intake_ms: int | None = None  # by the wall clock
    missed: int = 0  # offsets that expired before they were read
    gap: Gap | None = None


class _Version(msgspec.Struct):
    v: int


class _Header(_Version):
    progress: Progress
    shares: Shares | None
    labels: list[str | None]


def dump(tally: Tally, progress: Progress) -> bytes:
    archive = io.BytesIO()
    np.savez_compressed(archive, allow_pickle=False, **tally.arrays())
    header = _Header(VERSION, progress, tally.lift.shares, tally.arms.labels)
    return msgspec.json.encode(header) + b"\n" + archive.getvalue()


def restore(checkpoint: bytes) -> tuple[Tally, Progress]:
    """Raises `InputError` if the record is damaged, or is from a newer release."""
    line, _, archive = checkpoint.partition(b"\n")
    try:
        version = msgspec.json.decode(line, type=_Version).v
        if version <= VERSION:
            header = msgspec.json.decode(line, type=_Header)
            tally = Tally(header.shares)
            tally.arms.labels = header.labels
            with np.load(io.BytesIO(archive), allow_pickle=False) as stored:
                for name, array in tally.arrays().items():
                    old = stored[name]
                    # Format 1 had fewer buckets, and the new ones come last.
                    array[tuple(map(slice, old.shape)) if version == 1 else ...] = old
            return tally, header.progress
    except (ValueError, KeyError, EOFError, msgspec.DecodeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"the checkpoint is damaged ({error})") from None
    raise InputError(f"the checkpoint has format {version} and this release reads {VERSION}: upgrade")
