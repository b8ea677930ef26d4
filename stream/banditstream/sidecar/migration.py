"""Opens a checkpoint of format 1, which 0.1.0 wrote.

It has one placement, no control bucket, plain sums by bucket and group, and 512 arms whose long ids are cut.
Its sums are taken as made under the one split that it names.
"""

from typing import Any

import numpy as np

from banditstream.arrays import Floats
from banditstream.sidecar.arms import arm_weights
from banditstream.sidecar.placement import Placement
from banditstream.sidecar.visits import KNOWN, REWARD, REWARDED, SHOWINGS, SHOWN, checked_split, side_weights


def from_format_1(header: dict[str, Any], old: dict[str, Any]) -> Placement:
    new, split = Placement(), checked_split(header["shares"])
    lift, timeline, slots = new.lift, new.timeline, old["slots"]
    new.slots[: len(slots)] = slots
    new.silence.counts, new.silence.since = old["click_counts"], old["since_click"]
    new.exclusions.totals = dict(
        zip(("stale", "not_shown", "other", "unreadable"), old["skipped"].tolist(), strict=True)
    )
    new.intake_ms = header["progress"]["last_intake_ms"]
    timeline.clock.oldest, timeline.clock.newest = old["span"].tolist()

    # Visits with a reward were counted over all buckets only. With one slot, that tells if they were clicks.
    rewards, single = slots[..., REWARD], not slots[:, 1:].any()
    could_be_clicks = bool(((rewards % 1 == 0) & (rewards >= 0) & (rewards <= slots[..., SHOWN])).all())
    lift.only_clicks = could_be_clicks and bool(not single or rewards.sum() == old["click_counts"][1])
    slots_a_visit = slots[..., SHOWN].sum(1) / np.maximum(slots[:, 0, SHOWN], 1)

    def convert(sums: Floats, totals: Floats) -> Floats:
        """Fills the totals from sums (..., buckets, groups, 2), and returns the sides."""
        count = sums.shape[-3]
        totals = totals[..., :count, :]
        totals[..., [SHOWN, REWARD]] = sums.sum(-2)
        totals[..., SHOWINGS] = totals[..., SHOWN] * slots_a_visit[:count]
        if lift.only_clicks and single:
            totals[..., [KNOWN, REWARDED]] = sums.sum(-2)
        return np.ascontiguousarray(np.einsum("...bgk,bs->...gsk", sums, side_weights(split)[:count]))

    lift.uncapped = convert(old["sums"], lift.totals)
    lift.sketches[: len(slots)] = old["sketches"]
    if split:
        lift.split_check.sketch(split, max(timeline.clock.newest, 0))[:] = lift.sketches
    for name, periods in timeline.ranges.items():
        periods.frame = old[f"{name}_frame"]
        periods.sums = convert(old[f"{name}_sums"], periods.totals)
        periods.shown = np.roll(old[f"{name}_shown"], 1, axis=1)  # the other arms came last

    table, rows = new.arms, np.flatnonzero(old["arm_keys"])
    table.append(old["arm_keys"][rows])
    table.ids = [header["labels"][row] for row in rows.tolist()]
    table.totals[: len(rows)] = old["arm_sums"][rows].sum(2)
    table.sums[: len(rows)] = old["arm_sums"][rows] * np.array(arm_weights(split))[:, None, None]
    table.column[: len(rows)] = rows + 1
    table.dropped = old["arm_sums"][-1].sum(1)
    timeline.ids = [None, *header["labels"]]
    return new
