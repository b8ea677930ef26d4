"""All that the learner knows of one placement, and that every other process holds a copy of."""

from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats
from banditstream.engine.learning.cells import Cells
from banditstream.engine.learning.wide import WideCells
from banditstream.engine.pool import Lineup, Pool
from banditstream.features.choice import Spec
from banditstream.features.columns import recast_between
from banditstream.formats.journal import Change, Kept
from banditstream.formats.lessons import Columns, Forget
from banditstream.formats.packing import pack_floats, pack_ints, unpack_floats, unpack_ints
from banditstream.model import ModelSpec, Totals

_GONE, _LISTED, _LEFT = range(3)


def new_cells(spec: Spec, columns: Columns | None) -> Cells | WideCells:
    return Cells(spec, columns) if isinstance(spec, ModelSpec) else WideCells(spec)


class Left(NamedTuple):
    """An arm outside the pool. It is folded when every shard has passed the first two, and time the third."""

    features: Floats
    arms_passed: int = 0
    clock_ms: int = 0
    until_ms: int = 0


class Knowledge:
    """In a `Change`, an arm's state is 1 and its expiry if listed, 2 and the numbers of `Left`, or 0."""

    def __init__(self, spec: Spec, pool: Pool, borrows: bool = False, columns: Columns | None = None) -> None:
        self.cells, self.pool, self.columns = new_cells(spec, columns), pool, columns
        self.borrows = borrows  # the pool is another placement's to store
        self.left: dict[str, Left] = {}
        self.lessons_next = self.shards = 0
        self.arms_reported: dict[int, int] = {}
        self.progress: dict[int, tuple[int, int]] = {}
        self.kept: list[Kept] = []
        self.rules: list[Forget] = []
        # What the next delta must hold:
        self.edited_arms: dict[str, None] = {}
        self.edited_shards: set[int] = set()

    def features_of(self, arm: str) -> Floats:
        if (position := self.pool.positions.get(arm)) is not None:
            features: Floats = self.pool.features[position]
            return features
        return self.left[arm].features if arm in self.left else np.zeros(self.cells.spec.arm_dim)

    def leave(self, arm: str, left: Left | None) -> None:
        """Note that an arm is outside the pool or, with None, that it is listed or gone."""
        if left is None:
            self.left.pop(arm, None)
        else:
            self.left[arm] = left
        self.edited_arms[arm] = None

    def totals(self, lineup: Lineup | None = None) -> Totals:
        """For this lineup, or for the pool in order of id. Only the exact model has them."""
        assert isinstance(self.cells, Cells)
        if lineup is None:
            ids = sorted(self.pool.ids)
            order = [self.pool.positions[arm] for arm in ids]
            lineup = Lineup(ids, self.pool.features[order], self.pool.stamps[order])
        return self.cells.totals(lineup, self.features_of)

    def dump(self, whole: bool) -> Change:
        arms = [*(() if self.borrows else self.pool.ids), *self.left] if whole else list(self.edited_arms)
        described = None if self.borrows else self.pool.descriptions
        shards = self.progress if whole else sorted(self.edited_shards)
        change = Change(
            statistics=self.cells.whole() if whole else self.cells.delta(),
            lessons_next=self.lessons_next,
            arms=arms,
            features=pack_floats(np.array(list(map(self.features_of, arms)))),
            arm_states=pack_ints(np.array(list(map(self._state_of, arms)), np.int64)),
            arms_next=self.pool.offsets,
            arms_reported=self.arms_reported,
            progress={shard: self.progress[shard] for shard in shards},
            shards=self.shards,
            kept=self.kept,
            rules=self.rules if whole else None,
            descriptions=described.changes(whole) if described else {},
            borrows=self.borrows,
        )
        self.forget_changes()
        return change

    def forget_changes(self) -> None:
        self.edited_arms, self.edited_shards = {}, set()
        self.cells.forget_changes()
        if self.pool.descriptions and not self.borrows:
            self.pool.descriptions.edited = {}

    def load(self, change: Change) -> bool:
        """Apply a delta or, to new knowledge, a snapshot. True if its arms lack some of our columns."""
        self.cells.load(change.statistics)
        features = unpack_floats(change.features)
        if recast := recast_between(change.statistics.columns, self.columns):
            features = recast.features(features, len(change.arms))
        features = features.reshape(len(change.arms), self.cells.spec.arm_dim)
        states = unpack_ints(change.arm_states).reshape(-1, 4).tolist()
        for arm, own, (state, *numbers) in zip(change.arms, features, states, strict=True):
            self.left.pop(arm, None)
            if state == _LEFT:
                self.left[arm] = Left(own.copy(), *numbers)
            if self.borrows:
                continue
            if state == _LISTED:
                self.pool.put(arm, own, numbers[0] or None)
            elif arm in self.pool.positions:
                self.pool.remove(arm)
        if self.pool.descriptions:
            self.pool.descriptions.update(change.descriptions)
            self.pool.descriptions.edited = {}
        self.pool.offsets, self.arms_reported = change.arms_next, change.arms_reported
        self.lessons_next, self.shards, self.kept = change.lessons_next, change.shards, change.kept
        self.progress |= change.progress
        self.rules = self.rules if change.rules is None else change.rules
        return bool(recast and (recast.arm < 0).any())

    def _state_of(self, arm: str) -> tuple[int, ...]:
        if arm in self.pool.positions:
            return _LISTED, self.pool.expiry_ms(arm) or 0, 0, 0
        return (_LEFT, *self.left[arm][1:]) if arm in self.left else (_GONE, 0, 0, 0)
