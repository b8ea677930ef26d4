"""Learns one placement's past again, without what new rules name."""

from collections.abc import Callable

from banditstream.arrays import Floats
from banditstream.engine.learning.cells import Cells
from banditstream.engine.learning.knowledge import new_cells
from banditstream.engine.learning.learner import Learner
from banditstream.engine.learning.recasting import recast_features
from banditstream.engine.learning.teacher import Seeds, Teacher
from banditstream.formats.journal import Kept, Statistics
from banditstream.formats.lessons import Fold, Lesson, features_by_arm


class Relearning:
    """From the last statistics kept before the rules' range. Give each lesson from `start` on to `survey`,
    and then each to `teach`. The statistics kept `later` have learned what must go, and are given up.
    """

    def __init__(self, learner: Learner, statistics: Callable[[Kept], Statistics | None]) -> None:
        self.learner, knowledge = learner, learner.knowledge
        since_ms = min(rule.since_ms for rule in learner.unforgotten)
        first = max([0, *(at for at, kept in enumerate(knowledge.kept) if kept.latest_ts < since_ms)])
        base, self.later = knowledge.kept[first], knowledge.kept[first + 1 :]
        del knowledge.kept[first + 1 :]
        self.start, self.cells = base.lessons_next, new_cells(knowledge.cells.spec, knowledge.columns)
        if base.blob.parts and (stored := statistics(base)):
            self.cells.load(stored)
        self.cells.fade_by(self.cells.spec.half_life_s)
        if isinstance(self.cells, Cells) and isinstance(knowledge.cells, Cells):
            self.cells.settle_columns()
            self.cells.move_as(knowledge.cells)
        self._folded: dict[str, Floats] = {}
        self._teacher = Teacher(knowledge.rules, self._features_of)

    def survey(self, lesson: Lesson) -> None:
        """The tuned priors at each fold follow the features of all arms then."""
        if isinstance(lesson, Fold):
            self._folded |= features_by_arm(recast_features(lesson, self.learner.knowledge.columns))

    def teach(self, lesson: Lesson, seeds: Seeds) -> None:
        self._teacher.teach(self.cells, recast_features(lesson, self.learner.knowledge.columns), seeds)
        self.cells.forget_changes()

    def _features_of(self, arm: str) -> Floats:
        return self._folded[arm] if arm in self._folded else self.learner.knowledge.features_of(arm)
