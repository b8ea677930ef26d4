"""Rebuilds the state of newly assigned partitions from Kafka, and checks that nothing is missing."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
import structlog

from banditstream.engine import stored
from banditstream.engine.decisions import DECIDED, FLAGS, LOST, Decision, Decisions
from banditstream.engine.pipeline import Offsets
from banditstream.engine.stored import Bookmark
from banditstream.errors import ClusterError
from banditstream.formats.records import Records
from banditstream.kafka.ports import Commit, Interrupted
from banditstream.worker.following import Follower

_decode = msgspec.json.Decoder(Decision).decode


@dataclass
class Claim:
    """An owned partition's place in its topics."""

    impressions_next: int
    clicks_next: int
    marks: deque[tuple[int, int]]  # (seq, offset): decisions from that number on stand at or after the offset
    committed: Commit | None = None

    def offsets(self, head: int) -> Offsets:
        while len(self.marks) > 1 and self.marks[1][0] <= head:
            self.marks.popleft()
        return Offsets(self.impressions_next, self.clicks_next, self.marks[0][1])


@dataclass
class _Plan:
    """One partition's state, gathered before the engine is touched."""

    claim: Claim
    bookmark: Bookmark
    tail_known: bool = True
    abandoned: bool = False
    live_clicks: set[int] = field(default_factory=set)
    tables: list[Decisions] = field(default_factory=list)
    found: int = 0


class Restore:
    """Reading may be given up at any wait; the engine changes only in the last step."""

    def __init__(self, follower: Follower, committed: dict[int, Commit], accepted_ms: int | None) -> None:
        """`accepted_ms` is when an operator accepted loss, if one did."""
        self._follower, self._engine = follower, follower.engine
        self._committed, self._accepted_ms = committed, accepted_ms
        self._ranges: dict[str, dict[int, range]] = {}

    def run(self, partitions: Sequence[int], now_ms: int) -> dict[int, Claim]:
        """Raises `ClusterError` if state or unread records are gone, unless loss is accepted."""
        self._follower.sync()
        for role in ("impressions", "clicks", "decisions"):
            firsts, ends = (self._follower.offsets(role, partitions, end) for end in (False, True))
            self._ranges[role] = {each: range(firsts[each], ends[each] + 1) for each in partitions}
        cells = self._engine.sharing.cell_counts()
        plans = {partition: self._plan(partition, cells[partition]) for partition in partitions}
        self._read_decisions(plans)
        clicks = self._read_clicks(plans)
        for partition, plan in plans.items():
            self._adopt(partition, plan)
        for records in clicks:
            self._engine.join_clicks(records, now_ms, again=True)
        return {partition: plan.claim for partition, plan in plans.items()}

    def _lost(self, partition: int, what: str) -> None:
        # To a worker that was evicted during its restore, the next owner's progress looks like damage.
        committed = self._follower.link.committed("impressions", [partition], stable=True)
        if committed is None or committed.get(partition) != self._committed.get(partition):
            raise Interrupted(f"another worker has taken over partition {partition}")
        if self._accepted_ms is None:
            raise ClusterError(
                f"partition {partition}: {what}. To go on with what is left, start the workers once with "
                "--accept-loss (see docs/operations.md)"
            )
        self._engine.counts["losses_accepted"] += 1
        structlog.get_logger().error("going on after a loss", partition=partition, cause=what)

    def _plan(self, partition: int, cells: int) -> _Plan:
        kafka = self._engine.settings.kafka
        commit = self._committed.get(partition)
        bookmark = commit and stored.read_bookmark(commit.metadata)
        checkpoint = self._engine.sharing.checkpoints.get(partition)
        impressions, clicks, decisions = (ranges[partition] for ranges in self._ranges.values())
        start = 0 if kafka.start_at == "earliest" else -1
        claim = Claim(commit.offset if commit else impressions[start], clicks[start], deque(), commit)
        plan = _Plan(claim, bookmark or Bookmark(decisions_from=decisions[-1]))

        if checkpoint and not bookmark:
            self._lost(
                partition, f"group {kafka.group} has no worker's offset, but {kafka.topic('model')} has state"
            )
            plan.bookmark, plan.tail_known = checkpoint.bookmark, False
            claim.impressions_next = commit.offset if commit else checkpoint.impressions_next
        elif not bookmark and len(decisions) > 1:
            self._lost(
                partition, f"{kafka.topic('decisions')} has records, but group {kafka.group} has no state"
            )
        elif bookmark and not (
            checkpoint and (checkpoint.bookmark.serial, checkpoint.cells) == (bookmark.serial, cells)
        ):
            self._lost(
                partition, f"its state is missing from {kafka.topic('model')}, which was emptied or cut"
            )
            serial = max(bookmark.serial, checkpoint.bookmark.serial if checkpoint else 0)
            plan.bookmark = msgspec.structs.replace(bookmark, serial=serial, model_from=0)
            plan.abandoned = True
        elif checkpoint and (missing := self._engine.sharing.missing(checkpoint.retired)):
            self._lost(partition, f"{kafka.topic('model')} has lost {' and '.join(missing)}")
        if checkpoint:
            claim.clicks_next = checkpoint.clicks_next
            plan.live_clicks = set(stored.unpack_offsets(checkpoint.live_clicks, claim.clicks_next).tolist())
            if checkpoint.partitions != self._engine.partitions:
                self._lost(
                    partition,
                    f"the partition count went from {checkpoint.partitions} to {self._engine.partitions}, "
                    "so clicks of open windows now go elsewhere",
                )
                plan.abandoned = True

        if claim.impressions_next not in impressions:
            self._lost(partition, _gone(kafka.topic("impressions"), claim.impressions_next, impressions))
            claim.impressions_next = impressions[0]
        for needed in {min(plan.live_clicks, default=claim.clicks_next), claim.clicks_next}:
            if needed not in clicks:
                self._lost(partition, _gone(kafka.topic("clicks"), needed, clicks))
                plan.abandoned = True
        if claim.clicks_next not in clicks:
            claim.clicks_next = clicks[0]
        claim.marks.append((plan.bookmark.head, plan.bookmark.decisions_from))
        return plan

    def _read_decisions(self, plans: dict[int, _Plan]) -> None:
        ranges = self._ranges["decisions"]
        starts = {
            partition: min(max(plan.bookmark.decisions_from, ranges[partition][0]), ranges[partition][-1])
            for partition, plan in plans.items()
            if plan.bookmark.head < plan.bookmark.tail or not plan.tail_known
        }
        if not starts:
            return
        reader = self._follower.link.reader("decisions")
        reader.seek(starts)
        ends = {partition: ranges[partition][-1] for partition in starts}
        for records in self._follower.read_until(reader, ends):
            for partition in np.unique(records.partitions).tolist():
                plan = plans[partition]
                self._take_decisions(plan, records.take(np.flatnonzero(records.partitions == partition)))
                if plan.tail_known and plan.bookmark.head + plan.found == plan.bookmark.tail:
                    ends.pop(partition, None)  # a dead worker's open transaction may follow: do not wait
        reader.seek({})
        for partition in starts:
            plan = plans[partition]
            missing = plan.bookmark.tail - plan.bookmark.head - plan.found
            if missing > 0 or (missing < 0 and plan.tail_known):
                topic = self._engine.settings.kafka.topic("decisions")
                expected = plan.bookmark.tail - plan.bookmark.head
                self._lost(
                    partition, f"{topic} has {plan.found:,} of the {expected:,} decisions with open windows"
                )
                plan.abandoned = True

    def _take_decisions(self, plan: _Plan, records: Records) -> None:
        try:
            decisions = [_decode(value or b"") for value in records.values]
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ClusterError(f"{records.topic} has a record that no worker wrote ({error})") from None
        stored.check_format(max(decision.v for decision in decisions), records.topic)
        if decisions[0].seq > plan.bookmark.head:
            plan.claim.marks.append((decisions[0].seq, int(records.offsets[0])))
        if decisions := [decision for decision in decisions if decision.seq >= plan.bookmark.head]:
            plan.tables.append(self._engine.codec.table(decisions))
            plan.found += len(decisions)

    def _read_clicks(self, plans: dict[int, _Plan]) -> list[Records]:
        wanted = {
            each: plan.live_clicks for each, plan in plans.items() if plan.live_clicks and not plan.abandoned
        }
        reader = self._follower.link.reader("clicks")
        reader.seek({partition: min(offsets) for partition, offsets in wanted.items()})
        found = []
        for records in self._follower.read_until(
            reader, {each: max(live) + 1 for each, live in wanted.items()}
        ):
            places = zip(records.partitions.tolist(), records.offsets.tolist(), strict=True)
            found.append(records.take(np.flatnonzero([offset in wanted[each] for each, offset in places])))
        return found

    def _adopt(self, partition: int, plan: _Plan) -> None:
        bookmark = plan.bookmark
        if self._accepted_ms is not None and plan.tail_known and plan.tables:
            # Windows left open by a stopped group may have had their clicks sent to other partitions.
            plan.abandoned |= bool(plan.tables[-1].numbers[-1, DECIDED] < self._accepted_ms)
        if plan.abandoned:
            # Numbering goes on from the last decision, whichever of the earlier ones survive.
            tail = max(bookmark.tail, bookmark.head + plan.found)
            bookmark = msgspec.structs.replace(bookmark, head=tail - plan.found)
            plan.claim.marks = deque([(tail, self._ranges["decisions"][partition][-1])])
        self._engine.adopt(partition, bookmark)
        self._engine.joins[partition].abandoned = plan.abandoned
        plan.tables.reverse()
        while plan.tables:
            table = plan.tables.pop()
            table.numbers[:, FLAGS] |= LOST * plan.abandoned
            self._engine.reopen(partition, table)


def _gone(topic: str, offset: int, kept: range) -> str:
    return (
        f"{topic} was to be read from offset {offset}, but it now holds offsets {kept[0]} to {kept[-1]}: "
        "retention has removed records that were still needed, or the topic was created again"
    )
