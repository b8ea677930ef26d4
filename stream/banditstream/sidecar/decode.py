"""Outcome records to columns, a whole batch at a time. Bad records are found by halving it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, compress
from operator import length_hint, not_
from typing import Any, NamedTuple

import msgspec
import numpy as np

from banditstream.arrays import Floats, Hashes, Ints, Mask
from banditstream.errors import InputError
from banditstream.formats.corrections import Correction, is_correction
from banditstream.formats.decisions import BUCKETS, SHADOW, part_of_decision
from banditstream.formats.events import parse_time
from banditstream.formats.text import Text, json_column
from banditstream.sidecar.visits import (
    MAX_REWARD,
    Estimates,
    Split,
    Visits,
    checked_split,
    hash_users,
    nameless,
)

_NEEDED = ("id", "user", "ts", "placement", "bucket", "arms", "rewards", "not_shown", "excluded")
_LIVE = part_of_decision(*_NEEDED, raw=("split",))
_SHADOW = part_of_decision(*_NEEDED, "propensities", "would_choose", raw=("split",))
_DECODERS = {kind: msgspec.json.Decoder(kind).decode for kind in (_LIVE, _SHADOW)}
_decode_correction = msgspec.json.Decoder(Correction[_SHADOW]).decode  # type: ignore[valid-type]
_decode_split = msgspec.json.Decoder(part_of_decision("split").__annotations__["split"]).decode
_CODES = {name: code for code, name in enumerate(BUCKETS)}
_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError, InputError)
_LEAST_PROPENSITY = 1e-12
_Fields = dict[str, list[Any]]


class Columns(NamedTuple):
    """Outcomes that count. `visits` and `ts` have a row an outcome, the others a row a slot."""

    visits: Visits
    ts: Ints
    arms: Text
    slot_rewards: Floats
    places: Ints  # each slot's number in its slate, where some may not have been shown

    def take(self, wanted: Mask) -> Columns:
        rows, slots = np.flatnonzero(wanted), np.flatnonzero(np.repeat(wanted, self.visits.slots))
        visits = self.visits.take(wanted)
        return Columns(
            visits, self.ts[rows], self.arms.take(slots), self.slot_rewards[slots], self.places[slots]
        )


class Part(NamedTuple):
    """The outcomes of one placement, which is `""` for those that name none."""

    placement: str
    excluded: list[str | None]  # of every outcome, in order
    columns: Columns | None


class Change(NamedTuple):
    """The same outcomes of one placement, as they were counted and as they have been corrected."""

    placement: str
    before: Columns
    after: Columns


class Decoder(NamedTuple):
    """A record whose `ts` is outside the two times is unreadable. `split` serves records that have none."""

    earliest_ms: int
    latest_ms: int
    split: Split | None

    def decode(self, values: Sequence[bytes | None]) -> tuple[list[Part], list[Change], list[str]]:
        """The outcomes, the corrections, and a cause for each unreadable record. Never raises."""
        try:
            return self._parts(values, _LIVE), [], []
        except _UNREADABLE:
            correcting = [bool(value and is_correction(value)) for value in values]
        outcomes = list(compress(values, map(not_, correcting)))
        parts, causes = _readable(partial(self._parts, kind=_SHADOW), outcomes)
        changes, more = _readable(self._changes, list(compress(values, correcting)))
        return parts, changes, causes + more

    def _parts(self, values: Sequence[Any], kind: Any) -> list[Part]:
        if not values:
            return []
        if not all(values):
            raise InputError("the value is null or empty")
        kind = _SHADOW if b'"shadow"' in values[0] else kind
        fields = _fields(map(_DECODERS[kind], values), kind)
        if "would_choose" not in fields and "shadow" in set(fields["bucket"]):
            fields = _fields(map(_DECODERS[_SHADOW], values), _SHADOW)
        return self._by_placement(fields)

    def _changes(self, values: Sequence[Any]) -> list[Change]:
        if not (records := list(map(_decode_correction, values))):
            return []
        fields = _fields([each.corrects for each in records], _SHADOW)
        before = self._by_placement(fields | {"rewards": [each.rewards_before for each in records]})
        after = self._by_placement(fields | {"rewards": [each.rewards_after for each in records]})
        pairs = zip(before, after, strict=True)
        return [Change(a.placement, a.columns, b.columns) for a, b in pairs if a.columns and b.columns]

    def _by_placement(self, fields: _Fields) -> list[Part]:
        placements, which = _distinct(fields["placement"])
        if len(placements) == 1:
            return [self._part(placements[0], fields)]
        order = np.argsort(which, kind="stable")
        groups = np.split(order, np.bincount(which).cumsum()[:-1])
        return [self._part(name, _take(fields, rows)) for name, rows in zip(placements, groups, strict=True)]

    def _part(self, placement: str | None, fields: _Fields) -> Part:
        excluded = fields["excluded"]
        if any(excluded):
            fields = _take(fields, np.flatnonzero(list(map(not_, excluded))))
        if any(fields["not_shown"]):
            fields = _without_hidden_slots(fields)
        return Part(placement or "", excluded, self._columns(fields) if fields["id"] else None)

    def _columns(self, fields: _Fields) -> Columns:
        try:
            buckets = _small_ints(map(_CODES.__getitem__, fields["bucket"]))
            slots = _small_ints(map(len, fields["arms"]))
            fitting = slots.all() and np.array_equal(slots, _small_ints(map(len, fields["rewards"])))
        except KeyError, TypeError, ValueError:
            fitting = False
        if not fitting:
            raise InputError("an outcome needs a `bucket`, 1 to 255 `arms`, and as many `rewards`")
        slot_rewards = np.fromiter(chain.from_iterable(fields["rewards"]), np.float64, slots.sum())
        if np.abs(slot_rewards).max() > MAX_REWARD:
            raise InputError(f"a reward is beyond ±{MAX_REWARD:g}")
        ts = _times(fields["ts"])
        if ts.min() < self.earliest_ms or ts.max() > self.latest_ms:
            raise InputError("`ts` is in the future, or is not in epoch milliseconds")
        written, split_of = _distinct(fields["split"], bytes)
        visits = Visits(
            _users(fields),
            buckets,
            _by_visit(slot_rewards, slots),
            slots,
            fields["id"],
            [checked_split(_decode_split(each)) or self.split for each in written],
            split_of,
            _estimates(fields, buckets, slots) if "would_choose" in fields else None,
        )
        places = np.arange(len(slot_rewards)) - np.repeat(slots.cumsum() - slots, slots)
        if "places" in fields:
            places = np.fromiter(chain.from_iterable(fields["places"]), np.int64, len(places))
        arms = json_column(list(chain.from_iterable(fields["arms"])))
        return Columns(visits, ts, arms, slot_rewards, places)


def _readable[Read](read: Callable[[Sequence[Any]], Read], values: Sequence[Any]) -> tuple[Read, list[str]]:
    """What `read` makes of the values that it can read, and a cause for each of the others."""
    try:
        return read(values), []
    except _UNREADABLE:
        causes = _causes(read, values)
    return read(list(compress(values, map(not_, causes)))), list(filter(None, causes))


def _causes(read: Callable[[Sequence[Any]], object], values: Sequence[Any]) -> list[str | None]:
    """What passes alone must pass among others."""
    try:
        read(values)
    except _UNREADABLE as error:
        half = len(values) // 2
        return _causes(read, values[:half]) + _causes(read, values[half:]) if half else [str(error)]
    return [None] * len(values)


def _fields(records: Iterable[Any], kind: Any) -> _Fields:
    cells = list(chain.from_iterable(map(msgspec.structs.astuple, records)))
    names = kind.__struct_fields__
    return {name: cells[first :: len(names)] for first, name in enumerate(names)}


def _take(fields: _Fields, rows: Ints) -> _Fields:
    listed = rows.tolist()
    return {name: list(map(column.__getitem__, listed)) for name, column in fields.items()}


def _without_hidden_slots(fields: _Fields) -> _Fields:
    fields = {name: column[:] for name, column in fields.items()}
    fields["places"] = [range(len(arms)) for arms in fields["arms"]]
    for row, hidden in enumerate(fields["not_shown"]):
        for name in ("places", "arms", "rewards", "propensities", "would_choose") if hidden else ():
            if name in fields and (slots := fields[name][row]):
                fields[name][row] = [each for slot, each in enumerate(slots) if slot not in hidden]
    return fields


def _distinct(values: list[Any], hashable: Any = None) -> tuple[list[Any], Ints]:
    """The distinct values, and which of them each is."""
    if values.count(values[0]) == len(values):
        return values[:1], np.zeros(len(values), np.int64)
    values = list(map(hashable, values)) if hashable else values
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, values), np.int64, len(values))


def _small_ints(values: Any) -> Ints:
    return np.frombuffer(bytes(values), np.uint8).astype(np.int64)


def _by_visit(values: Floats, slots: Ints) -> Floats:
    return values if len(values) == len(slots) else np.add.reduceat(values, slots.cumsum() - slots)


def _times(times: list[Any]) -> Ints:
    try:
        return np.fromiter(times, np.int64, len(times))
    except TypeError, ValueError, OverflowError:
        if None in times:
            raise InputError("an outcome needs `ts`") from None
    numbers = [parse_time(each) if isinstance(each, str) else max(-1, min(each, 2**62)) for each in times]
    return np.array(numbers, np.int64)


def _users(fields: _Fields) -> Hashes:
    """A visit with no user is a user of its own."""
    column = json_column(fields["user"])
    hashes = hash_users(column)
    if len(rows := nameless(column)):
        hashes[rows] = hash_users(json_column(fields["id"]))[rows]
    return hashes


def _estimates(fields: _Fields, buckets: Ints, slots: Ints) -> Estimates | None:
    """Each slot is weighed by itself, as if its reward did not depend on the other slots."""
    usable = buckets == SHADOW
    for name in ("propensities", "would_choose"):
        usable &= np.fromiter(map(length_hint, fields[name]), np.int64, len(slots)) == slots
    rows = np.flatnonzero(usable)
    if not len(rows):
        return None

    def by_slot(name: str) -> list[Any]:
        return list(chain.from_iterable(compress(fields[name], usable.tobytes())))

    odds, slots = np.array(by_slot("propensities"), np.float64), slots[rows]
    agree = hash_users(json_column(by_slot("arms"))) == hash_users(json_column(by_slot("would_choose")))
    weights = agree / np.where(odds >= _LEAST_PROPENSITY, odds, np.nan)
    mean, earned = _by_visit(weights, slots) / slots, _by_visit(weights * by_slot("rewards"), slots)
    known = np.isfinite(mean)
    return Estimates(rows[known], mean[known], earned[known])
