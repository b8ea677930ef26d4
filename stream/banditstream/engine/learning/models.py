"""The knowledge of every placement, which changes and is stored as one."""

from msgspec.structs import replace

from banditstream.engine.descriptions import enter
from banditstream.engine.learning.knowledge import Knowledge
from banditstream.engine.learning.wide import WideCells
from banditstream.engine.pool import Pool
from banditstream.engine.pools import Pools
from banditstream.features.catalogue import Catalogue
from banditstream.features.choice import chosen_encoders, chosen_spec
from banditstream.features.columns import columns_of, is_recastable
from banditstream.features.encoders import checksum
from banditstream.formats.journal import Change, Kept, Shape, check_shape
from banditstream.formats.lessons import BLANK
from banditstream.inference.wide_bandit import WideBandit
from banditstream.model import LinUCB
from banditstream.model.wide.storage import Stored
from banditstream.settings import Settings


def shape_of(settings: Settings) -> Shape:
    context, arm = chosen_encoders(settings)
    return Shape(context.dim, arm.dim, checksum(context, arm))


def _knowledge(settings: Settings, pool: Pool, borrows: bool = False) -> Knowledge:
    return Knowledge(chosen_spec(settings), pool, borrows, columns_of(*chosen_encoders(settings)))


class Models:
    """`main` is for the events that name no placement. Its places in the topics are those of all."""

    def __init__(self, settings: Settings) -> None:
        self.pools = Pools(settings)
        self.main = _knowledge(self.pools.settings, self.pools.shared)
        self.each = {"": self.main}
        self._shapes = {"": shape_of(self.pools.settings)}
        for name in self.pools.own:
            self.of(name)

    def of(self, placement: str) -> Knowledge:
        """A new one starts from nothing, at the present place among the lessons."""
        if placement not in self.each:
            self.pools.enter(placement)
            settings, main, pool = self.pools.settings.of(placement), self.main, self.pools.of(placement)
            new = self.each[placement] = _knowledge(settings, pool, pool is main.pool)
            self._shapes[placement] = shape_of(settings)
            self._join(new)
        return self.each[placement]

    def model(self, placement: str) -> LinUCB | WideBandit:
        knowledge = self.of(placement)
        cells, descriptions = knowledge.cells, knowledge.pool.descriptions
        if isinstance(cells, WideCells):
            enter(catalogue := Catalogue(), descriptions.changes(whole=True) if descriptions else {})
            return WideBandit.of(Stored(cells.spec, cells.weights, *catalogue.rows()))
        model = LinUCB.from_totals(
            cells.spec, knowledge.totals(), now_s=cells.standing.clock_ms / 1000 or None
        )
        model.encoding = self._shapes[placement].features
        return model

    def dump(self, whole: bool) -> Change:
        others = {
            name: replace(each.dump(whole), shape=self._shapes[name])
            for name, each in self.each.items()
            if name
        }
        return replace(self.main.dump(whole), placements=others)

    def forget_changes(self) -> None:
        for knowledge in self.each.values():
            knowledge.forget_changes()

    def load(self, change: Change, shape: Shape) -> None:
        """Apply a delta or, to new models, a snapshot. Raises `SettingsError` if it does not fit."""
        self._check("", change, shape)
        lacking = self.main.load(change)
        for name, own in change.placements.items():
            if self.pools.is_wanted(name) and own.shape:
                knowledge = self.of(name)
                self._check(name, own, own.shape)
                if not own.borrows:
                    knowledge.pool, knowledge.borrows = self.pools.separate(name), False
                lacking |= knowledge.load(own)
        for name in self.each.keys() - {"", *change.placements}:  # the learner's settings do not list it yet
            self._join(self.each[name])
        if lacking:  # the arms topic has the fields that arms have gained, so it is read again
            reported, passed = self.main.arms_reported, self.main.pool.offsets
            self.main.arms_reported = reported | {
                at: max(to, reported.get(at, 0)) for at, to in passed.items()
            }
            for pool in self.pools.own.values():
                pool.offsets = {}

    def _check(self, placement: str, change: Change, shape: Shape) -> None:
        theirs, ours = change.statistics.columns, self.each[placement].columns
        if not (theirs and ours and is_recastable(theirs, ours)):
            check_shape(shape, self._shapes[placement], placement)

    def _join(self, new: Knowledge) -> None:
        main = self.main
        new.lessons_next, new.shards, new.progress = main.lessons_next, main.shards, dict(main.progress)
        new.rules, new.edited_shards, new.pool.offsets = (
            main.rules[:],
            set(main.progress),
            dict(main.pool.offsets),
        )
        for arm, left in main.left.items() if new.borrows else ():  # its first windows may show these
            new.leave(arm, left)
        new.kept = [Kept(BLANK, main.lessons_next, 0, kept.time_ms) for kept in main.kept[-1:]]
