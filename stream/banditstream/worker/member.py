"""A member of the group: it takes the shards that it is given, and starts again after any failure."""

from collections.abc import Callable

import structlog

from banditstream.engine.deciders import Deciders
from banditstream.engine.pipeline import Engine
from banditstream.following.keeper import Keeper
from banditstream.following.replica import ArmsFeed, refuse
from banditstream.formats.records import LARGE_BYTES
from banditstream.kafka.ports import Assignment, Clock, Interrupted, Link
from banditstream.kafka.waiting import Waiter
from banditstream.settings.sections import Settings
from banditstream.worker.agreement import find_layout
from banditstream.worker.holdings import Claim, Holdings
from banditstream.worker.metrics import Status
from banditstream.worker.restore import Restore
from banditstream.worker.shift import Shift
from banditstream.worker.silence import Silence


class _GiveWay(Exception):
    """A restore must end early, because the group is rebalancing or the worker is stopping."""


class Member:
    """Call `step` for ever, and the `keeper`'s on another thread. They raise only what needs an operator."""

    def __init__(
        self,
        settings: Settings,
        links: tuple[Link, Link],
        clock: Clock,
        *,
        accept_loss: bool = False,
        record_bytes: int = LARGE_BYTES,
        stopping: Callable[[], bool] = lambda: False,
        deciders: Deciders | None = None,
    ) -> None:
        self._settings, self._link, self._clock = settings, links[0], clock
        self._stopping, self._record_bytes = stopping, record_bytes
        self._accepted_ms = self._now_ms() if accept_loss else None
        self.deciders = deciders or Deciders(settings)
        self.keeper = Keeper(settings, links[1], clock, self.deciders, self._lost)
        self.status = Status(clock.monotonic, self.keeper)
        self.engine: Engine | None = None
        self._waiter = Waiter(self._link, self._breathe, clock.sleep)
        self._silence = Silence(settings)
        self._claims: dict[int, Claim] = {}
        self._shift: Shift | None = None  # set once an assignment's shards are restored
        self._restoring: Assignment | None = None

    def step(self) -> None:
        self.status.beat()
        try:
            assignment = self.keeper.assignment = self._link.assignment(0 if self._shift else 0.05)
            if self._shift and assignment == self._shift.assignment:
                self._shift.step()
                return
            if self._shift:
                self._shift.holdings.end()
            self._shift, self.status.serving = None, False
            if assignment is not None and self.deciders.ready:
                self._take(assignment)
        except _GiveWay:
            pass
        except Interrupted as error:
            # Kafka has everything that was committed, so rolling back is the same as starting.
            self.engine, self._shift, self._claims = None, None, {}
            if not self._stopping():
                structlog.get_logger().warning("restoring from Kafka after a failure", cause=str(error))
                self.status.failed()
                self._clock.sleep(0.2)

    def _now_ms(self) -> int:
        return int(self._clock.time() * 1000)

    def _lost(self, what: str) -> None:
        if self._accepted_ms is None:
            refuse(what)
        self.status.count({"losses_accepted": 1})
        structlog.get_logger().error("going on after a loss", cause=what)

    def _breathe(self) -> None:
        self.status.beat()
        if self._restoring and (self._stopping() or self._link.assignment() != self._restoring):
            raise _GiveWay
        if self._stopping():
            raise Interrupted("stopping before Kafka has answered")

    def _take(self, assignment: Assignment) -> None:
        """Keep the shards that nobody else has touched, and restore the rest."""
        began, self._restoring = self._clock.monotonic(), assignment
        try:
            counts, waiter = self._link.partition_counts(), self._waiter
        except Interrupted:
            self._silence.failed()
            raise
        layout = find_layout(self._settings.kafka, waiter, counts)
        engine = self.engine = self.engine or Engine(
            self._settings, self.deciders, layout, self._record_bytes
        )
        shards = [shard for shard in assignment.partitions if shard < layout.shards]
        restore = Restore(engine, waiter, counts, shards, self._lost)
        if not engine.layout.partitioner:  # the last owners may have settled it since
            engine.layout = find_layout(self._settings.kafka, waiter, counts)
        for shard, claim in list(self._claims.items()):
            if not restore.is_untouched(shard, claim):
                engine.release(shard)
                del self._claims[shard]
        arms = ArmsFeed(waiter, self.deciders.main.pool, self.deciders.pools.read)
        arms.sync()
        asked_ms, ends = self._now_ms(), waiter.offsets("impressions", range(counts["impressions"]), end=True)
        new = [shard for shard in shards if shard not in self._claims]
        self._claims |= restore.run(new, self._now_ms(), self._accepted_ms)
        self._restoring = None
        holdings = Holdings(engine, self._link, self._claims, counts)
        shift = Shift(assignment, holdings, waiter, arms, self._clock, self.status, self._silence)
        shift.watch.saw_ends("impressions", asked_ms, 0, ends)
        shift.begin()
        self._shift, self.status.serving = shift, True
        self.status.heard_from_kafka()
        structlog.get_logger().info(
            "worker ready",
            partitions=shards,
            restored=new,
            open_windows=engine.joiner.open_windows,
            arms=self.deciders.arms,
            seconds=round(self._clock.monotonic() - began, 3),
        )
