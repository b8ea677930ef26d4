"""Reads a team's own topic as if it held native records."""

import time
from bisect import bisect
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import accumulate

import msgspec
import numpy as np

from banditstream.arrays import Ints
from banditstream.errors import ClusterError, InputError
from banditstream.formats.mapping.mapper import Mapper
from banditstream.formats.records import Origin, Records, joined
from banditstream.kafka.places import Places
from banditstream.kafka.ports import Reader
from banditstream.kafka.registry import FRAME, Registry, frame_of
from banditstream.settings.inputs import INPUT_ROLES
from banditstream.settings.sections import Role, Settings

_PIECE = 2000  # records mapped at a time
_READ_S = 0.2  # the longest that one read looks for wanted records among the others
_PATIENCE_S = 5.0


class Translator:
    """One role's mapping, with its schemas. Raises `SettingsError`."""

    def __init__(self, settings: Settings, role: Role, places: Places, registry: Registry | None) -> None:
        self.mapper, self._role, self._places = Mapper(settings, role), role, places
        self.registry = registry if self.mapper.format != "json" else None
        topic = settings.kafka.topic
        readers = [each for each in INPUT_ROLES if topic(each) == topic(role)]
        self._reports = readers[0] == role  # a record that nobody can read is one dead letter
        self._retires = readers == ["arms"]
        self._telltales = [text.encode() for text in self.mapper.telltales]
        self._spelled_out = cache(self._is_spelled_out)

    def is_ready(self, records: Records, wait_s: float) -> bool:
        """Whether the schemas of these records are known."""
        if self.registry is None:
            return True
        framed = (records.key(row) if each is None else each for row, each in enumerate(records.values))
        starts = {each[: FRAME + 1] for each in framed if each}
        return self.registry.has(set(filter(None, map(frame_of, starts))), wait_s)

    def translate(self, records: Records) -> Records:
        """They must be ready. One that cannot be mapped has an empty value, and the cause in its origin."""
        first = self._places.firsts(self._role)[records.topic]
        own = np.flatnonzero(records.partitions < first).tolist()
        values, causes = list(records.values), dict[int, str]()
        native = {row: values[row] for row in own}
        if self._retires and None in values:
            empty = (row for row, value in enumerate(values) if value is None and row not in native)
            native |= {row: self._retirement(records.key(row)) for row in empty}
        for row in own:
            values[row] = None
        if self.registry:
            values = self._as_json(self.registry, values, causes)
        elif self._telltales and not self._reports:
            values = _holding(values, [*self._telltales, b"\\"])
        rows, mapped, causes = self.mapper.map(values, causes if self._reports else None)
        natives: list[bytes | None] = [*mapped, *native.values()]
        if native:
            rows += native
            natives = [natives[at] for at in np.argsort(rows, kind="stable").tolist()]
            rows.sort()
        order = np.fromiter(rows, np.int64, len(rows))
        locate, fields = self._places.locate, self.mapper.fields

        def origin(at: int) -> Origin:
            row = rows[at]
            place = locate(self._role, partition := records.partitions.item(row))
            if partition < first:
                return Origin(*place)
            return Origin(*place, records.values[row], fields, causes.get(row, ""))

        return Records(
            records.topic,
            natives,
            records.partitions[order],
            records.offsets[order],
            lambda at: records.key(rows[at]),
            lambda at: records.timestamp(rows[at]),
            origin,
        )

    def _as_json(
        self, registry: Registry, values: list[bytes | None], causes: dict[int, str]
    ) -> list[bytes | None]:
        found: list[bytes | None] = [None] * len(values)
        # Decoding is most of the cost, and the role that reports faults has to decode everything anyway.
        likely = _holding(values, self._telltales) if self._telltales and not self._reports else values
        for row, value in enumerate(values):
            if value is None:
                continue
            if not (frame := frame_of(value)):
                causes[row] = f"the value is not {self.mapper.format.title()} with a schema's id before it"
            elif likely[row] is not None or not self._spelled_out(registry.schemas[frame].symbols):
                try:
                    found[row] = registry.schemas[frame].decode(value)
                except InputError as error:
                    causes[row] = str(error)
        return found

    def _is_spelled_out(self, symbols: str) -> bool:
        return not any(text in symbols for text in self.mapper.telltales)

    def _retirement(self, key: bytes | None) -> bytes | None:
        """A tombstone, whose key may be under a schema too: as the id, or a record with only that."""
        if not (self.registry and key and (frame := frame_of(key))):
            return None
        with suppress(InputError, ValueError):
            arm = msgspec.json.decode(self.registry.schemas[frame].decode(key))
            (arm,) = arm.values() if isinstance(arm, dict) else (arm,)
            return msgspec.json.encode({"id": arm, "retired": True})
        return b""


def translators(settings: Settings, places: Places) -> dict[Role, Translator]:
    mapped = settings.input.mapped
    framed = settings.input.schema_registry and any(each.format != "json" for each in mapped.values())
    registry = Registry(settings.input) if framed else None
    return {role: Translator(settings, role, places, registry) for role in INPUT_ROLES if role in mapped}


def _holding(values: list[bytes | None], texts: list[bytes]) -> list[bytes | None]:
    """With None for most of the values that hold none of these texts. One search serves them all."""
    found: list[bytes | None] = [None] * len(values)
    present = [value or b"" for value in values]
    whole, ends = b"".join(present), list(accumulate(map(len, present)))
    for text in texts:
        at = 0
        while (at := whole.find(text, at)) >= 0 and (row := bisect(ends, at)) < len(ends):
            found[row], at = values[row], ends[row]
    return found


class MappedReader:
    """See `kafka.ports.Reader`. Positions pass the records that are not wanted, and none that has to wait.

    While the registry is down it gives nothing or, unless it `waits`, soon raises `ClusterError`.
    """

    def __init__(self, reader: Reader, translator: Translator, waits: bool) -> None:
        self.positions: Ints = reader.positions.copy()
        self._reader, self._translator, self._waits = reader, translator, waits
        self._waiting: Records | None = None
        self._since_s = 0.0

    def seek(self, starts: Mapping[int, int]) -> None:
        self._reader.seek(starts)
        self.positions, self._waiting = self._reader.positions.copy(), None

    def pause(self, partitions: set[int]) -> None:
        self._reader.pause(partitions)

    def read(self, limit: int, wait_s: float) -> Records:
        """It may give somewhat more than `limit`."""
        batches, count, ends_s = list[Records](), 0, time.monotonic() + wait_s + _READ_S
        while True:
            size = min(max(limit - count, limit // 4), _PIECE)
            if self._waiting is None:
                self._waiting, self._since_s = self._reader.read(size, wait_s), time.monotonic()
            records, registry = self._waiting, self._translator.registry
            if not self._translator.is_ready(records, wait_s):
                if (
                    registry
                    and registry.failure
                    and not self._waits
                    and time.monotonic() > self._since_s + _PATIENCE_S
                ):
                    raise ClusterError(f"cannot read {records.topic}: {registry.failure}")
                return joined([*batches, records.take(np.zeros(0, np.int64))])
            batches.append(self._translator.translate(records))
            self.positions[:], self._waiting = self._reader.positions, None
            count, wait_s = count + len(batches[-1].values), 0
            if count >= limit or len(records.values) < size or time.monotonic() > ends_s:
                return joined(batches)
