"""Live readers, with no I/O: they arrive, see their decisions, and click a little later."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import orjson

from banditstream.arrays import Ints
from banditstream.settings.sections import Join
from banditstream.simulate.events import Events, Record
from banditstream.simulate.source import Visits


class _Decision(msgspec.Struct, gc=False):
    id: str
    ts: int
    arms: list[str]
    stale: bool = False


_DECODE = msgspec.json.Decoder(_Decision).decode


@dataclass
class Counts:
    impressions: int = 0
    decisions: int = 0
    clicks: int = 0
    not_shown: int = 0


def default_click_delay_s(join: Join) -> float:
    """A mean delay that puts every click in the first half of the window."""
    return min(5.0, join.window_s / 6)


class Readers:
    """In `shadow` mode a random system shows the arms, and decisions are only counted."""

    def __init__(
        self, events: Events, join: Join, click_delay_s: float | None = None, shadow: bool = False
    ) -> None:
        self.events, self.counts = events, Counts()
        self._source, self._shadow = events.source, shadow
        self._delay_ms = 1000 * (default_click_delay_s(join) if click_delay_s is None else click_delay_s)
        self._patience_ms = 1000 * min(join.max_decision_delay_s, join.window_s)
        self._pool = range(0)
        self._waiting: list[tuple[int, Record]] = []  # a heap of click records, by when they are due

    @property
    def finished(self) -> bool:
        """Every visit so far has had its decision, and every click is out."""
        return self.counts.decisions >= self.counts.impressions and not self._waiting

    @property
    def arm_ids(self) -> list[str]:
        """The pool, as of the last `pool_changes`."""
        return self._source.arm_ids(np.array(self._pool))

    def pool_changes(self, now_ms: int) -> list[Record]:
        """The arm records to publish before the next visit."""
        before, self._pool = self._pool, self._source.pool_at(self.counts.impressions)
        return [] if before == self._pool else self.events.pool_changes(before, self._pool, now_ms)

    def arrive(self, count: int, now_ms: int) -> list[Record]:
        """The next impressions: up to `count`, and none from after the next change to the pool."""
        visits = self._source.visits(np.arange(count) + self.counts.impressions)
        count = int(np.searchsorted(visits.first_arm, self._pool.start, side="right"))
        visits = Visits._make(column[:count] for column in visits)
        self.counts.impressions += count
        ts = np.full(count, now_ms)
        if not self._shadow:
            return self.events.impressions(visits, ts)
        shown = self._source.random_arms(visits)
        self._look(visits, shown, ts, now_ms)
        return self.events.impressions(visits, ts, shown)

    def see(self, values: Sequence[bytes], now_ms: int) -> None:
        """Take in decision records. Those that answer someone else's impressions are passed over."""
        prefix = self.events.id_prefix
        decisions = [decision for decision in map(_DECODE, values) if decision.id.startswith(prefix)]
        self.counts.decisions += len(decisions)
        if self._shadow:
            return
        timely = []
        for decision in decisions:
            if decision.stale or now_ms - decision.ts > self._patience_ms:
                value = orjson.dumps({"id": decision.id, "ts": decision.ts, "shown": False})
                heapq.heappush(self._waiting, (now_ms, (decision.id.encode(), value)))
                self.counts.not_shown += 1
            else:
                timely.append(decision)
        if timely:
            visits = self._source.visits(np.array([int(decision.id[len(prefix) :]) for decision in timely]))
            self._look(visits, self._shown(timely), np.array([decision.ts for decision in timely]), now_ms)

    def due_clicks(self, now_ms: int) -> list[Record]:
        due = []
        while self._waiting and self._waiting[0][0] <= now_ms:
            due.append(heapq.heappop(self._waiting)[1])
        return due

    def _shown(self, decisions: list[_Decision]) -> Ints:
        slots = self._source.slots
        ids = [arm for decision in decisions for arm in (decision.arms + [""] * slots)[:slots]]
        numbers = {arm: self._source.arm_number(arm) for arm in set(ids)}
        return np.array([numbers[arm] for arm in ids]).reshape(-1, slots)

    def _look(self, visits: Visits, shown: Ints, ts: Ints, now_ms: int) -> None:
        times = np.maximum(ts + self._source.click_delays(visits, self._delay_ms).astype(np.int64), now_ms)
        for click in self.events.clicks(visits, shown, times):
            heapq.heappush(self._waiting, click)
            self.counts.clicks += 1
