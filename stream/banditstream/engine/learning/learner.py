"""The one role that changes the knowledge: it takes one placement's lessons, and says what to fold."""

from collections.abc import Iterable, Sequence

import numpy as np

from banditstream.arrays import Floats
from banditstream.engine.learning.cells import Cells
from banditstream.engine.learning.knowledge import Knowledge, Left
from banditstream.engine.learning.recasting import recast_features
from banditstream.engine.learning.teacher import Seeds, Teacher
from banditstream.engine.learning.wide import WideCells
from banditstream.engine.pool import Edits, Pool
from banditstream.formats.lessons import (
    Awaited,
    Closed,
    Corrected,
    Fold,
    Forget,
    Lesson,
    Progress,
    Recount,
    Seed,
    features_by_arm,
)
from banditstream.formats.packing import pack_floats
from banditstream.formats.records import STOCK_BYTES

_FOLD_BYTES_A_MS = 20  # each fold writes the archive again, so a large one is folded into less often
_LOOKS_A_MS = 50  # at waiting arms, of which an import may bring a million


class Learner:
    """If rewards are `correctable`, an arm is folded only when none of its outcomes can change any more."""

    def __init__(self, knowledge: Knowledge, correctable: bool = False) -> None:
        self.knowledge, self._correctable = knowledge, correctable
        self._final_ms: dict[int, int] = {}  # by shard, as in `Progress`
        # Rules that the past has yet to be rid of. Store nothing meanwhile.
        self.unforgotten: list[Forget] = []
        cells = knowledge.cells
        self.needs_snapshot = cells.standing.half_life_s != cells.spec.half_life_s
        cells.fade_by(cells.spec.half_life_s)
        self.needs_snapshot |= isinstance(cells, Cells) and cells.settle_columns()
        self._teacher = Teacher(knowledge.rules, knowledge.features_of)
        self._folding, self._next_fold_ms = False, 0
        self._earning: dict[str, Floats] = {}  # the features of each arm that has rows, if it has had any
        self._remember(cells.slots)

    def read(self, lessons: Sequence[Lesson], seeds: Seeds, lessons_next: int) -> None:
        knowledge = self.knowledge
        for each in lessons:
            lesson = recast_features(each, knowledge.columns)
            self._teacher.teach(knowledge.cells, lesson, seeds)
            self._heed(lesson)
            self._welcome()
        knowledge.lessons_next = lessons_next

    def note(self, edits: Edits, clock_ms: int, is_old: bool = False) -> None:
        """These arms of its pool have changed. Records that are read again only correct their features."""
        knowledge, pool = self.knowledge, self.knowledge.pool
        for arm, features in edits.items():
            if arm not in pool.positions:
                knowledge.leave(arm, Left(features, pool.passed, clock_ms, self._held_until_ms))
            elif not knowledge.borrows or arm in knowledge.left:
                knowledge.leave(arm, None)
            if arm in self._earning and not is_old and isinstance(knowledge.cells, Cells):
                knowledge.cells.move(arm, features - self._earning[arm])
        self._remember(edits)

    def move_to(self, pool: Pool) -> None:
        """Give up the shared pool for one of its own."""
        knowledge = self.knowledge
        known = {arm: knowledge.features_of(arm).copy() for arm in knowledge.cells.slots}
        knowledge.pool, knowledge.borrows = pool, False
        self.note(known, 0)

    def relearned(self, cells: Cells | WideCells) -> None:
        """Take these statistics, which no rule's outcomes are in, for its own."""
        self.knowledge.cells = cells
        cells.newcomers = list(cells.slots)
        self._welcome()

    def fold(self, now_ms: int) -> list[Lesson]:
        """Lessons to send to itself, for the arms whose statistics are final. They apply when read."""
        knowledge = self.knowledge
        if (
            self._folding
            or now_ms < self._next_fold_ms
            or not 0 < knowledge.shards <= len(knowledge.progress)
        ):
            return []
        passed, clocks = zip(*knowledge.progress.values(), strict=True)
        if not knowledge.left or knowledge.pool.passed < max(passed):  # a shard may know of an arm's return
            return []
        self._next_fold_ms = now_ms + len(knowledge.left) // _LOOKS_A_MS
        finals = [self._final_ms.get(shard, 0) for shard in knowledge.progress if self._correctable]
        reached = min(passed), min(clocks), min([now_ms, *finals])
        final = [
            arm
            for arm, left in knowledge.left.items()
            if all(map(int.__le__, left[1:], reached, strict=False)) and knowledge.cells.is_idle(arm)
        ]
        for arm in [arm for arm in final if arm not in knowledge.cells.slots]:
            knowledge.leave(arm, None)
        step = STOCK_BYTES // (8 * knowledge.cells.spec.arm_dim + 1100)
        final = [arm for arm in final if arm in knowledge.left]
        self._folding = bool(final)
        return [
            Fold(
                some, pack_floats(np.array(list(map(knowledge.features_of, some)))), columns=knowledge.columns
            )
            for some in (final[first : first + step] for first in range(0, len(final), step))
        ]

    def rest_from_folding(self, now_ms: int, at_least_ms: int) -> None:
        cells = self.knowledge.cells
        archive_ms = cells.archive.nbytes // _FOLD_BYTES_A_MS if isinstance(cells, Cells) else 0
        self._next_fold_ms = now_ms + max(at_least_ms, archive_ms)

    def _heed(self, lesson: Lesson) -> None:
        """What a lesson means apart from the statistics."""
        knowledge = self.knowledge
        match lesson:
            case Progress():
                knowledge.shards = lesson.of
                knowledge.progress.update(dict.fromkeys(lesson.shards, (lesson.arms_passed, lesson.clock_ms)))
                knowledge.edited_shards.update(lesson.shards)
                self._final_ms.update(dict.fromkeys(lesson.shards, lesson.final_ms or 0))
            case Closed() if self._correctable and not isinstance(lesson, Corrected):
                for arm in [arm for arm, _ in lesson.cells if arm in knowledge.left]:
                    left = knowledge.left[arm]
                    knowledge.leave(arm, left._replace(until_ms=max(left.until_ms, self._held_until_ms)))
            case Fold():
                self._folding = False
                for arm in [arm for arm in lesson.arms if arm not in knowledge.cells.slots]:
                    self._earning.pop(arm, None)
                    if arm in knowledge.left:
                        knowledge.leave(arm, None)
            case Awaited():
                for arm, own in features_by_arm(lesson).items():
                    if arm not in knowledge.pool.positions:
                        knowledge.leave(arm, Left(own, until_ms=lesson.until_ms))
            case Forget():
                knowledge.rules.append(lesson)
                self.unforgotten.append(lesson)
                self._teacher = Teacher(knowledge.rules, knowledge.features_of)
        self.needs_snapshot |= isinstance(lesson, Recount | Seed | Forget)

    @property
    def _held_until_ms(self) -> int:
        """What every shard's `final_ms` must reach before the outcomes so far are final."""
        return self.knowledge.cells.standing.latest_decided_ms + 1 if self._correctable else 0

    def _welcome(self) -> None:
        """An arm with rows that nobody has published, as in shadow traffic, counts as one that has left."""
        knowledge = self.knowledge
        for arm in knowledge.cells.newcomers:
            if arm not in knowledge.pool.positions and arm not in knowledge.left:
                knowledge.leave(
                    arm, Left(knowledge.features_of(arm), knowledge.pool.passed, 0, self._held_until_ms)
                )
        self._remember(knowledge.cells.newcomers)
        knowledge.cells.newcomers.clear()

    def _remember(self, arms: Iterable[str]) -> None:
        knowledge = self.knowledge
        for arm in arms if knowledge.cells.spec.arm_dim else ():
            if arm in knowledge.cells.slots and (
                arm in knowledge.pool.positions or knowledge.features_of(arm).any()
            ):
                self._earning[arm] = knowledge.features_of(arm).copy()
