"""Makes replayed windows follow the decisions in a recording: what readers really saw."""

from itertools import chain, count
from typing import Any

import msgspec
import numpy as np

from banditstream.arrays import Ints, Mask, starts_of
from banditstream.engine.codec import Codec
from banditstream.engine.decisions import (
    BUCKET,
    FLAGS,
    POOL,
    POOL_SIZE,
    SPLIT,
    STALE,
    TS,
    UNRECORDED,
    Decisions,
    concat,
)
from banditstream.engine.names import Names
from banditstream.errors import BanditStreamError, InputError
from banditstream.formats import text
from banditstream.formats.decisions import BUCKETS, SHADOW, VERSION, part_of_decision
from banditstream.formats.events import Shown, parse_time
from banditstream.formats.records import Rejected
from banditstream.formats.weave import weave
from banditstream.recording.lines import (
    KEY,
    NO_LINES,
    UNDATED,
    UNREADABLE,
    UNUSABLE,
    Lines,
    decode_head,
    keys_of,
)
from banditstream.recording.lines import concat as concat_lines
from banditstream.recording.timeline import NEVER, Cursor, Timeline

_BUCKET_NUMBERS: dict[str | None, int] = {None: -1} | {name: number for number, name in enumerate(BUCKETS)}
_FOLLOWED = "bucket", "arms", "propensities", "stale", "v", "split", "pool", "pool_size"
_decode = msgspec.json.Decoder(part_of_decision(*_FOLLOWED, frozen=True)).decode
_decode_notes = msgspec.json.Decoder(part_of_decision("would_choose")).decode


class RecordedDecisions:
    """Call `follow` with each batch of decisions, in order of time, and `finish` at the end."""

    def __init__(self, timeline: Timeline, names: Names) -> None:
        self.rejected: list[Rejected] = []
        self._cursor, self._names = Cursor(timeline), names
        self._unrecorded = self._unreadable = 0
        self._agreement = np.zeros(2 * len(BUCKETS), np.int64)  # by bucket: differed, agreed
        self._followed = 0
        self._pending = NO_LINES  # read, and not yet passed
        self._codes: Ints = np.zeros(0, np.int64)  # of the pending lines, sorted
        self._order: Ints = np.zeros(0, np.int64)  # the line of each code

    def follow(self, table: Decisions, codec: Codec) -> Decisions:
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
            return self._as_recorded(table, recorded, kinds, codec) if len(rows) else table
        order = np.arange(table.size)
        order[rows] = table.size + np.arange(len(rows))
        return concat([table, self._as_recorded(table.take(rows), recorded, kinds[rows], codec)]).take(order)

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

    def _decode(self, lines: Lines) -> tuple[list[Any], Ints]:
        """The distinct decisions, and which of them each line is, or -1. Most lines repeat a few."""
        values, causes = lines.values(), {}
        try:
            records = list(map(_decode, values))
        except UNREADABLE:
            records = [_decoded_or_cause(value) for value in values]
        for row in np.flatnonzero(lines.ts == UNUSABLE).tolist():
            records[row] = _unusable_cause(values[row]) or records[row]
        firsts: dict[Any, int] = {}  # the first line of each distinct record
        alike = np.fromiter(map(firsts.setdefault, records, count()), np.int64, len(records))
        recorded: list[Any] = []
        kinds = np.full(len(records), -1)
        for record, first in firsts.items():
            if cause := record if isinstance(record, str) else _fault(record):
                causes[first] = cause
            else:
                kinds[first] = len(recorded)
                recorded.append(record)
        which = kinds[alike]
        if causes:
            source, rows = lines.records("decisions"), np.flatnonzero(which < 0).tolist()
            self.rejected += [Rejected.at(source, row, causes[alike.item(row)]) for row in rows]
            self._unreadable += len(rows)
        return recorded, which

    def _compare_shadows(self, table: Decisions) -> None:
        shown, starts = [self._names.ids[arm] for arm in table.arms.tolist()], table.starts.tolist()
        for row, fields in enumerate(table.notes.data.tobytes().splitlines()):
            own = _decode_notes(b"{%b}" % fields[1:]).would_choose
            self._agreement[2 * SHADOW + (list(own) == shown[starts[row] : starts[row + 1]])] += 1

    def _as_recorded(self, table: Decisions, recorded: list[Any], kinds: Ints, codec: Codec) -> Decisions:
        own = self._names.text.take(table.arms).grouped(table.starts)
        notes = text.from_rows(weave([table.notes, b',"would_choose":[', own, b"]"]))
        arms = self._names.number(list(map(str, chain.from_iterable(each.arms for each in recorded))))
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
            [
                (
                    _BUCKET_NUMBERS[each.bucket],
                    -1 if each.pool is None else each.pool,
                    -1 if each.pool_size is None else each.pool_size,
                    STALE * each.stale,
                    codec.split_number(each.split) if each.bucket else -1,
                )
                for each in recorded
            ]
        )
        columns = BUCKET, POOL, POOL_SIZE, FLAGS, SPLIT
        marks = numbers[:, FLAGS] & ~STALE
        for column, values in zip(columns, stated.T.take(kinds, axis=1), strict=True):
            np.copyto(numbers[:, column], values, where=values >= 0)
        numbers[:, FLAGS] |= marks
        self._agreement += np.bincount(
            2 * numbers[:, BUCKET] + _same_arms(table, followed), minlength=len(self._agreement)
        )
        return followed


def _codes(keys: Ints, times: Ints) -> Ints:
    """One number for an id at a time."""
    return keys + times


def _decoded_or_cause(value: bytes) -> Any:
    try:
        return _decode(value)
    except UNREADABLE as error:
        return str(error)


def _unusable_cause(value: bytes) -> str | None:
    """Why a line has no usable id or time."""
    try:
        if (ts := decode_head(value).ts) is not None:
            parse_time(ts)
    except InputError as error:
        return f"ts {error}"
    except UNREADABLE as error:
        return str(error)
    return None


def _fault(record: Any) -> str | None:
    if record.v > VERSION:
        raise BanditStreamError(
            f"decisions.jsonl has a version {record.v} decision, and this banditstream reads up to "
            f"version {VERSION}: upgrade it"
        )
    if not (record.pool is None or (isinstance(record.pool, int) and 0 <= record.pool < 2**62)):
        return "`pool` must be the number that a worker wrote"
    try:
        msgspec.convert({"arms": record.arms, "propensities": record.propensities}, Shown)
    except msgspec.ValidationError as error:
        return str(error)
    return None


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
