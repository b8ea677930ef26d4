"""Notice that outcomes keep coming but clicks do not."""

import numpy as np

from banditstream.sidecar.decode import Columns
from banditstream.sidecar.relative import alarm

_EXPECTED_CLICKS = 25
_MIN_GROUPS = 32  # of 64, so that one crawler on a quiet night is no alarm
_PRIOR_IMPRESSIONS = 200  # before the first click, assume one click in this many


class ClickSilence:
    """Follows the impressions that are newer than the newest clicked one."""

    def __init__(self) -> None:
        self.counts = np.zeros(3, np.int64)  # outcomes, those with a reward, and the newest such ts
        self.since = np.zeros(64, np.int64)  # later outcomes, by group of users

    def add(self, columns: Columns) -> None:
        clicked = columns.ts[columns.rewards != 0]
        self.counts[:2] += len(columns.ts), len(clicked)
        if clicked.max(initial=0) > self.counts[2]:
            self.counts[2] = clicked.max()
            self.since[:] = 0
        groups = columns.users[columns.ts > self.counts[2]] % np.uint64(len(self.since))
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
