"""Read a streamed log into memory for training."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from banditstream.arrays import Ints
from banditstream.banditnet.feedback import Feedback
from banditstream.errors import InputError
from banditstream.offline.logs import Log

_COLUMNS = ("contexts", "arms", "rewards", "propensities", "slots", "users")


def read_feedback(
    log: Log, max_memory_mb: float = 4096, on_rows: Callable[[int], object] = lambda rows: None
) -> Feedback:
    """All of `log`. Raises InputError as soon as it would take more than `max_memory_mb`."""
    columns: dict[str, list[Any]] = defaultdict(list)
    pool_numbers: dict[bytes, int] = {}
    rows = widest = 0
    for batch in log:
        used, pool_of = np.unique(batch.pool_of, return_inverse=True)
        keys = [batch.pools.members(pool).tobytes() for pool in used]
        numbers = np.array([pool_numbers.setdefault(key, len(pool_numbers)) for key in keys])
        columns["pool"].append(numbers[pool_of])
        for name in _COLUMNS:
            if getattr(batch, name) is not None:
                columns[name].append(getattr(batch, name))
        rows, widest = rows + len(batch), max(widest, int(batch.pools.sizes().max()))
        # Joining the batches briefly doubles them.
        if (
            16 * (rows * (log.context_dim + len(_COLUMNS)) + len(pool_numbers) * widest)
            > max_memory_mb * 2**20
        ):
            raise InputError(
                f"the first {rows:,} rows of {log.name} need more than {max_memory_mb:g} MB to train on. "
                "Raise --max-memory-mb, or train on a part of the log"
            )
        on_rows(rows)
    joined = {name: np.concatenate(columns.pop(name)) for name in list(columns)}
    pools = _padded(list(pool_numbers), widest)
    always_all = len(pools) == 1 and widest == len(batch.arm_ids) and pools.min() >= 0
    return Feedback(
        contexts=joined["contexts"],
        arms=batch.arm_ids,
        shown=joined["arms"],
        rewards=joined["rewards"],
        propensities=joined["propensities"],
        arm_features=batch.arm_features,
        pools=None if always_all else pools,
        pool=None if always_all else joined["pool"],
        users=joined.get("users"),
        slots=joined["slots"],
        context_names=log.context_names,
    )


def _padded(pools: list[bytes], width: int) -> Ints:
    padded = np.full((len(pools), width), -1)
    for row, members in zip(padded, pools, strict=True):
        row[: len(members) // 8] = np.frombuffer(members, np.int64)
    return padded
