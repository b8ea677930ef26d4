"""Keeps deciders supplied with solved models, off its thread, and learns while its worker owns shard 0."""

from collections import Counter
from collections.abc import Callable, Sequence

import structlog

from banditstream.engine.deciders import Deciders
from banditstream.engine.learning.solver import Solvers
from banditstream.following.replica import Lost, Replica, mark_of, refuse
from banditstream.following.tenure import Tenure
from banditstream.formats.records import Outgoing
from banditstream.kafka.ports import Assignment, Clock, Commit, Interrupted, Link
from banditstream.kafka.waiting import Waiter
from banditstream.settings import Settings

_SOLVING_SHARE = 0.2  # of the time, at most


class Keeper:
    """Call `step` as often as it says, with a link of its own. It raises only what needs an operator.

    Other threads set `assignment` and `stopping`, and read `counts`.
    """

    def __init__(
        self, settings: Settings, link: Link, clock: Clock, deciders: Deciders, lost: Lost = refuse
    ) -> None:
        self.assignment: Assignment | None = None
        self.stopping: Callable[[], bool] = lambda: False
        self.patient = True  # whether the first model must be a stored one
        self.counts: Counter[str] = Counter(dead_letters=0, restores_after_failure=0)
        self.replica: Replica | None = None
        self.tenure: Tenure | None = None
        self.learned = 0
        self._settings, self._link, self._clock = settings, link, clock
        self._deciders, self._lost = deciders, lost
        self._waiter, self._solvers = Waiter(link, self._breathe, clock.sleep), Solvers(deciders.get)
        self._under: Assignment | None = None
        self._committed: dict[int, Commit] = {}  # the learner's offset, as of `_under`
        self._first_lessons: int | None = None
        self._next_solve_s = self._solving_s = 0.0

    def step(self) -> float:
        """Returns the seconds until it should be called again."""
        began, pause_s = self._clock.monotonic(), min(self._settings.worker.checkpoint_s, 1.0)
        try:
            self._breathe()
            replica = self.replica = self.replica or self._restore()
            if tenure := self._lead(replica):
                now_ms = int(self._clock.time() * 1000)
                tenure.keep_daily(now_ms)
                pause_s *= not tenure.learn()
                resting_ms = int(1000 * self._solving_s / _SOLVING_SHARE)
                self.counts["dead_letters"] += tenure.store(now_ms, resting_ms)
            else:
                replica.poll()
                pause_s /= 4
            self._supply(replica)
            return max(0.0, began + pause_s - self._clock.monotonic()) if self._deciders.ready else 0.02
        except Interrupted as error:
            # Kafka has everything that was committed, so rolling back is the same as starting.
            self.replica = self.tenure = None
            if not self.stopping():
                structlog.get_logger().warning("reading the model again after a failure", cause=str(error))
                self.counts["restores_after_failure"] += 1
            return 0.2

    def _breathe(self) -> None:
        if self.stopping():
            raise Interrupted("stopping")

    def _restore(self) -> Replica:
        if self._settings.kafka.instance_id:
            self._link.settle()
        if self._first_lessons is None:
            self._first_lessons = self._waiter.offsets("lessons", [0], end=True, stable=True)[0]
        return Replica(self._settings, self._waiter, self._lost)

    def _lead(self, replica: Replica) -> Tenure | None:
        assignment = self.assignment
        if assignment is None or 0 not in assignment.partitions:
            if self.tenure:
                self.tenure.end()
            self.tenure = None
        elif self.tenure is None or assignment != self._under:
            self._link.settle()
            self._committed, self._under = self._waiter.final_offsets("lessons", [0]), assignment
            self.tenure = Tenure(replica, mark_of(self._committed), self._store)
        return self.tenure

    def _store(self, outgoing: Sequence[Outgoing], commit: Commit) -> None:
        """Long work survives a rebalance that leaves this worker the learner, if no other has been."""
        assignment = self.assignment
        if assignment != self._under:
            ours = assignment and 0 in assignment.partitions
            if not ours or self._waiter.final_offsets("lessons", [0]) != self._committed:
                raise Interrupted("another worker may be the learner now")
            self._under = assignment
        assert assignment is not None
        self._link.commit(outgoing, [commit], assignment)
        self._committed = {0: commit}
        self._breathe()

    def _supply(self, replica: Replica) -> None:
        """A worker's first model must not be an empty one that an import is about to fill."""
        models, deciders = replica.journal.models, self._deciders
        if not deciders.ready:
            unread = models.main.lessons_next < (self._first_lessons or 0)
            empty = all(knowledge.cells.empty for knowledge in models.each.values())
            if self.patient and (not replica.journal.serial or (empty and unread)):
                return
            deciders.pools.start_from(models.pools)
        deciders.heard_ms = models.main.cells.standing.clock_ms
        self.learned = sum(knowledge.cells.standing.learned for knowledge in models.each.values())
        began = self._clock.monotonic()
        if self._solvers.solve(models, rested=began >= self._next_solve_s):
            self._solving_s = self._clock.monotonic() - began
            self._next_solve_s = began + self._solving_s / _SOLVING_SHARE
