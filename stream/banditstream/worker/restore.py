"""Rebuilds the state of newly assigned shards from Kafka, and checks that nothing is missing."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
from msgspec.structs import replace

from banditstream.arrays import Ints, groups
from banditstream.engine.decisions import SEQ, Decisions
from banditstream.engine.pipeline import Engine
from banditstream.errors import ClusterError
from banditstream.following.replica import Lost
from banditstream.formats import decisions, relay, version1
from banditstream.formats.ledger import SEAL, Seal, decode_seal
from banditstream.formats.records import Records, check_version, decode_own
from banditstream.formats.relay import Bookmark, Checkpoint, ClickParcel, InputMark, read_mark
from banditstream.kafka.ports import Interrupted
from banditstream.kafka.waiting import Waiter, gone
from banditstream.settings.sections import Role
from banditstream.worker.agreement import old_checkpoints
from banditstream.worker.holdings import INPUTS, Claim

_decode = msgspec.json.Decoder(decisions.Decision).decode
_NEVER = 2**62


@dataclass
class _Plan:
    """One shard's state, gathered before the engine is touched."""

    bookmark: Bookmark | None
    checkpoint: Checkpoint | None = None
    new: bool = False  # it has never run
    old: bool = False  # version 1 ran it last
    damaged: bool = False
    tail_known: bool = True
    clicks: dict[int, ClickParcel] = field(default_factory=dict)
    tables: list[Decisions] = field(default_factory=list)
    ledger: dict[bytes, bytes] = field(default_factory=dict)
    seal: Seal | None = None

    @property
    def sealed(self) -> int:
        """The serial of the seal that its checkpoint names."""
        return self.checkpoint.ledger if self.checkpoint else 0


class Restore:
    """Reading may be given up at any wait; the engine changes only in the last step."""

    def __init__(
        self, engine: Engine, waiter: Waiter, counts: dict[Role, int], shards: Sequence[int], lost: Lost
    ) -> None:
        """Waits for the group's offsets of these shards and their inputs to be final."""
        self._engine, self._waiter, self._report, self._kafka = engine, waiter, lost, engine.settings.kafka
        if engine.settings.rewards.events and counts["ledger"] < engine.layout.shards:
            raise ClusterError(
                f"{self._kafka.topic('ledger')} has {counts['ledger']} partitions, and the deployment has "
                f"{engine.layout.shards} shards: give it at least as many"
            )
        self._partitions: dict[Role, dict[int, range]] = {
            role: {shard: range(shard, counts[role], engine.layout.shards) for shard in shards}
            for role in INPUTS
        }
        self.committed = {"relay": waiter.final_offsets("relay", shards)}
        self.committed |= {role: waiter.final_offsets(role, self._of(role, shards)) for role in INPUTS}
        self._ranges: dict[Role, dict[int, range]] = {}

    def is_untouched(self, shard: int, claim: Claim) -> bool:
        """Whether it is among the shards given, nobody else has committed it, and no input has grown."""
        ours = claim.committed is not None and self.committed["relay"].get(shard) == claim.committed
        return ours and all(len(claim.starts[role]) == len(self._partitions[role][shard]) for role in INPUTS)

    def run(self, shards: Sequence[int], now_ms: int, accepted_ms: int | None) -> dict[int, Claim]:
        """`accepted_ms` is when an operator accepted loss, if one did."""
        self._ranges = {role: self._waiter.ranges(role, self._of(role, shards)) for role in INPUTS}
        self._ranges |= {role: self._waiter.ranges(role, shards) for role in ("relay", "decisions")}
        commits = self.committed["relay"]
        plans = {s: _Plan(read_mark(commits[s].metadata, Bookmark) if s in commits else None) for s in shards}
        self._read_relay(plans)
        unknown = any(not (plan.bookmark or plan.checkpoint) for plan in plans.values())
        old = old_checkpoints(self._waiter) if unknown else {}
        claims = {shard: self._claim(shard, plan, old.get(shard)) for shard, plan in plans.items()}
        self._read_decisions(plans, claims)
        self._read_ledger(
            {s: plan for s, plan in plans.items() if plan.sealed or self._engine.settings.rewards.events}
        )
        for shard, plan in plans.items():
            self._adopt(shard, plan, claims[shard], now_ms, accepted_ms)
        return claims

    def _of(self, role: Role, shards: Sequence[int]) -> list[int]:
        return [partition for shard in shards for partition in self._partitions[role][shard]]

    def _lost(self, shard: int, plan: _Plan, what: str) -> None:
        # To a worker that was evicted during its restore, the next owner's progress looks like damage.
        committed = self._waiter.link.committed("relay", [shard], stable=True)
        if committed is None or committed.get(shard) != self.committed["relay"].get(shard):
            raise Interrupted(f"another worker has taken over shard {shard}")
        self._report(f"shard {shard}: {what}")
        plan.damaged = True

    def _read_relay(self, plans: dict[int, _Plan]) -> None:
        """Find each bookmark's checkpoint or, without a bookmark, the last. Keep the clicks on the way."""
        ranges = self._ranges["relay"]
        starts = {
            s: _within(plan.bookmark.relay_from if plan.bookmark else 0, ranges[s])
            for s, plan in plans.items()
        }
        ends = {shard: ranges[shard][-1] for shard in plans}
        for records in self._waiter.scan("relay", starts, ends):
            places = zip(
                records.partitions.tolist(), records.offsets.tolist(), relay.decode(records), strict=True
            )
            for shard, offset, message in places:
                plan = plans[shard]
                if isinstance(message, ClickParcel) and plan.bookmark:
                    plan.clicks[offset] = message
                elif isinstance(message, Checkpoint) and not plan.bookmark:
                    plan.checkpoint = message
                elif (
                    isinstance(message, Checkpoint)
                    and plan.bookmark
                    and message.bookmark.serial == plan.bookmark.serial
                ):
                    plan.checkpoint = message
                    ends.pop(shard, None)  # a dead worker's open transaction may follow: do not wait

    def _claim(self, shard: int, plan: _Plan, old: version1.Checkpoint | None) -> Claim:
        kafka, kept, written = self._kafka, self._ranges["relay"][shard], self._ranges["decisions"][shard]
        bookmark = Bookmark(
            relay.VERSION, *self._engine.layout, relay_from=kept[0], decisions_from=written[-1]
        )
        offsetless = f"group {kafka.group} has no worker's offset, but its topics have state"
        if plan.bookmark:
            bookmark = plan.bookmark
            if not plan.checkpoint or bookmark.relay_from not in kept:
                self._lost(shard, plan, gone(kafka.topic("relay"), bookmark.relay_from, kept))
        elif plan.checkpoint:
            self._lost(shard, plan, offsetless)
            bookmark, plan.tail_known = plan.checkpoint.bookmark, False
        elif old:
            commit = self.committed["impressions"].get(shard)
            if not (marked := commit and read_mark(commit.metadata, version1.Bookmark, version=1)):
                self._lost(shard, plan, offsetless)
            place, plan.old, plan.tail_known = marked or old.bookmark, True, bool(marked)
            bookmark = replace(
                bookmark, head=place.head, tail=place.tail, decisions_from=place.decisions_from
            )
        elif len(written) > 1:
            self._lost(
                shard, plan, f"{kafka.topic('decisions')} has records, but group {kafka.group} has no state"
            )
        else:
            plan.new = True
        noted = plan.checkpoint.inputs if plan.checkpoint else {}
        if old and plan.old:
            noted = {
                kafka.topic("impressions"): {shard: old.impressions_next},
                kafka.topic("clicks"): {shard: old.clicks_next},
            }
        label = self._engine.settings.label
        starts = {role: self._starts(shard, plan, role, noted.get(label(role), {})) for role in INPUTS}
        starts["relay"] = {
            shard: _within(plan.checkpoint.relay_next if plan.checkpoint else bookmark.relay_from, kept)
        }
        commit = self.committed["relay"].get(shard)
        claim = Claim(bookmark, deque([(bookmark.head, bookmark.decisions_from)]), starts)
        claim.decided_to = commit.offset if commit and commit.offset in kept else 0
        if old and plan.old:
            claim.owed = self._old_clicks(shard, plan, relay.unpack_offsets(old.live_clicks, old.clicks_next))
        return claim

    def _starts(self, shard: int, plan: _Plan, role: Role, noted: dict[int, int]) -> dict[int, int]:
        """Where to go on in a shard's partitions of an input. One that was added is read from its start."""
        starts = {}
        for partition in self._partitions[role][shard]:
            kept, commit = self._ranges[role][partition], self.committed[role].get(partition)
            if (
                plan.bookmark
                and partition in noted
                and not (commit and read_mark(commit.metadata, InputMark))
            ):
                where = f"partition {partition} of {self._kafka.topic(role)}"
                self._lost(shard, plan, f"group {self._kafka.group} has no worker's offset in {where}")
            first = kept[-1 if plan.new and self._kafka.start_at == "latest" else 0]
            start = commit.offset if commit else noted.get(partition, first)
            if start not in kept:
                self._lost(shard, plan, gone(self._kafka.topic(role), start, kept))
            starts[partition] = start if start in kept else kept[0]
        return starts

    def _old_clicks(self, shard: int, plan: _Plan, offsets: Ints) -> list[Records]:
        if not len(offsets):
            return []
        if offsets[0] not in (kept := self._ranges["clicks"][shard]):
            self._lost(shard, plan, gone(self._kafka.topic("clicks"), int(offsets[0]), kept))
            return []
        batches = self._waiter.scan("clicks", {shard: int(offsets[0])}, {shard: int(offsets[-1]) + 1})
        return [records.take(np.flatnonzero(np.isin(records.offsets, offsets))) for records in batches]

    def _read_decisions(self, plans: dict[int, _Plan], claims: dict[int, Claim]) -> None:
        ranges, runs = self._ranges["decisions"], {s: _open_runs(plans[s], claims[s].bookmark) for s in plans}
        wanted = [shard for shard in plans if _count(runs[shard])]
        starts = {shard: _within(claims[shard].bookmark.decisions_from, ranges[shard]) for shard in wanted}
        ends = {shard: ranges[shard][-1] for shard in wanted}
        for records in self._waiter.scan("decisions", starts, ends):
            for shard, rows in groups(records.partitions):
                found = decode_own(records.take(rows), _decode)
                check_version(max(decision.v for decision in found), decisions.VERSION, records.topic)
                seqs = np.array([decision.seq for decision in found])
                if seqs[0] > claims[shard].marks[-1][0]:
                    claims[shard].marks.append((int(seqs[0]), int(records.offsets[rows[0]])))
                if still_open := [
                    found[at] for at in np.flatnonzero(relay.in_runs(runs[shard], seqs)).tolist()
                ]:
                    plans[shard].tables.append(self._engine.deciders.table(still_open))
                if seqs[-1] + 1 >= runs[shard][-1]:
                    ends.pop(shard, None)
        for shard in wanted:
            plan, expected = plans[shard], _count(runs[shard])
            if plan.tail_known and (count := sum(table.size for table in plan.tables)) != expected:
                topic = self._kafka.topic("decisions")
                self._lost(
                    shard, plan, f"{topic} has {count:,} of the {expected:,} decisions with open windows"
                )

    def _read_ledger(self, plans: dict[int, _Plan]) -> None:
        """The topic is compacted, so this costs about as much as there are live records."""
        if not plans:
            return
        ranges = self._waiter.ranges("ledger", list(plans))
        ends = {shard: kept[-1] for shard, kept in ranges.items()}
        for records in self._waiter.scan("ledger", {shard: kept[0] for shard, kept in ranges.items()}, ends):
            for row, (shard, value) in enumerate(
                zip(records.partitions.tolist(), records.values, strict=True)
            ):
                plan, key = plans[shard], records.key(row) or b""
                if key == SEAL:
                    (plan.seal,) = decode_own(records.take(np.array([row])), decode_seal)
                    if plan.seal.serial == plan.sealed:
                        ends.pop(shard, None)  # a dead worker's open transaction may follow: do not wait
                elif value is None:
                    plan.ledger.pop(key, None)
                else:
                    plan.ledger[key] = value
        for shard, plan in plans.items():
            found = (plan.seal.serial, plan.seal.records) if plan.seal else (0, 0)
            if plan.sealed and found != (plan.sealed, len(plan.ledger)):
                self._lost(shard, plan, f"{self._kafka.topic('ledger')} has lost records of clicked slots")

    def _adopt(self, shard: int, plan: _Plan, claim: Claim, now_ms: int, accepted_ms: int | None) -> None:
        engine, checkpoint = self._engine, plan.checkpoint
        engine.adopt(shard, max([claim.bookmark.tail, *(t.numbers.item(-1, SEQ) + 1 for t in plan.tables)]))
        if accepted_ms is not None:  # a gap in any partition of the clicks may concern this shard
            engine.abandon(shard, _NEVER if plan.damaged else accepted_ms, incomplete=plan.damaged)
        if plan.damaged:
            claim.marks = deque([(engine.joiner.tails.item(shard), self._ranges["decisions"][shard][-1])])
        while plan.tables:
            reported_to = checkpoint.bookmark.tail if checkpoint and not plan.damaged else 0
            engine.joiner.reopen(shard, plan.tables.pop(0), reported_to)
        if plan.seal or plan.sealed or plan.ledger:
            join = engine.joiner.joins[shard]
            join.attribution.restore(
                plan.ledger, plan.seal, join.windows.runs(), engine.joiner.tails.item(shard)
            )
        if checkpoint:
            engine.deciders.advance(checkpoint.clock_ms)
            engine.skew.ms, join = checkpoint.skew_ms, engine.joiner.joins[shard]
            join.outages, join.taught_ms = checkpoint.outages, checkpoint.taught_ms
            live = relay.unpack_offsets(checkpoint.live_clicks, checkpoint.relay_next).tolist()
            live = [offset for offset in live if offset in plan.clicks]
            engine.rejoin(shard, [plan.clicks[each] for each in live], np.array(live, np.int64), now_ms)


def _open_runs(plan: _Plan, bookmark: Bookmark) -> Ints:
    """The windows that were open at the checkpoint, and all that have opened since."""
    tail = bookmark.tail if plan.tail_known else _NEVER
    if plan.checkpoint is None:
        return np.array([bookmark.head, tail])
    return np.append(relay.unpack_runs(plan.checkpoint.open_runs), [plan.checkpoint.bookmark.tail, tail])


def _count(runs: Ints) -> int:
    return int((runs[1::2] - runs[::2]).sum())


def _within(offset: int, kept: range) -> int:
    return offset if offset in kept else kept[0]
