"""The shapes of incoming events, and how a batch of them is decoded and checked."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from banditstream.arrays import Ints
from banditstream.errors import InputError
from banditstream.formats.records import Records, Rejected

MAX_EVENT_BYTES = 1 << 20
MAX_SLOTS = 100
MAX_CANDIDATES = 10_000  # one request must not hold up a process for long
AT_MOST = Meta(max_length=MAX_CANDIDATES)
MAX_LOGGED_BYTES = 1 << 16  # of the shown arms' records, in a decision of the wide model
MAX_DEPTH = 32  # of a context, which decisions repeat and every reader must decode, and of arm features
MAX_AHEAD_MS = 86_400_000
REWARD_PATIENCE_MS = 5000  # how long a `Client` tries to store a click
EARLIEST_MS, _LATEST_MS = 10**11, 10**14  # the years 1973 and 5138

Id = int | Annotated[str, Meta(min_length=1, max_length=256)]
Reward = Annotated[float, Meta(ge=-1e12, le=1e12)]
Time = int | float | str
Pins = Annotated[  # arms, and the slots that they must have
    dict[Annotated[str, Meta(min_length=1, max_length=256)], Annotated[int, Meta(ge=0, lt=MAX_SLOTS)]],
    Meta(max_length=MAX_SLOTS),
]
_Scalar = float | int | str | bool | None
_Shallow = list[float] | dict[str, _Scalar | list[_Scalar] | dict[str, _Scalar]]
Features = list[float] | dict[str, Any]


class Shown(Struct, gc=False):
    arms: Annotated[list[Id], Meta(min_length=1, max_length=MAX_SLOTS)]
    propensities: list[Annotated[float, Meta(gt=0, le=1)]] | None = None

    def __post_init__(self) -> None:
        if self.propensities is not None and len(self.propensities) != len(self.arms):
            raise ValueError("needs one propensity for each arm")
        if len(set(map(str, self.arms))) < len(self.arms):
            raise ValueError("names an arm twice")


_Count = Annotated[int, Meta(ge=0, le=2**62)]


class Choice(Struct, gc=False, omit_defaults=True):
    """What a `Client` chose for an impression. The fields are those of a decision."""

    arms: Annotated[list[Annotated[str, Meta(min_length=1, max_length=256)]], Meta(max_length=MAX_SLOTS)]
    propensities: list[Annotated[float, Meta(ge=0, le=1)]]
    bucket: Literal["holdout", "learn", "deploy", "control"]
    split: tuple[float, float, float, float]
    pool: _Count
    pool_size: Annotated[int, Meta(ge=0, le=10**9)]
    model: _Count
    arm_features: dict[str, Features | None] | None = None
    policy: str | None = None


class _ReadChoice(Choice, gc=False):
    def __post_init__(self) -> None:
        if not 0 < len(self.arms) == len(self.propensities) == len(set(self.arms)):
            raise ValueError("needs some distinct arms, and one propensity for each")
        if self.arm_features and any(map(_too_deep, self.arm_features.values())):
            raise ValueError("has features that are nested too deeply")


class Candidate(Struct, gc=False):
    """An arm with the features that it has for one request."""

    id: Id
    features: dict[str, Any] | list[Any] | None = None


class Impression(Struct, gc=False, omit_defaults=True):
    id: Id
    user: int | Annotated[str, Meta(max_length=256)] | None = None
    ts: Time | None = None
    context: Features | None = None
    candidates: Annotated[list[Id | Candidate], AT_MOST] | None = None
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS)] | None = None
    shown: Shown | None = None
    placement: Annotated[str, Meta(max_length=256)] | None = None
    slot_ids: Annotated[list[Id], Meta(max_length=MAX_SLOTS)] | None = None
    deferred: bool | None = None
    exclude: list[Id] | None = None
    pin: Pins | None = None
    chosen: _ReadChoice | None = None


class RawImpression(Impression, gc=False):
    """With the context and the candidates left as JSON, which the wide model walks and checks itself."""

    context: msgspec.Raw = msgspec.Raw(b"null")  # type: ignore[assignment]
    candidates: msgspec.Raw = msgspec.Raw(b"null")  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if len(self.candidates) > 2 * MAX_CANDIDATES and bytes(self.candidates).count(b",") >= MAX_CANDIDATES:
            try:
                _decoder(Annotated[list[msgspec.Raw], AT_MOST])(self.candidates)
            except msgspec.ValidationError as error:
                raise ValueError(f"candidates: {error}") from None


class Request(Impression, gc=False):
    """An impression on its way into a `Client`, which makes an id if there is none."""

    id: Id | None = None  # type: ignore[assignment]
    excluded_by_slot: list[list[Id]] | None = None


class RawRequest(RawImpression, gc=False):
    id: Id | None = None  # type: ignore[assignment]
    excluded_by_slot: list[list[Id]] | None = None


class Click(Struct, gc=False, omit_defaults=True):
    """Without an `id`, it is about the user's latest click on the arm."""

    id: Id | None = None
    ts: Time | None = None
    arm: Id | None = None
    reward: Reward | None = None
    shown: bool | None = None
    slot: Id | None = None
    activate: bool | None = None
    event: Annotated[str, Meta(max_length=256)] | None = None
    event_id: int | Annotated[str, Meta(max_length=256)] | None = None
    amount: Reward | None = None  # for an event whose record lacks the field that [rewards] names
    user: int | Annotated[str, Meta(max_length=256)] | None = None
    # Only banditstream writes these: the arms that a repeat of the id was given, and when rewards were lost.
    chosen_again: list[str] | None = None
    outage: tuple[_Count, _Count] | None = None

    def __post_init__(self) -> None:
        if self.id is None and (self.user in (None, "") or self.arm is None):
            raise ValueError("Object missing required field `id`, or else both `user` and `arm`")
        if self.id is None and (self.shown is False or self.activate or self.chosen_again or self.outage):
            raise ValueError("Object missing required field `id`, which says what was or was not shown")


class PlainClick(Click, gc=False):
    """A click where the settings have no [rewards], whose fields may then hold anything."""

    id: Id
    event: Any = None
    event_id: Any = None
    amount: Any = None
    user: Any = None


class Arm(Struct, gc=False):
    id: Id
    ts: Time | None = None
    features: Features | None = None
    retired: bool | None = None
    expires: Time | None = None
    placement: Annotated[str, Meta(max_length=256)] | None = None


class _Placed(Struct, gc=False):
    placement: str | None = None
    corrects: _Placed | None = None


class _ShallowImpression(Impression, gc=False):
    context: _Shallow | None = None


_BARE = {"id": Id, "ts": Time | None, "user": Impression.__annotations__["user"], "context": _Shallow | None}
# Reads as an impression whose other fields are None, and is decoded in two thirds of the time.
_BareImpression = msgspec.defstruct(
    "Impression",
    [(name, kind) if name == "id" else (name, kind, None) for name, kind in _BARE.items()],
    namespace={name: None for name in Impression.__struct_fields__ if name not in _BARE},
    forbid_unknown_fields=True,
    omit_defaults=True,
    gc=False,
)


class _ShallowArm(Arm, gc=False):
    features: _Shallow | None = None


@cache
def _decoder(kind: type) -> Any:
    return msgspec.json.Decoder(kind).decode


# Most events fit these, whose types bound the nesting at no cost. The others are decoded one by one.
_QUICK: dict[type, list[type]] = {Impression: [_BareImpression, _ShallowImpression], Arm: [_ShallowArm]}
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_NOT_FINITE = re.compile(rb'"(\w{1,64})"\s*:[^":]{0,65536}?\b(NaN|Infinity)\b')


def parse_time(value: Time) -> int:
    """Epoch milliseconds from a number, its digits, or ISO 8601 (UTC if it has no zone).

    Raises `InputError`, with a message that follows the field's name.
    """
    if isinstance(value, str):
        try:
            value = int(value) if value.isdecimal() else _iso_ms(value)
        except ValueError:
            raise InputError(f"{value!s:.40} is neither epoch milliseconds nor ISO 8601") from None
    if value < EARLIEST_MS:
        raise InputError(f"{value} is before 1973: it must be in milliseconds, not seconds")
    if not value < _LATEST_MS:
        raise InputError(f"{value!s:.40} is too large: it must be in milliseconds, not smaller units")
    return int(value)


def _iso_ms(text: str) -> int:
    moment = datetime.fromisoformat(text.strip().upper())
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)


def decode[E: Struct](kind: type[E], value: bytes | None) -> E:
    """One event. Raises `InputError` with the cause in plain words."""
    if not value:
        raise InputError("the value is null or empty")
    if len(value) > MAX_EVENT_BYTES:
        raise InputError(
            f"the value is too large: {len(value):,} bytes, and the limit is {MAX_EVENT_BYTES:,}"
        )
    try:
        event: E = _decoder(kind)(value)
    except msgspec.ValidationError as error:
        cause, _, where = str(error).partition(" - at `$.")
        raise InputError(f"{where.rstrip('`')}: {cause}" if where else cause) from None
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None
    except _UNREADABLE as error:
        if found := _NOT_FINITE.search(value):
            raise InputError(f"{found[1].decode()} holds {found[2].decode()}, which is not finite") from None
        raise InputError(f"the value is not JSON: {error}") from None
    if not isinstance(event, RawImpression) and value.count(b"{") + value.count(b"[") > MAX_DEPTH:
        for name in ("context", "features"):
            if _too_deep(getattr(event, name, None)):
                raise InputError(f"{name} is nested too deeply: the limit is {MAX_DEPTH} levels")
    return event


def placement_of(value: bytes | None) -> str | None:
    """The placement that any record names: "" for none, and None if it cannot be read."""
    try:
        found = _decoder(_Placed)(value or b"")
    except _UNREADABLE:
        return None
    return (found.corrects or found).placement or ""


def _too_deep(value: object, levels: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(_too_deep(item, levels - 1) for item in items)


class Decoded[Event: (Impression, Click, Arm)]:
    """The usable events of some records, with `rows` pointing back at them; the rest are `rejected`."""

    def __init__(self, kind: type[Event], records: Records, now_ms: int) -> None:
        self.records = records
        self.rejected: list[Rejected] = []
        self.largest = MAX_EVENT_BYTES  # no usable value has more bytes
        self.rows: Ints = np.arange(len(records.values))
        self.events: list[Event] = self._decode(kind)
        self.ts: Ints = np.zeros(len(self.events), np.int64)
        self._read_times(now_ms)

    @property
    def partitions(self) -> Ints:
        return self.records.partitions[self.rows]

    @property
    def detailed(self) -> list[Event]:
        """The events, or none if they are known to have no field but `id`, `user`, `ts` and `context`."""
        return [] if self.events and type(self.events[0]) is _BareImpression else self.events

    def ids(self) -> list[str]:
        return [str(event.id) for event in self.events]

    def reject(self, causes: Mapping[int, str]) -> Ints:
        """Turn the events at these positions into dead letters. Returns the positions that remain."""
        self.rejected += [Rejected.at(self.records, self.rows[at], causes[at]) for at in sorted(causes)]
        kept = np.ones(len(self.events), np.bool_)
        kept[list(causes)] = False
        return self.keep(np.flatnonzero(kept))

    def keep(self, positions: Ints) -> Ints:
        self.events = [self.events[at] for at in positions.tolist()]
        self.rows, self.ts = self.rows[positions], self.ts[positions]
        return positions

    def _decode(self, kind: type[Event]) -> list[Event]:
        values: Sequence[Any] = self.records.values
        with suppress(TypeError):  # a value is None
            if (largest := max(map(len, values), default=0)) <= MAX_EVENT_BYTES:
                self.largest = largest
                for quick in _QUICK.get(kind, [kind]):
                    with suppress(*_UNREADABLE):
                        return list(map(_decoder(quick), values))
        events, rows = [], []  # one by one, to name each cause
        for row, value in enumerate(values):
            try:
                events.append(decode(kind, value))
                rows.append(row)
            except InputError as error:
                self.rejected.append(Rejected.at(self.records, row, str(error)))
        self.rows = np.array(rows, np.int64)
        return events

    def _read_times(self, now_ms: int) -> None:
        times = [event.ts for event in self.events]
        try:
            self.ts = np.fromiter(times, np.int64, len(times))
        except TypeError, ValueError, OverflowError:
            self.ts[:] = 0
        causes = {}
        for at in np.flatnonzero((self.ts < EARLIEST_MS) | (self.ts > now_ms + MAX_AHEAD_MS)).tolist():
            time = self.records.timestamp(self.rows[at]) if times[at] is None else times[at]
            try:
                self.ts[at] = event_time(time, now_ms)
            except InputError as error:
                causes[at] = f"ts {error}"
        if causes:
            self.reject(causes)


def event_time(time: Time | None, now_ms: int) -> int:
    """As `parse_time`, but it also refuses a time that is missing or in the future."""
    if time is None:
        raise InputError("is missing, and the record has no timestamp")
    ms = parse_time(time)
    if ms > now_ms + MAX_AHEAD_MS:
        raise InputError(f"is {datetime.fromtimestamp(ms / 1000, UTC):%Y-%m-%d}, over a day in the future")
    return ms
