"""The commit protocol: when the engine runs, and what commits together."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Protocol

import msgspec
import numpy as np
import structlog

from banditstream.engine.decider import ServedPolicy
from banditstream.engine.pipeline import PIECE, Engine
from banditstream.engine.sharing import Superseded
from banditstream.formats.records import Outgoing, Records, unkeyed
from banditstream.kafka.ports import Assignment, Commit, Interrupted, Link
from banditstream.settings.sections import Settings
from banditstream.worker.following import Follower
from banditstream.worker.metrics import Status
from banditstream.worker.restore import Claim, Restore
from banditstream.worker.watch import INPUTS, Watch, checked_counts

_BATCH_PIECES, _BATCH_S = 25, 0.1  # the most that one transaction of decisions takes on
_CLOSE_LIMIT = 100_000
_CLICK_LIMIT = 50_000
_SOLVING_SHARE = 0.2
_FROZEN_S = 600.0  # well under the hour for which the model topic keeps its tombstones


class Clock(Protocol):
    """The `time` module, or a simulation of it."""

    def time(self) -> float: ...
    def monotonic(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


class _GiveWay(Exception):
    """A restore must end early, because the group is rebalancing or the worker is stopping."""


class Member:
    """Call `step` for ever. It raises only what needs an operator."""

    def __init__(
        self,
        settings: Settings,
        link: Link,
        clock: Clock,
        *,
        accept_loss: bool = False,
        stopping: Callable[[], bool] = lambda: False,
        policy: Callable[[], ServedPolicy | None] = lambda: None,
    ) -> None:
        self.status = Status(clock.monotonic)
        self.follower: Follower | None = None
        self._settings, self._link, self._clock = settings, link, clock
        self._stopping, self._policy = stopping, policy
        self._accepted_ms = self._now_ms() if accept_loss else None
        self._assignment: Assignment | None = None  # set once its partitions are restored
        self._restoring: Assignment | None = None
        self._claims: dict[int, Claim] = {}
        self._watch = Watch(settings, link, self.status)
        self._next_tick = self._next_solve = 0.0
        self._model_read_s = clock.time()

    def step(self) -> None:
        self.status.beat()
        try:
            if self.follower and self._clock.time() > self._model_read_s + _FROZEN_S:
                raise Interrupted("this worker stood still for so long that it may have missed deletions")
            assignment = self._link.assignment(0 if self._assignment else 0.05)
            if assignment != self._assignment:
                self._assignment, self.status.serving = None, False
                if assignment is not None:
                    self._take(assignment)
            elif self.follower and assignment:
                self._decide(self.follower)
                if self._clock.monotonic() >= self._next_tick:
                    self._tick(self.follower)
        except _GiveWay:
            pass
        except (Interrupted, Superseded) as error:
            # Kafka has everything that was committed, so rolling back is the same as starting.
            if self._stopping():
                return
            cause = str(error) or "another worker has taken over a partition"
            structlog.get_logger().warning("restoring from Kafka after a failure", cause=cause)
            self.follower, self._assignment, self._claims = None, None, {}
            self.status.failed()
            self._clock.sleep(0.2)

    def _now_ms(self) -> int:
        return int(self._clock.time() * 1000)

    def _breathe(self) -> None:
        self.status.beat()
        if self._restoring and (self._stopping() or self._link.assignment() != self._restoring):
            raise _GiveWay
        if self._stopping():
            raise Interrupted("stopping before the arms topic could be read")

    def _take(self, assignment: Assignment) -> None:
        """Keep the partitions that nobody else has touched, and restore the rest."""
        began, self._restoring = self._clock.monotonic(), assignment
        counts = checked_counts(self._settings.kafka, self._link.partition_counts())
        if self.follower is None or self.follower.engine.partitions != counts["impressions"]:
            self.follower, self._claims = None, {}
            engine = Engine(self._settings, counts["impressions"])
            self._model_read_s = self._clock.time()
            self.follower = Follower(self._link, engine, counts["arms"], self._breathe)
        follower, engine = self.follower, self.follower.engine
        while (committed := self._link.committed("impressions", assignment.partitions, stable=True)) is None:
            self._breathe()
            self._clock.sleep(0.05)
        for partition, claim in list(self._claims.items()):
            if claim.committed is None or committed.get(partition) != claim.committed:
                engine.release(partition)
                engine.sharing.forget_unstored(partition)
                del self._claims[partition]
        if self._accepted_ms is not None and not engine.unchecked:
            everywhere = range(engine.partitions)
            ends = {role: follower.offsets(role, everywhere, end=True) for role in INPUTS}
            engine.unchecked = {role: np.array([ends[role][each] for each in everywhere]) for role in INPUTS}
        new = [partition for partition in assignment.partitions if partition not in self._claims]
        self._claims |= Restore(follower, committed, self._accepted_ms).run(new, self._now_ms())
        self._link.reader("impressions").seek(
            {p: claim.impressions_next for p, claim in self._claims.items()}
        )
        self._link.reader("clicks").seek({p: claim.clicks_next for p, claim in self._claims.items()})
        self._watch, self._restoring = Watch(self._settings, self._link, self.status), None
        self._tick(follower)  # a partition has a checkpoint before it has a decision
        self._assignment, self.status.serving = assignment, True
        self.status.heard_from_kafka()
        structlog.get_logger().info(
            "worker ready",
            partitions=assignment.partitions,
            restored=new,
            open_windows=engine.open_windows,
            arms=len(engine.pool.lineup.ids),
            seconds=round(self._clock.monotonic() - began, 3),
        )

    def _decide(self, follower: Follower) -> None:
        """The fast path: one batch of impressions, whose decisions commit with its offsets."""
        engine, reader = follower.engine, self._link.reader("impressions")
        wait_s = min(max(self._next_tick - self._clock.monotonic(), 0), 0.1)
        if engine.full:
            self._clock.sleep(wait_s)
            return
        limit = min(PIECE, engine.served_limit)
        touched: set[int] = set()

        def pieces(records: Records) -> Iterator[Outgoing]:
            ends = self._clock.monotonic() + _BATCH_S
            for left in reversed(range(_BATCH_PIECES)):
                yield from engine.decide(records, self._now_ms(), follower.sync_arms)
                for partition in np.flatnonzero(np.bincount(records.partitions)).tolist():
                    self._claims[partition].impressions_next = int(reader.positions[partition])
                    touched.add(partition)
                if not left or 2 * len(records.values) < limit or self._clock.monotonic() > ends:
                    return
                if not (records := reader.read(limit, 0)).values:
                    return

        if (first := reader.read(limit, wait_s)).values:
            self._refresh(follower)
            self._commit(engine, pieces(first), touched, [])

    def _refresh(self, follower: Follower) -> None:
        """Solve the model again, but seldom enough that a very wide one leaves time to decide."""
        if (began := self._clock.monotonic()) >= self._next_solve:
            follower.poll_arms()
            follower.engine.solve()
            self._next_solve = began + (self._clock.monotonic() - began) / _SOLVING_SHARE

    def _tick(self, follower: Follower) -> None:
        """The slow path: outcomes, statistics and click offsets commit together, or not at all."""
        engine, now_ms = follower.engine, self._now_ms()
        impressions, clicks = map(self._link.reader, INPUTS)
        # 1. Take in what the other workers have learned.
        if self._clock.monotonic() >= self._next_solve:  # a changed pool cannot wait to be solved
            follower.poll_arms()
        follower.poll_model()
        self._model_read_s = now_ms / 1000
        engine.decider.policy = self._policy()
        # 2. Join clicks. Too many may wait already, but while memory is full only clicks can close windows.
        ahead = engine.crowded and not engine.full
        records = unkeyed(self._settings.kafka.topic("clicks"), []) if ahead else clicks.read(_CLICK_LIMIT, 0)
        engine.join_clicks(records, now_ms)
        for partition, claim in self._claims.items():
            claim.impressions_next = int(impressions.positions[partition])
            claim.clicks_next = int(clicks.positions[partition])
        # 3. Close the windows that the broker's answers prove complete, and learn from them.
        self._watch.look(engine, self._claims, now_ms)
        outcomes = engine.close(_CLOSE_LIMIT)
        clicks.pause(
            {p for p, join in engine.joins.items() if not join.awaits_clicks} if engine.crowded else set()
        )
        # 4. Commit.
        offsets = {p: claim.offsets(engine.joins[p].windows.head) for p, claim in self._claims.items()}
        state, moved = engine.checkpoint(offsets, now_ms)
        behind = len(records.values) >= _CLICK_LIMIT or engine.counts["outcomes"] >= _CLOSE_LIMIT
        if moved:
            clicked = [Commit("clicks", partition, offsets[partition].clicks_next) for partition in moved]
            self._commit(engine, chain(outcomes, state), moved, clicked)
        self.status.observe(engine)
        self._next_tick = self._clock.monotonic() + (0 if behind else self._settings.worker.checkpoint_s)

    def _commit(
        self, engine: Engine, outgoing: Iterable[Outgoing], partitions: Iterable[int], clicks: list[Commit]
    ) -> None:
        """`partitions` is read only after `outgoing`, so it may grow until then."""
        sent = self._clock.monotonic()

        def offsets() -> Iterator[Commit]:
            nonlocal sent
            sent = self._clock.monotonic()
            yield from clicks
            for partition in partitions:
                claim = self._claims[partition]
                bookmark = msgspec.json.encode(engine.bookmark(partition, claim.marks[0][1])).decode()
                claim.committed = Commit("impressions", partition, claim.impressions_next, bookmark)
                yield claim.committed

        self._link.commit(outgoing, offsets())
        self.status.committed(engine.counts, self._clock.monotonic() - sent)
        engine.counts.clear()
