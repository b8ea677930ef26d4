"""`doctor`'s checks of recent events. They use the engine's own decoders, and do no I/O."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from banditstream.arrays import Floats
from banditstream.engine.deciding.exact import IGNORED, ExactVisits
from banditstream.engine.deciding.wide import WideVisits
from banditstream.engine.joining import rewarding
from banditstream.engine.pool import Pool
from banditstream.engine.pools import Pools
from banditstream.engine.routing.arrivals import Arrivals
from banditstream.engine.routing.clocks import SKEW_MS
from banditstream.engine.routing.layout import Layout
from banditstream.errors import InputError
from banditstream.features.choice import AsItComes
from banditstream.features.drops import some
from banditstream.features.encoders import Encoder, Ignored
from banditstream.features.schema import propose, to_toml
from banditstream.formats.decisions import part_of_decision
from banditstream.formats.events import Arm, Impression, RawImpression, decode, placement_of
from banditstream.formats.records import Records, Rejected
from banditstream.formats.worths import click_kind
from banditstream.operations.findings import Finding
from banditstream.settings import Settings

_TOLERATED = 0.01  # a smaller share of bad events is only a warning
_CAUSES_SHOWN = 5
_Timing = part_of_decision("ts", "decided", "stale", "seq")


class Samples:
    """Without `encoders`, because the settings describe no features yet, the rest is still checked."""

    def __init__(
        self,
        settings: Settings,
        encoders: tuple[Encoder, Encoder] | None,
        arms: Records,
        impressions: Records,
        clicks: Records,
        now_ms: int,
    ) -> None:
        self._settings, self._now_ms = settings, now_ms
        self._context, arm = encoders or (Ignored(), Ignored())
        self._wide = isinstance(arm, AsItComes)
        # The topic keeps its history for a while, but only an arm's latest record needs to be right.
        # A team's own catalogue may be keyed in any way.
        latest = {row if arms.origin(row) else arms.key(row): row for row in range(len(arms.values))}
        self._arms = arms.take(np.array(sorted(latest.values()), np.int64))
        pools = Pools(settings) if encoders else None
        self._pool = Pool(arm)
        _, self._bad_arms = (pools or self._pool).read(self._arms)
        if pools:
            self._pool = pools.of(settings.placement)
        self._pool.expire(now_ms)
        self._described: list[tuple[int, Arm]] = []
        for row, value in enumerate(self._arms.values):
            with suppress(InputError):  # the pool has kept the cause
                self._described.append((row, decode(Arm, value)))
        placements = list(map(placement_of, impressions.values))
        self._others = Counter(name for name in placements if name not in (None, settings.placement))
        impressions = impressions.take(np.flatnonzero([name not in self._others for name in placements]))
        self._impressions = Arrivals(RawImpression if self._wide else Impression, impressions, now_ms)
        self._clicks, self._counts = Arrivals(click_kind(settings.rewards), clicks, now_ms), Counter[str]()
        if settings.rewards.events:
            rewarding.deeds(settings.rewards, self._clicks, self._counts)
        # Taken before the encoder refuses any: their placement and times still tell something.
        self._visits, self._visit_rows = self._impressions.events, self._impressions.rows
        self._visit_ts = self._impressions.ts
        self._encoded = (
            WideVisits(self._impressions) if self._wide else ExactVisits(self._impressions, self._context)
        )

    def findings(self, shards: int) -> Iterator[Finding]:
        yield from self._check_arms()
        if self._impressions.records.values or not self._others:
            yield from _usable("impressions", self._impressions.records, self._impressions.rejected)
        if self._others:
            names = some([repr(name) for name, _ in self._others.most_common()])
            yield Finding(
                "impressions",
                "ok" if self._impressions.records.values else "warning",
                f"{self._others.total():,} are of other placements ({names}): check each with --placement",
            )
        yield from self._check_visits()
        yield from _usable("clicks", self._clicks.records, self._clicks.rejected)
        if unknown := self._counts["clicks_unknown_event"]:
            message = f"{unknown:,} have an `event` that rewards.events does not name, so they earn nothing"
            yield Finding("clicks", "warning", message)
        yield from self._check_partitioning(shards)
        yield from self._check_clocks()

    def proposal(self) -> str | None:
        """Settings text for the objects that the settings do not describe yet."""
        features = self._settings.features
        visits = Arrivals(Impression, self._impressions.records, self._now_ms).events
        placements = (None, "", self._settings.placement)
        sides = {
            "context": [] if features.context else [visit.context for visit in visits],
            "arm": []
            if features.arm
            else [arm.features for _, arm in self._described if arm.placement in placements],
        }
        tables = {
            side: propose([value for value in values if isinstance(value, dict)])
            for side, values in sides.items()
        }
        parts = [to_toml(table, f"features.{side}") for side, table in tables.items() if table]
        lengths = {side: _usual_length(values) for side, values in sides.items() if not tables[side]}
        if isinstance(self._context, Ignored | AsItComes) and any(lengths.values()):
            parts.insert(0, to_toml({f"{side}_dim": n for side, n in lengths.items() if n}, "model"))
        return "\n".join(parts) or None

    def _check_arms(self) -> Iterator[Finding]:
        topic = self._arms.topic
        if self._arms.values:
            yield from _usable("arms", self._arms, self._bad_arms)
        if misfiled := sum(
            self._arms.key(row) not in (f"{arm.id}".encode(), f"{arm.placement}/{arm.id}".encode())
            for row, arm in self._described
            if not self._arms.origin(row)
        ):
            yield Finding(
                "arms",
                "fault",
                f"{misfiled:,} records of {topic} have another key than their id, so compaction may delete "
                "live arms: key each by its id, or as PLACEMENT/ID",
            )
        self._encoded.find_candidates(self._pool)
        described = self._wide and len(self._encoded.stranded) < len(self._visits)  # by the requests alone
        if not self._pool.size and not described and (self._visits or not self._others):
            yield Finding(
                "arms",
                "fault" if self._visits else "warning",
                f"the pool is empty, so impressions become dead letters: publish arms to {topic}",
            )

    def _check_visits(self) -> Iterator[Finding]:
        visits = self._encoded
        if self._pool.size and (stranded := len(visits.stranded)):
            yield Finding(
                "impressions",
                "warning",
                f"{stranded:,} impressions list no candidate that is in the pool now: "
                "publish arms before offering them",
            )
        if self._visits and all(visit.user is None for visit in self._visits):
            yield Finding(
                "impressions",
                "warning",
                "no impression has a `user`, so one person falls into several buckets and the sidecar's "
                "intervals may be too narrow: send a stable user id",
            )
        if isinstance(visits, ExactVisits) and visits.described:
            yield Finding("impressions", "warning", IGNORED)
        if self._context.plain and not _spans_constant(visits.contexts):
            yield Finding(
                "contexts",
                "warning",
                "the contexts lack a constant, so the model cannot learn that an arm is better for "
                "everyone: add a feature that is always 1, or use [features.context]",
            )

    def _check_partitioning(self, shards: int) -> Iterator[Finding]:
        ids, where = self._impressions.id_column, self._impressions.partitions % shards
        if not len(where):
            return
        layout = Layout(shards).vote(ids, where) or Layout(shards)
        if (moved := float(np.mean(layout.homes(ids) != where))) > _TOLERATED:
            yield Finding(
                "partitioning",
                "ok",
                f"{moved:.0%} of impressions are not in the partition of their id, so workers pass them "
                "on to each other. Nothing is lost; keying them by id would spare that second transaction",
            )
        else:
            yield Finding("partitioning", "ok", "impressions are decided where they are read")

    def _check_clocks(self) -> Iterator[Finding]:
        join, found = self._settings.join, []
        for batch in (self._impressions, self._clicks):
            if (ahead_ms := int(batch.ts.max(initial=0)) - self._now_ms) > SKEW_MS:
                found.append(
                    f"{batch.records.topic} has events dated up to {ahead_ms / 1000:,.0f} s ahead of this "
                    "machine: synchronise the clocks, and check the time zone of `ts`"
                )
        stamps = map(self._impressions.records.timestamp, self._visit_rows.tolist())
        ages = [
            stamp - ts
            for stamp, ts, visit in zip(stamps, self._visit_ts.tolist(), self._visits, strict=True)
            if stamp and not visit.shown
        ]
        if ages and (age_s := float(np.median(ages)) / 1000) > join.max_decision_delay_s + SKEW_MS / 1000:
            yield Finding(
                "clocks",
                "fault",
                f"impressions are typically {age_s:,.0f} s old when they are written, which is over "
                "join.max_decision_delay_s and a minute, so they are stale and teach nothing: check the "
                "clock and time zone behind `ts`, or set that to inf to feed old events",
            )
            return
        shown_at = dict(zip((str(visit.id) for visit in self._visits), self._visit_ts.tolist(), strict=True))
        pairs = zip(self._clicks.ids(), self._clicks.ts.tolist(), strict=True)
        delays = np.array([ts - shown_at[name] for name, ts in pairs if name in shown_at])
        reach_ms = join.window_ms + self._settings.rewards.attribution_ms
        for count, what in (
            (np.sum(delays < -SKEW_MS), "before their impressions: synchronise their producers' clocks"),
            (np.sum(delays > reach_ms), "after their windows: raise join.window_s"),
        ):
            if count > 0.05 * len(delays):
                found.append(f"{count:,} of {len(delays):,} clicks are dated {what}")
        yield from (Finding("clocks", "warning", message) for message in found)
        if self._visits and not found:
            yield Finding("clocks", "ok", "event times are plausible")


def check_decisions(records: Records) -> Iterator[Finding]:
    """How long decisions took, by the producers' clock at one end and the workers' at the other."""
    decisions = []
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        decisions = [msgspec.json.decode(value or b"", type=_Timing) for value in records.values]
    if sum(each.seq >= 0 and isinstance(each.ts, int) for each in decisions) < len(records.values):
        message = f"{records.topic} has records that no worker wrote: give the decisions a topic of their own"
        yield Finding("decisions", "fault", message)
        return
    if not decisions:
        return
    delay_ms = float(np.median([decision.decided - decision.ts for decision in decisions]))
    typical = f"the latest {len(decisions):,} were typically made {delay_ms:,.0f} ms after their `ts`"
    if (stale := sum(decision.stale for decision in decisions)) > _TOLERATED * len(decisions):
        fix = "add workers if they lag, or else synchronise their clocks with the producers'"
        yield Finding("decisions", "warning", f"{typical}, and {stale:,} were stale: {fix}")
    else:
        yield Finding("decisions", "ok", typical)


def _usable(check: str, records: Records, rejected: Sequence[Rejected]) -> Iterator[Finding]:
    total = len(records.values)
    if not total:
        yield Finding(check, "warning", f"{records.topic} is empty, so its events were not checked")
    elif not rejected:
        yield Finding(check, "ok", f"the latest {total:,} records of {records.topic} are usable")
    alike = defaultdict(list)
    for record in rejected:
        alike[re.sub(r"\d+", "0", record.cause)].append(record)
    groups = sorted(alike.values(), key=len, reverse=True)
    messages = [
        f"{len(group):,} of the latest {total:,} records of {records.topic} are unusable, such as partition "
        f"{group[0].partition}, offset {group[0].offset}: {group[0].cause}"
        for group in groups[:_CAUSES_SHOWN]
    ]
    if rest := sum(map(len, groups[_CAUSES_SHOWN:])):
        messages.append(f"{rest:,} more are unusable for other causes")
    for message in messages:
        yield Finding(check, "fault" if len(rejected) >= _TOLERATED * total else "warning", message)


def _spans_constant(contexts: Floats) -> bool:
    """Whether some mix of the columns is always 1, as with a constant or a one-hot block."""
    if not len(contexts):
        return True
    scaled = contexts / np.maximum(np.abs(contexts).max(axis=0), 1e-300)
    weights = np.linalg.lstsq(scaled, np.ones(len(scaled)))[0]
    return bool(np.abs(scaled @ weights - 1).max() < 0.01)


def _usual_length(values: Sequence[Any]) -> int:
    return statistics.mode([len(value) for value in values if isinstance(value, list)] or [0])
