"""Logged bandit feedback in memory, as training needs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from banditstream.arrays import Floats, Hashes, Ints
from banditstream.errors import InputError
from banditstream.offline.estimators import check_feedback

MIN_UNITS = 100
_TEST_SHARE, _SELECTION_SHARE = 0.15, 0.10


class Contexts(Protocol):
    """An array, a tensor, or anything else that gives a batch of network inputs for an array of rows."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: Ints, /) -> Any: ...


class Split(NamedTuple):
    training: Ints
    selection: Ints
    test: Ints


@dataclass(frozen=True)
class Feedback:
    """One row for each arm shown. Raises InputError, naming the row, if a value is unusable."""

    contexts: Contexts
    arms: Sequence[str]
    shown: Ints  # positions in `arms`
    rewards: Floats
    propensities: Floats
    arm_features: Floats | None = None  # (arms, arm_dim)
    pools: Ints | None = None  # (candidate sets, largest size): positions in `arms`, padded with -1
    pool: Ints | None = None  # each row's candidate set; without it every arm is a candidate
    users: Hashes | None = None
    slots: Ints | None = None  # from 0

    def __post_init__(self) -> None:
        for name in ("contexts", "rewards", "propensities", "pool", "users", "slots"):
            column = getattr(self, name)
            if column is not None and len(column) != len(self):
                raise InputError(f"`{name}` has {len(column):,} rows, but `shown` has {len(self):,}")
        if self.arm_features is not None and len(self.arm_features) != len(self.arms):
            raise InputError(f"`arm_features` needs one row for each of the {len(self.arms)} arms")
        if (self.pools is None) != (self.pool is None):
            raise InputError("`pools` and `pool` go together")
        check_feedback(self.rewards, self.propensities)
        unknown = np.flatnonzero((self.shown < 0) | (self.shown >= len(self.arms)))
        if unknown.size:
            raise InputError(f"row {unknown[0] + 1}: `shown` is not a position among {len(self.arms)} arms")

    def __len__(self) -> int:
        return len(self.shown)

    def candidates(self, rows: Ints) -> tuple[Ints | None, Ints]:
        """These rows' padded candidates (None for all arms), and the column that holds the shown arm."""
        if self.pools is None or self.pool is None:
            return None, self.shown[rows]
        candidates = self.pools[self.pool[rows]]
        is_shown = candidates == self.shown[rows, None]
        missing = ~is_shown.any(axis=1)
        if missing.any():
            raise InputError(f"row {rows[missing][0] + 1}: the shown arm is not among its candidates")
        return candidates, is_shown.argmax(axis=1)

    def split(self, seed: int) -> Split:
        """Three disjoint sets of rows. All of a user's rows land in the same one."""
        unit = np.arange(len(self)) if self.users is None else np.unique(self.users, return_inverse=True)[1]
        units = int(unit.max(initial=-1)) + 1
        if units < MIN_UNITS:
            kind = "rows" if self.users is None else "users"
            raise InputError(f"the log has {units} {kind}; training needs at least {MIN_UNITS}")
        place = np.random.default_rng(seed).permutation(units)[unit] / units
        part = np.digitize(place, [_TEST_SHARE, _TEST_SHARE + _SELECTION_SHARE])
        return Split(np.flatnonzero(part == 2), np.flatnonzero(part == 1), np.flatnonzero(part == 0))
