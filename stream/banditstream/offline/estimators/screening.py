"""Find the columns of a log that were recorded after the decision. docs/evaluation.md has the method.

Such a column, like the amount spent, knows the arm or the reward. A model that reads it is right on the log
and useless live.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special

from banditstream.arrays import Floats, Ints, Mask
from banditstream.offline.estimators.estimate import Estimate
from banditstream.offline.estimators.groups import GROUPS, group_of
from banditstream.offline.logs import Batch

FOLLOWS_ARM = "the arm shown predicts it, given the propensities"
TELLS_REWARD = "it gives the reward away, whichever arm is shown"

_MAX_ROWS, _MAX_CELLS = 1 << 17, 1 << 23  # of the sample
_BUCKETS = 64  # more arms than this share buckets
_PARTS = 64  # of the users; their spread gives the standard error
_QUANTILES = (0, 0.2, 0.4, 0.6, 0.8, 1)
_FALSE_ALARMS = 1e-3  # for a whole log, from each of the two tests
_SLACK = 1.05  # propensities that are only a little wrong condemn no column
_MAX_WEIGHT = 50  # in pool sizes
_MIN_USERS, _MIN_SHARE, _EXCEPTIONS = 10, 0.1, 0.01  # of a column that gives the reward away


class Sample(NamedTuple):
    """Rows from all over a log."""

    contexts: Floats
    buckets: Ints  # of the arm shown
    offered: NDArray[np.float32]  # (rows, buckets): the candidates in each
    rewards: Floats
    propensities: Floats
    groups: Ints  # of the user
    lots: Ints  # a row stays in the sample while this is low enough

    @classmethod
    def of(cls, batches: Iterable[Batch]) -> Sample:
        """In bounded memory, and the same however the rows are batched. Batches must have `users`."""
        parts: list[Sample] = []
        seen, kept, bound = 0, 0, GROUPS
        for batch in batches:
            lots = group_of(~np.arange(seen, seen := seen + len(batch), dtype=np.uint64))
            parts.append(cls._of_batch(batch.take(lots < bound), lots[lots < bound]))
            kept += len(parts[-1].lots)
            while kept > min(_MAX_ROWS, _MAX_CELLS // batch.contexts.shape[1]) and bound > 1:
                bound //= 2
                parts = [cls._joined([part.take(part.lots < bound) for part in parts])]
                kept = len(parts[0].lots)
        return cls._joined(parts)

    def take(self, rows: Mask) -> Sample:
        return Sample._make(column[rows] for column in self)

    @classmethod
    def _joined(cls, parts: Sequence[Sample]) -> Sample:
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def _of_batch(cls, batch: Batch, lots: Ints) -> Sample:
        sizes, pools = batch.pools.sizes(), batch.pools
        members = np.ones(len(pools.arms), np.float32), pools.arms % _BUCKETS, pools.starts
        offered = sparse.csr_array(members, (len(sizes), _BUCKETS), copy=True)
        offered.sum_duplicates()
        # A candidate that the log does not name may be in any bucket.
        unnamed = (batch.pool_sizes - sizes[batch.pool_of]).astype(np.float32)
        return cls(
            batch.contexts,
            batch.arms % _BUCKETS,
            offered[batch.pool_of].toarray() + unnamed[:, None],
            batch.rewards,
            batch.propensities,
            group_of(np.asarray(batch.users)),
            lots,
        )


@dataclass(frozen=True)
class Screening:
    """A log's context, field by field."""

    used: tuple[str, ...] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)  # with the reason for each
    columns: tuple[int, ...] = ()  # of the fields left out

    @classmethod
    def of(cls, sample: Sample, names: Sequence[str]) -> Screening:
        """`names` has the field behind each column, and "" for a constant."""
        varying = np.flatnonzero(np.ptp(sample.contexts, axis=0) > 0).tolist()
        level, causes = _FALSE_ALARMS / max(len(varying), 1), {}
        balance, wins = _Balance(sample), _Wins(sample)
        for column in varying:
            values = np.ascontiguousarray(sample.contexts[:, column])
            if balance.is_broken_by(values, level):
                causes[names[column]] = FOLLOWS_ARM
            elif wins.are_told_by(values, level):
                causes.setdefault(names[column], TELLS_REWARD)
        return cls(
            tuple(name for name in dict.fromkeys(names) if name and name not in causes),
            causes,
            tuple(column for column, name in enumerate(names) if name in causes),
        )

    def applied(self, contexts: Floats) -> Floats:
        """With zeros in the columns left out; or ones, if a linear model would have nothing else."""
        if self.columns:
            contexts = contexts.copy()
            contexts[:, self.columns] = len(self.columns) == contexts.shape[1]
        return contexts

    def noted_in(self, estimate: Estimate) -> Estimate:
        return replace(estimate, features=self.used, left_out=self.left_out)

    @property
    def notes(self) -> list[str]:
        """Sentences for the user."""
        return [
            f"Features used: {', '.join(self.used) or 'none'}.",
            *(
                f"Left out {name!r}, which seems recorded after the decision: {cause}."
                for name, cause in self.left_out.items()
            ),
        ]


class _Balance:
    """Take the rows on which a column has certain values. If it was known before the decision, those that
    show an arm, weighted by 1/propensity, add up to those that offer it, whatever the logger made of it.

    They add up to less where the logger never shows the arm. So only an excess counts.
    """

    def __init__(self, sample: Sample) -> None:
        self._sample, self._parts = sample, sample.groups % _PARTS
        self._used = np.bincount(self._parts, minlength=_PARTS) > 0
        propensities = np.minimum(sample.propensities + _rounding(sample.propensities), 1)
        self._weights = np.minimum(1 / propensities, _MAX_WEIGHT * sample.offered.sum(axis=1))
        self._variances = self._weights**2 * (1 - propensities)

    def is_broken_by(self, values: Floats, level: float) -> bool:
        parts, rows = int(self._used.sum()), len(values)
        if parts < 2:
            return False
        # A value that many rows have, such as 0, gets a bin to itself.
        edges = np.unique(np.quantile(values, _QUANTILES, method="lower"))
        bins, count = edges.searchsorted(values) + edges.searchsorted(values, "right") - 1, 2 * len(edges) - 1
        cells, buckets = self._parts * count + bins, self._sample.buckets
        in_cell = sparse.csc_array(
            (np.ones(rows, np.float32), cells, np.arange(rows + 1)), (_PARTS * count, rows)
        )
        shown, offered, variances = (
            np.concatenate([sums, sums.sum(axis=2, keepdims=True)], axis=2)  # each bucket, then all
            for flat in (
                np.bincount(cells * _BUCKETS + buckets, self._weights, _PARTS * count * _BUCKETS),
                in_cell @ self._sample.offered,
                np.bincount(cells * _BUCKETS + buckets, self._variances, _PARTS * count * _BUCKETS),
            )
            for sums in [flat.reshape(_PARTS, count, _BUCKETS)[self._used]]
        )
        # An excess on all of an arm's rows is the propensities' fault, and S reports it.
        overall = np.maximum(shown.sum(axis=(0, 1)) / np.maximum(offered.sum(axis=(0, 1)), 1), 1)
        excess = shown - _SLACK * overall * offered
        variance = np.maximum(parts * excess.var(axis=0, ddof=1), variances.sum(axis=0))
        bar = -special.stdtrit(parts - 1, level / np.count_nonzero(shown.any(axis=0)))
        return bool((excess.sum(axis=0) > bar * np.sqrt(variance)).any())


class _Wins:
    """A column can know the reward and look balanced, as when arms earn the same on average."""

    def __init__(self, sample: Sample) -> None:
        # Where the logger was nearly sure, an honest feature may tell that it was right.
        self._explored = sample.propensities <= 0.5
        kinds, counts = np.unique(sample.rewards, return_counts=True)
        self._clicks = len(kinds) == 2
        self._won = sample.rewards[self._explored] != kinds[0 if self._clicks else counts.argmax()]
        self._groups = sample.groups[self._explored]

    def are_told_by(self, values: Floats, level: float) -> bool:
        kinds, counts = np.unique(values, return_counts=True)
        unusual = values[self._explored] != kinds[counts.argmax()]
        return self._are(unusual, level / 2) or self._are(~unusual, level / 2)

    def _are(self, marked: Mask, level: float) -> bool:
        """Whether marked rows always win. Amounts can still differ by arm, so they need the converse too."""
        hits, wins = np.count_nonzero(marked & self._won), np.count_nonzero(self._won)
        share = _MIN_SHARE if self._clicks else 1 - _EXCEPTIONS
        if hits < max((1 - _EXCEPTIONS) * np.count_nonzero(marked), share * wins, 1):
            return False
        users = len(np.unique(self._groups[marked]))
        by_chance = special.bdtrc(int((1 - _EXCEPTIONS) * users) - 1, users, self._won.mean())
        return users >= _MIN_USERS and bool(by_chance < level)


def _rounding(propensities: Floats) -> float:
    """How far above the logged propensities the true ones may be, if they were written with few digits."""
    for unit in (1e-2, 1e-3, 1e-4):
        if np.abs(propensities - np.rint(propensities / unit) * unit).max() < 1e-7:
            return unit / 2
    return 0.0
