"""Logged bandit feedback in memory, as training needs it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from banditstream import frames
from banditstream.arrays import Floats, Hashes, Ints
from banditstream.errors import InputError
from banditstream.inference import Origin
from banditstream.offline.estimators import check_feedback
from banditstream.offline.estimators.accumulator import as_floats, user_keys
from banditstream.offline.estimators.groups import visit_numbers
from banditstream.offline.logs import Batch, Pools

MIN_UNITS = 100
_TEST_SHARE, _SELECTION_SHARE = 0.15, 0.10
_BATCH = 1024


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
    """One row for each arm shown. Raises InputError, naming the row, if a value is unusable.

    pandas and Polars input goes by row position, and a frame's columns by name.
    """

    contexts: Contexts
    arms: Sequence[str]  # an arm whose features changed is here once for each version, the latest last
    shown: Ints  # positions in `arms`
    rewards: Floats
    propensities: Floats
    arm_features: Floats | None = None  # (arms, arm_dim)
    pools: Ints | None = None  # (candidate sets, largest size): positions in `arms`, padded with -1
    pool: Ints | None = None  # each row's candidate set; without it every arm is a candidate
    users: Hashes | None = None
    slots: Ints | None = None  # from 0
    candidate_features: Floats | None = None  # (rows, candidates, dim), laid out as each row's pool or `arms`
    context_names: Sequence[str] = ()  # the field behind each column, and "" for a constant; a frame's own
    origin: Origin = field(default_factory=Origin)  # what the exported policy will know of its inputs

    def __post_init__(self) -> None:
        for name, value in self._as_arrays().items():
            object.__setattr__(self, name, value)
        for name in ("contexts", "rewards", "propensities", "pool", "users", "slots", "candidate_features"):
            column = getattr(self, name)
            if column is not None and len(column) != len(self):
                raise InputError(f"`{name}` has {len(column):,} rows, but `shown` has {len(self):,}")
        if self.arm_features is not None and len(self.arm_features) != len(self.arms):
            raise InputError(f"`arm_features` needs one row for each of the {len(self.arms)} arms")
        if (self.pools is None) != (self.pool is None):
            raise InputError("`pools` and `pool` go together")
        if self.candidate_features is not None:
            width = len(self.arms) if self.pools is None else self.pools.shape[1]
            if self.candidate_features.shape[1:-1] != (width,):
                raise InputError(f"`candidate_features` needs the shape (rows, {width}, features)")
            for row, *_ in np.argwhere(~(np.abs(self.candidate_features) < 1e100))[:1]:
                raise InputError(f"row {row + 1}: a candidate's feature is too large or not finite")
        check_feedback(self.rewards, self.propensities)
        unknown = np.flatnonzero((self.shown < 0) | (self.shown >= len(self.arms)))
        if unknown.size:
            raise InputError(f"row {unknown[0] + 1}: `shown` is not a position among {len(self.arms)} arms")

    def _as_arrays(self) -> dict[str, Any]:
        arrays: dict[str, Any] = {"arms": [str(arm) for arm in self.arms]}
        origin = self.origin
        if frames.is_frame(self.contexts):
            arrays["contexts"], arrays["context_names"] = _from_frame(self.contexts)
            origin = replace(origin, columns=arrays["context_names"])
        if frames.is_frame(self.arm_features):
            arrays["arm_features"], names = _from_frame(self.arm_features)
            origin = replace(origin, arm_columns=names)
        arrays["origin"] = origin
        for name in ("rewards", "propensities", "candidate_features"):
            if (values := getattr(self, name)) is not None:
                arrays[name] = as_floats(f"`{name}`", values)
        for name in ("shown", "pools", "pool", "slots"):
            if (values := getattr(self, name)) is not None:
                arrays[name] = _whole_numbers(name, values)
        return arrays if self.users is None else arrays | {"users": user_keys(self.users)}

    def __len__(self) -> int:
        return len(self.shown)

    @cached_property
    def latest(self) -> dict[str, int]:
        """Each arm's last position in `arms`."""
        return {arm: at for at, arm in enumerate(self.arms)}

    @cached_property
    def units(self) -> Hashes:
        """Equal for rows that are not independent: a user's or, without users, a slate's."""
        if self.users is not None:
            return self.users
        return visit_numbers(np.zeros(len(self), np.int64) if self.slots is None else self.slots)

    def batches(self, rows: Ints, with_contexts: bool = False) -> Iterator[Batch]:
        """These rows as a log would give them, but without arm features. `lines` are rows, from 1."""
        for start in range(0, len(rows), _BATCH):
            part = rows[start : start + _BATCH]
            candidates = self.candidates(part)[0]
            pools, pool_of = Pools.of([np.arange(len(self.arms))]), np.zeros(len(part), np.int64)
            if candidates is not None:
                starts = np.concatenate([[0], (candidates >= 0).sum(axis=1).cumsum()])
                pools, pool_of = Pools(starts, candidates[candidates >= 0]), np.arange(len(part))
            yield Batch(
                contexts=np.asarray(self.contexts[part], np.float64)
                if with_contexts
                else np.zeros((len(part), 0)),
                arms=self.shown[part],
                rewards=self.rewards[part],
                propensities=self.propensities[part],
                slots=np.zeros_like(part) if self.slots is None else self.slots[part],
                pool_of=pool_of,
                pool_sizes=pools.sizes()[pool_of],
                lines=part + 1,
                users=self.units[part],
                pools=pools,
                arm_ids=self.arms,
                arm_features=np.zeros((len(self.arms), 0)),
                source="the feedback",
                unit="row",
            )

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
        unit = np.unique(self.units, return_inverse=True)[1]
        units = int(unit.max(initial=-1)) + 1
        if units < MIN_UNITS:
            kind = "users" if self.users is not None else "rows" if units == len(self) else "slates"
            raise InputError(f"the log has {units} {kind}; training needs at least {MIN_UNITS}")
        place = np.random.default_rng(seed).permutation(units)[unit] / units
        part = np.digitize(place, [_TEST_SHARE, _TEST_SHARE + _SELECTION_SHARE])
        return Split(np.flatnonzero(part == 2), np.flatnonzero(part == 1), np.flatnonzero(part == 0))


def _from_frame(frame: Any) -> tuple[Floats, tuple[str, ...]]:
    names = frames.names(frame)
    return frames.numbers(frame, names), () if frames.is_unnamed(frame) else tuple(names)


def _whole_numbers(name: str, values: Any) -> Ints:
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        return values.astype(np.int64, copy=False)
    numbers = as_floats(f"`{name}`, which counts from 0,", values)
    for row, *_ in np.argwhere(~(np.abs(numbers) < 2**53) | (numbers != np.rint(numbers)))[:1]:
        raise InputError(f"row {row + 1}: `{name}` is missing or not a whole number")
    return numbers.astype(np.int64)
