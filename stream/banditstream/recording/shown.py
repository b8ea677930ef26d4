"""Makes replayed windows follow the decisions in a recording: what readers really saw."""

from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta
from numba import njit

from banditstream.arrays import Bytes, Ints, Mask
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
from banditstream.engine.pool import Arms
from banditstream.errors import BanditStreamError, InputError
from banditstream.formats import text
from banditstream.formats.decisions import BUCKETS, SHADOW
from banditstream.formats.events import Id, Shown, Time, parse_time
from banditstream.formats.records import Rejected
from banditstream.formats.weave import weave
from banditstream.recording.lines import KEY, LINE, NO_LINES, UNDATED, UNREADABLE, UNUSABLE, Lines, keys_of
from banditstream.recording.lines import concat as concat_lines
from banditstream.recording.timeline import NEVER, Cursor, Timeline

_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST, _LAST_CAPITAL = b'"\\,{}[]Z'
_A, _B, _P, _S, _T, _V = b"abpstv"
_ONE = np.uint64(1)
_Count = Annotated[int, Meta(ge=-1, le=2**62)]
_BUCKET_NUMBERS: dict[str | None, int] = {None: -1} | {name: number for number, name in enumerate(BUCKETS)}


class _Recorded(Shown, gc=False, kw_only=True):
    """A field that `_as_recorded` uses must be one that `_digests` reads. -1 is for a number not stated."""

    id: Id
    ts: Time | None = None
    bucket: Literal["holdout", "learn", "deploy", "shadow"] | None = None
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
        self._followed = 0
        self._pending = NO_LINES  # read, and not yet passed
        self._codes: Ints = np.zeros(0, np.int64)  # of the pending lines, sorted
        self._order: Ints = np.zeros(0, np.int64)  # the line of each code

    def follow(self, table: Decisions) -> Decisions:
        """The same windows with the recorded arms, and with the policy's own choice in `would_choose`."""
        times = table.numbers[:, TS]
        self._read(int(times.min()), int(times.max()))
        codes = _codes(keys_of(table.ids), times)
        places = self._codes.searchsorted(codes)
        found: Mask = places < len(self._codes)
        found[found] = self._codes[places[found]] == codes[found]
        kinds = np.full(table.size, -1)
        recorded, kinds[found] = self._decode(self._pending.take(self._order[places[found]]))
        self._followed += int(np.count_nonzero(kinds >= 0))
        # An impression that says what was `shown` has been followed by the engine already.
        ours = table.numbers[:, BUCKET] != SHADOW
        if not ours.all():
            self._compare_shadows(table.take(np.flatnonzero(~ours)))
        unrecorded, rows = np.flatnonzero(ours & (kinds < 0)), np.flatnonzero(ours & (kinds >= 0))
        table.numbers[unrecorded, FLAGS] |= UNRECORDED
        self._unrecorded += len(unrecorded)
        if len(rows) in (0, table.size):
            return self._as_recorded(table, recorded, kinds) if len(rows) else table
        order = np.arange(table.size)
        order[rows] = table.size + np.arange(len(rows))
        return concat([table, self._as_recorded(table.take(rows), recorded, kinds[rows])]).take(order)

    def finish(self) -> dict[str, Any]:
        """The figures for the report."""
        self._read(NEVER, NEVER - 1)
        by_bucket = self._agreement.reshape(-1, 2)
        return _rate(by_bucket.sum(0)) | {
            "buckets": {name: _rate(row) for name, row in zip(BUCKETS, by_bucket, strict=True) if row.any()},
            "impressions_without_decision": self._unrecorded,
            "decisions_without_impression": self._cursor.passed - self._unreadable - self._followed,
        }

    def _read(self, first_ms: int, last_ms: int) -> None:
        if self._cursor.next_ms > last_ms:
            return
        for lines in self._cursor.before(UNDATED):
            self._decode(lines)
        for _ in self._cursor.before(first_ms):
            pass  # their impressions are not in the recording
        passed = int(self._pending.ts.searchsorted(first_ms))
        kept = self._pending.between(passed, self._pending.size)
        self._pending = concat_lines([kept, *self._cursor.before(last_ms + 1)])
        codes = _codes(self._pending.labels[:, KEY], self._pending.ts)
        self._order = codes.argsort(kind="stable")
        self._codes = codes[self._order]

    def _decode(self, lines: Lines) -> tuple[list[_Recorded], Ints]:
        """The distinct decisions, and which of them each line is, or -1. Most lines repeat a few."""
        digests = np.where(lines.ts == UNUSABLE, lines.labels[:, LINE], _digests(*lines.text))
        distinct, which = np.unique(digests, return_inverse=True)
        examples = np.empty(len(distinct), np.int64)
        examples[which] = np.arange(lines.size)
        recorded: list[_Recorded] = []
        numbers, causes = np.full(len(distinct), -1), {}
        for kind, value in enumerate(lines.take(examples).values()):
            try:
                recorded.append(_checked(_decode(value)))
                numbers[kind] = len(recorded) - 1
            except UNREADABLE as error:
                causes[kind] = str(error)
        if causes:
            source, rows = lines.records("decisions"), np.flatnonzero(numbers[which] < 0).tolist()
            self.rejected += [Rejected.at(source, row, causes[which.item(row)]) for row in rows]
            self._unreadable += len(rows)
        return recorded, numbers[which]

    def _compare_shadows(self, table: Decisions) -> None:
        shown, starts = [self._arms.ids[arm] for arm in table.arms.tolist()], table.starts.tolist()
        for row, fields in enumerate(table.notes.data.tobytes().splitlines()):
            own = _decode_notes(b"{%b}" % fields[1:]).would_choose
            self._agreement[2 * SHADOW + (own == shown[starts[row] : starts[row + 1]])] += 1

    def _as_recorded(self, table: Decisions, recorded: list[_Recorded], kinds: Ints) -> Decisions:
        own = self._arms.text.take(table.arms).grouped(table.starts)
        notes = text.from_rows(weave([table.notes, b',"would_choose":[', own, b"]"]))
        arms = np.array([self._arms.number(str(arm)) for each in recorded for arm in each.arms])
        odds = np.array([p for each in recorded for p in each.propensities or [np.nan] * len(each.arms)])
        counts = np.array([len(each.arms) for each in recorded])
        starts = starts_of(counts[kinds])
        slots = np.repeat(starts_of(counts)[kinds] - starts[:-1], counts[kinds]) + np.arange(starts[-1])
        followed = table._replace(
            notes=notes,
            starts=starts,
            arms=arms[slots],
            propensities=odds[slots],
            rewards=np.full(len(slots), np.nan),
        )
        numbers = table.numbers
        stated = np.array(
            [(_BUCKET_NUMBERS[r.bucket], r.pool, r.pool_size, STALE * r.stale) for r in recorded]
        )
        for column, values in zip(
            (BUCKET, POOL, POOL_SIZE, FLAGS), stated.T.take(kinds, axis=1), strict=True
        ):
            np.copyto(numbers[:, column], values, where=values >= 0)
        self._agreement += np.bincount(
            2 * numbers[:, BUCKET] + _same_arms(table, followed), minlength=len(self._agreement)
        )
        return followed


def _codes(keys: Ints, times: Ints) -> Ints:
    """One number for an id at a time."""
    return keys + times


def _checked(record: _Recorded) -> _Recorded:
    if record.v > FORMAT:
        raise BanditStreamError(
            f"decisions.jsonl has a version {record.v} decision, and this banditstream reads up to "
            f"version {FORMAT}: upgrade it"
        )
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


@njit(cache=True)
def _digests(data: Bytes, starts: Ints) -> Ints:
    """An FNV-1a hash of each line's members whose names start with a, b, p, st or v, and of how it ends."""
    digests = np.empty(len(starts) - 1, np.int64)
    for row in range(len(digests)):
        state, depth, quoted, naming, wanted = 0x1505, 0, False, True, False
        at, end = np.uint64(starts[row]), np.uint64(starts[row + 1] - 1)
        while at < end:
            byte = data[at]
            at += _ONE
            if wanted:
                state = (state ^ byte) * 0x100000001B3
            if quoted:
                quoted = byte != _QUOTE
                if byte == _BACKSLASH:
                    state = (state ^ data[at]) * 0x100000001B3 if wanted else state
                    at += _ONE
            elif byte == _QUOTE:
                quoted = True
                if naming:
                    first, naming = data[at], False
                    wanted = first in (_A, _B, _P, _V) or (first == _S and data[at + _ONE] == _T)
            elif byte == _COMMA:
                naming = depth == 1
            elif byte > _LAST_CAPITAL:  # numbers, which are most of a line, stop here
                depth += (byte in (_OPEN, _OPEN_LIST)) - (byte in (_CLOSE, _CLOSE_LIST))
        digests[row] = state + 2 * depth + quoted
    return digests
