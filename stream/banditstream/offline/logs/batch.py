"""A run of logged rows, as columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats, Hashes, Ints, Mask


class Pools(NamedTuple):
    """Candidate sets, which many rows share. Set `p` is `arms[starts[p]:starts[p + 1]]`, all distinct."""

    starts: Ints
    arms: Ints

    @classmethod
    def of(cls, sets: Sequence[Sequence[int] | Ints]) -> "Pools":
        starts = np.cumsum([0, *map(len, sets)], dtype=np.int64)
        return cls(starts, np.concatenate([np.zeros(0, np.int64), *sets]).astype(np.int64))

    def members(self, pool: int) -> Ints:
        return self.arms[self.starts[pool] : self.starts[pool + 1]]

    def sizes(self) -> Ints:
        return np.diff(self.starts)


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One row is one arm shown in one slot. Arrays are C-contiguous, and must not be changed.

    An arm's number is its place in `arm_ids`. Numbers never change within a `Log`, but `arm_ids` and
    `arm_features` may be longer in a later batch.
    """

    contexts: Floats  # (n, context_dim)
    arms: Ints  # the arm shown; always one of the row's candidates
    rewards: Floats
    propensities: Floats  # in (0, 1]; NaN only under `LogOptions.allow_missing_propensities`
    slots: Ints  # 0 is the first
    pool_of: Ints  # the row's candidates are `pools.members(pool_of[row])`
    pool_sizes: Ints  # how many candidates there were: more than `pools` lists where some are unknown
    lines: Ints  # where the row is in `source`, from 1
    users: Hashes | None = None  # rows with the same value are not independent
    times: Ints | None = None  # epoch milliseconds
    would_choose: Ints | None = None  # the worker's own choice on shadow traffic, and -1 on other rows

    pools: Pools
    arm_ids: Sequence[str]
    arm_features: Floats  # (len(arm_ids), arm_dim)
    source: str
    unit: str = "line"  # what `lines` counts

    def __len__(self) -> int:
        return len(self.arms)

    def where(self, row: int) -> str:
        """The row's place in the user's file, for an error message."""
        return f"{self.source}, {self.unit} {self.lines[row]}"

    def take(self, rows: slice | Ints | Mask) -> "Batch":
        columns = {name: getattr(self, name) for name in _COLUMNS}
        return replace(self, **{name: value[rows] for name, value in columns.items() if value is not None})

    def candidates(self) -> tuple[Ints, Ints]:
        """Every row's candidates spelled out: row `i` has `arms[starts[i]:starts[i + 1]]`."""
        sizes = self.pools.sizes()[self.pool_of]
        starts = np.concatenate([[0], np.cumsum(sizes)])
        shifts = np.repeat(self.pools.starts[self.pool_of] - starts[:-1], sizes)
        return starts, self.pools.arms[np.arange(starts[-1]) + shifts]


_COLUMNS = (
    "contexts",
    "arms",
    "rewards",
    "propensities",
    "slots",
    "pool_of",
    "pool_sizes",
    "lines",
    "users",
    "times",
    "would_choose",
)
