"""Sums by period of event time, in fixed memory: the recent windows and the charts come from these."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.formats.decisions import BUCKETS, CONTROL, DEPLOY, HOLDOUT, LEARN
from banditstream.kernel_cache import kernel
from banditstream.sidecar import caps
from banditstream.sidecar.figures import paired
from banditstream.sidecar.stored import Stored
from banditstream.sidecar.visits import POOLED, SHOWN, SIDES, Entries, Visits, add

GROUPS = 64
COLUMNS = 513  # for the arms that may be charted; column 0 is all the others
_CHARTED_ARMS = 24


class Periods(Stored):
    """`count` periods that end with the newest outcome's.

    Periods that `stretch` double in width to hold all time; others drop the oldest. Either way the
    sums do not depend on the order in which outcomes arrive.
    """

    STORED = ("frame", "totals", "sums", "shown")

    def __init__(self, width_ms: int, count: int, *, stretch: bool = False) -> None:
        self._stretch = stretch
        self.frame = np.array([width_ms, 0], np.int64)  # the width, and the number of the first period
        self.totals = np.zeros((count, len(BUCKETS), 5))
        self.sums = np.zeros((count, GROUPS, SIDES, 2))
        self.shown = np.zeros((count, COLUMNS))  # where the model chose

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
        for array in (self.totals, self.sums, self.shown):
            before = array.copy()
            array[:] = 0
            for source in np.flatnonzero((targets >= 0) & (targets < count)).tolist():
                array[targets[source]] += before[source]
        self.frame[:] = width, first

    def add(self, visits: Visits, added: Entries, ts: Ints, trust: Floats, columns: Ints) -> None:
        """Call `cover` first. `columns` has each slot's column, or -1 where the model did not choose."""
        periods = ts // self.frame[0] - self.frame[1]
        add(self.totals, self.sums, periods, visits, added, trust)
        _add_shown(self.shown, periods, visits.slots, columns)

    @property
    def start_ms(self) -> int:
        return int(self.frame.prod())

    def capped_sums(self) -> Floats:
        """Capped once more, for an outlier that came before there was anything to hold it against."""
        sums: Floats = self.sums * caps.weights(self.sums[:, :, POOLED].sum(0))[:, None, None]
        return sums

    def largest_columns(self) -> list[int]:
        weight = self._shares()[:, 1:].sum(0)
        return [at + 1 for at in np.argsort(-weight)[:_CHARTED_ARMS].tolist() if weight[at]]

    def chart(self, ids: Sequence[str | None], newest_ms: int, unit: str) -> dict[str, Any]:
        """Series with a point at the end of each period, from the first that has traffic.

        Relative CTR is cumulative from the first point. Arms' shares are each period's own.
        """
        busy = np.flatnonzero(self.totals[..., SHOWN].sum(1))
        skipped = busy[0] if len(busy) else len(self.sums)
        ends = self.start_ms + (np.arange(skipped, len(self.sums)) + 1) * self.frame[0]
        so_far, seen = self.capped_sums()[skipped:].cumsum(0), self.totals[..., SHOWN].sum(0)

        def against(base: int, codes: Sequence[int]) -> dict[str, Any]:
            return {
                BUCKETS[code]: paired(so_far, code, base, unit).fields()
                for code in codes
                if seen[code] and seen[base]
            }

        shares = self._shares()[skipped:]
        # In order of appearance, so that a stacked chart keeps its layers as it updates.
        largest = sorted(self.largest_columns(), key=lambda at: (np.argmax(shares[:, at] > 0), ids[at]))
        return {
            "ts": np.minimum(ends, newest_ms + 1).tolist(),
            "buckets": against(HOLDOUT, (LEARN, DEPLOY, CONTROL)),
            "vs_control": against(CONTROL, (LEARN, DEPLOY)),
            "shown": self.shown[skipped:].sum(1).astype(int).tolist(),
            "arms": [{"id": ids[at], "share": shares[:, at].round(4).tolist()} for at in largest],
        }

    def _shares(self) -> Floats:
        shares: Floats = self.shown / np.maximum(self.shown.sum(1, keepdims=True), 1)
        return shares


@kernel()
def _add_shown(shown: Floats, periods: Ints, slots: Ints, columns: Ints) -> None:
    first = 0
    for row in range(len(periods)):
        if periods[row] >= 0 and columns[first] >= 0:
            for slot in range(first, first + slots[row]):
                shown[periods[row], columns[slot]] += 1
        first += slots[row]
