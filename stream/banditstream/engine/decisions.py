"""Decisions as columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from banditstream.arrays import Floats, Ints, Mask, starts_of
from banditstream.formats import text
from banditstream.formats.decisions import DEPLOY
from banditstream.formats.text import Text

COLUMNS = 10
TS, DECIDED, SEQ, MODEL, POOL, POOL_SIZE, BUCKET, FLAGS, SPLIT, PLACEMENT = range(COLUMNS)
# The bits of FLAGS, all but LOGGED a reason to exclude an outcome. Of several, the first listed is given.
STALE, NOT_SHOWN, LOST, UNRECORDED, OVERFLOW, DEFERRED, CONFLICT, OUTAGE, LOGGED = (1 << n for n in range(9))
EXCLUSIONS = {
    UNRECORDED: "unrecorded",
    LOST: "lost",
    OVERFLOW: "overflow",
    STALE: "stale",
    OUTAGE: "outage",
    CONFLICT: "conflict",
    NOT_SHOWN | DEFERRED: "not_shown",
}
EXCLUDING = LOGGED - 1
HIDDEN = np.inf  # in place of the reward of a slot that was not shown, so that no click replaces it


class Decisions(NamedTuple):
    """A row a decision. Its slots are `starts[i]:starts[i + 1]` of the last three arrays."""

    numbers: Ints  # (rows, COLUMNS): TS to PLACEMENT
    contexts: Floats
    ids: Text
    users: Text
    notes: Text
    starts: Ints
    arms: Ints  # numbers from `Names`
    propensities: Floats  # NaN where another system gave none
    rewards: Floats  # NaN until a click comes

    @property
    def size(self) -> int:
        return len(self.numbers)

    @property
    def nbytes(self) -> int:
        arrays = (self.numbers, self.contexts, *self.ids, *self.users, *self.notes, self.starts)
        return sum(array.nbytes for array in arrays) + 24 * len(self.arms)

    @property
    def slot_rows(self) -> Ints:
        """The row that each slot belongs to."""
        return np.repeat(np.arange(self.size), self.starts[1:] - self.starts[:-1])

    def trains(self) -> Mask:
        """The rows that counted as open windows for the model when they were decided."""
        trains: Mask = (self.numbers[:, BUCKET] != DEPLOY) & (self.numbers[:, FLAGS] & STALE == 0)
        return trains

    def between(self, first: int, last: int) -> Decisions:
        """Rows `first` to `last`, sharing this table's memory."""
        slots = slice(self.starts[first], self.starts[last])
        return Decisions(
            self.numbers[first:last],
            self.contexts[first:last],
            self.ids.between(first, last),
            self.users.between(first, last),
            self.notes.between(first, last),
            self.starts[first : last + 1] - slots.start,
            self.arms[slots],
            self.propensities[slots],
            self.rewards[slots],
        )

    def take(self, rows: Ints) -> Decisions:
        counts = self.starts[rows + 1] - self.starts[rows]
        starts = starts_of(counts)
        slots = np.repeat(self.starts[rows] - starts[:-1], counts) + np.arange(starts[-1])
        return Decisions(
            self.numbers.take(rows, axis=0),
            self.contexts.take(rows, axis=0),
            self.ids.take(rows),
            self.users.take(rows),
            self.notes.take(rows),
            starts,
            self.arms[slots],
            self.propensities[slots],
            self.rewards[slots],
        )


def concat(tables: Sequence[Decisions]) -> Decisions:
    if len(tables) == 1:
        return tables[0]
    numbers, contexts, ids, users, notes, starts, *slots = zip(*tables, strict=True)
    texts = map(text.concat, (ids, users, notes))
    columns: list[Any] = [*map(np.concatenate, (numbers, contexts)), *texts, text.join_starts(starts)]
    return Decisions(*columns, *map(np.concatenate, slots))
