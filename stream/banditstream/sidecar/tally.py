"""Everything the sidecar counts, with no I/O: outcome records go in, and the report comes out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from banditstream.arrays import Floats, Ints
from banditstream.formats.decisions import BUCKETS, HOLDOUT
from banditstream.sidecar.arms import ArmTable
from banditstream.sidecar.decode import Columns, decode
from banditstream.sidecar.interval import REWARD, SHOWN, counts
from banditstream.sidecar.periods import Periods
from banditstream.sidecar.relative import RelativeCtr, Shares, compare
from banditstream.sidecar.silence import ClickSilence

_MINUTE_MS, _HOUR_MS = 60_000, 3_600_000
_END_OF_TIME_MS = 10**14
_MAX_SLOTS = 32  # later slots are counted with the last
_SKIPPED = ("stale", "not_shown", "other", "unreadable")


class Tally:
    """Totals by bucket, slot, arm and time, in memory of a fixed size.

    `shares` (holdout, learn, deploy) turns on the sample-ratio alarm.
    """

    def __init__(self, shares: Shares | None = None) -> None:
        self.lift = RelativeCtr(shares)
        self.arms = ArmTable()
        self._silence = ClickSilence()
        # A window has one period more than its name needs, because the newest is still filling.
        self._periods = {
            "hour": Periods(2 * _MINUTE_MS, 31),
            "day": Periods(_HOUR_MS, 25),
            "week": Periods(6 * _HOUR_MS, 29),
            "all": Periods(125, 96, stretch=True),
        }
        self._slots = np.zeros((len(BUCKETS), _MAX_SLOTS, 2))
        self._skipped = np.zeros(len(_SKIPPED), np.int64)
        self._span = np.array([_END_OF_TIME_MS, -1], np.int64)  # the oldest and the newest ts

    def add(self, values: Sequence[bytes | None], now_ms: int | None = None) -> list[str]:
        """Count outcome records. Returns a cause for each that was unreadable; those are only counted.

        With `now_ms`, a time in the future or in seconds is unreadable: one would spoil every chart.
        """
        limits = (0, _END_OF_TIME_MS) if now_ms is None else (10**11, now_ms + 24 * _HOUR_MS)
        parts, excluded, unreadable = decode(values, *limits)
        for columns in parts:
            self._count(columns)
        for cause, count in excluded.items():
            self._skipped[_SKIPPED.index(cause if cause in _SKIPPED[:2] else "other")] += count
        self._skipped[-1] += len(unreadable)
        return unreadable

    def _count(self, columns: Columns) -> None:
        self._span[:] = min(self._span[0], columns.ts.min()), max(self._span[1], columns.ts.max())
        self.lift.add_hashed(columns.users, columns.buckets, columns.rewards)
        self._silence.add(columns)
        _add_slots(self._slots, columns.buckets, columns.slots, columns.slot_rewards)
        rows, emptied = self.arms.add(columns)
        for periods in self._periods.values():
            periods.cover(*self._span.tolist())
            periods.add(columns, rows, emptied)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """The whole state but `arms.labels`, as live arrays. Their names and shapes are a stored format."""
        totals: dict[str, NDArray[Any]] = {
            "sums": self.lift.sums,
            "sketches": self.lift.sketches,
            "arm_keys": self.arms.keys,
            "arm_heat": self.arms.heat,
            "arm_sums": self.arms.sums,
            "click_counts": self._silence.counts,
            "since_click": self._silence.since,
            "slots": self._slots,
            "skipped": self._skipped,
            "span": self._span,
        }
        return totals | {
            f"{name}_{part}": getattr(periods, part)
            for name, periods in self._periods.items()
            for part in ("frame", "sums", "shown")
        }

    def report(self) -> dict[str, Any]:
        """`RelativeCtr`'s report, with slots, windows, arms, charts and what was left out."""
        report = self.lift.report()
        report["alarms"] += self._silence.alarms()
        for name, figures in report["buckets"].items():
            figures["slots"] = [counts(*slot) for slot in self._slots[BUCKETS.index(name)] if slot[SHOWN]]
        oldest, newest = self._span.tolist()
        *excluded, unreadable = self._skipped.tolist()
        shares = self.lift.shares
        windows = {
            name: {"from": max(periods.start_ms, oldest) if newest >= 0 else None}
            | compare(periods.sums.sum(0), shares)
            for name, periods in self._periods.items()
            if name != "all"
        }
        charts = {name: periods.chart(self.arms.labels, newest) for name, periods in self._periods.items()}
        # Periods have fewer groups than the totals, and so a slightly different interval. End on the totals'.
        for name, series in charts["all"]["buckets"].items():
            for key, points in series.items():
                points[-1] = report["buckets"][name][key]
        if shares and not shares[HOLDOUT]:
            for chart in charts.values():
                chart["buckets"] = {}
        return report | {
            "from": oldest if newest >= 0 else None,
            "to": newest if newest >= 0 else None,
            "excluded": dict(zip(_SKIPPED, excluded, strict=False)),
            "unreadable": unreadable,
            "windows": windows,
            **self.arms.report(),
            "charts": charts,
        }


@njit(cache=True)
def _add_slots(sums: Floats, buckets: Ints, slots: Ints, rewards: Floats) -> None:
    first = 0
    for row in range(len(buckets)):
        for slot in range(slots[row]):
            sums[buckets[row], min(slot, _MAX_SLOTS - 1), SHOWN] += 1
            sums[buckets[row], min(slot, _MAX_SLOTS - 1), REWARD] += rewards[first + slot]
        first += slots[row]
