"""What every log format has in common: options, arm numbers, checks and the summary."""

import math
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from banditstream.arrays import Floats, Hashes
from banditstream.errors import InputError
from banditstream.features.encoders import Encoder
from banditstream.formats.text import hash_ids, json_column
from banditstream.model.statistics import unusable
from banditstream.offline.logs.batch import Batch
from banditstream.offline.logs.encoding import drop_notes, start_counting
from banditstream.offline.logs.uniformity import Uniformity
from banditstream.settings import Settings

CANDIDATES = 4_000_000  # over all the rows of one batch


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    uniform: bool = False  # declares that each arm shown was drawn uniformly from its candidates
    allow_missing_propensities: bool = False  # for work that needs none: they are NaN, not refused
    settings: Settings | None = None  # for its feature schema

    # Tables only. Names match in any letter case. None takes the column with the usual name, if any.
    arm_column: str | None = None
    reward_column: str | None = None
    propensity_column: str | None = None
    user_column: str | None = None
    slot_column: str | None = None
    time_column: str | None = None
    candidates_column: str | None = None
    feature_columns: Sequence[str] = ()  # by default, all the others
    ignored_columns: Sequence[str] = ()
    arms_table: Path | Any = None  # a second table or data frame: the arm column, and the arms' features
    add_constant: bool = True  # to columns of numbers that a linear model cannot do without one
    header: Sequence[str] = ()  # for a file without one: the names of its first columns


@dataclass(frozen=True)
class Summary:
    rows: int
    arm_ids: Sequence[str]
    arm_features: Floats


class Log(ABC):
    """A log that streams as `Batch`es, in constant memory, each time it is iterated.

    Iterating raises `InputError` with the file, line and cause of the first row that is not usable.
    Counts that contradict `uniform` raise it at the end of a pass.
    """

    context_dim: int
    arm_dim: int = 0
    candidate_names: Sequence[str] = ()  # as `context_names`, for the columns of `Batch.candidate_features`
    feature_names: Sequence[str] = ()  # of the context's columns, where they have names
    schema: dict[str, object] | None = None  # the [features.context] table, where one was proposed
    arm_schema: dict[str, object] | None = None  # likewise [features.arm]
    candidate_schema: dict[str, object] | None = None  # likewise for the candidates' features
    contexts_come_first = False  # the format has no place for a column recorded after the decision
    _keeps_originals = False
    _context_names: Sequence[str] = ()  # empty for vectors, whose columns have only places
    _arm_names: Sequence[str] = ()
    _encoder: Encoder | None = None  # of contexts, where they are not taken as they are

    def __init__(self, paths: Sequence[Path], options: LogOptions) -> None:
        self.paths = list(paths)
        self._origins: Sequence[Path | str] = self.paths  # as the user named them
        self.options = options
        self._numbers: dict[str, int] = {}
        self._arm_ids: list[str] = []
        self._oddities: Counter[str] = Counter()
        self._standing_oddities: Counter[str] = Counter()  # found once, on opening, and true of every pass
        self._drops: dict[str, int] = {}  # what the schema dropped in a whole pass
        self._read_whole = False

    @abstractmethod
    def _batches(self) -> Iterator[Batch]:
        """Unchecked rows, with NaN for a missing propensity."""

    def __iter__(self) -> Iterator[Batch]:
        self._oddities.clear()
        self._oddities.update(self._standing_oddities)
        start_counting(self._encoder)
        uniformity = Uniformity() if self.options.uniform and not self._read_whole else None
        rows = 0
        for batch in self._batches():
            if len(batch):
                if uniformity:
                    uniformity.add(batch)
                batch = self._checked(batch)
                rows += len(batch)
                step = CANDIDATES // int(batch.pools.sizes().max()) + 1
                yield from (batch.take(slice(at, at + step)) for at in range(0, len(batch), step))
        if not rows:
            raise InputError("; ".join([f"{self.name} has no usable rows", *self.notes]))
        if uniformity:
            uniformity.check(self.name)
        self._drops.update(drop_notes(self._encoder, self.schema is not None))
        if self._keeps_originals:
            self._drops.clear()
        self._read_whole = True

    def without_propensities(self) -> Log:
        """The same log, with the same notes, for work that needs none: a missing one is NaN."""
        log = copy(self)
        log.options = replace(self.options, allow_missing_propensities=True)
        return log

    def with_originals(self) -> Log:
        """The same log, for a model that takes features as they come: see `Batch.originals`."""
        log = copy(self)
        log._keeps_originals = True
        return log

    def between(self, start: int, stop: float = math.inf) -> Iterator[Batch]:
        """The rows from number `start` up to `stop`, counted from 0."""
        first = 0
        for batch in self:
            if first + len(batch) > start:
                yield batch.take(slice(max(0, start - first), int(min(stop - first, len(batch)))))
            first += len(batch)
            if first >= stop:
                return

    @property
    def name(self) -> str:
        """For messages and reports. Bytes of a file's name that are not UTF-8 are spelled out."""
        more = f" and {len(self._origins) - 1} more" if len(self._origins) > 1 else ""
        return _printable(f"{self._origins[0]}{more}")

    @property
    def context_names(self) -> list[str]:
        """The field behind each column of a context: repeated for a category's, and "" for the constant."""
        return list(self._context_names or (f"context[{at}]" for at in range(self.context_dim)))

    @property
    def arm_names(self) -> list[str]:
        """As `context_names`, for the columns of the arms' features."""
        return list(self._arm_names or (f"features[{at}]" for at in range(self.arm_dim)))

    @property
    def candidate_dim(self) -> int:
        return len(self.candidate_names)

    @property
    def notes(self) -> list[str]:
        """What the latest pass skipped or tolerated. Show these to the user."""
        counts = {**self._oddities, **self._drops}
        return [_printable(f"{what}: {count:,}") for what, count in counts.items() if count]

    @cached_property
    def summary(self) -> Summary:
        """The count of rows, and every arm. The first use reads the whole log."""
        rows = 0
        for batch in self:
            rows += len(batch)
        return Summary(rows, batch.arm_ids, batch.arm_features)

    def _number(self, arm: str) -> int:
        if arm not in self._numbers:
            self._numbers[arm] = len(self._arm_ids)
            self._arm_ids.append(arm)
        return self._numbers[arm]

    def _members(self, arms: Iterable[str]) -> list[int]:
        """A candidate set's numbers, in the order of their ids."""
        return [self._number(arm) for arm in sorted(set(arms), key=arm_order)]

    def _checked(self, batch: Batch) -> Batch:
        if self.options.uniform:
            batch = replace(batch, propensities=1 / batch.pool_sizes)
        missing = np.isnan(batch.propensities)
        for row in np.flatnonzero(missing & (not self.options.allow_missing_propensities))[:1]:
            raise InputError(
                f"{batch.where(row)}: the propensity is missing. "
                "If each arm was drawn uniformly from its candidates, say so with --uniform. "
                "`evaluate --policy logging` needs no propensities"
            )
        for row in np.flatnonzero((batch.propensities <= 0) | (batch.propensities > 1))[:1]:
            raise InputError(
                f"{batch.where(row)}: the propensity is {batch.propensities[row]:g}; "
                "it must be above 0 and at most 1"
            )
        for row in np.flatnonzero(~np.isfinite(batch.rewards))[:1]:
            raise InputError(f"{batch.where(row)}: the reward is missing or not finite")
        for bad, cause in sorted(unusable(batch.contexts).items())[:1]:
            for column, name in enumerate(self.feature_names):
                cause = cause.replace(f"[{column}]", f"feature {name!r}")
            raise InputError(f"{batch.where(bad)}: context {cause}")
        return batch


def user_hashes(users: Sequence[object]) -> Hashes:
    return hash_ids(json_column(users), 0)


def _printable(text: str) -> str:
    return os.fsencode(text).decode(errors="backslashreplace")


def arm_order(arm: str) -> tuple[int, int, str]:
    """Sorts whole numbers by value, then the other ids as text."""
    return (0, len(arm), arm) if arm.isdecimal() else (1, 0, arm)
