"""Notice that outcomes keep coming, but without clicks or without counting."""

from collections import Counter

import numpy as np

from banditstream.arrays import Ints
from banditstream.sidecar.figures import alarm
from banditstream.sidecar.stored import Stored
from banditstream.sidecar.visits import Visits

_EXPECTED_CLICKS = 25
_MIN_GROUPS = 32  # of 64, so that one crawler on a quiet night is no alarm
_PRIOR_IMPRESSIONS = 200  # before the first click, assume one click in this many
_RECENT, _ENOUGH = 500, 20
_CAUSES = {
    "stale": "were decided too late to be displayed. Add workers, or check join.max_decision_delay_s",
    "not_shown": 'were reported with "shown": false. Check that the page displays the decisions',
    "overflow": "found the memory for open windows full. Add workers, or raise join.max_memory_mb",
    "outage": "were open while rewards could not be stored. Check the clients' logs, and Kafka",
    "conflict": "were given different arms by two clients. Check that ids are unique",
    "other": "were excluded for another cause, which the outcomes give in `excluded`",
    "unreadable": "could not be read. The sidecar's log has the causes",
}


class ClickSilence(Stored):
    """Follows the impressions that are newer than the newest clicked one."""

    STORED = ("counts", "since")

    def __init__(self) -> None:
        self.counts = np.zeros(3, np.int64)  # outcomes, those with a reward, and the newest such ts
        self.since = np.zeros(64, np.int64)  # later outcomes, by group of users

    def add(self, visits: Visits, ts: Ints) -> None:
        clicked = ts[visits.rewards != 0]
        self.counts[:2] += len(ts), len(clicked)
        if clicked.max(initial=0) > self.counts[2]:
            self.counts[2] = clicked.max()
            self.since[:] = 0
        groups = visits.users[ts > self.counts[2]] % np.uint64(len(self.since))
        self.since += np.bincount(groups.astype(np.int64), minlength=len(self.since))

    def alarms(self) -> list[dict[str, str]]:
        outcomes, clicked, _ = self.counts.tolist()
        silent = int(self.since.sum())
        expected = silent * (clicked + 1) / (outcomes - silent + _PRIOR_IMPRESSIONS)
        if expected < _EXPECTED_CLICKS or np.count_nonzero(self.since) < _MIN_GROUPS:
            return []
        finding = (
            f"The last {silent:,} impressions had no click, where about {expected:,.0f} were expected."
            if clicked
            else f"None of {silent:,} impressions has had a click."
        )
        advice = "Check that clicks are produced, carry their impression's id, and arrive within the window."
        return [alarm("clicks_stopped", f"{finding} {advice}")]


class Exclusions(Stored):
    """Counts the outcomes that are left out, by cause, and watches their share of the latest."""

    STORED = ("totals", "recent")

    def __init__(self) -> None:
        self.totals = {"stale": 0, "not_shown": 0, "other": 0, "unreadable": 0}
        self.recent: list[str | None] = []

    def add(self, causes: list[str | None]) -> None:
        """A cause for each outcome, or None where it counts."""
        for cause, count in _by_cause(causes).items():
            self.totals[cause] = self.totals.get(cause, 0) + count
        self.recent = (self.recent + causes[-_RECENT:])[-_RECENT:]

    def alarms(self) -> list[dict[str, str]]:
        causes, size = _by_cause(self.recent), len(self.recent)
        if size < _ENOUGH or 2 * causes.total() <= size:
            return []
        ((cause, count),) = causes.most_common(1)
        message = (
            f"{causes.total() / size:.0%} of the last {size} outcomes are in no figure: "
            f"{count} {_CAUSES[cause]}."
        )
        return [alarm("outcomes_excluded", message)]


def _by_cause(causes: list[str | None]) -> Counter[str]:
    known: Counter[str] = Counter()
    for cause, count in Counter(filter(None, causes)).items():
        known[cause if cause in _CAUSES else "other"] += count
    return known
