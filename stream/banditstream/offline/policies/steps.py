"""Replay in short steps, for a policy that is solved again after some outcomes, as a worker's is."""

from collections.abc import Callable, Iterator

import numpy as np

from banditstream.arrays import Mask
from banditstream.offline.logs import Batch

_GROWTH = 1 / 16  # a step learns about this share of what the average arm has been taught
_MOST = 64  # outcomes in a step; or one for each arm and shared coefficient, which make solving dearer
_LEAST = 1 / 32  # outcomes for each of those


def steps(batch: Batch, learnable: Mask, outcomes: Callable[[], float], shared: int = 0) -> Iterator[slice]:
    """Runs of rows. `outcomes()` counts what the batch's arms have been taught so far.

    `shared` is the number of coefficients that the arms have in common.
    """
    arms, start = len(batch.live.arms), 0
    matches = np.concatenate([[0], np.cumsum(learnable / batch.pool_sizes)])  # to be expected
    while start < len(batch):
        wanted = min(max(_GROWTH * outcomes() / arms, _LEAST * (arms + shared), 1), max(_MOST, arms + shared))
        stop = min(int(matches.searchsorted(matches[start] + wanted)), len(batch))
        yield slice(start, stop)
        start = stop
