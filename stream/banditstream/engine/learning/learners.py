"""Hands each lesson and each change of the pools to the learners of the placements that it concerns."""

from collections.abc import Sequence

import structlog

from banditstream.engine.learning.learner import Learner
from banditstream.engine.learning.models import Models
from banditstream.engine.learning.teacher import Seeds
from banditstream.engine.pool import Edits, Pool
from banditstream.errors import InputError
from banditstream.formats.lessons import Addressed, is_for_all
from banditstream.formats.records import Records, Rejected

_MOST_WARNINGS = 100


class Learners:
    def __init__(self, models: Models) -> None:
        self.models = models
        self._correctable = bool(models.pools.settings.rewards.events)
        self.each = {name: Learner(knowledge, self._correctable) for name, knowledge in models.each.items()}
        self._refused: set[str] = set()

    @property
    def needs_snapshot(self) -> bool:
        return any(learner.needs_snapshot for learner in self.each.values())

    @needs_snapshot.setter
    def needs_snapshot(self, needed: bool) -> None:
        for learner in self.each.values():
            learner.needs_snapshot = needed

    def read_arms(self, records: Records) -> list[Rejected]:
        """Returns the records that must become dead letters."""
        pools = self.models.pools
        edits, rejected = pools.read(records)
        reported = self.models.main.arms_reported
        places = zip(records.partitions.tolist(), records.offsets.tolist(), strict=True)
        is_old = bool(reported) and any(offset < reported.get(partition, 0) for partition, offset in places)
        for name, pool in pools.own.items():
            if (learner := self._of(name)).knowledge.pool is not pool:
                learner.move_to(pool)
        for name in edits.keys() & pools.own.keys():
            self._note(pools.own[name], edits[name], 0, is_old)
        return [bad for bad in rejected if bad.offset >= reported.get(bad.partition, 0)]

    def read(self, lessons: Sequence[Addressed], seeds: Seeds, lessons_next: int) -> None:
        for name in dict.fromkeys(name for name, _ in lessons):
            self._admit(name)
        for name, learner in self.each.items():
            own = [lesson for to, lesson in lessons if to == name or is_for_all(to, lesson)]
            learner.read(own, seeds, lessons_next)
        for name, pool in self.models.pools.own.items():
            clock_ms = self.models.each[name].cells.standing.clock_ms
            self._note(pool, pool.expire(clock_ms), clock_ms)

    def fold(self, now_ms: int, resting_ms: int | None = None) -> list[Addressed]:
        """As `Learner.fold`. Those that fold anything then rest, if `resting_ms` is given."""
        folds: list[Addressed] = []
        for name, learner in self.each.items():
            if (own := learner.fold(now_ms)) and resting_ms is not None:
                learner.rest_from_folding(now_ms, resting_ms)
            folds += [(name, lesson) for lesson in own]
        return folds

    def _of(self, placement: str) -> Learner:
        if placement not in self.each:
            self.each[placement] = Learner(self.models.of(placement), self._correctable)
        return self.each[placement]

    def _admit(self, placement: str) -> None:
        """Each worker keeps to the limit on its own, so together they may bring more placements than fit."""
        try:
            self.models.pools.admit(placement)
            self._of(placement)
        except InputError as error:
            if placement not in self._refused and len(self._refused) < _MOST_WARNINGS:
                self._refused.add(placement)
                structlog.get_logger().warning("some outcomes are not learned", cause=str(error))

    def _note(self, pool: Pool, edits: Edits, clock_ms: int, is_old: bool = False) -> None:
        for learner in self.each.values() if edits else ():
            if learner.knowledge.pool is pool:
                learner.note(edits, clock_ms, is_old)
