"""Read a streamed log into memory for training."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.banditnet.feedback import Feedback
from banditstream.errors import InputError
from banditstream.offline.estimators.targets import origin_of
from banditstream.offline.logs import Batch, Log

_COLUMNS = ("contexts", "rewards", "propensities", "slots", "users")


class _Versions:
    """Each arm with the features that it had at the time. Its last ones would leak the future into a row."""

    def __init__(self, log: Log) -> None:
        # A candidate's own value of a feature wins over its arm's.
        self._kept = np.array(
            [not name or name not in log.candidate_names for name in log.arm_names], np.bool_
        )
        self.arms: list[str] = []
        self.features = [np.zeros((0, log.arm_dim))]
        self._current, self._features = np.zeros(0, np.int64), self.features[0]

    def positions(self, batch: Batch) -> Ints:
        """By arm number, for the arms that the batch offers."""
        known, count = len(self._current), len(batch.arm_ids)
        offered = batch.live.arms[batch.live.arms < known]
        changed = offered[(batch.arm_features[offered] * self._kept != self._features[offered]).any(axis=1)]
        added = np.concatenate([changed, np.arange(known, count)])
        if count > known:
            self._current = np.pad(self._current, (0, count - known))
            self._features = np.pad(self._features, ((0, count - known), (0, 0)))
        self._current[added] = len(self.arms) + np.arange(len(added))
        self._features[added] = batch.arm_features[added] * self._kept
        self.arms += [batch.arm_ids[arm] for arm in added.tolist()]
        self.features.append(self._features[added])
        return self._current


def read_feedback(
    log: Log, max_memory_mb: float = 4096, on_rows: Callable[[int], object] = lambda rows: None
) -> Feedback:
    """All of `log`. Raises InputError as soon as it would take more than `max_memory_mb`."""
    columns: dict[str, list[Any]] = defaultdict(list)
    pool_numbers: dict[bytes, int] = {}
    origin, versions = origin_of(log), _Versions(log)
    offered: list[Floats] = []
    rows = widest = 0
    for batch in log:
        positions = versions.positions(batch)
        columns["arms"].append(positions[batch.arms])
        used, pool_of = np.unique(batch.pool_of, return_inverse=True)
        keys = [positions[batch.pools.members(pool)].tobytes() for pool in used]
        numbers = np.array([pool_numbers.setdefault(key, len(pool_numbers)) for key in keys])
        columns["pool"].append(numbers[pool_of])
        for name in _COLUMNS:
            if getattr(batch, name) is not None:
                columns[name].append(getattr(batch, name))
        if batch.candidate_features is not None:
            offered.append(_by_row(batch, batch.candidate_features))
        rows, widest = rows + len(batch), max(widest, int(batch.pools.sizes().max()))
        # Joining the batches briefly doubles them.
        cells = rows * (log.context_dim + 6 + widest * log.candidate_dim)
        cells += len(pool_numbers) * widest + len(versions.arms) * log.arm_dim
        if 16 * cells > max_memory_mb * 2**20:
            raise InputError(
                f"the first {rows:,} rows of {log.name} need more than {max_memory_mb:g} MB to train on. "
                "Raise --max-memory-mb, or train on a part of the log"
            )
        on_rows(rows)
    joined = {name: np.concatenate(columns.pop(name)) for name in list(columns)}
    pools = _padded(list(pool_numbers), widest)
    always_all = len(pools) == 1 and widest == len(versions.arms) and pools.min() >= 0 and not offered
    for at, part in enumerate(offered):
        offered[at] = np.pad(part, ((0, 0), (0, widest - part.shape[1]), (0, 0)))
    return Feedback(
        contexts=joined["contexts"],
        arms=versions.arms,
        shown=joined["arms"],
        rewards=joined["rewards"],
        propensities=joined["propensities"],
        arm_features=np.concatenate(versions.features),
        pools=None if always_all else pools,
        pool=None if always_all else joined["pool"],
        users=joined.get("users"),
        slots=joined["slots"],
        candidate_features=np.concatenate(offered) if offered else None,
        context_names=log.context_names,
        origin=origin,
    )


def _by_row(batch: Batch, features: Floats) -> Floats:
    """(rows, candidates, features), padded with zeros."""
    starts, entries = batch.entries()
    sizes = np.diff(starts)
    padded = np.zeros((len(batch), sizes.max(), features.shape[1]))
    padded[np.arange(sizes.max()) < sizes[:, None]] = features[entries]
    return padded


def _padded(pools: list[bytes], width: int) -> Ints:
    padded = np.full((len(pools), width), -1)
    for row, members in zip(padded, pools, strict=True):
        row[: len(members) // 8] = np.frombuffer(members, np.int64)
    return padded
