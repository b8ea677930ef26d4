"""The open windows and held clicks of all the shards that one engine owns."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from banditstream.arrays import Ints, groups
from banditstream.engine.decisions import FLAGS, LOGGED, LOST, OVERFLOW, SEQ, TS, Decisions, concat
from banditstream.engine.joining import outages
from banditstream.engine.joining.attribution import Attribution
from banditstream.engine.joining.index import Index
from banditstream.engine.joining.join import Join, Waiting
from banditstream.engine.names import Names
from banditstream.engine.routing.clocks import SKEW_MS, Horizon, backlog_ms
from banditstream.formats.text import Text
from banditstream.settings import sections

MAX_HELD_CLICKS = 200_000
_INDEX_BYTES = 32  # for each window, on average
_LONG_AGO = -(2**62)

Closed = list[tuple[int, Decisions]]  # each table with its shard


class Joiner:
    def __init__(self, settings: sections.Join, shards: int, names: Names) -> None:
        self.joins: dict[int, Join] = {}
        self.tails: Ints = np.zeros(shards, np.int64)  # each shard's next sequence number
        self.has_logged = False  # whether a `Client` has decided any window here
        self._settings, self._names = settings, names
        self._index = Index()
        self._fresh: list[tuple[Decisions, Ints]] = []
        self._unreported: list[tuple[Decisions, Ints]] = []  # the learner has not heard of these
        self._fresh_bytes = self._names_kept = 0

    @property
    def open_windows(self) -> int:
        return sum(join.windows.size for join in self.joins.values()) + sum(t.size for t, _ in self._fresh)

    @property
    def nbytes(self) -> int:
        settled = sum(join.windows.nbytes + _INDEX_BYTES * join.windows.size for join in self.joins.values())
        return settled + self._fresh_bytes

    @property
    def held_clicks(self) -> int:
        return sum(len(join.held) for join in self.joins.values())

    @property
    def crowded(self) -> bool:
        """Whether so many clicks are ahead of their impressions that no more should be read."""
        return self.held_clicks >= MAX_HELD_CLICKS

    @property
    def full(self) -> bool:
        return self.nbytes >= self._settings.max_memory_mb * 1e6

    def needs_ms(self, now_ms: int) -> int:
        """While a backlog fills the memory, the event time that clicks must reach to free some. Or else 0."""
        times = [join.windows.oldest_ts for join in self.joins.values()] if self.full else []
        oldest_ms = min(filter(None, times), default=now_ms)
        overdue = now_ms - oldest_ms > backlog_ms(self._settings)
        return oldest_ms + self._settings.open_ms + 2 * SKEW_MS + 1 if overdue else 0

    def adopt(self, shard: int, tail: int, attribution: Attribution) -> None:
        self.joins[shard] = Join(shard, self._settings, self._index, self._names, attribution)
        self.tails[shard] = tail

    def reopen(self, shard: int, table: Decisions, reported_to: int) -> None:
        """Open an adopted shard's next windows. The learner knows those numbered below `reported_to`."""
        seqs = table.numbers[:, SEQ].copy()
        self._index.insert(table.ids, shard, seqs)
        self.joins[shard].open(table)
        self.has_logged |= bool((table.numbers[:, FLAGS] & LOGGED).any())
        if (known := int(seqs.searchsorted(reported_to))) < table.size:
            self._unreported.append((table.between(known, table.size), np.full(table.size - known, shard)))

    def release(self, shard: int) -> None:
        self.settle()
        for table in self.joins.pop(shard).windows.tables:
            self._index.release(table.ids, shard)
        self._unreported = [
            (table.take(np.flatnonzero(shards != shard)), shards[shards != shard])
            for table, shards in self._unreported
        ]

    def claim(self, ids: Text, shards: Ints) -> Ints:
        """A sequence number for each id, or -1 if it has an open window. The others must then `open`."""
        return self._index.claim(ids, shards, self.tails)

    def open(self, table: Decisions, shards: Ints) -> None:
        self._fresh.append((table, shards))
        self.has_logged = self.has_logged or bool((table.numbers[:, FLAGS] & LOGGED).any())
        self._fresh_bytes += table.nbytes + _INDEX_BYTES * table.size

    def settle(self) -> None:
        """Sort new windows into their shards. Left until needed, so that small batches stay cheap."""
        if not self._fresh:
            return
        tables, owners = zip(*self._fresh, strict=True)
        table, shards = concat(tables), np.concatenate(owners)
        self._fresh, self._fresh_bytes = [], 0
        self._unreported.append((table, shards))
        for shard, rows in groups(shards):
            self.joins[shard].open(table if len(rows) == table.size else table.take(rows))

    def unreported(self) -> list[Decisions]:
        """The windows that have opened since the last call."""
        self.settle()
        tables, self._unreported = [table for table, _ in self._unreported], []
        return tables

    def match(self, clicks: Sequence[Waiting], shards: Ints, counts: Counter[str]) -> list[Waiting]:
        """As `Join.match`, for each shard."""
        by_shard = {shard: [clicks[row] for row in rows.tolist()] for shard, rows in groups(shards)}
        return [
            each for shard, join in self.joins.items() for each in join.match(by_shard.get(shard, []), counts)
        ]

    def note_outage(self, shard: int, span: outages.Span) -> outages.Span | None:
        """Exclude the windows that overlap it. Returns the range of `ts` of those that were taught."""
        join, window_ms = self.joins[shard], self._settings.window_ms
        known, join.outages = join.outages, outages.merged([*join.outages, span], window_ms)
        join.changes += 1
        since, until = span[0] - window_ms, min(span[1], join.taught_ms)
        for first, last in known:
            since = max(since, last + 1) if first - window_ms <= since else since
        return (since, until + 1) if since <= until else None

    def drop_orphans(self, impressions: Horizon, counts: Counter[str]) -> None:
        """Forget held clicks whose impressions can no longer come. In a crowd they wait only the grace."""
        ts_ms, wait_ms = _LONG_AGO, self._settings.open_ms
        if self.crowded:
            wait_ms -= self._settings.window_ms
            ts_ms = impressions.event_ms - self._settings.open_ms - 2 * SKEW_MS
        for join in self.joins.values():
            join.drop_orphans(ts_ms, impressions.wall_ms - wait_ms, counts)
            if join.outages:  # one is over when no window that it overlaps is open, or can still come
                coming_ms = impressions.wall_ms - backlog_ms(self._settings)
                oldest_ms = min(join.windows.oldest_ts or coming_ms, coming_ms)
                join.outages = [span for span in join.outages if span[1] >= oldest_ms]

    def close(self, impressions: Horizon, clicks: Horizon, limit: int) -> Closed:
        """Take up to `limit` windows that no click still on its way can belong to.

        Either every click has come that Kafka held a whole window after the decision, or both topics have
        passed the window's end in event time. While memory is full, a backlog of impressions is not being
        read, so the clicks decide alone.
        """
        event_ms = clicks.present_ms if self.full else min(impressions.event_ms, clicks.event_ms)
        ts_ms, decided_ms = (
            event_ms - self._settings.open_ms - 2 * SKEW_MS,
            clicks.wall_ms - self._settings.open_ms,
        )

        def due(join: Join) -> list[Decisions]:
            nonlocal limit
            tables = join.windows.pop_older(ts_ms, decided_ms, limit)
            limit -= sum(table.size for table in tables)
            return tables

        return self._take(due, 0)

    def shed(self) -> Closed:
        """Take the latest windows that do not fit in memory, whatever their clicks.

        A backlog's windows do not count, since a backlog can wait for memory instead.
        """
        prompt = sum(join.windows.prompt for join in self.joins.values()) / max(self.open_windows, 1)
        excess = 1 - self._settings.max_memory_mb * 1e6 / max(prompt * self.nbytes, 1)
        if excess <= 0:
            return []
        return self._take(
            lambda join: join.windows.pop_newest(math.ceil(excess * join.windows.prompt)), OVERFLOW
        )

    def abandon(self, before_ms: dict[int, int]) -> Closed:
        """Take these shards' windows that were decided before these times. Their clicks may be gone."""
        return self._take(
            lambda j: j.windows.pop_older(_LONG_AGO, before_ms.get(j.shard, _LONG_AGO), j.windows.size), LOST
        )

    def forget_unused_names(self) -> None:
        """Renumbers the arms. No table but the open windows may be in use."""
        if len(self._names.ids) > 2 * self._names_kept + 64 + self.open_windows // 100:
            self._names.keep_only([t.arms for join in self.joins.values() for t in join.windows.tables])
            self._names_kept = len(self._names.ids)

    def _take(self, choose: Callable[[Join], list[Decisions]], flag: int) -> Closed:
        closed: Closed = []
        for shard, join in self.joins.items():
            if tables := choose(join):
                join.forget_closed()
                closed += [(shard, table) for table in tables]
        for shard, table in closed:
            table.numbers[:, FLAGS] |= flag
            if self.has_logged:
                join = self.joins[shard]
                outages.exclude(table, join.outages, self._settings.window_ms)
                taught = table.numbers[table.numbers[:, FLAGS] == LOGGED, TS]
                join.taught_ms = int(taught.max(initial=join.taught_ms))
            self._index.release(table.ids, shard)
        return closed
