"""The library model's books: which arms exist, and each one's statistics."""

from collections.abc import Sequence

import numpy as np

from banditstream.arrays import Floats
from banditstream.errors import InputError
from banditstream.model.archive import Archive
from banditstream.model.past import Past, after_change
from banditstream.model.posterior import Posterior
from banditstream.model.roster import Arm, Roster
from banditstream.model.slots import merge_slots
from banditstream.model.spec import ModelSpec, Totals
from banditstream.model.statistics import COUNT, OPEN, add_rows, decay, row_width

_RETIRED_KEPT = 16  # or as many as are live: these can still take late rewards, and merge exactly


class Ledger:
    """One row an arm, in the roster's order, and then spare rows. Memory follows the live pool.

    Adding and retiring take constant time, because the live arms are moved to the front only by
    `tidy`. That changes positions, and so do `add`, `retire`, `merge` and `totals`, which may call it.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.roster = Roster([], 0)
        self.features = np.empty((0, spec.arm_dim))
        self.rows = np.empty((0, row_width(spec.context_dim)))
        self.archive = np.empty(0)
        self.past: dict[str, Past] = {}
        self.absent = np.zeros(spec.context_dim)
        self.is_tidy = True
        self._retired: dict[int, None] = {}  # positions, oldest first
        self._unfoldable = 0  # old retired arms that still had open windows at the last fold

    def tidy(self) -> None:
        if not self.is_tidy:
            live = [position for position in range(len(self.roster.ids)) if position not in self._retired]
            self._keep([*live, *self._retired])

    def totals(self) -> Totals:
        """A view, not a copy."""
        self.tidy()
        names, live = self.roster.names, self.roster.live
        rows, features = self.rows[: len(names)], self.features[: len(names)]
        totals = Totals.by_arm(names, features, live, rows, self.archive)
        return totals._replace(past=self.past, absent=self.absent if self.absent.any() else None)

    def rows_of(self, names: Sequence[str]) -> Floats:
        """Zeros for an arm that has been folded."""
        positions = np.array([self.roster.index.get(name, -1) for name in names])
        return np.where(positions[:, None] < 0, 0.0, self.rows[positions])

    def restore(self, ids: list[Arm], totals: Totals) -> None:
        """Start again from these totals, merging each arm's slots."""
        archive = Archive(self.spec, totals.archive, int(totals.row_slot.max(initial=0)) + 1)
        rows, effects, _ = merge_slots(totals, self.spec.context_dim, archive)
        self.past = {
            arm: past.in_first_slot(effects, self.spec.context_dim) for arm, past in totals.past.items()
        }
        self._replace(Roster(ids, totals.live), totals.features.copy(), rows)
        self.archive = totals.archive.copy()
        self.absent = np.zeros_like(self.absent) if totals.absent is None else totals.absent

    def add(self, arm: Arm, features: Floats) -> bool:
        """True if that gives it a new past."""
        if self.roster.get(arm) in self._retired:
            self.tidy()
            self._fold([self.roster.position(arm)])
        if self.roster.get(arm) is None:
            if len(self.roster.ids) == len(self.rows):
                more = len(self.rows) // 2 + 1
                self.rows = np.concatenate([self.rows, np.zeros((more, self.rows.shape[1]))])
                self.features = np.concatenate([self.features, np.zeros((more, self.spec.arm_dim))])
            self.roster.append(arm)
            self.is_tidy = not self._retired
        name, at = str(arm), self.roster.position(arm)
        step, self.features[at] = features - self.features[at], features
        if moves := bool(self.spec.adapts and self.rows[at, COUNT] and step.any()):
            self.past[name] = after_change(self.past.get(name), self.rows[at : at + 1], step)
        return moves

    def retire(self, arm: Arm) -> None:
        self._retired[self.roster.position(arm)] = None
        count, self.is_tidy = len(self.roster.ids), False
        self.roster.live = live = count - len(self._retired)
        kept = max(_RETIRED_KEPT, live)
        if len(self._retired) >= 2 * (kept + self._unfoldable):
            self.tidy()
            settled = self.rows[live : count - kept, OPEN] == 0
            self._unfoldable = int((~settled).sum())
            self._fold((live + np.flatnonzero(settled)).tolist())

    def check_merge(self, theirs: Totals) -> None:
        for name, features in zip(theirs.arms, theirs.features, strict=True):
            mine = self.roster.get(name)
            if mine is not None and (self.features[mine] != features).any():
                raise InputError(f"arm {name!r} has different features in the two models")

    def merge(self, their_ids: list[Arm], theirs: Totals, factor: float) -> None:
        """Add another's statistics, its outcomes scaled by `factor`. An arm live in either is live."""
        mine = self.totals()
        ids: dict[str, Arm] = {}
        for arm in [*self.roster.ids[: mine.live], *their_ids[: theirs.live]]:
            ids.setdefault(str(arm), arm)
        live = len(ids)
        for arm in [*self.roster.ids, *their_ids]:
            ids.setdefault(str(arm), arm)
        roster = Roster(list(ids.values()), live)
        features, rows = np.empty((len(ids), self.spec.arm_dim)), np.zeros((len(ids), self.rows.shape[1]))
        theirs = theirs._replace(rows=theirs.rows.copy())
        decay(theirs.rows, np.full(len(theirs.rows), factor))
        for source in (mine, theirs):
            positions = roster.positions(source.arms)
            features[positions] = source.features
            add_rows(rows, positions, source.rows)
        if len(theirs.archive):
            slots = len(Archive(self.spec, theirs.archive).slot_rewards)
            self.archive = Archive(self.spec, mine.archive, slots).flat
            self.archive[: len(theirs.archive)] += factor * theirs.archive
        if theirs.absent is not None:
            self.absent = self.absent + factor * theirs.absent
        for name, past in theirs.past.items():
            past = past.faded(factor)
            self.past[name] = self.past[name].joined(past) if name in self.past else past
        self._replace(roster, features, rows)

    def decay(self, factor: float) -> None:
        decay(self.rows, np.full(len(self.rows), factor))
        self.archive, self.absent = self.archive * factor, self.absent * factor
        self.past = {name: past.faded(factor) for name, past in self.past.items()}

    def _fold(self, positions: list[int]) -> None:
        if positions:
            self.archive = Posterior(self.spec, self.totals()).fold(np.array(positions))
            self._keep(sorted(set(range(len(self.roster.ids))).difference(positions)))

    def _keep(self, order: list[int]) -> None:
        roster = Roster([self.roster.ids[position] for position in order], self.roster.live)
        index = np.array(order, np.int64)
        self._replace(roster, self.features[index], self.rows[index])

    def _replace(self, roster: Roster, features: Floats, rows: Floats) -> None:
        self.roster, self.features, self.rows, self.is_tidy = roster, features, rows, True
        self.past = {name: past for name, past in self.past.items() if name in roster.index}
        self._retired = dict.fromkeys(range(roster.live, len(roster.ids)))
