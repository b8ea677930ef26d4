"""What enters and leaves the engine."""

import base64
import re
from bisect import bisect
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson

from banditstream.arrays import Ints
from banditstream.errors import ClusterError
from banditstream.settings.sections import Role

STOCK_BYTES = 1_000_000  # the largest record that a broker with default settings is sure to take
LARGE_BYTES = 16 << 20  # and one of the topics that `topics create` makes
_KEY_BYTES, _CAUSE_CHARACTERS = 1 << 16, 2000


class Origin(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """Where a record of a mapped role really stands, and what it was before it was mapped."""

    topic: str
    partition: int
    value: bytes | None = None  # None where it was native already
    fields: str = ""  # JSON: the team's path for each native field
    cause: str = ""  # why it could not be mapped at all

    def worded(self, cause: str) -> str:
        """A cause that names a native field, with the team's own name for that."""
        paths: dict[str, str] = orjson.loads(self.fields or "{}")
        for name in re.findall(r"\w[\w.]*\w", re.sub(r"\[\d+\]|: .* field `(?=\w+`$)", _joint, cause)):
            while name and not (own := [path for path in paths if f"{path}.".startswith(f"{name}.")]):
                name = name.rpartition(".")[0]
            if name:
                return f"{cause} ({name} is read from {', '.join(paths[path] for path in own)})"
        return cause


def _joint(found: re.Match[str]) -> str:
    """Makes "candidates[2]: Object missing required field `id`" begin with candidates.id."""
    return "" if found[0].startswith("[") else "."


class Records(NamedTuple):
    """A batch from one topic, in offset order within each partition.

    Keys and timestamps (ms, or None) are seldom needed, so they are looked up by row. Mapped records have
    an `origin`, and several of them may share an offset.
    """

    topic: str
    values: Sequence[bytes | None]
    partitions: Ints
    offsets: Ints
    key: Callable[[int], bytes | None]
    timestamp: Callable[[int], int | None]
    origin: Callable[[int], Origin | None] = lambda _: None

    def take(self, rows: Ints) -> Records:
        listed = rows.tolist()
        return Records(
            self.topic,
            [self.values[row] for row in listed],
            self.partitions[rows],
            self.offsets[rows],
            lambda row: self.key(listed[row]),
            lambda row: self.timestamp(listed[row]),
            lambda row: self.origin(listed[row]),
        )


def joined(batches: Sequence[Records]) -> Records:
    """One or more batches of a topic as one."""
    if len(batches) == 1:
        return batches[0]
    starts = list(accumulate((len(batch.values) for batch in batches), initial=0))

    def by_row(name: str) -> Callable[[int], Any]:
        look_ups = [getattr(batch, name) for batch in batches]
        return lambda row: look_ups[(at := bisect(starts, row) - 1)](row - starts[at])

    return Records(
        batches[0].topic,
        list(chain.from_iterable(batch.values for batch in batches)),
        np.concatenate([batch.partitions for batch in batches]),
        np.concatenate([batch.offsets for batch in batches]),
        *map(by_row, ("key", "timestamp", "origin")),
    )


def unkeyed(topic: str, values: Sequence[bytes | None], first_offset: int = 0) -> Records:
    """Values as partition 0 of a topic, without keys or timestamps."""
    offsets = np.arange(first_offset, first_offset + len(values))
    return Records(topic, values, np.zeros(len(values), np.int64), offsets, lambda _: None, lambda _: None)


class Outgoing(NamedTuple):
    """Records to write to one topic. A value of None is a tombstone."""

    role: Role
    keys: Sequence[bytes | str | None]
    values: Sequence[bytes | None]
    partitions: Sequence[int]


class Rejected(NamedTuple):
    """A record that cannot be used, and why."""

    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    cause: str

    @classmethod
    def at(cls, records: Records, row: int, cause: str) -> Rejected:
        partition, offset = int(records.partitions[row]), int(records.offsets[row])
        rejected = cls(records.topic, partition, offset, records.key(row), records.values[row], cause)
        return rejected.traced(records.origin(row))

    def traced(self, origin: Origin | None) -> Rejected:
        """As the team wrote it."""
        if origin is None:
            return self
        value = self.value if origin.value is None else origin.value
        cause = origin.cause or origin.worded(self.cause)
        return self._replace(topic=origin.topic, partition=origin.partition, value=value, cause=cause)


def dead_letters(rejected: Sequence[Rejected], record_bytes: int = LARGE_BYTES) -> Outgoing:
    """Each letter fits in `record_bytes`, with room for base64's growth."""
    keys, room = (
        [record.key and record.key[:1024] for record in rejected],
        record_bytes * 3 // 4 - 2 * _KEY_BYTES,
    )
    return Outgoing("dead_letters", keys, [_letter(record, room) for record in rejected], [0] * len(rejected))


def _letter(record: Rejected, value_bytes: int) -> bytes:
    letter = {"cause": record.cause[:_CAUSE_CHARACTERS], "topic": record.topic, "partition": record.partition}
    letter |= {"offset": record.offset, **_verbatim("key", record.key, _KEY_BYTES)}
    return orjson.dumps({**letter, **_verbatim("value", record.value, value_bytes), "v": 1})


def _verbatim(name: str, raw: bytes | None, limit: int) -> dict[str, object]:
    """Text where the bytes are text, else base64. Past `limit`, the start and the true size."""
    if raw is None:
        return {name: None}
    size = {f"{name}_bytes": len(raw)} if len(raw) > limit else {}
    try:
        text = raw[:limit].decode()
        if len(orjson.dumps(text)) <= limit * 4 // 3:
            return {name: text, **size}
    except UnicodeDecodeError:
        pass
    return {f"{name}_base64": base64.b64encode(raw[:limit]).decode(), **size}


def check_version(version: int, newest: int, where: str) -> None:
    if version > newest:
        raise ClusterError(
            f"{where} holds format {version}, and this banditstream reads up to format {newest}: "
            "upgrade it, or check that nothing else writes there"
        )


def decode_own[T](records: Records, decode: Callable[[bytes], T]) -> list[T]:
    """The values of a topic that only banditstream writes. Raises `ClusterError`."""
    try:
        return [decode(value or b"") for value in records.values]
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ClusterError(
            f"{records.topic} has a record that no worker wrote, or a newer one did ({error}): "
            "give it a topic of its own, or upgrade"
        ) from None
