"""A term as the learner: it takes lessons, and stores each change together with its place among them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, count

from msgspec.structs import replace

from banditstream.engine.learning.cells import Cells
from banditstream.engine.learning.journal import blob_keys
from banditstream.engine.learning.knowledge import Knowledge
from banditstream.engine.learning.learners import Learners
from banditstream.engine.learning.relearning import Relearning
from banditstream.engine.learning.teacher import Seeds
from banditstream.engine.learning.wide import WideCells
from banditstream.following.replica import LARGE, ArmsFeed, Replica
from banditstream.formats import lessons, relay
from banditstream.formats.journal import Entry, Kept, Statistics
from banditstream.formats.lessons import Lesson, Seed
from banditstream.formats.records import STOCK_BYTES, Outgoing, Records, Rejected, dead_letters
from banditstream.formats.relay import ModelMark
from banditstream.kafka.ports import Commit
from banditstream.kafka.waiting import gone

KEEP_EVERY_MS = 86_400_000
PARTS_AT_ONCE = 8  # in one transaction, so that a model of any size can be stored
_READS = 64

Store = Callable[[Sequence[Outgoing], Commit], None]  # one transaction, fenced against any other learner


class Tenure:
    """Once made, it alone may change the replica's models. After any exception, throw both away."""

    def __init__(self, replica: Replica, mark: ModelMark | None, store: Store | None) -> None:
        """`mark` must be the last learner's final one. Without `store`, this only looks ahead."""
        replica.reach(mark)
        self._replica, self._journal, self._store = replica, replica.journal, store
        self._models, self._main = replica.journal.models, replica.journal.models.main
        self.learners, main = Learners(self._models), self._main
        self._mark = mark or ModelMark(relay.VERSION, self._journal.serial, self._journal.model_from)
        if self._journal.serial < self._mark.serial:  # a loss, which has been accepted
            self._journal.serial, self.learners.needs_snapshot = self._mark.serial, True
        kept = replica.waiter.ranges("lessons", [0])[0]
        if main.lessons_next not in kept:
            replica.lost(gone(replica.settings.kafka.topic("lessons"), main.lessons_next, kept), mark)
            self.learners.needs_snapshot = True
            for knowledge in self._models.each.values():
                knowledge.lessons_next, knowledge.kept = kept[0], []
                knowledge.cells.recount()
        self._stored_next, self._committed = main.lessons_next, mark
        self._stored = self._signature() if mark else None
        self._rejected: list[Rejected] = []
        self._spent: list[Kept] = []
        self.arms = ArmsFeed(replica.waiter, main.pool, self._take_arms)
        self._lessons = replica.waiter.link.reader("lessons")
        self._lessons.seek({0: main.lessons_next})

    def end(self) -> None:
        self._lessons.seek({})
        self.arms.close()

    def keep_daily(self, now_ms: int) -> None:
        """Set the statistics aside once a day, and give up the rules that no longer concern any lesson."""
        settings = self._replica.settings
        span_ms = settings.join.open_ms + settings.rewards.attribution_ms
        for knowledge in self._models.each.values():
            if not knowledge.kept or knowledge.kept[-1].time_ms + KEEP_EVERY_MS <= now_ms:
                self._keep(knowledge, knowledge.cells, knowledge.lessons_next, now_ms, now_ms)
                # Under a backlog, the outcomes to come are as old as those learned so far.
                oldest, kept = self._reach(knowledge)[0], (each.kept for each in self._models.each.values())
                learned_ms = max(own[0].latest_ts for own in kept if own)
                before_ms = min(oldest.time_ms, learned_ms) - KEEP_EVERY_MS - span_ms
                knowledge.rules = [rule for rule in knowledge.rules if rule.until_ms >= before_ms]

    def _reach(self, knowledge: Knowledge) -> list[Kept]:
        """The kept statistics, less those that retention has cut off from their lessons."""
        first = self._replica.waiter.offsets("lessons", [0], end=False)[0]
        self._spent += [kept for kept in knowledge.kept if kept.lessons_next < first]
        knowledge.kept = [kept for kept in knowledge.kept if kept.lessons_next >= first]
        return knowledge.kept

    def learn(self, until: int = 0) -> bool:
        """Take what has come, and all before the offset `until`. True if more is waiting."""
        if self._store:
            self._replica.poll()  # passes its own records, so that pointers into the topic stay close
        self.arms.poll()
        for records in self._replica.waiter.read_until(self._lessons, {0: until}, LARGE):
            self._take(records)
        for _ in range(_READS):
            self._take(records := self._lessons.read(LARGE, 0))
            if not records.values:
                return False
        return True

    def forget(self, now_ms: int) -> None:
        """Learn the past again without what new rules name. All placements share the passes over it."""
        again: dict[str, Relearning] = {}
        for name, learner in self.learners.each.items():
            if learner.unforgotten and self._reach(learner.knowledge):
                again[name] = Relearning(learner, lambda kept: self._statistics(kept.blob))
                self._spent += again[name].later
            learner.unforgotten = []
        for each, _, lesson in self._past(again):
            each.survey(lesson)
        for each, offset, lesson in self._past(again):
            self._keep_anew(each, offset, now_ms)
            each.teach(lesson, self._seeds([lesson]))
        for each in again.values():
            self._keep_anew(each, self._main.lessons_next, now_ms)
            each.learner.relearned(each.cells)

    def _keep_anew(self, each: Relearning, offset: int, now_ms: int) -> None:
        while each.later and each.later[0].lessons_next <= offset:
            replaced = each.later.pop(0)
            self._keep(each.learner.knowledge, each.cells, replaced.lessons_next, replaced.time_ms, now_ms)

    def store(self, now_ms: int, solving_ms: int) -> int:
        """Commit what has changed. Returns the number of dead letters. Folds rest for `solving_ms`."""
        self.forget(now_ms)
        folds, learners = self.learners.fold(now_ms, solving_ms), self.learners
        edited = any(knowledge.edited_arms for knowledge in self._models.each.values())
        if self._signature() == self._stored and not (folds or learners.needs_snapshot or edited):
            return 0
        rejected, self._rejected, spent, self._spent = self._rejected, [], self._spent, []
        entries = self._journal.write(
            learners.needs_snapshot or self._journal.overdue, self._replica.position
        )
        last = (len(entries) - 1) // PARTS_AT_ONCE * PARTS_AT_ONCE
        self._write(entries[:last])
        self._mark = replace(self._mark, serial=self._journal.serial, model_from=self._journal.model_from)
        self._stored_next, self._stored = self._main.lessons_next, self._signature()
        learners.needs_snapshot = False
        tombstones = [(key, None) for kept in spent for key in blob_keys(kept.blob)]
        self._commit(
            [*entries[last:], *tombstones], lessons.addressed(folds), dead_letters(rejected, STOCK_BYTES)
        )
        return len(rejected)

    def _signature(self) -> object:
        kept = [knowledge.kept[-1:] for knowledge in self._models.each.values()]
        return self._main.lessons_next, dict(self._main.pool.offsets), kept

    def _take_arms(self, records: Records) -> None:
        self._rejected += self.learners.read_arms(records)

    def _take(self, records: Records) -> None:
        taken = lessons.decode_addressed(records)
        seeds = self._seeds([lesson for _, lesson in taken])
        self.learners.read(taken, seeds, int(self._lessons.positions[0]))

    def _seeds(self, taken: Sequence[Lesson]) -> Seeds:
        return {each.blob: self._statistics(each.blob) for each in taken if isinstance(each, Seed)}

    def _statistics(self, blob: lessons.Blob) -> Statistics | None:
        """None if they are lost, and an operator has accepted that."""
        if (found := self._replica.statistics(blob)) is None:
            self._replica.lost(
                f"{self._replica.settings.kafka.topic('model')} has lost {blob.name}", self._committed
            )
        return found

    def _past(self, again: Mapping[str, Relearning]) -> Iterator[tuple[Relearning, int, Lesson]]:
        """The lessons that have been learned, with their offsets, for each of these that they concern."""
        if not again:
            return
        start, end = min(each.start for each in again.values()), self._main.lessons_next
        for records in self._replica.waiter.scan("lessons", {0: start}, {0: end}, LARGE):
            for offset, (to, lesson) in zip(
                records.offsets.tolist(), lessons.decode_addressed(records), strict=True
            ):
                for name in again if lessons.is_for_all(to, lesson) else again.keys() & {to}:
                    if again[name].start <= offset < end:
                        yield again[name], offset, lesson

    def _keep(
        self, knowledge: Knowledge, cells: Cells | WideCells, lessons_next: int, time_ms: int, now_ms: int
    ) -> None:
        held = (each.kept for each in self._models.each.values())
        taken = {kept.blob.name for kept in chain(*held, self._spent)}
        name = next(name for number in count() if (name := f"kept/{number}") not in taken)
        blob, entries = self._journal.write_blob(name, now_ms, cells.whole(), self._replica.position)
        self._write(entries)
        knowledge.kept.append(Kept(blob, lessons_next, cells.standing.latest_ts, time_ms))

    def _write(self, entries: Sequence[Entry]) -> None:
        """Records that nothing refers to until a later commit."""
        for first in range(0, len(entries), PARTS_AT_ONCE):
            self._commit(entries[first : first + PARTS_AT_ONCE])

    def _commit(self, entries: Sequence[Entry], *others: Outgoing) -> None:
        keys, values = zip(*entries, strict=True)
        self._mark = replace(self._mark, commits=self._mark.commits + 1)
        commit = Commit("lessons", 0, self._stored_next, relay.write_mark(self._mark))
        if self._store:
            self._store([Outgoing("model", keys, values, [0] * len(keys)), *others], commit)
            self._committed = self._mark
