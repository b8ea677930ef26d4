"""Sums by period of event time, in fixed memory: the recent windows and the charts come from these."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import njit

from banditstream.arrays import Floats, Hashes, Ints
from banditstream.formats.decisions import BUCKETS, DEPLOY, HOLDOUT, LEARN, SHADOW
from banditstream.sidecar.arms import MAX_ARMS, OTHER
from banditstream.sidecar.decode import Columns
from banditstream.sidecar.interval import REWARD, SHOWN, ratio

_GROUPS = 64
_CHARTED_ARMS = 24


class Periods:
    """`count` periods that end with the newest outcome's.

    Periods that `stretch` double in width to hold all time; others drop the oldest. Either way the
    sums do not depend on the order in which outcomes arrive.
    """

    def __init__(self, width_ms: int, count: int, *, stretch: bool = False) -> None:
        self._stretch = stretch
        self.frame = np.array([width_ms, 0], np.int64)  # the width, and the number of the first period
        self.sums = np.zeros((count, len(BUCKETS), _GROUPS, 2))  # without shadow traffic
        self.shown = np.zeros((count, MAX_ARMS + 1))  # by row of the arm table, where the model chose

    def cover(self, oldest_ms: int, newest_ms: int) -> None:
        """Move or widen the periods for outcomes, past and coming, that span these times."""
        count = len(self.sums)
        old_width, old_first = self.frame.tolist()
        width = old_width
        while self._stretch and newest_ms // width - oldest_ms // width >= count:
            width *= 2
        first = newest_ms // width - count + 1
        if (width, first) == (old_width, old_first):
            return
        targets = (old_first + np.arange(count)) * old_width // width - first
        for array in (self.sums, self.shown):
            before = array.copy()
            array[:] = 0
            for source in np.flatnonzero((targets >= 0) & (targets < count)).tolist():
                array[targets[source]] += before[source]
        self.frame[:] = width, first

    def add(self, columns: Columns, arm_rows: Ints, emptied_rows: Ints) -> None:
        """Call `cover` first. The rows are those that `ArmTable.add` returned."""
        if len(emptied_rows):
            self.shown[:, OTHER] += self.shown[:, emptied_rows].sum(1)
            self.shown[:, emptied_rows] = 0
        periods = columns.ts // self.frame[0] - self.frame[1]
        _add(self.sums, periods, columns.users, columns.buckets, columns.rewards)
        _add_arms(self.shown, periods, columns.buckets, columns.slots, arm_rows)

    @property
    def start_ms(self) -> int:
        return int(self.frame.prod())

    def chart(self, labels: Sequence[str | None], newest_ms: int) -> dict[str, Any]:
        """Series with a point at the end of each period, from the first that has traffic.

        Relative CTR is cumulative from the first point. Arms' shares are each period's own.
        """
        busy = np.flatnonzero(self.sums[..., SHOWN].sum((1, 2)))
        skipped = busy[0] if len(busy) else len(self.sums)
        ends = self.start_ms + (np.arange(skipped, len(self.sums)) + 1) * self.frame[0]
        so_far = self.sums[skipped:].cumsum(0)
        buckets = {
            BUCKETS[code]: ratio(so_far[:, code], so_far[:, HOLDOUT]).fields()
            for code in (LEARN, DEPLOY)
            if so_far[-1:, code].any()
        }
        shown = self.shown[skipped:]
        shares = shown / np.maximum(shown.sum(1, keepdims=True), 1)
        weight = shares[:, :OTHER].sum(0)
        largest = [row for row in np.argsort(-weight)[:_CHARTED_ARMS].tolist() if weight[row]]
        # In order of appearance, so that a stacked chart keeps its layers as it updates.
        largest.sort(key=lambda row: (np.argmax(shares[:, row] > 0), labels[row]))
        return {
            "ts": np.minimum(ends, newest_ms + 1).tolist(),
            "buckets": buckets,
            "shown": shown.sum(1).astype(int).tolist(),
            "arms": [{"id": labels[row], "share": shares[:, row].round(4).tolist()} for row in largest],
        }


@njit(cache=True)
def _add(sums: Floats, periods: Ints, users: Hashes, buckets: Ints, rewards: Floats) -> None:
    for row in range(len(users)):
        if periods[row] >= 0 and buckets[row] != SHADOW:
            group = users[row] % np.uint64(_GROUPS)
            sums[periods[row], buckets[row], group, SHOWN] += 1
            sums[periods[row], buckets[row], group, REWARD] += rewards[row]


@njit(cache=True)
def _add_arms(shown: Floats, periods: Ints, buckets: Ints, slots: Ints, arm_rows: Ints) -> None:
    first = 0
    for row in range(len(periods)):
        if periods[row] >= 0 and (buckets[row] == LEARN or buckets[row] == DEPLOY):
            for slot in range(first, first + slots[row]):
                shown[periods[row], arm_rows[slot]] += 1
        first += slots[row]
