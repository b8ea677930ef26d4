"""The commit protocol under one assignment: when the engine runs, and what commits together."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np
import structlog

from banditstream.arrays import Ints
from banditstream.engine.pipeline import PIECE
from banditstream.engine.routing.arrivals import Arrivals
from banditstream.engine.routing.clocks import backlog_ms
from banditstream.following.replica import ArmsFeed
from banditstream.formats import relay
from banditstream.formats.events import Impression
from banditstream.formats.records import Outgoing, Records
from banditstream.formats.text import Text
from banditstream.kafka.ports import Assignment, Clock, Commit
from banditstream.kafka.waiting import Waiter
from banditstream.settings.sections import Role
from banditstream.worker.agreement import agree
from banditstream.worker.holdings import Holdings
from banditstream.worker.metrics import Status
from banditstream.worker.silence import Silence
from banditstream.worker.watch import Watch

_BATCH_PIECES, _BATCH_S = 25, 0.1  # the most that one transaction of decisions takes on
_CLOSE_LIMIT = 100_000
_CLICK_LIMIT = 50_000
_WAIT_S, _RELAYING_WAIT_S = 0.1, 0.002  # for impressions, between two looks at the relay
_WARN_EVERY_S = 60.0
_OVERFLOWS = {
    "outcomes_overflow": "open windows exceed join.max_memory_mb, so the latest close early and teach "
    "nothing: add workers, raise the limit or shorten join.window_s",
    "ledger_overflow": "clicked slots exceed rewards.max_memory_mb, so the oldest take no more events: "
    "add workers, raise the limit or shorten rewards.attribution_s",
}


class Shift:
    """After any exception, throw it away with its engine."""

    def __init__(
        self,
        assignment: Assignment,
        holdings: Holdings,
        waiter: Waiter,
        arms: ArmsFeed,
        clock: Clock,
        status: Status,
        silence: Silence,
    ) -> None:
        self.assignment, self.holdings, self._engine = assignment, holdings, holdings.engine
        self._settings, self._waiter, self._arms = holdings.engine.settings, waiter, arms
        self._clock, self._status = clock, status
        self.watch = Watch(self._settings.join, waiter.link, holdings, status, silence)
        self._wait_s, self._next_tick_s, self._warn_s = _WAIT_S, 0.0, dict.fromkeys(_OVERFLOWS, 0.0)

    def begin(self) -> None:
        """A shard has a checkpoint before it has a decision."""
        for shard, join in self._engine.joiner.joins.items():
            for (
                table
            ) in join.windows.tables:  # those of version 1 stand where its producers' partitioner put them
                self._settle_layout(table.ids, np.full(table.size, shard))
        owed = [records for claim in self.holdings.claims.values() for records in claim.owed]
        for claim in self.holdings.claims.values():
            claim.owed = []
        self._tick(owed)

    def step(self) -> None:
        self._decide("relay", 0, self._relayed)
        wait_s = min(max(self._next_tick_s - self._clock.monotonic(), 0), self._wait_s)
        self._decide("impressions", wait_s, self._direct)
        if self._clock.monotonic() >= self._next_tick_s:
            self._tick([self.holdings.readers["clicks"].read(_CLICK_LIMIT, 0)])

    def _now_ms(self) -> int:
        return int(self._clock.time() * 1000)

    # The fast path: a batch of impressions, whose decisions commit with its offsets.

    def _decide(self, role: Role, wait_s: float, take: Callable[[Records], list[Outgoing]]) -> None:
        reader, limit = self.holdings.readers[role], min(PIECE, self._engine.deciders.batch_limit)

        def pieces(records: Records) -> Iterator[Outgoing]:
            ends = self._clock.monotonic() + _BATCH_S
            for left in reversed(range(_BATCH_PIECES)):
                yield from take(records)
                voting = self._engine.layout.may_vote  # which takes a transaction of its own
                if not left or voting or 2 * len(records.values) < limit or self._clock.monotonic() > ends:
                    return
                if not (records := reader.read(limit, 0)).values:
                    return

        if (records := reader.read(limit, wait_s)).values:
            self._arms.poll(PIECE)
            self._commit(pieces(records))

    def _direct(self, records: Records) -> list[Outgoing]:
        after_ms = self.watch.inputs["impressions"].caught_up_ms
        impressions = self._engine.read_impressions(records, self._now_ms(), after_ms)
        self._settle_layout(impressions.id_column, impressions.partitions)
        return [*self._engine.route_impressions(impressions), *self._decisions(impressions)]

    def _relayed(self, records: Records) -> list[Outgoing]:
        messages, claims = relay.decode(records), self.holdings.claims
        places = zip(messages, records.partitions.tolist(), records.offsets.tolist(), strict=True)
        rows = []
        for row, (message, shard, offset) in enumerate(places):
            if type(message) is relay.ClickParcel or (
                type(message) is relay.ImpressionParcel and offset >= claims[shard].decided_to
            ):
                rows.append(row)
            elif isinstance(message, relay.Note):
                self._engine.hear(message, shard)
        if not rows:
            return []
        parcels = [parcel for row in rows if isinstance(parcel := messages[row], relay.Parcel)]
        impressions = self._engine.unpack(
            parcels, records.partitions[rows], records.offsets[rows], self._now_ms()
        )
        if not impressions.records.values:
            return []
        self._wait_s = _RELAYING_WAIT_S
        return self._decisions(impressions)

    def _decisions(self, impressions: Arrivals[Impression]) -> list[Outgoing]:
        visits = self._engine.visits(impressions, self._now_ms())
        if any(each.stranded for each in visits):
            self._arms.sync()
        return self._engine.decide(visits, self._now_ms())

    def _settle_layout(self, ids: Text, partitions: Ints) -> None:
        if vote := self._engine.layout.vote(ids, partitions):
            self._engine.layout = agree(self._waiter, vote, self.assignment)

    # The slow path: relayed clicks, outcomes, lessons and checkpoints commit together, or not at all.

    def _tick(self, read: list[Records]) -> None:
        engine, now_ms, passed = self._engine, self._now_ms(), []
        # 1. Take in changes of the pools and of the served policies.
        self._arms.poll()
        engine.deciders.load_policies()
        # 2. Pass clicks on to their shards.
        for records in read:
            clicks = engine.read_clicks(records, now_ms)
            self._settle_layout(clicks.id_column, clicks.partitions)
            passed += engine.route_clicks(clicks)
        # 3. Join the clicks that have come, and close the windows that are proven complete.
        holding = engine.joiner.has_logged and self.watch.silence.holding
        closed = engine.tick(*self.watch.proven(), 0 if holding else _CLOSE_LIMIT)
        behind = engine.counts["clicks"] >= _CLICK_LIMIT or engine.counts["outcomes"] >= _CLOSE_LIMIT
        self._warn_of_overflow()
        # 4. Commit.
        self._commit(chain(passed, closed, self.holdings.checkpoints(now_ms)), self.holdings.moved)
        # 5. Ask what proves the next windows complete, and read no faster than the shards can take.
        self.watch.look(self._now_ms())
        self._hold_back(now_ms)
        self._status.observe(engine, self.watch.inputs["clicks"].horizon.wall_ms, now_ms)
        self._next_tick_s = self._clock.monotonic() + (0 if behind else self._settings.worker.checkpoint_s)

    def _hold_back(self, now_ms: int) -> None:
        """Pause what is ahead, so that neither windows nor held clicks outgrow memory in a backlog."""
        joiner, readers, owned = self._engine.joiner, self.holdings.readers, self.holdings.partitions
        needs_ms, crowded = (
            max(self.watch.needs_ms, joiner.needs_ms(now_ms)),
            self.watch.crowded or joiner.crowded,
        )
        # Live impressions never wait. A backlog waits for memory, and for the partitions that lag it.
        old_ms, times = backlog_ms(self._settings.join), self.watch.inputs["impressions"].event_ms
        old = self._engine.recent["impressions"].medians(owned["impressions"])[1] > old_ms
        ahead = times[owned["impressions"]] > times.min() + old_ms
        readers["impressions"].pause(
            set(owned["impressions"][old & ((needs_ms > 0) | crowded & ahead)].tolist())
        )
        # Clicks wait for their impressions, except those that would close a window of that backlog.
        ahead = self.watch.inputs["clicks"].present_ms[owned["clicks"]] >= needs_ms
        readers["clicks"].pause(set(owned["clicks"][crowded & ahead].tolist()))

    def _warn_of_overflow(self) -> None:
        for counter, warning in _OVERFLOWS.items():
            if (count := self._engine.counts[counter]) and self._clock.monotonic() >= self._warn_s[counter]:
                self._warn_s[counter] = self._clock.monotonic() + _WARN_EVERY_S
                so_far = count + self._status.counts[counter]
                structlog.get_logger().warning(warning, windows=count, so_far=so_far)

    def _commit(self, outgoing: Iterator[Outgoing], even_if_empty: bool = False) -> None:
        """The first record is made before the transaction begins, and without one there is none."""
        if (first := next(outgoing, None)) is None and not even_if_empty:
            return
        sent = self._clock.monotonic()

        def offsets() -> Iterator[Commit]:
            nonlocal sent
            sent = self._clock.monotonic()
            yield from self.holdings.commits()

        records: Iterable[Outgoing] = chain([first], outgoing) if first else ()
        self._waiter.link.commit(map(self._fitted, records), offsets(), self.assignment)
        self._status.committed(self._engine.counts, self._clock.monotonic() - sent)
        self._engine.counts.clear()

    def _fitted(self, outgoing: Outgoing) -> Outgoing:
        """The outcomes topic may have fewer partitions than there are shards."""
        if (
            outgoing.role == "outcomes"
            and (count := self.holdings.outcome_partitions) < self._engine.layout.shards
        ):
            return outgoing._replace(partitions=[shard % count for shard in outgoing.partitions])
        return outgoing
