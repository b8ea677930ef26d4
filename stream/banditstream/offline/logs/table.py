"""CSV files, Parquet files and data frames: one row for each arm shown."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from banditstream import tables
from banditstream.arrays import Floats, Hashes, Ints
from banditstream.errors import InputError
from banditstream.features.encoders import Encoder, stated_encoders
from banditstream.offline.logs.batch import Batch, Original, Pools
from banditstream.offline.logs.encoding import drop_notes, start_counting
from banditstream.offline.logs.log import Log, LogOptions, user_hashes
from banditstream.offline.logs.table_features import TableFeatures, other_columns
from banditstream.offline.logs.table_file import LINE, TableFile, as_ids, open_tables
from banditstream.offline.logs.table_lists import candidates, is_abridged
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

    def __init__(self, sources: Sequence[Any], options: LogOptions) -> None:
        """A source is a file, a folder of parts or a data frame."""
        given = {role: getattr(options, f"{role}_column") for role in _USUAL_NAMES}
        usual = {role: (given[role],) if given[role] else names for role, names in _USUAL_NAMES.items()}
        expected = [name for names in usual.values() for name in names]
        self._files = [file for source in sources for file in open_tables(source, expected, options.header)]
        super().__init__([file.path for file in self._files if file.is_file], options)
        self._origins = [source if isinstance(source, Path) else "the data frame" for source in sources]
        first, ignored = self._files[0], set(map(tables.key, options.ignored_columns))
        self._columns: dict[str, str] = {}
        self._no_features = list(options.ignored_columns)
        for role, names in usual.items():
            found = given[role] or next((n for n in names if first.layout.find(n) is not None), None)
            self._no_features += [found] if found else names
            if not found and role in ("arm", "reward"):
                raise InputError(
                    f"{first.path} has no column {role!r}; name it with --{role}-column. "
                    f"It has {', '.join(first.layout.columns[:30])}"
                )
            if found and not (role in ("time", "propensity") and tables.key(found) in ignored):
                self._columns[role] = found
        for name in (*options.ignored_columns, *options.feature_columns):
            if all(file.layout.find(name) is None for file in self._files):
                first.layout.require(name)
        time = self._columns.get("time")
        self._clocks = {file: TableTimes(file, time) for file in self._files if time}
        context_encoder, arm_encoder = stated_encoders(options.settings)
        columns = options.feature_columns or self._default_features()
        self._contexts = TableFeatures(self._files, columns, context_encoder, "context", options.add_constant)
        self.context_dim, self.feature_names = self._contexts.dim, self._contexts.names
        self.schema, self._context_names = self._contexts.schema, self._contexts.column_names
        self._encoder = self._contexts.encoder
        self._standing_oddities.update(self._contexts.oddities)
        self._features_of: dict[str, Floats] = {}
        self._described: dict[str, dict[str, Any]] = {}
        if options.arms_table is not None and (arm_encoder is None or arm_encoder.dim):
            self._read_arm_features(open_tables(options.arms_table, [self._columns["arm"]]), arm_encoder)

    def _default_features(self) -> Sequence[str]:
        return other_columns(self._files, self._no_features)

    def _read_arm_features(self, files: list[TableFile], encoder: Encoder | None) -> None:
        features = TableFeatures(files, other_columns(files, [self._columns["arm"]]), encoder, "arm")
        self.arm_dim, self.arm_schema, self._arm_names = features.dim, features.schema, features.column_names
        self._arms_table = files[0].path
        start_counting(features.encoder)
        for file in files:
            for frame in features.frames(file, [self._columns["arm"]]):
                vectors, arms = features.encode(file, frame, self._standing_oddities), self._arms(file, frame)
                self._described.update(zip(arms, features.originals(file, frame), strict=True))
                for row, arm in enumerate(arms):
                    if arm in self._features_of:
                        raise file.refusal(frame, row, f"arm {arm!r} is listed twice")
                    self._features_of[arm] = vectors[row]
        self._standing_oddities.update(features.oddities | drop_notes(features.encoder, encoder is None))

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
        first_slot, rows = self._survey[1], 0
        for file in self._files:
            for frame in self._contexts.frames(file, list(self._columns.values())):
                names, which = _distinct(self._arms(file, frame))
                arms = np.array([self._number(name) for name in names], np.int64)[which]
                pools, pool_of = self._pools(file, frame, arms)
                propensities = np.full(len(frame), np.nan)
                if "propensity" in self._columns:
                    propensities = file.numbers(frame, self._columns["propensity"])
                times, time_fault = self._times(file, frame)
                yield Batch(
                    contexts=np.zeros((len(frame), self.context_dim))
                    if self._keeps_originals
                    else self._contexts.encode(file, frame, self._oddities),
                    originals=self._originals(file, frame) if self._keeps_originals else None,
                    arms=arms,
                    rewards=np.array(file.numbers(frame, self._columns["reward"])),
                    propensities=np.array(propensities),
                    slots=self._slots(file, frame) - first_slot,
                    pool_of=pool_of,
                    pool_sizes=pools.sizes()[pool_of],
                    lines=frame[LINE].to_numpy().astype(np.int64),
                    users=self._users(file, frame, rows),
                    times=times,
                    time_fault=time_fault,
                    pools=pools,
                    arm_ids=self._arm_ids[:],
                    arm_features=self._arm_features(),
                    source=str(file.path),
                    unit=file.unit,
                )
                rows += len(frame)

    def _originals(self, file: TableFile, frame: pl.DataFrame) -> NDArray[np.object_]:
        contexts, arms = self._contexts.originals(file, frame), self._arms(file, frame)
        users = self._user_ids(file, frame) if "user" in self._columns else [None] * len(frame)
        rows = zip(contexts, arms, users, strict=True)
        return Original.column(
            Original(context, self._described.get(arm), user=user) for context, arm, user in rows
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
            raise InputError(f"{self._arms_table} has no row for arm {error}") from None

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
            items = column.cast(pl.List(column.dtype.inner)).list.eval(as_ids(pl.element()))
            column = items.list.join("\0")
        texts, pool_of = _distinct(column.cast(pl.String).fill_null(""))
        shown = [self._arm_ids[arm] for arm in arms[np.unique(pool_of, return_index=True)[1]].tolist()]
        sets = [t.split("\0") if is_list else candidates(t, arm) for t, arm in zip(texts, shown, strict=True)]
        pools = Pools.of([self._members(ids) for ids in sets])
        for pool in (pool for pool, text in enumerate(texts) if "..." in text and is_abridged(text)):
            cause = "the candidates were saved with ... in place of some; save them as JSON or Parquet lists"
            raise file.refusal(frame, int(np.argmax(pool_of == pool)), cause)
        for row in np.flatnonzero(~pools.hold(pool_of, arms))[:1].tolist():
            cell = texts[pool_of[row]].replace("\0", ", ")
            cause = f"arm {self._arm_ids[arms[row]]!r} is not among the candidates {cell!r:.80}"
            raise file.refusal(frame, row, cause)
        return pools, pool_of

    def _users(self, file: TableFile, frame: pl.DataFrame, first: int) -> Hashes | None:
        """`first` is the number of rows before these, which tells strangers apart."""
        if "user" not in self._columns:
            return None
        strangers = "\0" + pl.int_range(first, first + len(frame), eager=True).cast(pl.String)
        users = self._user_ids(file, frame)
        return user_hashes(strangers.zip_with(users.is_null(), users).to_list())

    def _user_ids(self, file: TableFile, frame: pl.DataFrame) -> pl.Series:
        """Null where the user is unknown."""
        users = file.ids(frame, self._columns["user"])
        return users.set(users.str.to_lowercase().is_in(tables.MISSING).fill_null(False), None)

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
