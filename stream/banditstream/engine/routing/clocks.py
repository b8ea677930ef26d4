"""What the times in the input say, though any one may be wrong and the site's clocks may be off."""

from collections import deque
from statistics import median_low
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Ints, with_room
from banditstream.kernel_cache import kernel
from banditstream.settings.sections import Join

SKEW_MS = 60_000  # the site's clocks may be this far from the workers', either way
_RECENT = 15
_PROMPT_MS = 2000


def backlog_ms(join: Join) -> int:
    """The age from which an impression's window is over, however its clock and its clicks' clocks are off."""
    return join.open_ms + 3 * SKEW_MS


class Horizon(NamedTuple):
    """How much of one input topic has reached its shards, over all of its partitions."""

    wall_ms: int = 0  # all that Kafka held at this time, by the workers' clocks
    event_ms: int = 0  # all that is dated before this time, which the topic's own records have reached
    present_ms: int = 0  # the same, if a partition that was read to its end counts as up to the present


class Recent:
    """Each partition's latest few records. Their medians are its clock, which no stray time can move."""

    def __init__(self) -> None:
        self._times: Ints = np.zeros((0, 2, _RECENT), np.int64)
        self._counts: Ints = np.zeros(0, np.int64)

    def saw(self, partitions: Ints, ts: Ints, now_ms: int) -> None:
        self._cover(int(partitions.max(initial=0)) + 1)
        _note(self._times, self._counts, partitions, ts, now_ms)

    def medians(self, partitions: Ints) -> tuple[Ints, Ints]:
        """The event time, and the age when read. Both are 0 until a partition has had a few records."""
        self._cover(int(partitions.max(initial=0)) + 1)
        middle = np.sort(self._times[partitions], axis=2)[:, :, _RECENT // 2]
        return middle[:, 0], middle[:, 1]

    def _cover(self, partitions: int) -> None:
        self._times, self._counts = with_room(self._times, partitions), with_room(self._counts, partitions)


class Skew:
    """How far the site's clocks are behind, as seen in impressions that are known not to have waited."""

    def __init__(self) -> None:
        self.ms = 0
        self._samples: deque[int] = deque(maxlen=_RECENT)

    def arrivals(self, ts: Ints, after_ms: Ints, now_ms: int) -> Ints:
        """When each impression reached Kafka, by our clock. It is known to have come after `after_ms`."""
        if len(ts) and now_ms - after_ms[-1] <= _PROMPT_MS:
            self._samples.append(now_ms - int(ts[-1]))
            self.ms = max(-SKEW_MS, min(median_low(self._samples), SKEW_MS))
        return np.minimum(np.maximum(ts + self.ms, after_ms), ts + SKEW_MS)


@kernel()
def _note(times: Ints, counts: Ints, partitions: Ints, ts: Ints, now_ms: int) -> None:
    for row in range(len(partitions)):
        partition, time = partitions[row], min(ts[row], now_ms)
        place = counts[partition] = counts[partition] + 1 if counts[partition] < _RECENT - 1 else 0
        times[partition, 0, place], times[partition, 1, place] = time, now_ms - time
