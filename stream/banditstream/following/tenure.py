"""A term as the learner: it takes lessons, and stores each change together with its place among them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count

from msgspec.structs import replace

from banditstream.arrays import Floats
from banditstream.engine.learning.cells import Cells
from banditstream.engine.learning.journal import blob_keys
from banditstream.engine.learning.knowledge import new_cells
from banditstream.engine.learning.learner import Learner
from banditstream.engine.learning.teacher import Seeds, Teacher
from banditstream.engine.learning.wide import WideCells
from banditstream.following.replica import LARGE, ArmsFeed, Replica
from banditstream.formats import lessons, relay
from banditstream.formats.journal import Entry, Kept, Statistics
from banditstream.formats.lessons import Fold, Lesson, Seed
from banditstream.formats.records import STOCK_BYTES, Outgoing, Records, Rejected, dead_letters
from banditstream.formats.relay import ModelMark
from banditstream.kafka.ports import Commit
from banditstream.kafka.waiting import gone

KEEP_EVERY_MS = 86_400_000
PARTS_AT_ONCE = 8  # in one transaction, so that a model of any size can be stored
_READS = 64

Store = Callable[[Sequence[Outgoing], Commit], None]  # one transaction, fenced against any other learner


class Tenure:
    """Once made, it alone may change the replica's knowledge. After any exception, throw both away."""

    def __init__(self, replica: Replica, mark: ModelMark | None, store: Store | None) -> None:
        """`mark` must be the last learner's final one. Without `store`, this only looks ahead."""
        replica.reach(mark)
        self._replica, self._journal, self._store = replica, replica.journal, store
        self.knowledge = knowledge = replica.journal.knowledge
        self.learner = Learner(knowledge)
        self._mark = mark or ModelMark(relay.VERSION, self._journal.serial, self._journal.model_from)
        if self._journal.serial < self._mark.serial:  # a loss, which has been accepted
            self._journal.serial, self.learner.needs_snapshot = self._mark.serial, True
        kept = replica.waiter.ranges("lessons", [0])[0]
        if knowledge.lessons_next not in kept:
            replica.lost(gone(replica.settings.kafka.topic("lessons"), knowledge.lessons_next, kept), mark)
            knowledge.lessons_next, knowledge.kept, self.learner.needs_snapshot = kept[0], [], True
            knowledge.cells.recount()
        self._stored_next, self._committed = knowledge.lessons_next, mark
        self._stored = self._signature() if mark else None
        self._rejected: list[Rejected] = []
        self._spent: list[Kept] = []
        self.arms = ArmsFeed(replica.waiter, knowledge.pool, self._take_arms)
        self._lessons = replica.waiter.link.reader("lessons")
        self._lessons.seek({0: knowledge.lessons_next})

    def end(self) -> None:
        self._lessons.seek({})
        self.arms.close()

    def keep_daily(self, now_ms: int) -> None:
        """Set the statistics aside once a day, and give up the rules that no longer concern any lesson."""
        knowledge = self.knowledge
        if not knowledge.kept or knowledge.kept[-1].time_ms + KEEP_EVERY_MS <= now_ms:
            self._keep(knowledge.cells, knowledge.lessons_next, now_ms, now_ms)
            before_ms = self.reach()[0].time_ms - KEEP_EVERY_MS - self._replica.settings.join.open_ms
            knowledge.rules = [rule for rule in knowledge.rules if rule.until_ms >= before_ms]

    def reach(self) -> list[Kept]:
        """The kept statistics, less those that retention has cut off from their lessons."""
        knowledge, first = self.knowledge, self._replica.waiter.offsets("lessons", [0], end=False)[0]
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
        """Learn the past again without what new rules name, from the last statistics before that."""
        knowledge, rules = self.knowledge, self.learner.unforgotten
        if not rules or not self.reach():
            self.learner.unforgotten = []
            return
        since_ms = min(rule.since_ms for rule in rules)
        first = max([0, *(at for at, kept in enumerate(knowledge.kept) if kept.latest_ts < since_ms)])
        base, later = knowledge.kept[first], knowledge.kept[first + 1 :]
        cells = new_cells(knowledge.cells.spec)
        cells.load(self._statistics(base.blob))
        cells.fade_by(cells.spec.half_life_s)
        folded: dict[str, Floats] = {}  # the tuned priors at each fold follow the features of all arms then
        for _, lesson in self._past(base.lessons_next):
            if isinstance(lesson, Fold):
                folded |= lessons.features_by_arm(lesson)
        teacher = Teacher(
            knowledge.rules, lambda arm: folded[arm] if arm in folded else knowledge.features_of(arm)
        )
        self._spent += later
        del knowledge.kept[first + 1 :]
        for offset, lesson in self._past(base.lessons_next):
            while later and later[0].lessons_next <= offset:  # those have learned what must go, so keep anew
                replaced = later.pop(0)
                self._keep(cells, replaced.lessons_next, replaced.time_ms, now_ms)
            teacher.teach(cells, lesson, self._seeds([lesson]))
            cells.forget_changes()
        self.learner.relearned(cells)

    def store(self, now_ms: int, solving_ms: int) -> int:
        """Commit what has changed. Returns the number of dead letters. Folds rest for `solving_ms`."""
        self.forget(now_ms)
        folds, learner = self.learner.fold(now_ms), self.learner
        if folds:
            learner.rest_from_folding(now_ms, solving_ms)
        if self._signature() == self._stored and not (
            folds or learner.needs_snapshot or self.knowledge.edited_arms
        ):
            return 0
        rejected, self._rejected, spent, self._spent = self._rejected, [], self._spent, []
        entries = self._journal.write(learner.needs_snapshot or self._journal.overdue, self._replica.position)
        last = (len(entries) - 1) // PARTS_AT_ONCE * PARTS_AT_ONCE
        self._write(entries[:last])
        self._mark = replace(self._mark, serial=self._journal.serial, model_from=self._journal.model_from)
        self._stored_next, self._stored, learner.needs_snapshot = (
            self.knowledge.lessons_next,
            self._signature(),
            False,
        )
        tombstones = [(key, None) for kept in spent for key in blob_keys(kept.blob)]
        self._commit(
            [*entries[last:], *tombstones], lessons.outgoing(folds), dead_letters(rejected, STOCK_BYTES)
        )
        return len(rejected)

    def _signature(self) -> object:
        return self.knowledge.lessons_next, dict(self.knowledge.pool.offsets), self.knowledge.kept[-1:]

    def _take_arms(self, records: Records) -> None:
        self._rejected += self.learner.read_arms(records)

    def _take(self, records: Records) -> None:
        taken = lessons.decode(records)
        self.learner.read(taken, self._seeds(taken), int(self._lessons.positions[0]))

    def _seeds(self, taken: Sequence[Lesson]) -> Seeds:
        return {each.blob: self._statistics(each.blob) for each in taken if isinstance(each, Seed)}

    def _statistics(self, blob: lessons.Blob) -> Statistics:
        if (found := self._replica.statistics(blob)) is None:
            self._replica.lost(
                f"{self._replica.settings.kafka.topic('model')} has lost {blob.name}", self._committed
            )
        return found or new_cells(self.knowledge.cells.spec).whole()

    def _past(self, start: int) -> Iterator[tuple[int, Lesson]]:
        """The lessons from this offset that have been learned."""
        end = self.knowledge.lessons_next
        for records in self._replica.waiter.scan("lessons", {0: start}, {0: end}, LARGE):
            for offset, lesson in zip(records.offsets.tolist(), lessons.decode(records), strict=True):
                if offset < end:
                    yield offset, lesson

    def _keep(self, cells: Cells | WideCells, lessons_next: int, time_ms: int, now_ms: int) -> None:
        taken = {kept.blob.name for kept in chain(self.knowledge.kept, self._spent)}
        name = next(name for number in count() if (name := f"kept/{number}") not in taken)
        blob, entries = self._journal.write_blob(name, now_ms, cells.whole(), self._replica.position)
        self._write(entries)
        self.knowledge.kept.append(Kept(blob, lessons_next, cells.standing.latest_ts, time_ms))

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
