"""Makes replayed windows follow the decisions in a recording: what readers really saw."""

from itertools import chain, compress
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from banditstream.arrays import Ints, Mask
from banditstream.engine import text
from banditstream.engine.decisions import (
    BUCKET,
    FLAGS,
    FORMAT,
    POOL,
    POOL_SIZE,
    STALE,
    TS,
    UNRECORDED,
    Decisions,
    Notes,
    concat,
    starts_of,
)
from banditstream.engine.events import MAX_SLOTS, Id, Shown, Time, parse_time
from banditstream.engine.pool import Arms
from banditstream.engine.records import Rejected
from banditstream.errors import BanditStreamError, InputError
from banditstream.model import BUCKETS, SHADOW
from banditstream.recording.lines import KEY, UNREADABLE, UNUSABLE, Lines, keys_of
from banditstream.recording.timeline import NEVER, Cursor, Timeline

_Count = Annotated[int, Meta(ge=-1, le=2**62)]
_BUCKET_NUMBERS: dict[str | None, int] = {None: -1} | {name: number for number, name in enumerate(BUCKETS)}


class _Recorded(msgspec.Struct, gc=False):
    id: Id
    arms: Annotated[tuple[Id, ...], Meta(min_length=1, max_length=MAX_SLOTS)]
    propensities: tuple[Annotated[float, Meta(gt=0, le=1 + 1e-9)], ...] | None = None
    bucket: Literal["holdout", "learn", "deploy", "shadow"] | None = None
    ts: Time | None = None
    stale: bool = False
    pool: _Count = -1
    pool_size: _Count = -1
    v: int = FORMAT


_decode = msgspec.json.Decoder(_Recorded).decode
_decode_notes = msgspec.json.Decoder(Notes).decode


class RecordedDecisions:
    """Call `follow` with each batch of decisions, in order of time, and `finish` at the end."""

    def __init__(self, timeline: Timeline, arms: Arms) -> None:
        self.rejected: list[Rejected] = []
        self._cursor, self._arms = Cursor(timeline), arms
        self._unrecorded = self._unreadable = 0
        self._agreement = np.zeros(2 * len(BUCKETS), np.int64)  # by bucket: differed, agreed
        # Read and not yet passed, sorted by code.
        self._pending: list[_Recorded] = []
        self._codes: Ints = np.zeros(0, np.int64)
        self._times: Ints = np.zeros(0, np.int64)
        self._followed = 0

    def follow(self, table: Decisions) -> Decisions:
        """The same windows with the recorded arms, and with the policy's own choice in `would_choose`."""
        times = table.numbers[:, TS]
        self._read(int(times.min()), int(times.max()))
        codes = _codes(keys_of(table.ids), times)
        places = self._codes.searchsorted(codes)
        found: Mask = places < len(self._codes)
        found[found] = self._codes[places[found]] == codes[found]
        self._followed += int(np.count_nonzero(found))
        # An impression that says what was `shown` has been followed by the engine already.
        ours = table.numbers[:, BUCKET] != SHADOW
        table.numbers[ours & ~found, FLAGS] |= UNRECORDED
        self._unrecorded += int(np.count_nonzero(ours & ~found))
        if not ours.all():
            self._compare_shadows(table.take(np.flatnonzero(~ours)))
        rows = np.flatnonzero(ours & found)
        if not len(rows):
            return table
        recorded = list(map(self._pending.__getitem__, places[rows].tolist()))
        if len(rows) == table.size:
            return self._as_recorded(table, recorded)
        order = np.arange(table.size)
        order[rows] = table.size + np.arange(len(rows))
        return concat([table, self._as_recorded(table.take(rows), recorded)]).take(order)

    def finish(self) -> dict[str, Any]:
        """The figures for the report."""
        for lines in self._cursor.before(NEVER):
            self._decode(lines)
        by_bucket = self._agreement.reshape(-1, 2)
        return _rate(by_bucket.sum(0)) | {
            "buckets": {name: _rate(row) for name, row in zip(BUCKETS, by_bucket, strict=True) if row.any()},
            "impressions_without_decision": self._unrecorded,
            "decisions_without_impression": self._cursor.passed - self._unreadable - self._followed,
        }

    def _read(self, first_ms: int, last_ms: int) -> None:
        if self._cursor.next_ms > last_ms:
            return
        kept = self._times >= first_ms
        pending, codes, times = list(compress(self._pending, kept)), [self._codes[kept]], [self._times[kept]]
        for lines in self._cursor.before(last_ms + 1):
            records, lines = self._decode(lines)
            if lines.size and lines.ts[-1] >= first_ms:
                pending += records
                codes.append(_codes(lines.labels[:, KEY], lines.ts))
                times.append(lines.ts)
        order = (unsorted := np.concatenate(codes)).argsort(kind="stable")
        self._pending = list(map(pending.__getitem__, order.tolist()))
        self._codes, self._times = unsorted[order], np.concatenate(times)[order]

    def _decode(self, lines: Lines) -> tuple[list[_Recorded], Lines]:
        """The usable records, and their lines."""
        values = lines.values()
        try:
            records = list(map(_decode, values))
            if lines.ts[0] != UNUSABLE:
                for record in [
                    r for r in records if len(r.arms) + len(r.propensities or "1") > 2 or r.v > FORMAT
                ]:
                    _check(record)
                return records, lines
        except UNREADABLE:
            pass  # go through them one by one, to name each cause
        records, rows, source = [], [], lines.records("decisions")
        for row, value in enumerate(values):
            try:
                records.append(_check(_decode(value)))
                rows.append(row)
            except UNREADABLE as error:
                self.rejected.append(Rejected.at(source, row, str(error)))
                self._unreadable += 1
        return records, lines.take(np.array(rows, np.int64))

    def _compare_shadows(self, table: Decisions) -> None:
        shown, starts = [self._arms.ids[arm] for arm in table.arms.tolist()], table.starts.tolist()
        for row, fields in enumerate(table.notes.data.tobytes().splitlines()):
            own = _decode_notes(b"{%b}" % fields[1:]).would_choose
            self._agreement[2 * SHADOW + (own == shown[starts[row] : starts[row + 1]])] += 1

    def _as_recorded(self, table: Decisions, recorded: list[_Recorded]) -> Decisions:
        numbers, arms = table.numbers, self._arms
        own = arms.text.take(table.arms).grouped(table.starts)
        notes = text.from_rows(text.weave([(b"", table.notes), (b',"would_choose":[', own)], b"]"))
        shown = [record.arms for record in recorded]
        names = list(chain.from_iterable(shown))
        number = {name: arms.number(str(name)) for name in dict.fromkeys(names)}
        odds = chain.from_iterable([r.propensities or (np.nan,) * len(r.arms) for r in recorded])
        followed = table._replace(
            notes=notes,
            starts=starts_of(np.fromiter(map(len, shown), np.int64, len(shown))),
            arms=np.fromiter(map(number.__getitem__, names), np.int64, len(names)),
            propensities=np.fromiter(odds, np.float64, len(names)),
            rewards=np.full(len(names), np.nan),
        )
        numbers[:, FLAGS] = STALE * np.fromiter([record.stale for record in recorded], np.bool_)
        for column, values in (
            (BUCKET, [_BUCKET_NUMBERS[record.bucket] for record in recorded]),
            (POOL, [record.pool for record in recorded]),
            (POOL_SIZE, [record.pool_size for record in recorded]),
        ):
            stated = np.fromiter(values, np.int64, len(values))
            np.copyto(numbers[:, column], stated, where=stated >= 0)
        self._agreement += np.bincount(
            2 * numbers[:, BUCKET] + _same_arms(table, followed), minlength=len(self._agreement)
        )
        return followed


def _codes(keys: Ints, times: Ints) -> Ints:
    """One number for an id at a time."""
    return keys + times


def _check(record: _Recorded) -> _Recorded:
    if record.v > FORMAT:
        raise BanditStreamError(
            f"decisions.jsonl has a version {record.v} decision, and this banditstream reads up to "
            f"version {FORMAT}: upgrade it"
        )
    try:
        Shown(list(record.arms), list(record.propensities) if record.propensities else None)
    except ValueError as error:
        raise InputError(f"the decision {error}") from None
    try:
        if record.ts is not None:
            parse_time(record.ts)
    except InputError as error:
        raise InputError(f"ts {error}") from None
    return record


def _same_arms(one: Decisions, other: Decisions) -> Mask:
    """The rows that have the same arms in the same slots."""
    same: Mask = np.diff(one.starts) == np.diff(other.starts)
    rows = one.slot_rows
    slots = np.flatnonzero(same[rows])
    rows = rows[slots]
    same[rows[one.arms[slots] != other.arms[slots - one.starts[rows] + other.starts[rows]]]] = False
    return same


def _rate(counts: Ints) -> dict[str, float | None]:
    differed, agreed = counts.tolist()
    compared = differed + agreed
    return {"compared": compared, "agreed": agreed, "rate": agreed / compared if compared else None}
