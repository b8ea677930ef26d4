"""The model as additive statistics: one row for each partition, arm and slot."""

from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats, Ints, Mask
from banditstream.engine.decisions import DECIDED, FLAGS, TS, Decisions
from banditstream.engine.pool import Arms, Lineup
from banditstream.model import Chooser, ModelSpec, Totals, statistics

PARTITION, ARM, SLOT, SEAL, STORED, DIRTY = range(6)


class Cell(NamedTuple):
    """Names a row. `seal` is 0 while its partition still adds to it; a sealed row never changes."""

    partition: int
    arm: int
    slot: int
    seal: int = 0


class Ledger:
    """Every partition's rows, all weighted as of `clock_ms`. The first `size` rows are in use."""

    def __init__(self, spec: ModelSpec, arms: Arms, learner: Chooser) -> None:
        self.spec, self.arms = spec, arms
        self.clock_ms = 0
        self.archive: Floats = np.zeros(0)
        self.rows: Floats = np.zeros((0, statistics.row_width(spec.context_dim)))
        self._labels: Ints = np.zeros((0, 6), np.int64)
        self._where: dict[tuple[int, ...], int] = {}
        self._learner = learner

    @property
    def size(self) -> int:
        return len(self._where)

    @property
    def labels(self) -> Ints:
        """For each row in use: its `Cell`, whether the model topic has it, and whether it has changed."""
        return self._labels[: self.size]

    def cell(self, row: int) -> Cell:
        return Cell(*self._labels[row, :STORED].tolist())

    def row(self, cell: tuple[int, ...]) -> int:
        """Where a cell's row is. A new cell starts at zero."""
        if cell not in self._where:
            if self.size == len(self.rows):
                more = self.size // 2 + 16
                self.rows = np.concatenate([self.rows, np.zeros((more, self.rows.shape[1]))])
                self._labels = np.concatenate([self._labels, np.zeros((more, 6), np.int64)])
            self.rows[self.size], self._labels[self.size] = 0.0, (*cell, 0, 0)
            self._where[cell] = self.size
        return self._where[cell]

    def put(self, cell: Cell, values: Floats, as_of_ms: int) -> None:
        self.advance(as_of_ms)
        row = self.row(cell)
        self.rows[row], self._labels[row, STORED] = values, 1
        if self.spec.half_life_s is not None:
            statistics.decay(self.rows[row : row + 1], self._weights(np.array([as_of_ms])))

    def put_archive(self, archive: Floats, as_of_ms: int) -> None:
        self.advance(as_of_ms)
        self.archive = self._learner.decay_archive(archive, self._weights(np.array([as_of_ms]))[0])

    def seal(self, cell: Cell, seal: int) -> Cell:
        row = self._where[cell._replace(seal=seal)] = self._where.pop(cell)
        self._labels[row, SEAL] = seal
        return self.cell(row)

    def remove(self, cell: Cell) -> None:
        row = self._where.pop(cell, None)
        if row is not None and row != self.size:
            self.rows[row], self._labels[row] = self.rows[self.size], self._labels[self.size]
            self._where[self.cell(row)] = row

    def advance(self, clock_ms: int) -> None:
        """Move event time on, which fades every outcome when there is a half-life."""
        before, self.clock_ms = self.clock_ms, max(self.clock_ms, clock_ms)
        if self.spec.half_life_s is not None and self.clock_ms > before:
            factor = self._weights(np.array([before]))[0]
            statistics.decay(self.rows[: self.size], np.full(self.size, factor))
            self.archive = self._learner.decay_archive(self.archive, factor)

    def open(self, table: Decisions, partitions: Ints) -> None:
        rows, _, events = self._locate(table, partitions, table.trains())
        statistics.add_open(self.rows, rows, table.contexts.take(events, axis=0), 1.0)

    def close(self, table: Decisions, partitions: Ints) -> Ints:
        """Learn from closed windows. Returns the partition of each outcome learned."""
        rows, slots, events = self._locate(table, partitions, table.trains())
        contexts = table.contexts.take(events, axis=0)
        statistics.add_open(self.rows, rows, contexts, -1.0)
        if table.numbers[:, FLAGS].any():
            shown = table.numbers[events, FLAGS] == 0
            rows, slots, events, contexts = rows[shown], slots[shown], events[shown], contexts[shown]
        times = np.minimum(table.numbers[:, TS], table.numbers[:, DECIDED])[events]
        self.advance(int(times.max(initial=0)))
        rewards = table.rewards[slots]
        rewards[np.isnan(rewards)] = 0.0
        statistics.add_outcomes(self.rows, rows, contexts, rewards, self._weights(times))
        learned: Ints = partitions[events[slots == table.starts[events]]]
        return learned

    def forget_open(self, partition: int) -> None:
        """Before a partition's windows are opened again."""
        rows = np.flatnonzero((self.labels[:, PARTITION] == partition) & (self.labels[:, SEAL] == 0))
        statistics.clear_open(self.rows, rows)
        self._labels[rows, DIRTY] = 1

    def totals(self, lineup: Lineup) -> Totals:
        """A view for the learner, good until the ledger next changes."""
        places = np.zeros(len(self.arms.ids), np.int64)
        places[self.labels[:, ARM]] = 1
        places[lineup.numbers] = 0
        retired = np.flatnonzero(places)
        numbers = np.concatenate([lineup.numbers, retired])
        places[numbers] = np.arange(len(numbers))
        return Totals(
            arms=lineup.ids + [self.arms.ids[number] for number in retired.tolist()],
            features=self.arms.features[numbers],
            live=len(lineup.ids),
            rows=self.rows[: self.size],
            row_arm=places[self.labels[:, ARM]],
            row_slot=self.labels[:, SLOT].copy(),
            archive=self.archive,
        )

    def folded(self, lineup: Lineup, arms: set[str]) -> Floats:
        """The archive as it would be with these retired arms in it."""
        totals = self.totals(lineup)
        return self._learner.fold(totals, np.flatnonzero([arm in arms for arm in totals.arms]))

    def _weights(self, times_ms: Ints) -> Floats:
        if self.spec.half_life_s is None:
            return np.ones(len(times_ms))
        weights: Floats = np.exp2((times_ms - self.clock_ms) / (1000 * self.spec.half_life_s))
        return weights

    def _locate(self, table: Decisions, partitions: Ints, wanted: Mask) -> tuple[Ints, Ints, Ints]:
        """For each slot of the wanted decisions: its ledger row, its place in the table, its decision."""
        events = table.slot_rows
        slots = np.flatnonzero(wanted[events])
        events = events[slots]
        codes = partitions[events] << 40 | table.arms[slots] << 8 | slots - table.starts[events]
        distinct, which = np.unique(codes, return_inverse=True)
        found = [self.row((code >> 40, code >> 8 & 0xFFFFFFFF, code & 0xFF, 0)) for code in distinct.tolist()]
        self._labels[found, DIRTY] = 1
        return np.array(found, np.int64)[which], slots, events
