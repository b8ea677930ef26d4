"""The library model's books: which arms exist, and each one's statistics."""

import numpy as np

from banditstream.arrays import Floats
from banditstream.errors import InputError
from banditstream.model.archive import Archive
from banditstream.model.posterior import Posterior
from banditstream.model.roster import Arm, Roster
from banditstream.model.spec import ModelSpec, Totals
from banditstream.model.statistics import OPEN, add_rows, decay, row_width

_RETIRED_KEPT = 16  # or as many as are live: these can still take late rewards, and merge exactly


class Ledger:
    """One row an arm, in the roster's order. Memory follows the live pool."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.roster = Roster([], 0)
        self.features = np.empty((0, spec.arm_dim))
        self.rows = np.empty((0, row_width(spec.context_dim)))
        self.archive = np.empty(0)

    def totals(self) -> Totals:
        """A view, not a copy."""
        roster, count = self.roster, len(self.rows)
        slots = np.zeros(count, np.int64)
        return Totals(
            roster.names, self.features, roster.live, self.rows, np.arange(count), slots, self.archive
        )

    def restore(self, ids: list[Arm], totals: Totals) -> None:
        """Start again from these totals, merging each arm's slots."""
        self.roster = Roster(ids, totals.live)
        self.features, self.archive = totals.features.copy(), totals.archive.copy()
        self.rows = Posterior(self.spec, totals).rows

    def add(self, arm: Arm, features: Floats) -> None:
        position = self.roster.get(arm)
        if position is not None and position < self.roster.live:
            self.features[position] = features
            return
        if position is not None:
            self._fold([position])
        ids, live = self.roster.ids, self.roster.live
        self.roster = Roster([*ids[:live], arm, *ids[live:]], live + 1)
        self.features = np.concatenate([self.features[:live], [features], self.features[live:]])
        self.rows = np.concatenate([self.rows[:live], np.zeros((1, self.rows.shape[1])), self.rows[live:]])

    def retire(self, arm: Arm) -> None:
        position, count = self.roster.position(arm), len(self.rows)
        if position >= self.roster.live:
            return
        live = self.roster.live - 1
        self._keep([*range(position), *range(position + 1, count), position], live)
        kept = max(_RETIRED_KEPT, live)
        if count - live >= 2 * kept:
            settled = live + np.flatnonzero(self.rows[live : count - kept, OPEN] == 0)
            self._fold(settled.tolist())

    def check_merge(self, other: "Ledger") -> None:
        for position, name in enumerate(other.roster.names):
            mine = self.roster.get(name)
            if mine is not None and (self.features[mine] != other.features[position]).any():
                raise InputError(f"arm {name!r} has different features in the two models")

    def merge(self, other: "Ledger", factor: float) -> None:
        """Add the other's statistics, with its outcomes scaled by `factor`. An arm live in either is live."""
        mine, theirs = self.roster, other.roster
        ids: dict[str, Arm] = {}
        for arm in [*mine.ids[: mine.live], *theirs.ids[: theirs.live]]:
            ids.setdefault(str(arm), arm)
        live = len(ids)
        for arm in [*mine.ids, *theirs.ids]:
            ids.setdefault(str(arm), arm)
        roster = Roster(list(ids.values()), live)
        features, rows = np.empty((len(ids), self.spec.arm_dim)), np.zeros((len(ids), self.rows.shape[1]))
        incoming = other.rows.copy()
        decay(incoming, np.full(len(incoming), factor))
        for source, source_rows in ((self, self.rows), (other, incoming)):
            positions = roster.positions(source.roster.names)
            features[positions] = source.features
            add_rows(rows, positions, source_rows)
        if len(other.archive):
            archive = Archive(
                self.spec, self.archive, len(Archive(self.spec, other.archive).slot_rewards)
            ).flat
            archive[: len(other.archive)] += factor * other.archive
            self.archive = archive
        self.roster, self.features, self.rows = roster, features, rows

    def decay(self, factor: float) -> None:
        decay(self.rows, np.full(len(self.rows), factor))
        self.archive = self.archive * factor

    def _fold(self, positions: list[int]) -> None:
        if positions:
            self.archive = Posterior(self.spec, self.totals()).fold(np.array(positions))
            self._keep(sorted(set(range(len(self.rows))).difference(positions)), self.roster.live)

    def _keep(self, order: list[int], live: int) -> None:
        self.roster = Roster([self.roster.ids[position] for position in order], live)
        index = np.array(order, np.int64)
        self.features, self.rows = self.features[index], self.rows[index]
