"""The records of the model topic: snapshots and deltas, each cut into parts. See docs/formats.md."""

import struct
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from banditstream.arrays import Ints, Mask
from banditstream.errors import SettingsError
from banditstream.formats.lessons import Blob, Closed, Columns, Corrected, Forget, Opened
from banditstream.formats.records import STOCK_BYTES, check_version

VERSION = 2
PART_BYTES = STOCK_BYTES - 1000
HEADER = struct.Struct(
    "<HHHIqII"
)  # the version, the three fields of `Shape`, the serial, the part, the parts
NEW_MODEL = (
    "Put the settings back, or start a new model beside the old one with its own kafka.group_id and its own "
    "decisions, outcomes, model and sidecar topics (see docs/operations.md)"
)

Entry = tuple[bytes, bytes | None]  # a key and a value


class Shape(NamedTuple):
    """What the statistics mean. Rows of different shapes must never be added. The wide model's has 0, 0."""

    context_dim: int
    arm_dim: int
    features: int  # a checksum of the feature definitions


class Standing(Struct):
    """The numbers that go with a model's statistics."""

    learned: int = 0  # outcomes
    latest_ts: int = 0  # of those
    clock_ms: int = 0  # event time
    anchor_ms: int = 0  # the time at which an outcome has weight 1 in the stored rows
    half_life_s: float | None = None
    latest_decided_ms: int = 0
    counted_after_ms: int = 0  # windows decided earlier are not counted as open

    def open_since(self, decided: Ints) -> Mask:
        """Note windows that were decided at these times, and say which of them count as open."""
        self.latest_decided_ms = max(self.latest_decided_ms, int(decided.max()))
        return decided > self.counted_after_ms

    def count(self, counts: Mask, ts: Ints) -> None:
        """Note windows that have closed, of which those that `counts` marks are learned."""
        self.learned += (learned := int(np.count_nonzero(counts)))
        self.latest_ts = max(self.latest_ts, int((ts if learned == len(ts) else ts[counts]).max(initial=0)))


class WeightChange(Struct):
    """The arrays of the wide model's `Change`."""

    buckets: int
    entries: bytes
    values: bytes
    places: bytes
    weights: bytes


class Statistics(Struct):
    """All of a model's statistics, or what has changed: applied in the order of these fields."""

    standing: Standing
    dropped: list[str]
    lessons: list[Opened | Closed | Corrected]  # in place of rows, where they are smaller
    cells: list[tuple[str, int]]
    rows: bytes
    archive: bytes | None
    weights: WeightChange | None = None  # all that the wide model has, with the standing
    guard: tuple[bytes, bytes] | None = (
        None  # places in the books of the exact model's guard, and their values
    )
    pasts: dict[str, tuple[bytes, bytes, int]] = {}  # by arm: the fields of `model.past.Past`
    absent: bytes | None = None  # as in `model.Totals`
    columns: Columns | None = None  # under a schema; also those of the features in its `Change`


class Kept(Struct, frozen=True):
    """Statistics as they were before a place in the lessons topic, from which `model forget` starts."""

    blob: Blob
    lessons_next: int
    latest_ts: int
    time_ms: int


class Change(Struct):
    """A snapshot, or a delta from the change before it."""

    statistics: Statistics
    lessons_next: int
    arms: list[str]
    features: bytes
    arm_states: bytes  # four numbers an arm: see `Knowledge`
    arms_next: dict[int, int]
    arms_reported: dict[int, int]  # bad arm records before these offsets are dead letters already
    progress: dict[int, tuple[int, int]]  # by shard: see `lessons.Progress`
    shards: int
    kept: list[Kept]
    rules: list[Forget] | None  # only in a snapshot
    descriptions: dict[
        str, bytes | None
    ] = {}  # for the wide model: arms' features as JSON, or None if retired
    placements: dict[str, Change] = {}  # the others, within the change of the events that name none
    shape: Shape | None = None  # of one of those
    borrows: bool = False  # its pool is the shared one, and is not in its own change


def cut(shape: Shape, serial: int, payload: bytes) -> list[bytes]:
    view, starts = memoryview(payload), range(0, len(payload), PART_BYTES)
    return [
        HEADER.pack(VERSION, *shape, serial, part, len(starts)) + view[start : start + PART_BYTES]
        for part, start in enumerate(starts)
    ]


def shape_in(value: bytes) -> Shape:
    """Raises unless this record is of a known version."""
    version, context_dim, arm_dim, features, *_ = HEADER.unpack_from(value)
    check_version(version, VERSION, "the model topic")
    return Shape(context_dim, arm_dim, features)


def check_shape(found: Shape, shape: Shape, placement: str = "") -> None:
    context_dim, arm_dim, features = found
    model, fix = "the stored model", NEW_MODEL
    if placement:
        model += f" of placement {placement!r}"
        fix = "Put the settings back, or retire that placement and use a new name (see docs/placements.md)"
    if bool(context_dim) != bool(shape.context_dim):
        stored, wanted = ("exact", "wide") if context_dim else ("wide", "exact")
        raise SettingsError(f"{model} is the {stored} one, but the settings give the {wanted}. {fix}")
    if (context_dim, arm_dim) != shape[:2]:
        raise SettingsError(
            f"{model} has context_dim {context_dim} and arm_dim {arm_dim}, but the settings give "
            f"{shape.context_dim} and {shape.arm_dim}. {fix}"
        )
    if features != shape.features:
        raise SettingsError(f"{model} was learned with other [features] settings. {fix}")


class Assembly:
    """Puts parts together. A writer that died, or compaction, may have left only some of them."""

    def __init__(self) -> None:
        self._serial = 0
        self._parts: list[memoryview] = []

    def add(self, value: bytes) -> bytes | None:
        """The payload, if this part completes it."""
        *_, serial, part, parts = HEADER.unpack_from(value)
        if part == 0:
            self._serial, self._parts = serial, []
        if (serial, part) != (self._serial, len(self._parts)):
            self._parts = []
            return None
        self._parts.append(memoryview(value)[HEADER.size :])
        if part + 1 < parts:
            return None
        payload, self._parts = b"".join(self._parts), []
        return payload
