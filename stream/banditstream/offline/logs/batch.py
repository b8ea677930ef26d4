"""A run of logged rows, as columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditstream.arrays import Floats, Hashes, Ints, Mask


class Pools(NamedTuple):
    """Candidate sets, which many rows share. Set `p` is `arms[starts[p]:starts[p + 1]]`, all distinct."""

    starts: Ints
    arms: Ints

    @classmethod
    def of(cls, sets: Sequence[Sequence[int] | Ints]) -> Pools:
        starts = np.cumsum([0, *map(len, sets)], dtype=np.int64)
        return cls(starts, np.concatenate([np.zeros(0, np.int64), *sets]).astype(np.int64))

    def members(self, pool: int) -> Ints:
        return self.arms[self.starts[pool] : self.starts[pool + 1]]

    def sizes(self) -> Ints:
        return np.diff(self.starts)

    def hold(self, pools: Ints, arms: Ints) -> Mask:
        """Whether each arm is in its pool."""
        count = max(self.arms.max(initial=0), arms.max(initial=0)) + 1
        pairs = np.repeat(np.arange(len(self.starts) - 1), self.sizes()) * count + self.arms
        return np.isin(pools * count + arms, pairs)


class Live(NamedTuple):
    """A batch's rows in terms of only the arms that it offers: `shown` and `candidates` index `arms`.

    Row `i` has `candidates[starts[i]:starts[i + 1]]`. Both are empty if every row has all of `arms`.
    """

    arms: Ints
    shown: Ints
    starts: Ints
    candidates: Ints


class Original(NamedTuple):
    """A row as an event would have said it: JSON values, where `Batch` has vectors."""

    context: Any
    arm_features: Any = None
    candidate_features: Any = None
    place: int = 0  # of the arm in the site's own order, if the log gives that
    user: int | str | None = None

    @staticmethod
    def column(rows: Iterable[Original]) -> NDArray[np.object_]:
        return np.fromiter(rows, np.object_)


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
    originals: NDArray[np.object_] | None = None  # after `Log.with_originals`, unless all is vectors anyway

    pools: Pools
    arm_ids: Sequence[str]
    arm_features: Floats  # (len(arm_ids), arm_dim)
    candidate_features: Floats | None = None  # (len(pools.arms), candidate_dim): for that one request
    source: str
    unit: str = "line"  # what `lines` counts
    time_fault: str = ""  # the place and cause, if `times` is None because one of them is unusable

    def __len__(self) -> int:
        return len(self.arms)

    def where(self, row: int) -> str:
        """The row's place in the user's file, for an error message."""
        return f"{self.source}, {self.unit} {self.lines[row]}"

    def take(self, rows: slice | Ints | Mask) -> Batch:
        columns = {name: getattr(self, name) for name in _COLUMNS}
        return replace(self, **{name: value[rows] for name, value in columns.items() if value is not None})

    def candidates(self) -> tuple[Ints, Ints]:
        """Every row's candidates spelled out: row `i` has `arms[starts[i]:starts[i + 1]]`."""
        starts, entries = self.entries()
        return starts, self.pools.arms[entries]

    def entries(self) -> tuple[Ints, Ints]:
        """As `candidates`, but with their places in `pools.arms`, and so in `candidate_features`."""
        sizes = self.pools.sizes()[self.pool_of]
        starts = np.concatenate([[0], np.cumsum(sizes)])
        shifts = np.repeat(self.pools.starts[self.pool_of] - starts[:-1], sizes)
        return starts, np.arange(starts[-1]) + shifts

    @cached_property
    def live(self) -> Live:
        pools = [self.pools.members(pool) for pool in np.unique(self.pool_of)]
        arms = pools[0] if len(pools) == 1 else np.unique(np.concatenate(pools))
        place = np.zeros(len(self.arm_ids), np.int64)
        place[arms] = np.arange(len(arms))
        starts, candidates = (arms[:0], arms[:0]) if len(pools) == 1 else self.candidates()
        return Live(arms, place[self.arms], starts, place[candidates])


class ArmTally:
    """Weighted counts and reward sums, by arm number."""

    def __init__(self) -> None:
        self._sums = np.zeros((2, 0))

    def add(self, batch: Batch, weights: Floats) -> None:
        if (more := len(batch.arm_ids) - self._sums.shape[1]) > 0:
            self._sums = np.pad(self._sums, ((0, 0), (0, more)))
        for sums, term in zip(self._sums, (weights, weights * batch.rewards), strict=True):
            sums += np.bincount(batch.arms, term, len(sums))

    @property
    def weights(self) -> Floats:
        weights: Floats = self._sums[0]
        return weights

    def ctrs(self) -> Floats:
        """NaN for an arm with no weight."""
        ctrs: Floats = self._sums[1] / np.where(self.weights > 0, self.weights, np.nan)
        return ctrs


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
    "originals",
)
