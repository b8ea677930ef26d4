"""Replay in short steps, for a policy that is solved again after some outcomes, as a worker's is."""

from collections.abc import Callable, Iterator

import numpy as np

from banditstream.arrays import Mask
from banditstream.offline.logs import Batch

_GROWTH = 1 / 16  # a step learns about this share of what the average arm has been taught
_MOST = 64  # outcomes in a step; or one for each arm, since solving costs more with more of them
_LEAST = 1 / 32  # outcomes for each arm


def steps(batch: Batch, learnable: Mask, outcomes: Callable[[], float]) -> Iterator[slice]:
    """Runs of rows. `outcomes()` counts what the batch's arms have been taught so far."""
    arms, start = len(batch.live.arms), 0
    matches = np.concatenate([[0], np.cumsum(learnable / batch.pool_sizes)])  # to be expected
    while start < len(batch):
        wanted = min(max(_GROWTH * outcomes() / arms, _LEAST * arms, 1), max(_MOST, arms))
        stop = min(int(matches.searchsorted(matches[start] + wanted)), len(batch))
        yield slice(start, stop)
        start = stop
