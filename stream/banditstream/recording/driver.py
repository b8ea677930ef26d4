"""Drives the production engine through a recording, with event time as its only clock."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from banditstream.engine.decisions import DECIDED, TS
from banditstream.engine.pipeline import PIECE
from banditstream.engine.routing.clocks import Horizon
from banditstream.engine.standalone import Standalone
from banditstream.formats.events import MAX_AHEAD_MS, Arm, Decoded
from banditstream.formats.records import Outgoing, Rejected, dead_letters, unkeyed
from banditstream.recording.folder import Recording
from banditstream.recording.lines import KEY, UNDATED, UNUSABLE, Lines, keys_of
from banditstream.recording.shown import RecordedDecisions
from banditstream.recording.timeline import NEVER, Cursor
from banditstream.settings.sections import Role, Settings

_FEWEST, _MOST = 16, 8192  # impressions in a batch
_STALENESS = 10  # a batch may miss one outcome for each so many that its model has learned from
_POOL_WAIT_MS = 600_000


class Driver:
    """`run` once. `emit` gets the decisions, outcomes and dead letters, in an order that never varies."""

    def __init__(
        self,
        recording: Recording,
        settings: Settings,
        emit: Callable[[Role, Sequence[bytes | None]], None],
    ) -> None:
        # Nothing is late here, or left out for memory. What was late when it ran is in the recording.
        join = replace(settings.join, max_decision_delay_s=math.inf, max_memory_mb=math.inf)
        rewards = replace(settings.rewards, max_memory_mb=math.inf)
        self.standalone = Standalone(replace(settings, join=join, rewards=rewards))
        self.engine, self._deciders, self._emit = self.standalone.engine, self.standalone.deciders, emit
        self._deciders.load_policies()
        self._windows = self.engine.joiner.joins[0].windows
        self._arms, self._impressions, self._clicks = map(Cursor, recording[:3])
        self._recorded = None
        if recording.decisions.size:
            self._recorded = RecordedDecisions(recording.decisions, self._deciders.names)
            self.engine.afresh = True  # the recorded decisions say what a `Client` chose
        self._present_ms, self._wait_ms = recording.present_ms, settings.join.open_ms
        self._tick_ms = round(settings.worker.checkpoint_s * 1000)

    def run(self, on_progress: Callable[[int], None] = lambda _: None) -> dict[str, Any] | None:
        """Returns the agreement with the recorded decisions, if there are any."""
        impressions = self._impressions
        while (now_ms := impressions.next_ms) != NEVER:
            self._move_to(now_ms)
            size = self._batch_size(now_ms)
            for first in range(0, size, PIECE):
                self._decide(impressions.take(min(PIECE, size - first)))
            on_progress(impressions.passed)
        self._move_to(NEVER)
        agreement = self._recorded.finish() if self._recorded else None
        self._emit_letters()
        return agreement

    def _move_to(self, now_ms: int) -> None:
        """Bring the engine to where it stands when an impression of this time arrives."""
        while self._arms.next_ms != NEVER and self._next_arms_ms() <= now_ms:
            self._read_arms(min(max(now_ms, self._arms.next_ms) + 1, NEVER))
        if now_ms <= self._present_ms:
            self._deciders.advance(now_ms)
        while True:
            if count := self._clicks.count_before(now_ms):
                self.standalone.read_clicks(
                    self._clicks.take(count).records("clicks"), self._present_ms, timely=True
                )
            self._close(min(now_ms, self._clicks.next_ms))
            if self._clicks.next_ms >= now_ms:
                break

    def _read_arms(self, before_ms: int) -> None:
        for lines in self._arms.before(before_ms):
            records = lines.records("arms")
            # The pool does not read an arm's time, but here it says when the change happens.
            doubtful = np.flatnonzero((lines.ts == UNUSABLE) | (lines.ts > self._present_ms + MAX_AHEAD_MS))
            if len(doubtful):
                self._reject(Decoded(Arm, records.take(doubtful), self._present_ms).rejected)
                records = records.take(np.delete(np.arange(lines.size), doubtful))
            # Offsets say how far the pool has got, so they must grow with time.
            first = self._arms.passed - lines.size
            rejected = self.standalone.read_arms(unkeyed("arms", records.values, first))
            self._reject([bad._replace(offset=records.offsets.item(bad.offset - first)) for bad in rejected])

    def _next_arms_ms(self) -> int:
        """When the next arm record applies. Impressions before the first arm wait for it, as in a worker."""
        next_ms = self._arms.next_ms
        if next_ms > self._present_ms or any(pool.edits for pool in self._deciders.pools.own.values()):
            return next_ms
        return UNDATED if self._recorded else next_ms - _POOL_WAIT_MS

    def _close(self, settled_ms: int) -> None:
        """Each event has come at its own time, so the recording's time is also the wall's."""
        horizon, before = Horizon(settled_ms), -_MOST
        while self.engine.counts["outcomes"] - before >= _MOST:
            before = self.engine.counts["outcomes"]
            self._emit_all(self.standalone.tick(horizon, horizon, _MOST))

    def _batch_size(self, now_ms: int) -> int:
        """How many impressions can be decided together, with one pool and a model that is fresh enough."""
        deciders, impressions = self._deciders, self._impressions
        if not UNDATED < now_ms <= self._present_ms + MAX_AHEAD_MS:
            return impressions.count_before(NEVER if now_ms > UNDATED else UNDATED)  # all dead letters
        # Until the oldest window closes there is nothing new to learn, and a worker learns once a tick.
        oldest_ms = self._windows.oldest_ts or now_ms
        unchanged = impressions.count_before(max(oldest_ms + self._wait_ms, now_ms + self._tick_ms) + 1)
        learned = sum(each.cells.standing.learned for each in self.standalone.journal.models.each.values())
        size = min(max(unchanged, learned // _STALENESS, _FEWEST), _MOST, deciders.batch_limit)
        change_ms = min(self._next_arms_ms(), *(pool.next_expiry_ms for pool in deciders.pools.own.values()))
        size = max(1, min(size, impressions.count_before(change_ms)))
        return self._before_an_id_returns(impressions.peek(size))

    def _before_an_id_returns(self, lines: Lines) -> int:
        """An id that comes again after its window is a new impression, so that window must close first."""
        ended_ms = lines.ts.item(-1) - self._wait_ms
        times, keys = [], []
        for table in self._windows.tables:
            if not len(ended := np.flatnonzero(table.numbers[:, TS] < ended_ms)):
                break
            times.append(table.numbers[ended, TS])
            keys.append(keys_of(table.ids.take(ended)))
        every_key = np.concatenate([*keys, lines.labels[:, KEY]])
        if np.diff(np.sort(every_key)).all():
            return lines.size
        _, firsts, which = np.unique(every_key, return_index=True, return_inverse=True)
        opened_ms = np.concatenate([*times, lines.ts])[firsts[which[-lines.size :]]]
        returning = np.flatnonzero(lines.ts > opened_ms + self._wait_ms)
        return max(1, int(returning[0])) if len(returning) else lines.size

    def _decide(self, lines: Lines) -> None:
        for visits in self.standalone.visits(lines.records("impressions"), self._present_ms):
            if (table := self.engine.choose(visits, self._present_ms)) is not None:
                table.numbers[:, DECIDED] = table.numbers[:, TS]
                if self._recorded:
                    table = self._recorded.follow(table, self._deciders.get(visits.placement).codec)
                self._emit_all([self.engine.open(visits, table)])
        self._emit_all(self.standalone.relaying(self.engine.repeats(), self._present_ms))
        self._emit_letters()

    def _emit_letters(self) -> None:
        self._emit_all(self.engine.dead_letters())
        if self._recorded:
            self._reject(self._recorded.rejected)
            self._recorded.rejected = []

    def _reject(self, rejected: list[Rejected]) -> None:
        self.engine.counts["dead_letters"] += len(rejected)
        self._emit_all([dead_letters(rejected)])

    def _emit_all(self, outgoing: Iterable[Outgoing]) -> None:
        for each in outgoing:
            self._emit(each.role, each.values)
