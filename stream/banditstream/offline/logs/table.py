"""CSV and Parquet tables: one row for each arm shown."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from banditstream import tables
from banditstream.arrays import Floats, Hashes, Ints
from banditstream.errors import InputError
from banditstream.features.encoders import stated_encoders
from banditstream.offline.logs.batch import Batch, Pools
from banditstream.offline.logs.log import Log, LogOptions, user_hashes
from banditstream.offline.logs.table_features import TableFeatures, other_columns
from banditstream.offline.logs.table_file import LINE, TableFile, listed
from banditstream.offline.logs.table_times import TableTimes

_USUAL_NAMES = {
    "arm": ("arm",),
    "reward": ("reward",),
    "propensity": ("propensity",),
    "user": ("user", "user_id"),
    "slot": ("slot",),
    "time": ("ts", "timestamp"),
    "candidates": ("candidates",),
}
_MAX_SLOT = 1000


class TableLog(Log):
    """Without a candidates column, every arm in the table is a candidate on every row."""

    def __init__(self, paths: Sequence[Path], options: LogOptions) -> None:
        super().__init__(paths, options)
        given = {role: getattr(options, f"{role}_column") for role in _USUAL_NAMES}
        expected = [given[role] or names[0] for role, names in _USUAL_NAMES.items()]
        self._files = [TableFile(path, expected, options.header) for path in paths]
        first = self._files[0]
        self._columns: dict[str, str] = {}
        for role, names in _USUAL_NAMES.items():
            if found := given[role] or next((n for n in names if first.layout.find(n) is not None), None):
                self._columns[role] = found
            elif role in ("arm", "reward"):
                raise InputError(
                    f"{first.path} has no column {role!r}; name it with --{role}-column. "
                    f"It has {', '.join(first.layout.columns[:30])}"
                )
        for name in options.ignored_columns:
            first.layout.require(name)
        time = self._columns.get("time", "")
        dated = time and tables.key(time) not in map(tables.key, options.ignored_columns)
        self._clocks = {file: TableTimes(file, time) for file in self._files if dated}
        context_encoder, arm_encoder = stated_encoders(options.settings)
        columns = options.feature_columns or self._default_features(first)
        self._contexts = TableFeatures(first, columns, context_encoder, "context")
        self.context_dim, self.feature_names = self._contexts.dim, self._contexts.names
        self.schema, self._context_names = self._contexts.schema, self._contexts.column_names
        self._features_of: dict[str, Floats] = {}
        if options.arms_table and (arm_encoder is None or arm_encoder.dim):
            file = TableFile(options.arms_table, [self._columns["arm"]])
            features = TableFeatures(file, other_columns(file, [self._columns["arm"]]), arm_encoder, "arm")
            self.arm_dim, self.arm_schema = features.dim, features.schema
            self._arm_names = features.column_names
            self._read_arm_features(file, features)

    def _default_features(self, file: TableFile) -> Sequence[str]:
        return other_columns(file, [*self._columns.values(), *self.options.ignored_columns])

    def _read_arm_features(self, file: TableFile, features: TableFeatures) -> None:
        for frame in file.frames([self._columns["arm"], *features.columns]):
            vectors = features.encode(file, frame, self._arm_oddities)
            for row, arm in enumerate(self._arms(file, frame)):
                if arm in self._features_of:
                    raise file.refusal(frame, row, f"arm {arm!r} is listed twice")
                self._features_of[arm] = vectors[row]

    def _unshown_arms(self) -> set[str]:
        """Arms that are candidates even if no row shows them."""
        return set()

    @cached_property
    def _survey(self) -> tuple[Ints, int]:
        """From a first pass, where one is needed: every arm in order, and the first slot's number."""
        arms, first_slot = self._unshown_arms(), 1
        if "candidates" not in self._columns or "slot" in self._columns:
            for file in self._files:
                for frame in file.frames([self._columns[r] for r in ("arm", "slot") if r in self._columns]):
                    arms.update(self._arms(file, frame).unique())
                    first_slot = min(first_slot, int(self._slots(file, frame).min()))
        return np.array(self._members(arms), np.int64), first_slot

    def _batches(self) -> Iterator[Batch]:
        first_slot = self._survey[1]
        for file in self._files:
            for frame in file.frames([*self._columns.values(), *self._contexts.columns]):
                names, which = _distinct(self._arms(file, frame))
                arms = np.array([self._number(name) for name in names], np.int64)[which]
                pools, pool_of = self._pools(file, frame, arms)
                propensities = np.full(len(frame), np.nan)
                if "propensity" in self._columns:
                    propensities = file.numbers(frame, self._columns["propensity"])
                times, time_fault = self._times(file, frame)
                yield Batch(
                    contexts=self._contexts.encode(file, frame, self._oddities),
                    arms=arms,
                    rewards=np.array(file.numbers(frame, self._columns["reward"])),
                    propensities=np.array(propensities),
                    slots=self._slots(file, frame) - first_slot,
                    pool_of=pool_of,
                    pool_sizes=pools.sizes()[pool_of],
                    lines=frame[LINE].to_numpy().astype(np.int64),
                    users=self._users(file, frame),
                    times=times,
                    time_fault=time_fault,
                    pools=pools,
                    arm_ids=self._arm_ids[:],
                    arm_features=self._arm_features(),
                    source=str(file.path),
                    unit=file.unit,
                )

    def _arms(self, file: TableFile, frame: pl.DataFrame) -> pl.Series:
        arms = file.ids(frame, self._columns["arm"])
        for row in arms.is_null().arg_true()[:1]:
            raise file.refusal(frame, row, "the arm is missing")
        return arms

    def _arm_features(self) -> Floats:
        if not self.arm_dim:
            return np.zeros((len(self._arm_ids), 0))
        try:
            return np.array([self._features_of[arm] for arm in self._arm_ids])
        except KeyError as error:
            raise InputError(f"{self.options.arms_table} has no row for arm {error}") from None

    def _slots(self, file: TableFile, frame: pl.DataFrame) -> Ints:
        if "slot" not in self._columns:
            return np.ones(len(frame), np.int64)
        slots = file.numbers(frame, self._columns["slot"])
        for row in np.flatnonzero(~np.isin(slots, np.arange(_MAX_SLOT + 1)))[:1].tolist():
            raise file.refusal(frame, row, f"the slot must be a whole number from 0 to {_MAX_SLOT}")
        return slots.astype(np.int64)

    def _pools(self, file: TableFile, frame: pl.DataFrame, arms: Ints) -> tuple[Pools, Ints]:
        if "candidates" not in self._columns:
            return Pools.of([self._survey[0]]), np.zeros(len(frame), np.int64)
        column = frame[self._columns["candidates"]]
        if is_list := isinstance(column.dtype, pl.List | pl.Array):
            column = column.cast(pl.List(pl.String)).list.join("\0")
        texts, pool_of = _distinct(column.cast(pl.String).fill_null(""))
        sets = [text.split("\0") if is_list else listed(text) for text in texts]
        pools = Pools.of([self._members(ids) for ids in sets])
        for row in np.flatnonzero(~pools.hold(pool_of, arms))[:1].tolist():
            raise file.refusal(frame, row, f"arm {self._arm_ids[arms[row]]!r} is not among the candidates")
        return pools, pool_of

    def _users(self, file: TableFile, frame: pl.DataFrame) -> Hashes | None:
        if "user" not in self._columns:
            return None
        strangers = f"\0{file.path}:" + frame[LINE].cast(pl.String)
        return user_hashes(file.ids(frame, self._columns["user"]).fill_null(strangers).to_list())

    def _times(self, file: TableFile, frame: pl.DataFrame) -> tuple[Ints | None, str]:
        """Rows are taken in file order, so a fault here stops only the work that needs times."""
        try:
            return self._clocks[file].read(frame) if self._clocks else None, ""
        except InputError as error:
            return None, str(error)


def _distinct(column: pl.Series) -> tuple[list[str], Ints]:
    """The different values in order of appearance, and which of them each row has."""
    values = column.unique(maintain_order=True)
    return values.to_list(), column.cast(pl.Enum(values)).to_physical().to_numpy().astype(np.int64)
