"""Maps one role's records from a team's JSON to the native format."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from banditstream.errors import SettingsError
from banditstream.formats.events import MAX_EVENT_BYTES, Arm, Click, Impression, Reward
from banditstream.formats.mapping.paths import UNREADABLE, Batch, Shape
from banditstream.formats.mapping.rules import Compiler, field_types, flattened, naming
from banditstream.settings import Settings
from banditstream.settings.inputs import Source

MAX_COPIES = 1000  # native events that one record may become
KINDS: dict[str, Any] = {"impressions": Impression, "clicks": Click, "arms": Arm}
_OURS = ("chosen", "chosen_again", "outage")  # only banditstream writes these
_FRAME = 5  # bytes before JSON that was written under a JSON Schema in a registry
_encode = msgspec.json.Encoder().encode


class Mapped(NamedTuple):
    """Native `values`, in order, and the row that each came from. A row with a cause has an empty value."""

    rows: list[int]
    values: list[bytes]
    causes: dict[int, str]


class Mapper:
    """`fields` is JSON that gives the path of each native field. Raises `SettingsError`."""

    def __init__(self, settings: Settings, role: str) -> None:
        source: Source = getattr(settings.input, role)
        self.format, setting, compiler = source.format, f"input.{role}", Compiler()
        if source.format != "json" and not settings.input.schema_registry:
            raise SettingsError(f"setting {setting}.format: {source.format} needs input.schema_registry")
        with naming(f"{setting}.where"):
            self._test = compiler.test(source.where) if source.where else None
        types = {n: t for n, t in field_types(inspect.type_info(KINDS[role])).items() if n not in _OURS}
        amounts = settings.rewards.amount_fields if role == "clicks" else ()
        types |= dict.fromkeys(amounts, inspect.type_info(Reward))
        # Unless they are mapped, these stand where the settings' own names for them say.
        implied = [*amounts, *["id"] * (role != "clicks" or not source.fields.keys() >= {"user", "arm"})]
        fields = {name: name for name in implied} | source.fields if source.fields else {}
        rule, self._scope = compiler.table(fields, types, f"{setting}.fields")
        self._rule, self._shape = rule if fields else None, Shape(compiler.paths)
        self.fields = _encode({name: _worded(spec) for name, spec in flattened(fields)}).decode()
        # Some text that each wanted record holds as it is, unless it is escaped or stands in a schema.
        texts = ([each] if isinstance(each, str) else each for _, each in flattened(source.where))
        self.telltales: list[str] = next(
            (each for each in texts if isinstance(each, list) and all(isinstance(x, str) for x in each)), []
        )

    def map(self, values: Sequence[bytes | None], unreadable: Mapping[int, str] | None = None) -> Mapped:
        """Rows that `where` does not want are left out, and so are those that are None.

        So is a row that cannot be read, unless `unreadable` is given, with any causes that are known.
        """
        rows, events, causes = self._read(values)
        causes = {} if unreadable is None else causes | dict(unreadable)
        if self._test and not all(wanted := self._test(Batch(self._shape, events), ())):
            rows, events = list(compress(rows, wanted)), list(compress(events, wanted))
        if self._rule is None:
            natives = [unframed(values[row] or b"") for row in rows]
        else:
            if self._scope:
                rows, events = self._bounded(rows, events, values, causes)
            batch = Batch(self._shape, events, self._scope)
            rows, natives = (
                batch.moved(rows, (), self._scope),
                list(map(_encode, self._rule(batch, self._scope))),
            )
        if causes:
            pairs = sorted(
                [*zip(rows, natives, strict=True), *((row, b"") for row in causes)], key=lambda x: x[0]
            )
            rows, natives = [row for row, _ in pairs], [native for _, native in pairs]
        return Mapped(rows, natives, causes)

    def _read(self, values: Sequence[Any]) -> tuple[list[int], list[Any], dict[int, str]]:
        decode = self._shape.decode
        try:
            return list(range(len(values))), list(map(decode, values)), {}
        except (TypeError, *UNREADABLE):
            pass  # go through them one by one, to name each cause
        rows, events, causes = [], [], {}
        for row, value in enumerate(values):
            try:
                if value is not None:
                    events.append(decode(unframed(value)))
                    rows.append(row)
            except UNREADABLE as error:
                framed = ": if it is Avro or Protobuf, set the format in [input]" * value.startswith(b"\0")
                causes[row] = f"the value is not a JSON object ({error}){framed}"
        return rows, events, causes

    def _bounded(
        self, rows: list[int], events: list[Any], values: Sequence[Any], causes: dict[int, str]
    ) -> tuple[list[int], list[Any]]:
        """Without those that would become too many events, each of which may repeat nearly all of it."""
        large = [at for at, row in enumerate(rows) if len(values[row]) > 2 * MAX_COPIES]
        batch = Batch(self._shape, [events[at] for at in large], self._scope)
        for row, copies in Counter(batch.moved([rows[at] for at in large], (), self._scope)).items():
            if copies > MAX_COPIES or copies * len(values[row]) > 64 * MAX_EVENT_BYTES:
                causes[row] = (
                    f"the value is too large: its {len(values[row]):,} bytes would become {copies:,} events, "
                    f"and the limits are {MAX_COPIES:,} events and 64 MiB in all"
                )
        kept = [row not in causes for row in rows]
        return list(compress(rows, kept)), list(compress(events, kept))


def unframed(value: bytes) -> bytes:
    """JSON without the id of its JSON Schema, if it has one."""
    return value[_FRAME:] if value.startswith(b"\0") and value[_FRAME : _FRAME + 1] == b"{" else value


def _worded(spec: Any) -> str:
    return " or ".join(map(str, spec)) if isinstance(spec, list) else str(spec)
