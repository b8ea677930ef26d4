"""Applies lessons to statistics. The same lessons and rules always give the same result."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from banditstream.engine.learning.cells import Cells, FeaturesOf
from banditstream.engine.learning.wide import WideCells
from banditstream.formats.journal import Statistics
from banditstream.formats.lessons import (
    Blob,
    Closed,
    Fold,
    Forget,
    Lesson,
    Opened,
    Progress,
    Recount,
    Seed,
    features_by_arm,
)
from banditstream.formats.packing import pack_ints, unpack_ints

Seeds = Mapping[Blob, Statistics | None]  # what each `Seed` among some lessons points to, unless it is lost


class Teacher:
    """`rules` name the outcomes that are not learned."""

    def __init__(self, rules: Sequence[Forget], features_of: FeaturesOf) -> None:
        self._features_of = features_of
        self._ranges = [rule for rule in rules if rule.user is None]
        self._of_user: dict[int, list[Forget]] = {}
        for rule in rules:
            if rule.user is not None:
                self._of_user.setdefault(rule.user, []).append(rule)

    def teach(self, cells: Cells | WideCells, lesson: Lesson, seeds: Seeds) -> None:
        match lesson:
            case Closed():
                cells.learn(self._screened(lesson))
                if isinstance(cells, Cells):
                    cells.follow_tastes(self._features_of)
            case Opened():
                cells.learn(lesson)
            case Progress():
                cells.advance(lesson.clock_ms)
            case Fold():
                own = features_by_arm(lesson)
                idle = list(filter(cells.is_idle, lesson.arms))
                cells.fold(idle, lambda arm: own[arm] if arm in own else self._features_of(arm))
            case Recount():
                cells.recount()
            case Seed() if statistics := seeds[lesson.blob]:
                cells.seed(statistics)

    def _screened(self, lesson: Closed) -> Closed:
        counts = lesson.counts
        if self._ranges or self._of_user:
            ts, users, kept = unpack_ints(lesson.ts), unpack_ints(lesson.users), unpack_ints(counts, 1) > 0
            for rule in self._ranges:
                kept &= (ts < rule.since_ms) | (ts >= rule.until_ms)
            for row in np.flatnonzero(np.isin(users, list(self._of_user))).tolist():
                kept[row] &= not any(
                    r.since_ms <= ts[row] < r.until_ms for r in self._of_user[users.item(row)]
                )
            counts = pack_ints(kept, 1)
        return replace(lesson, counts=counts)
