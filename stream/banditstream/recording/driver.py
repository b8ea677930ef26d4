"""Drives the production engine through a recording, with event time as its only clock."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from banditstream.engine.decider import ServedPolicy
from banditstream.engine.decisions import DECIDED, FLAGS, STALE, TS
from banditstream.engine.pipeline import PIECE, Engine, Offsets
from banditstream.engine.stored import Bookmark
from banditstream.formats.events import MAX_AHEAD_MS, Arm, Decoded
from banditstream.formats.records import Outgoing, Rejected, dead_letters, unkeyed
from banditstream.recording.folder import Recording
from banditstream.recording.lines import KEY, LINE, NO_LINES, UNDATED, UNUSABLE, Lines, keys_of
from banditstream.recording.shown import RecordedDecisions
from banditstream.recording.timeline import NEVER, Cursor
from banditstream.settings.sections import Role, Settings

_FEWEST, _MOST = 16, 8192  # impressions in a batch
_STALENESS = 10  # a batch may miss one outcome for each so many that its model has learned from
_POOL_WAIT_MS = 600_000
_CHECKPOINT_IMPRESSIONS, _CHECKPOINT_POOL_CHANGES = 100_000, 64


class Driver:
    """`run` once. `emit` gets the decisions, outcomes and dead letters, in an order that never varies."""

    def __init__(
        self,
        recording: Recording,
        settings: Settings,
        emit: Callable[[Role, Sequence[bytes | None]], None],
        policy: ServedPolicy | None = None,
    ) -> None:
        # Nothing is decided late here. What was late when it ran is in the recorded decisions.
        self.engine = Engine(replace(settings, join=replace(settings.join, max_decision_delay_s=math.inf)), 1)
        self.engine.adopt(0, Bookmark())
        self.engine.decider.policy = policy
        self._join, self._emit = self.engine.joins[0], emit
        self._arms, self._impressions, self._clicks = map(Cursor, recording[:3])
        self._recorded = None
        if recording.decisions.size:
            self._recorded = RecordedDecisions(recording.decisions, self.engine.pool.arms)
        self._present_ms, self._wait_ms = recording.present_ms, settings.join.open_ms
        self._tick_ms = round(settings.worker.checkpoint_s * 1000)
        self._clicks_next = 0
        self._checkpointed = 0, 0

    def run(self, on_progress: Callable[[int], None] = lambda _: None) -> dict[str, Any] | None:
        """Returns the agreement with the recorded decisions, if there are any."""
        engine, impressions = self.engine, self._impressions
        while (now_ms := impressions.next_ms) != NEVER:
            self._move_to(now_ms)
            size = self._batch_size(now_ms)
            for first in range(0, size, PIECE):
                self._decide(impressions.take(min(PIECE, size - first)))
            decided, changes = self._checkpointed
            if (
                impressions.passed - decided >= _CHECKPOINT_IMPRESSIONS
                or engine.pool.changes - changes >= _CHECKPOINT_POOL_CHANGES
            ):
                self._checkpoint()
            on_progress(impressions.passed)
        self._move_to(NEVER)
        for _ in range(4):  # retired arms are sealed, seen to have left, and folded
            self._checkpoint()
        agreement = self._recorded.finish() if self._recorded else None
        self._emit_letters()
        return agreement

    def _move_to(self, now_ms: int) -> None:
        """Bring the engine to where it stands when an impression of this time arrives."""
        while self._arms.next_ms != NEVER and self._next_arms_ms() <= now_ms:
            self._read_arms(min(max(now_ms, self._arms.next_ms) + 1, NEVER))
        if now_ms <= self._present_ms:
            self.engine.advance(now_ms)
        while True:
            count = self._clicks.count_before(now_ms)
            self._join_clicks(self._clicks.take(count) if count else NO_LINES)
            self._close(min(now_ms, self._clicks.next_ms))
            if self._clicks.next_ms >= now_ms:
                break
        self.engine.ledger.advance(self.engine.clock_ms)

    def _read_arms(self, before_ms: int) -> None:
        pool = self.engine.pool
        for lines in self._arms.before(before_ms):
            records = lines.records("arms")
            # The pool does not read an arm's time, but here it says when the change happens.
            doubtful = np.flatnonzero((lines.ts == UNUSABLE) | (lines.ts > self._present_ms + MAX_AHEAD_MS))
            if len(doubtful):
                self._reject(Decoded(Arm, records.take(doubtful), self._present_ms).rejected)
                records = records.take(np.delete(np.arange(lines.size), doubtful))
            # The pool takes offsets as versions, so they must grow with time.
            first = self._arms.passed - lines.size
            pool.read(unkeyed("arms", records.values, first))
            self._reject(
                [bad._replace(offset=records.offsets.item(bad.offset - first)) for bad in pool.rejected]
            )
            pool.rejected = []

    def _next_arms_ms(self) -> int:
        """When the next arm record applies. Impressions before the first arm wait for it, as in a worker."""
        next_ms = self._arms.next_ms
        if next_ms > self._present_ms or any(self.engine.pool.arms.ids):
            return next_ms
        return UNDATED if self._recorded else next_ms - _POOL_WAIT_MS

    def _join_clicks(self, lines: Lines) -> None:
        if lines.size or self._join.held:
            self._clicks_next = max(self._clicks_next, int(lines.labels[:, LINE].max(initial=0)) + 1)
            self.engine.join_clicks(lines.records("clicks"), self._present_ms)

    def _close(self, settled_ms: int) -> None:
        self._join.impressions.settled_ms = self._join.clicks.settled_ms = settled_ms
        closed = _MOST
        while closed == _MOST:
            outcomes = list(self.engine.close(_MOST))
            self._emit_all(outcomes)
            closed = sum(len(each.values) for each in outcomes)

    def _batch_size(self, now_ms: int) -> int:
        """How many impressions can be decided together, with one pool and a model that is fresh enough."""
        engine, impressions, chunks = self.engine, self._impressions, self._join.windows.chunks
        if not UNDATED < now_ms <= self._present_ms + MAX_AHEAD_MS:
            return impressions.count_before(NEVER if now_ms > UNDATED else UNDATED)  # all dead letters
        # Until the oldest window closes there is nothing new to learn, and a worker learns once a tick.
        oldest_ms = chunks[0].numbers.item(0, TS) if chunks else now_ms
        unchanged = impressions.count_before(max(oldest_ms + self._wait_ms, now_ms + self._tick_ms) + 1)
        size = min(max(unchanged, engine.sharing.learned // _STALENESS, _FEWEST), _MOST)
        if engine.decider.policy:
            size = min(size, engine.served_limit)
        change_ms = min(self._next_arms_ms(), engine.pool.next_expiry_ms)
        size = max(1, min(size, impressions.count_before(change_ms)))
        return self._before_an_id_returns(impressions.peek(size))

    def _before_an_id_returns(self, lines: Lines) -> int:
        """An id that comes again after its window is a new impression, so that window must close first."""
        ended_ms = lines.ts.item(-1) - self._wait_ms
        times, keys = [], []
        for table in self._join.windows.chunks:
            if not (count := int(table.numbers[:, TS].searchsorted(ended_ms))):
                break
            times.append(table.numbers[:count, TS])
            keys.append(keys_of(table.ids.between(0, count)))
        every_key = np.concatenate([*keys, lines.labels[:, KEY]])
        if np.diff(np.sort(every_key)).all():
            return lines.size
        _, firsts, which = np.unique(every_key, return_index=True, return_inverse=True)
        opened_ms = np.concatenate([*times, lines.ts])[firsts[which[-lines.size :]]]
        returning = np.flatnonzero(lines.ts > opened_ms + self._wait_ms)
        return max(1, int(returning[0])) if len(returning) else lines.size

    def _decide(self, lines: Lines) -> None:
        engine = self.engine
        engine.solve()
        if decided := engine.choose(lines.records("impressions"), self._present_ms, lambda: None):
            table = decided.table
            table.numbers[:, DECIDED] = table.numbers[:, TS]
            if self._recorded:
                table = self._recorded.follow(table)
                engine.counts["decisions_stale"] += int(np.count_nonzero(table.numbers[:, FLAGS] & STALE))
            engine.open(table, decided.partitions)
            self._emit("decisions", engine.codec.decisions(table))
        self._emit_letters()

    def _checkpoint(self) -> None:
        """Retired arms are folded away as the engine reads its own model records back."""
        engine = self.engine
        self._checkpointed = self._impressions.passed, engine.pool.changes
        (model, *letters), _ = engine.checkpoint({0: Offsets(0, self._clicks_next, 0)}, engine.clock_ms)
        keys = [key.encode() if isinstance(key, str) else key for key in model.keys]
        records = unkeyed("model", model.values, engine.sharing.position)
        engine.sharing.read(records._replace(key=keys.__getitem__))
        self._emit_all(letters)

    def _emit_letters(self) -> None:
        self._emit_all(self.engine.dead_letters())
        if self._recorded:
            self._reject(self._recorded.rejected)
            self._recorded.rejected = []

    def _reject(self, rejected: list[Rejected]) -> None:
        self.engine.counts["dead_letters"] += len(rejected)
        self._emit_all([dead_letters(rejected)])

    def _emit_all(self, outgoing: list[Outgoing]) -> None:
        for each in outgoing:
            self._emit(each.role, each.values)
