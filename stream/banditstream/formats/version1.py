"""What version 1 stored in the model topic and the group's offsets. It is read once, by an upgrade."""

import struct
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from banditstream.arrays import Floats

_HEADER = struct.Struct("<HHHIqq")  # the version, the shape, the serial, the event time
IMPORTED = -1  # in place of a cell's partition. Its seal is then the time until which it waits for its arm


class Bookmark(Struct):
    """Beside the offset of an impressions partition, which was also the shard of its windows."""

    serial: int = 0
    head: int = 0
    tail: int = 0
    decisions_from: int = 0


class _Retired(Struct):
    archive: int = -1  # the serial that wrote it, or -1 while it is empty


class Checkpoint(Struct):
    bookmark: Bookmark
    partitions: int
    impressions_next: int
    clicks_next: int
    live_clicks: bytes
    cells: int  # how many unsealed ones its partition has
    learned: int
    arms_reported: dict[int, int]
    retired: _Retired = msgspec.field(default_factory=_Retired)


class Cell(NamedTuple):
    """One partition's statistics of an arm in a slot. It was sealed when the arm had left the pool."""

    partition: int
    slot: int
    seal: int
    arm: str
    clock_ms: int
    features_version: int  # the offset in the arms topic, or -1 for an arm that was never published
    numbers: Floats  # the features, and then the row


def is_version1(key: bytes) -> bool:
    return key.startswith((b"cell/", b"archive/", b"partition/"))


class Stored:
    """The latest record of each key."""

    def __init__(self, checkpoints_only: bool = False) -> None:
        self.checkpoints: dict[int, Checkpoint] = {}
        self.cells: dict[bytes, Cell] = {}
        self.archive, self.archive_clock_ms = np.zeros(0), 0
        self.clock_ms = 0
        self._checkpoints_only = checkpoints_only
        self._parts: dict[tuple[int, int], Floats] = {}

    def read(self, key: bytes, value: bytes | None) -> None:
        if value is None:
            self.cells.pop(key, None)
            return
        *_, serial, clock_ms = _HEADER.unpack_from(value)
        self.clock_ms = max(self.clock_ms, clock_ms)
        (kind, number, *rest), body = key.split(b"/", 4), memoryview(value)[_HEADER.size :]
        if kind == b"partition":
            self.checkpoints[int(number)] = msgspec.msgpack.decode(body, type=Checkpoint)
        elif self._checkpoints_only:
            pass
        elif kind == b"cell":
            (slot, seal, arm), version = rest, int.from_bytes(body[:8], "little", signed=True)
            numbers = np.frombuffer(body, "<f8", offset=8)
            self.cells[key] = Cell(
                int(number), int(slot), int(seal), arm.decode(), clock_ms, version, numbers
            )
        else:
            numbers = np.frombuffer(body, "<f8")  # the first says how many parts there are
            self._parts = {place: part for place, part in self._parts.items() if place[0] == serial}
            self._parts[serial, int(number)] = numbers[1:]
            if len(self._parts) == numbers[0]:
                self.archive = np.concatenate([self._parts[place] for place in sorted(self._parts)])
                self.archive_clock_ms = clock_ms

    @property
    def whole(self) -> bool:
        """Whether all is there that the checkpoints list."""
        unsealed = [cell.partition for cell in self.cells.values() if not cell.seal]
        return all(
            unsealed.count(partition) == checkpoint.cells
            and (checkpoint.retired.archive < 0 or len(self.archive))
            for partition, checkpoint in self.checkpoints.items()
        )
