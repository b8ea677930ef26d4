"""The hour, the day, the week and all time, and which arms their charts follow."""

from typing import Any

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.formats.decisions import DEPLOY, LEARN
from banditstream.sidecar.arms import ArmTable
from banditstream.sidecar.clock import Clock
from banditstream.sidecar.decode import Columns
from banditstream.sidecar.figures import compare
from banditstream.sidecar.periods import COLUMNS, Periods
from banditstream.sidecar.stored import Stored
from banditstream.sidecar.visits import Entries, Split, Visits

RANGES = ("hour", "day", "week", "all")
_MINUTE_MS, _HOUR_MS = 60_000, 3_600_000
_REVIEW_SHOWINGS = 2000
_HOTTEST = 256


class Timeline(Stored):
    STORED = ("clock", "ids", "unreviewed", *RANGES)

    def __init__(self) -> None:
        self.clock = Clock()
        self.ids: list[str | None] = [None] * COLUMNS  # the arm of each column; None where it is free
        self.unreviewed = 0
        # A window has one period more than its name needs, because the newest is still filling.
        self.hour = Periods(2 * _MINUTE_MS, 31)
        self.day = Periods(_HOUR_MS, 25)
        self.week = Periods(6 * _HOUR_MS, 29)
        self.all = Periods(125, 96, stretch=True)
        self.ranges: dict[str, Periods] = {name: getattr(self, name) for name in RANGES}

    def add(self, columns: Columns, added: Entries, trust: Floats, table: ArmTable, rows: Ints) -> None:
        """`columns.ts` must come from `clock.date`. `rows` are the slots' rows in the table."""
        visits = columns.visits
        chosen = np.repeat((visits.buckets == LEARN) | (visits.buckets == DEPLOY), visits.slots)
        self._follow(table, rows[chosen])
        places = np.where(chosen, table.column[rows], -1)
        for periods in self.ranges.values():
            periods.cover(self.clock.oldest, self.clock.newest)
            periods.add(visits, added, columns.ts, trust, places)

    def correct(self, visits: Visits, added: Entries, ts: Ints, trust: Floats) -> None:
        """In the periods of their impressions, where those are still kept."""
        unchosen = np.full(visits.slots.sum(), -1)
        for periods in self.ranges.values():
            periods.add(visits, added, np.minimum(ts, self.clock.newest), trust, unchosen)

    def _follow(self, table: ArmTable, rows: Ints) -> None:
        """Give columns to the arms that are chosen most."""
        np.add.at(table.heat, rows, 1.0)
        self.unreviewed += len(rows)
        if self.unreviewed > max(_REVIEW_SHOWINGS, len(table.ids) // 2):
            if self.ids.count(None) == 1:
                self._free_columns(table)
            self.unreviewed = 0
            table.heat /= 2
        if self.ids.count(None) > 1:
            waiting = np.unique(rows[table.column[rows] == 0])
            free = (at for at in range(1, COLUMNS) if self.ids[at] is None)
            for row, at in zip(waiting[np.argsort(-table.heat[waiting])].tolist(), free, strict=False):
                table.column[row], self.ids[at] = at, table.ids[row]

    def _free_columns(self, table: ArmTable) -> None:
        heat = np.bincount(table.column, table.heat, COLUMNS)
        kept = np.zeros(COLUMNS, np.bool_)
        kept[0] = kept[np.argsort(-heat[1:])[:_HOTTEST] + 1] = True
        for periods in self.ranges.values():
            kept[periods.largest_columns()] = True
        for periods in self.ranges.values():
            periods.shown[:, 0] += periods.shown[:, ~kept].sum(1)
            periods.shown[:, ~kept] = 0
        table.column[~kept[table.column]] = 0
        self.ids = [arm if keep else None for arm, keep in zip(self.ids, kept.tolist(), strict=True)]

    def report(self, split: Split | None, unit: str) -> dict[str, Any]:
        """`from`, `to`, `windows` and `charts`."""
        oldest, newest = self.clock.oldest, self.clock.newest
        windows = {
            name: {"from": max(periods.start_ms, oldest) if newest >= 0 else None}
            | compare(periods.totals.sum(0), periods.capped_sums().sum(0), split, unit)
            for name, periods in self.ranges.items()
            if name != "all"
        }
        return {
            "from": oldest if newest >= 0 else None,
            "to": newest if newest >= 0 else None,
            "windows": windows,
            "charts": {name: periods.chart(self.ids, newest, unit) for name, periods in self.ranges.items()},
        }
