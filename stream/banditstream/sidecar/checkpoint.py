"""The sidecar's whole state as bytes: a line of JSON, then a ZIP of plain arrays and JSON values.

The counts and the offsets that they reach are together, so they cannot disagree.
"""

import io
import zipfile
import zlib
from typing import Any

import msgspec
import numpy as np

from banditstream.errors import InputError
from banditstream.sidecar.migration import from_format_1
from banditstream.sidecar.placement import Placement

VERSION = 2
_DAMAGED = (ValueError, KeyError, EOFError, msgspec.DecodeError, zipfile.BadZipFile, zlib.error)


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
    placements: list[str] = []


def dump(placements: dict[str, Placement], progress: Progress) -> bytes:
    stored = io.BytesIO()
    with zipfile.ZipFile(stored, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        plain = {}
        for number, placement in enumerate(placements.values()):
            for name, value in placement.state(f"{number}.").items():
                if isinstance(value, np.ndarray):
                    with archive.open(f"{name}.npy", "w") as entry:
                        np.save(entry, value, allow_pickle=False)
                else:
                    plain[name] = value
        archive.writestr("values.json", msgspec.json.encode(plain))
    return msgspec.json.encode(_Header(VERSION, progress, list(placements))) + b"\n" + stored.getvalue()


def restore(checkpoint: bytes) -> tuple[dict[str, Placement], Progress]:
    """Raises `InputError` if the checkpoint is damaged, or is from a newer release."""
    line, _, archive = checkpoint.partition(b"\n")
    try:
        version = msgspec.json.decode(line, type=_Version).v
        if version <= VERSION:
            header = msgspec.json.decode(line, type=_Header)
            with np.load(io.BytesIO(archive), allow_pickle=False) as stored:
                values: dict[str, Any] = dict(stored)
            if version == 1:
                return {"": from_format_1(msgspec.json.decode(line), values)}, header.progress
            values |= msgspec.json.decode(values["values.json"])
            placements = {name: Placement() for name in header.placements}
            for number, placement in enumerate(placements.values()):
                placement.load(values, f"{number}.")
            return placements, header.progress
    except _DAMAGED as error:
        raise InputError(f"the checkpoint is damaged ({error})") from None
    raise InputError(f"the checkpoint has format {version} and this release reads {VERSION}: upgrade")
