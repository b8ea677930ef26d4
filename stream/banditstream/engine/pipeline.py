"""The engine: decode, decide, join, learn.

`decide` runs for every batch of impressions. A few times a second the driver takes the other steps, in
this order: `join_clicks`, `close`, `checkpoint`. Only those change what has been learned.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from banditstream.arrays import Ints
from banditstream.engine import decisions, stored
from banditstream.engine.decider import Decider
from banditstream.engine.decisions import FLAGS, SEQ, STALE, TS, Codec, Decisions
from banditstream.engine.index import Index
from banditstream.engine.join import Join, Waiting
from banditstream.engine.ledger import ARM, Ledger
from banditstream.engine.placement import Placement
from banditstream.engine.pool import Pool
from banditstream.engine.sharing import Share, Sharing
from banditstream.engine.stored import Bookmark, Checkpoint, Shape
from banditstream.features.encoders import checksum, encoders, model_spec
from banditstream.formats import text
from banditstream.formats.events import Click, Decoded, Impression
from banditstream.formats.records import Outgoing, Records, Rejected, dead_letters
from banditstream.model import Chooser, LinUCB
from banditstream.settings import Settings

MAX_HELD_CLICKS = 200_000
PIECE = 1000  # events handled at a time: few enough that their objects stay in the processor's cache
_SERVED_SCORES = 2_000_000  # arms × events


class Offsets(NamedTuple):
    """Where the driver stands in a partition's topics."""

    impressions_next: int
    clicks_next: int
    decisions_from: int


class Decided(NamedTuple):
    """Decisions whose windows are not open yet, with the partition and id of each."""

    table: Decisions
    partitions: Ints
    ids: list[str]


class Engine:
    """One worker's state. After any exception it must be thrown away."""

    def __init__(self, settings: Settings, partitions: int) -> None:
        context, arm = encoders(settings)
        spec = model_spec(settings)
        self.settings, self.partitions = settings, partitions
        self.shape = Shape(context.dim, arm.dim, checksum(context, arm))
        self.counts: Counter[str] = Counter()
        self.joins: dict[int, Join] = {}
        self.tails: Ints = np.zeros(partitions, np.int64)
        self.unchecked: dict[str, Ints] = {}  # by topic: placement is not checked below these offsets
        self.clock_ms = 0
        self.pool = Pool(arm)
        self.codec = Codec(self.pool.arms, context)
        self._learner = Chooser(spec, settings.buckets.shares)
        self.decider = Decider(settings, context, self.pool, self._learner)
        self.ledger = Ledger(spec, self.pool.arms, self._learner)
        self.sharing = Sharing(self.shape, partitions, self.ledger, self.pool)
        self._index = Index()
        self._placement = Placement(partitions)
        self._fresh: list[tuple[Decisions, Ints]] = []
        self._rejected: list[Rejected] = []
        self._loaded: object = None  # the lineup that the learner holds
        self._outdated = False
        self._version = 0
        self._written: dict[int, object] = {}
        self._arms_reported: dict[int, int] = {}
        self._arms_kept = 0

    # Ownership

    def adopt(self, partition: int, bookmark: Bookmark) -> None:
        """Own a partition, with no windows yet. The model topic must have been read up to `bookmark`."""
        checkpoint = self.sharing.checkpoints.get(partition)
        self.joins[partition] = Join(
            partition, bookmark.head, self.settings.join, self._index, self.pool.arms
        )
        self.tails[partition] = bookmark.head
        self.sharing.owned[partition] = Share(
            bookmark.serial, bookmark.model_from, checkpoint.learned if checkpoint else 0
        )
        self.ledger.forget_open(partition)
        self._loaded = None
        if partition == 0 and checkpoint:
            self._arms_reported = dict(checkpoint.arms_reported)

    def reopen(self, partition: int, table: Decisions) -> None:
        """Open an adopted partition's next windows, from decisions made earlier."""
        partitions = np.full(table.size, partition)
        table.numbers[:, SEQ] = self._index.claim(table.ids, partitions, self.tails)
        self.open(table, partitions)
        self._settle()

    def release(self, partition: int) -> None:
        self._settle()
        for table in self.joins.pop(partition).windows.chunks:
            self._index.release(table.ids, partition)
        del self.sharing.owned[partition]
        self._written.pop(partition, None)

    # For each batch

    def decide(self, records: Records, now_ms: int, sync_arms: Callable[[], None]) -> list[Outgoing]:
        """Decide impressions and open their windows. `sync_arms` reads the arms topic to its end."""
        decided = self.choose(records, now_ms, sync_arms)
        if decided is None:
            return self.dead_letters()
        self.open(decided.table, decided.partitions)
        values = self.codec.decisions(decided.table)
        return [Outgoing("decisions", decided.ids, values, decided.partitions.tolist()), *self.dead_letters()]

    def choose(self, records: Records, now_ms: int, sync_arms: Callable[[], None]) -> Decided | None:
        """The first half of `decide`. The caller must `open` a window for each decision."""
        batch = Decoded(Impression, records, now_ms)
        self._check_placement("impressions", batch)
        self.advance(min(int(batch.ts.max(initial=0)), now_ms))

        def sync() -> None:
            sync_arms()
            self.pool.expire(self.clock_ms)

        visits = self.decider.prepare(batch, sync, self.counts)
        self._rejected += batch.rejected
        names = batch.ids()
        ids = text.json_column(names)
        seqs = self._index.claim(ids, batch.partitions, self.tails)
        if repeats := int(np.count_nonzero(seqs < 0)):
            kept = batch.keep(np.flatnonzero(seqs >= 0))
            visits.narrow(kept)
            names, ids, seqs = batch.ids(), ids.take(kept), seqs[kept]
        self.counts.update(
            impressions=len(records.values), impressions_repeated=repeats, decisions=len(names)
        )
        if not names:
            return None
        if self._loaded is not self.pool.lineup:
            self.solve()
        table = self.decider.decide(visits, ids, seqs, self._version, now_ms)
        self.counts["decisions_stale"] += int(np.count_nonzero(table.numbers[:, FLAGS] & STALE))
        return Decided(table, batch.partitions, names)

    def solve(self) -> None:
        """Let decisions use what has been learned. `choose` does this by itself only for a changed pool."""
        if self._outdated or self._loaded is not self.pool.lineup:
            self._settle()
            self._learner.load(self.ledger.totals(self.pool.lineup))
            self._loaded, self._outdated, self._version = self.pool.lineup, False, self.sharing.learned

    def open(self, table: Decisions, partitions: Ints) -> None:
        self._fresh.append((table, partitions))

    def advance(self, clock_ms: int) -> None:
        """Move event time on, which may expire arms."""
        self.clock_ms = max(self.clock_ms, clock_ms)
        self.pool.expire(self.clock_ms)

    def dead_letters(self) -> list[Outgoing]:
        rejected, self._rejected = self._rejected, []
        self.counts["dead_letters"] += len(rejected)
        return [dead_letters(rejected)] if rejected else []

    # A few times a second

    def join_clicks(self, records: Records, now_ms: int, again: bool = False) -> None:
        """Credit these clicks and the held ones. Call it even with no records.

        `again` marks clicks that were checked and counted before a restore.
        """
        self._settle()
        batch = Decoded(Click, records, now_ms)
        counts: Counter[str] = Counter() if again else self.counts
        if not again:
            self._check_placement("clicks", batch)
        self._rejected += batch.rejected
        counts["clicks"] += len(records.values)
        values = [records.values[row] for row in batch.rows.tolist()]
        columns = (
            batch.ids(),
            batch.ts.tolist(),
            [now_ms] * len(values),
            records.offsets[batch.rows].tolist(),
        )
        arrived = list(map(Waiting, *columns, batch.events, values))
        by_partition = dict(_groups(batch.partitions))
        for partition, join in self.joins.items():
            clicks = []
            if partition in by_partition:
                clicks = [arrived[row] for row in by_partition[partition].tolist()]
                join.clicks.saw(int(batch.ts[by_partition[partition]].max()), now_ms)
            self._rejected += join.match(clicks, records.topic, counts)

    def close(self, limit: int) -> Iterable[Outgoing]:
        """Close up to `limit` windows that are due, and learn from them.

        The outcomes are written as they are taken, which must be before the engine reads anything more.
        """
        self._settle()
        full, crowded = self.full, self.crowded
        tables: list[Decisions] = []
        owners: list[int] = []
        for partition, join in self.joins.items():
            if join.held:
                join.drop_orphans(crowded, self.counts)
            closed = join.close(full, limit)
            limit -= sum(table.size for table in closed)
            tables += closed
            owners += [partition] * len(closed)
        self._outdated = True
        if not tables:
            return []
        table = decisions.concat(tables)
        partitions = np.repeat(owners, [each.size for each in tables])
        for partition, count in enumerate(np.bincount(self.ledger.close(table, partitions)).tolist()):
            if count:
                self.sharing.owned[partition].learned += count
        self._index.release(table.ids, partitions)
        self.counts["outcomes"] += table.size
        return self._outcomes(table, partitions)

    def _outcomes(self, table: Decisions, partitions: Ints) -> Iterator[Outgoing]:
        for first in range(0, table.size, PIECE):
            piece = table.between(first, min(first + PIECE, table.size))
            where = partitions[first : first + PIECE].tolist()
            yield Outgoing("outcomes", text.strings(piece.ids), self.codec.outcomes(piece), where)

    def checkpoint(self, offsets: Mapping[int, Offsets], now_ms: int) -> tuple[list[Outgoing], list[int]]:
        """The model records and dead letters to commit, and the partitions whose bookmarks have moved."""
        self.advance(self.sharing.heard_ms)
        self.ledger.advance(self.clock_ms)
        self._report_bad_arms()
        changes = self.sharing.changes(now_ms)
        cells = self.sharing.cell_counts()
        entries, moved = [], []
        for partition, join in self.joins.items():
            at, share = offsets[partition], self.sharing.owned[partition]
            state = (at[:2], join.windows.head, len(join.held), self.pool.changes, share.retired)
            if partition not in changes and self._written.get(partition) == state:
                continue
            self._written[partition] = state
            share.serial += 1
            checkpoint = Checkpoint(
                bookmark=self.bookmark(partition, at.decisions_from),
                partitions=self.partitions,
                impressions_next=at.impressions_next,
                clicks_next=at.clicks_next,
                live_clicks=stored.pack_offsets(join.live_clicks(), at.clicks_next),
                cells=int(cells[partition]),
                learned=share.learned,
                pool_progress=self.pool.progress,
                arms_reported=self._arms_reported if partition == 0 else {},
                retired=share.retired,
            )
            entries += [*changes.get(partition, ()), self.sharing.checkpoint_entry(partition, checkpoint)]
            moved.append(partition)
        self._forget_unused_arms()
        keys, values = zip(*entries, strict=True) if entries else ((), ())
        return [Outgoing("model", keys, values, [0] * len(keys)), *self.dead_letters()], moved

    # State, for the driver

    def bookmark(self, partition: int, decisions_from: int) -> Bookmark:
        share, head = self.sharing.owned[partition], self.joins[partition].windows.head
        return Bookmark(share.serial, share.model_from, head, int(self.tails[partition]), decisions_from)

    @property
    def served_limit(self) -> int:
        """The most impressions to decide together under a served policy, which holds all their scores."""
        return max(1, _SERVED_SCORES // (len(self.pool.lineup.ids) + 1))

    @property
    def open_windows(self) -> int:
        return sum(int(self.tails[partition]) - join.windows.head for partition, join in self.joins.items())

    @property
    def window_bytes(self) -> int:
        settled = sum(join.windows.nbytes for join in self.joins.values())
        return settled + sum(table.nbytes for table, _ in self._fresh) + self._index.nbytes

    @property
    def full(self) -> bool:
        """Whether the driver must stop reading impressions until windows have closed."""
        return self.window_bytes >= self.settings.join.max_memory_mb * 1e6 and self.open_windows > 0

    @property
    def held_clicks(self) -> int:
        return sum(len(join.held) for join in self.joins.values())

    @property
    def crowded(self) -> bool:
        """Whether so many clicks are ahead of their impressions that the driver should read no more."""
        return self.held_clicks >= MAX_HELD_CLICKS

    def model(self) -> LinUCB:
        """The group's model as this engine knows it."""
        self._settle()
        totals, now_s = self.ledger.totals(self.pool.lineup), self.ledger.clock_ms / 1000 or None
        model = LinUCB.from_totals(self.ledger.spec, totals, now_s=now_s)
        model.encoding = self.shape.features
        return model

    def _settle(self) -> None:
        """Sort new windows into their partitions. Left until needed, so that small batches stay cheap."""
        if not self._fresh:
            return
        tables, owners = zip(*self._fresh, strict=True)
        table, partitions = decisions.concat(tables), np.concatenate(owners)
        self._fresh = []
        self.ledger.open(table, partitions)
        for partition, rows in _groups(partitions):
            own = table if len(rows) == table.size else table.take(rows)
            newest = own.numbers[own.numbers[:, TS].argmax()]
            self.joins[partition].impressions.saw(int(newest[TS]), int(newest[decisions.DECIDED]))
            self.joins[partition].windows.append(own)

    def _check_placement(self, topic: str, batch: Decoded[Any]) -> None:
        sample = np.arange(0, len(batch.events), len(batch.events) // self._placement.sample_size(topic) + 1)
        rows = batch.rows[sample]
        partitions = batch.records.partitions[rows]
        if topic in self.unchecked:
            checked = batch.records.offsets[rows] >= self.unchecked[topic][partitions]
            sample, partitions = sample[checked], partitions[checked]
        ids = [str(batch.events[at].id) for at in sample.tolist()]
        self._placement.add(topic, zip(ids, partitions.tolist(), strict=True))

    def _report_bad_arms(self) -> None:
        """Every worker reads the arms topic, so only the owner of partition 0 writes its dead letters."""
        if 0 not in self.joins and 0 in self.sharing.checkpoints:
            self._arms_reported = dict(self.sharing.checkpoints[0].arms_reported)
        reported = self._arms_reported
        self.pool.rejected = [
            bad for bad in self.pool.rejected if bad.offset >= reported.get(bad.partition, 0)
        ]
        if 0 in self.joins:
            self._rejected += self.pool.rejected
            reported.update((bad.partition, bad.offset + 1) for bad in self.pool.rejected)
            self.pool.rejected = []

    def _forget_unused_arms(self) -> None:
        arms = self.pool.arms
        if len(arms.numbers) > 2 * self._arms_kept + 64:
            in_windows = [table.arms for join in self.joins.values() for table in join.windows.chunks]
            arms.keep_only([self.pool.lineup.numbers, self.ledger.labels[:, ARM], *in_windows])
            self._arms_kept = len(arms.numbers)


def _groups(partitions: Ints) -> Iterator[tuple[int, Ints]]:
    """Each partition that occurs, with its rows in order."""
    counts = np.bincount(partitions)
    order = np.argsort(partitions.astype(np.uint16), kind="stable")
    ends: Sequence[int] = counts.cumsum().tolist()
    for partition in np.flatnonzero(counts).tolist():
        yield partition, order[ends[partition] - counts[partition] : ends[partition]]
