"""Everything that is counted for one placement."""

from typing import Any

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.formats.decisions import BUCKETS
from banditstream.kernel_cache import kernel
from banditstream.sidecar.arms import MAX_ARMS, ArmTable
from banditstream.sidecar.caps import RecentCells
from banditstream.sidecar.decode import Columns
from banditstream.sidecar.figures import alarm
from banditstream.sidecar.interval import counts
from banditstream.sidecar.relative import RelativeCtr
from banditstream.sidecar.silence import ClickSilence, Exclusions
from banditstream.sidecar.stored import Stored
from banditstream.sidecar.timeline import Timeline
from banditstream.sidecar.visits import REWARD, SHOWN, changed_entries, entries

_MAX_SLOTS = 32  # later slots are counted with the last


class Placement(Stored):
    STORED = ("lift", "arms", "timeline", "recent", "silence", "exclusions", "slots", "intake_ms")

    def __init__(self) -> None:
        self.lift = RelativeCtr()
        self.arms = ArmTable()
        self.timeline = Timeline()
        self.recent = RecentCells()
        self.silence = ClickSilence()
        self.exclusions = Exclusions()
        self.slots = np.zeros((len(BUCKETS), _MAX_SLOTS, 2))
        self.intake_ms: int | None = None  # when an outcome was last read, by the wall clock

    @property
    def used(self) -> bool:
        return self.timeline.clock.newest >= 0 or bool(set(self.exclusions.recent) - {"unreadable"})

    def add(self, columns: Columns, now_ms: int | None) -> None:
        columns = columns._replace(ts=self.timeline.clock.date(columns.ts, now_ms))
        visits = columns.visits
        added, trust = entries(visits), self.recent.trust(visits)
        self.lift.count(visits, added, columns.slot_rewards, columns.ts)
        self.silence.add(visits, columns.ts)
        _add_slots(self.slots, visits.buckets, visits.slots, columns.places, columns.slot_rewards, 1.0)
        self.timeline.add(columns, added, trust, self.arms, self.arms.add(columns, trust))
        if len(self.arms.ids) > MAX_ARMS:
            self.arms.make_room({})

    def correct(self, before: Columns, after: Columns) -> None:
        """Count other rewards for outcomes that have been counted. Earlier ones are passed over."""
        if (earlier := after.ts < self.timeline.clock.oldest).any():  # it began to count after them
            if earlier.all():
                return
            before, after = before.take(~earlier), after.take(~earlier)
        visits = after.visits._replace(before=before.visits.rewards)
        added, trust = changed_entries(before.visits, visits), self.recent.trust(visits)
        gains = after.slot_rewards - before.slot_rewards
        self.lift.count(visits, added, after.slot_rewards, after.ts)
        _add_slots(self.slots, visits.buckets, visits.slots, after.places, gains, 0.0)
        self.arms.correct(after._replace(slot_rewards=gains), trust)
        self.timeline.correct(visits, added, after.ts, trust)

    def report(self) -> dict[str, Any]:
        """`RelativeCtr`'s report, with slots, windows, charts and what was left out."""
        report = self.lift.report() | self.timeline.report(self.lift.split_check.newest, self.lift.unit)
        day = report["windows"]["day"]["verdict"]
        if day["state"] == "loss" and report["verdict"]["state"] != "loss":
            report["alarms"].append(alarm("loss", f"In the last day: {day['text']}"))
        report["alarms"] += self.silence.alarms() + self.exclusions.alarms()
        buckets, chart = report["buckets"], report["charts"]["all"]
        for name, figures in buckets.items():
            slots = self.slots[BUCKETS.index(name)]
            figures["slots"] = [counts(*slot) for slot in slots[: len(np.trim_zeros(slots[:, SHOWN], "b"))]]
            # Periods have fewer groups, and so a slightly different interval. End on the totals'.
            for key, points in chart["buckets"].get(name, {}).items():
                points[-1] = figures[key]
            for key, points in chart["vs_control"].get(name, {}).items():
                points[-1] = figures["vs_control"][key]
        excluded = dict(self.exclusions.totals)
        return report | {"unreadable": excluded.pop("unreadable"), "excluded": excluded}


@kernel()
def _add_slots(sums: Floats, buckets: Ints, slots: Ints, places: Ints, rewards: Floats, shown: float) -> None:
    first = 0
    for row in range(len(buckets)):
        for slot in range(first, first + slots[row]):
            sums[buckets[row], min(places[slot], _MAX_SLOTS - 1), SHOWN] += shown
            sums[buckets[row], min(places[slot], _MAX_SLOTS - 1), REWARD] += rewards[slot]
        first += slots[row]
