"""`doctor`'s checks of `[input]`: what a mapping makes of recent records, or which one they need."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from banditstream.errors import ClusterError, InputError
from banditstream.features.schema import to_toml
from banditstream.formats.events import decode
from banditstream.formats.mapping.guessing import guess
from banditstream.formats.mapping.mapper import KINDS, Mapper, unframed
from banditstream.formats.mapping.paths import UNREADABLE
from banditstream.formats.records import Records
from banditstream.kafka.registry import Registry, frame_of
from banditstream.operations.findings import Finding
from banditstream.settings import Settings
from banditstream.settings.inputs import Input, Source

_SHOWN_BYTES = 1500
_WAIT_S = 30.0


class Mappings:
    """`raw` has the latest records of the topic that each role names. Raises `ClusterError`.

    `proposal` is settings text for the roles that need another mapping than they have.
    """

    def __init__(self, settings: Settings, raw: Mapping[str, Records]) -> None:
        self._settings, self._raw = settings, raw
        self._formats: dict[str, str] = {}
        self._values = {role: self._as_json(role, records) for role, records in raw.items()}
        self._wanting = [role for role in raw if self._wants_mapping(role)]
        events = {role: list(_objects(values)) for role, values in self._values.items()}
        guessed = guess(events, settings.rewards) if self._wanting else {}
        self._guessed = {
            role: ({"format": self._formats[role]} if self._formats.get(role) else {}) | guessed[role]
            for role in self._wanting
            if guessed.get(role)
        }
        parts = [to_toml(table, f"input.{role}") for role, table in self._guessed.items()]
        self.proposal = "\n".join(parts) or None

    def findings(self) -> Iterator[Finding]:
        for role, records in self._raw.items():
            stated, found = getattr(self._settings.input, role).format, self._formats.get(role)
            if found == "":
                fix = "set input.schema_registry, and run `doctor` again"
                yield Finding(
                    "mapping", "fault", f"{records.topic} is written under a Schema Registry: {fix}"
                )
            elif role in self._guessed:
                cause = f"{records.topic} does not hold {role} as they are read now"
                yield Finding("mapping", "fault", f"{cause}: check the proposed [input.{role}], and add it")
                source = msgspec.convert(self._guessed[role], Source)
                yield from self._show(role, replace(self._settings.input, **{role: source}), "the proposed")
            elif found and found != stated:
                yield Finding("mapping", "fault", f'{records.topic} needs input.{role}.format = "{found}"')
            elif role in self._settings.input.mapped and self._values[role]:
                yield from self._show(role, self._settings.input, "the")

    def _show(self, role: str, inputs: Input, which: str) -> Iterator[Finding]:
        values, name = self._values[role], f"{which} [input.{role}]"
        topic = self._raw[role].topic
        rows, natives, _ = Mapper(replace(self._settings, input=inputs), role).map(values)
        taken = f"{name} takes {len(set(rows)):,} of the latest {len(values):,} records of {topic}"
        yield Finding(
            "mapping", "ok" if rows else "warning", taken if rows else f"{taken}: check its `where`"
        )
        if rows:
            yield Finding("mapping", "ok", f"before: {_short(values[rows[-1]])}")
            yield Finding("mapping", "ok", f"after:  {_short(natives[-1])}")

    def _wants_mapping(self, role: str) -> bool:
        """A role that has a `where` or `fields` is left to its author."""
        source, values = getattr(self._settings.input, role), self._values[role]
        if source.where or source.fields:
            return False
        usable = 0
        for value in values:
            with suppress(InputError):
                usable += bool(decode(KINDS[role], value))
        shared = sum(records.topic == self._raw[role].topic for records in self._raw.values()) > 1
        return shared or 2 * usable < len(values)

    def _as_json(self, role: str, records: Records) -> list[bytes]:
        """Those that can be read. It notes the format of any under a schema, or "" if that is unknown."""
        values = [unframed(value) for value in records.values if value]
        frames = list(filter(None, map(frame_of, values)))
        if 2 * len(frames) <= len(values):
            return values
        self._formats[role], found = "", []
        if not self._settings.input.schema_registry:
            return []
        registry = Registry(self._settings.input)
        if not registry.has(set(frames), _WAIT_S):
            raise ClusterError(registry.failure or f"the schema registry at {registry.url} does not answer")
        for value in values:
            with suppress(InputError):
                if frame := frame_of(value):
                    found.append(registry.schemas[frame].decode(value))
                    self._formats[role] = registry.schemas[frame].format
        if not found:
            raise ClusterError(
                f"the schema registry at {registry.url} has no schema that reads {records.topic}"
            )
        return found


def _objects(values: Sequence[bytes]) -> Iterator[dict[str, Any]]:
    for value in values:
        with suppress(*UNREADABLE):
            yield msgspec.json.decode(value, type=dict)


def _short(value: bytes) -> str:
    return value[:_SHOWN_BYTES].decode(errors="replace") + "…" * (len(value) > _SHOWN_BYTES)
