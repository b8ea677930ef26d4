"""What enters and leaves the engine."""

import base64
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import orjson

from banditstream.arrays import Ints
from banditstream.settings.sections import Role

# With base64's growth, this still fits the 16 MiB that the dead-letter topic takes.
_LETTER_BYTES = 11 << 20


class Records(NamedTuple):
    """A batch from one topic, in offset order within each partition.

    Keys and timestamps (ms, or None) are seldom needed, so they are looked up by row.
    """

    topic: str
    values: Sequence[bytes | None]
    partitions: Ints
    offsets: Ints
    key: Callable[[int], bytes | None]
    timestamp: Callable[[int], int | None]

    def take(self, rows: Ints) -> "Records":
        listed = rows.tolist()
        return Records(
            self.topic,
            [self.values[row] for row in listed],
            self.partitions[rows],
            self.offsets[rows],
            lambda row: self.key(listed[row]),
            lambda row: self.timestamp(listed[row]),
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
    def at(cls, records: Records, row: int, cause: str) -> "Rejected":
        partition, offset = int(records.partitions[row]), int(records.offsets[row])
        return cls(records.topic, partition, offset, records.key(row), records.values[row], cause)


def dead_letters(rejected: Sequence[Rejected]) -> Outgoing:
    keys = [record.key and record.key[:1024] for record in rejected]
    return Outgoing("dead_letters", keys, list(map(_letter, rejected)), [0] * len(rejected))


def _letter(record: Rejected) -> bytes:
    letter = {"cause": record.cause, "topic": record.topic, "partition": record.partition}
    letter |= {"offset": record.offset, **_verbatim("key", record.key, 1 << 16)}
    return orjson.dumps({**letter, **_verbatim("value", record.value, _LETTER_BYTES), "v": 1})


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
