"""Where a worker's shards stand in their topics, and what of that it has yet to commit."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from banditstream.arrays import Ints
from banditstream.engine.pipeline import Engine
from banditstream.formats import relay
from banditstream.formats.records import Outgoing, Records
from banditstream.formats.relay import Bookmark, Checkpoint, InputMark
from banditstream.kafka.ports import Commit, Link
from banditstream.settings.sections import Role

INPUTS: tuple[Role, Role] = ("impressions", "clicks")
_IDLE_MS = 3_600_000  # after which a checkpoint is written again, long before retention could take it


@dataclass
class Claim:
    """An owned shard."""

    bookmark: Bookmark  # as of its latest checkpoint
    marks: deque[tuple[int, int]]  # (seq, offset): decisions from that number on stand at or after the offset
    starts: dict[Role, dict[int, int]]  # where its readers begin: in its inputs, and in the relay
    decided_to: int = 0  # impressions before this offset of the relay have been decided
    owed: list[Records] = field(default_factory=list)  # clicks that version 1 had read, for the relay
    committed: Commit | None = None
    written: object = None
    written_ms: int = 0


class Holdings:
    """Good for one assignment. Shard s reads the input partitions whose numbers leave the remainder s."""

    def __init__(self, engine: Engine, link: Link, claims: dict[int, Claim], counts: dict[Role, int]) -> None:
        self.engine, self.claims, self.outcome_partitions = engine, claims, counts["outcomes"]
        self.readers = {role: link.reader(role) for role in (*INPUTS, "relay")}
        self.partitions: dict[Role, Ints] = {}
        for role, reader in self.readers.items():
            starts = {each: start for claim in claims.values() for each, start in claim.starts[role].items()}
            reader.seek(starts)
            self.partitions[role] = np.array(sorted(starts), np.int64)
        self.committed = {role: np.full(counts[role], -1) for role in self.readers}
        self.clocks = {role: np.zeros(counts[role], np.int64) for role in INPUTS}
        self._tails = np.full(engine.layout.shards, -1)
        self._due: set[int] = set()  # shards whose bookmarks have changed in other ways

    def end(self) -> None:
        """Note where the readers stand, for the next assignment."""
        for claim in self.claims.values():
            for role, starts in claim.starts.items():
                starts.update((each, self.readers[role].positions.item(each)) for each in starts)

    def checkpoints(self, now_ms: int) -> list[Outgoing]:
        """Call it after the engine's tick."""
        engine, joiner = self.engine, self.engine.joiner
        for role in INPUTS:
            self.clocks[role][self.partitions[role]] = engine.recent[role].medians(self.partitions[role])[0]
        asks = joiner.crowded, joiner.needs_ms(now_ms)
        positions = {role: reader.positions.tolist() for role, reader in self.readers.items()}
        shards, values, labels = [], [], {role: engine.settings.label(role) for role in INPUTS}
        for shard, claim in self.claims.items():
            join, tail = joiner.joins[shard], joiner.tails.item(shard)
            inputs = {
                labels[role]: {each: positions[role][each] for each in claim.starts[role]} for role in INPUTS
            }
            state = join.changes, join.attribution.serial, inputs, asks, engine.layout
            if state == claim.written and now_ms < claim.written_ms + _IDLE_MS:
                continue
            claim.written, claim.written_ms = state, now_ms
            head, live, relay_next = join.windows.head, join.live_clicks(), positions["relay"][shard]
            head = tail if head is None else head
            while len(claim.marks) > 1 and claim.marks[1][0] <= head:
                claim.marks.popleft()
            where = int(live.min(initial=relay_next)), head, tail, claim.marks[0][1]
            claim.bookmark = Bookmark(relay.VERSION, *engine.layout, claim.bookmark.serial + 1, *where, *asks)
            packed = relay.pack_offsets(live, relay_next), relay.pack_runs(join.windows.runs())
            checkpoint = Checkpoint(
                claim.bookmark,
                relay_next,
                *packed,
                inputs,
                engine.deciders.clock_ms,
                engine.skew.ms,
                join.outages,
                join.taught_ms,
                join.attribution.serial,
            )
            shards.append(shard)
            values.append(relay.encode(checkpoint))
        self._due.update(shards)
        return [Outgoing("relay", [None] * len(shards), values, shards)] if shards else []

    @property
    def moved(self) -> bool:
        return any(len(self._moved(role)) for role in self.readers)

    def commits(self) -> Iterator[Commit]:
        """All that has changed, and at least one, since only offsets fence a transaction."""
        inputs = [(role, each) for role in INPUTS for each in self._moved(role).tolist()]
        for role, partition in inputs:
            offset = self.committed[role][partition] = self.readers[role].positions.item(partition)
            mark = InputMark(relay.VERSION, self.clocks[role].item(partition))
            yield Commit(role, partition, offset, relay.write_mark(mark))
        owned, tails = self.partitions["relay"], self.engine.joiner.tails
        due, self._due = (
            self._due.union(
                self._moved("relay").tolist(), owned[tails[owned] != self._tails[owned]].tolist()
            ),
            set(),
        )
        for shard in sorted(due) if due or inputs else owned[:1].tolist():
            claim, position = self.claims[shard], self.readers["relay"].positions.item(shard)
            self.committed["relay"][shard], self._tails[shard] = position, tails[shard]
            bookmark = relay.write_mark(replace(claim.bookmark, tail=tails.item(shard)))
            claim.committed = Commit("relay", shard, max(position, claim.decided_to), bookmark)
            yield claim.committed

    def _moved(self, role: Role) -> Ints:
        owned = self.partitions[role]
        moved: Ints = owned[self.readers[role].positions[owned] != self.committed[role][owned]]
        return moved
