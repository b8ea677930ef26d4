"""Routes, decides and joins, for the shards that one worker owns. The order of its steps is here alone.

A driver takes each batch through these calls, and a few times a second calls `tick`:

    impressions   `read_impressions`, `route_impressions`, `visits`, `decide`
    clicks        `read_clicks`, `route_clicks`
    the relay     `hear`, `unpack`, `visits`, `decide`
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain

import numpy as np

from banditstream.arrays import Ints, Mask
from banditstream.engine.deciders import Deciders
from banditstream.engine.deciding.decider import Decider
from banditstream.engine.deciding.logged import as_chosen, marked
from banditstream.engine.deciding.visits import Visits
from banditstream.engine.decisions import DECIDED, FLAGS, SEQ, STALE, Decisions, concat
from banditstream.engine.joining import rewarding, teaching
from banditstream.engine.joining.attribution import Attribution
from banditstream.engine.joining.examples import Examiner
from banditstream.engine.joining.join import Waiting
from banditstream.engine.joining.joiner import Closed, Joiner
from banditstream.engine.joining.outages import Span
from banditstream.engine.routing.arrivals import Arrivals
from banditstream.engine.routing.clocks import Horizon, Recent, Skew
from banditstream.engine.routing.layout import Layout
from banditstream.errors import InputError
from banditstream.features.choice import Fields
from banditstream.features.columns import columns_of
from banditstream.formats import lessons, text
from banditstream.formats.events import Click, Impression
from banditstream.formats.lessons import Addressed, Forget, Progress, Recount
from banditstream.formats.records import LARGE_BYTES, Outgoing, Records, Rejected, dead_letters
from banditstream.formats.relay import ClickParcel, ImpressionParcel, Note, Parcel
from banditstream.formats.worths import click_kind
from banditstream.settings import Settings

PIECE = 1000  # events handled at a time: few enough that their objects stay in the processor's cache
_ARMLESS = "the decision has several slots, so the click must name its arm"


class Engine:
    """After any exception it must be thrown away, though not its deciders."""

    def __init__(
        self, settings: Settings, deciders: Deciders, layout: Layout, record_bytes: int = LARGE_BYTES
    ) -> None:
        self.settings, self.deciders, self.layout = settings, deciders, layout
        self.joiner = Joiner(settings.join, layout.shards, deciders.names)
        self.counts: Counter[str] = Counter()
        self.recent = {"impressions": Recent(), "clicks": Recent()}
        self.skew = Skew()
        self.afresh = False  # whether to choose again for the decisions that a `Client` has logged
        self._record_bytes = record_bytes
        self._examiner = cache(_examiner_of)
        self._columns = cache(lambda decider: columns_of(decider.encoder, decider.pool.encoder))
        self._owned = np.zeros(layout.shards, np.bool_)
        self._clicks: list[Waiting] = []  # from the relay, until the next tick
        self._click_shards: list[int] = []
        self._rejected: list[Rejected] = []
        self._abandoned: dict[int, int] = {}
        self._recount = False
        self._repeats: list[Outgoing] = []
        self._anticipated: list[tuple[int, Click, int]] = []  # the same, with their shards and times
        self._mistaught: set[Span] = set()
        self._reported: Progress | None = None

    # Ownership

    def adopt(self, shard: int, tail: int = 0) -> None:
        """Own a shard, with no windows yet. `tail` is the number of its next decision."""
        self.joiner.adopt(shard, tail, Attribution(shard, self.layout.shards, self.settings))
        self._owned[shard] = True

    def rejoin(self, shard: int, parcels: Sequence[Parcel], offsets: Ints, now_ms: int) -> None:
        """Credit or hold an adopted shard's clicks again. They were checked and counted before."""
        clicks, _ = self._waiting(parcels, np.full(len(parcels), shard), offsets, now_ms)
        self._refuse(self.joiner.joins[shard].match(clicks, Counter()))

    def abandon(self, shard: int, before_ms: int, incomplete: bool) -> None:
        """At the next tick, close as lost the windows decided before then. If `incomplete`, some are gone."""
        self._abandoned[shard] = before_ms
        self._recount |= incomplete

    def note_outage(self, shards: Iterable[int], span: Span) -> None:
        """Rewards could not be stored then. What the windows of that time have taught is taken back."""
        self._mistaught.update(filter(None, (self.joiner.note_outage(shard, span) for shard in shards)))

    def release(self, shard: int) -> None:
        """Call it only after a commit, when all that is left of the shard here can be read again."""
        self.joiner.release(shard)
        self._owned[shard] = False
        self._abandoned.pop(shard, None)
        kept = [at for at, home in enumerate(self._click_shards) if home != shard]
        self._clicks, self._click_shards = (
            [self._clicks[at] for at in kept],
            [self._click_shards[at] for at in kept],
        )

    # For each batch

    def read_impressions(self, records: Records, now_ms: int, after_ms: Ints) -> Arrivals[Impression]:
        """`after_ms` has a time for each partition, after which its unread records are known to have come."""
        arrivals = Arrivals(self.deciders.kind, records, now_ms)
        arrivals.reject_oversize(self._record_bytes)
        partitions = arrivals.partitions
        arrivals.arrived_ms[arrivals.rows] = self.skew.arrivals(arrivals.ts, after_ms[partitions], now_ms)
        self.recent["impressions"].saw(partitions, arrivals.ts, now_ms)
        self.counts["impressions"] += len(records.values)
        return arrivals

    def read_clicks(self, records: Records, now_ms: int) -> Arrivals[Click]:
        arrivals = Arrivals(click_kind(self.settings.rewards), records, now_ms)
        arrivals.reject_oversize(self._record_bytes)
        self.recent["clicks"].saw(arrivals.partitions, arrivals.ts, now_ms)
        self.counts["clicks"] += len(records.values)
        return arrivals

    def route_clicks(self, clicks: Arrivals[Click]) -> list[Outgoing]:
        """Every click goes through the relay, where a restore finds it. The layout must be settled."""
        clicks.homes[clicks.rows] = self.layout.homes(clicks.id_column)
        if self.settings.rewards.events:
            rewarding.route(self.settings.rewards, clicks, self.layout.shards, self.counts)
        self._rejected += clicks.rejected
        copies = [  # an outage concerns every shard
            clicks.notices([at] * self.layout.shards, range(self.layout.shards), [click] * self.layout.shards)
            for at, click in enumerate(clicks.events)
            if click.outage
        ]
        plain = np.array([not click.outage for click in clicks.events], np.bool_)
        return [clicks.pass_on(ClickParcel, plain), *copies] if plain.any() else copies

    def route_impressions(self, impressions: Arrivals[Impression]) -> list[Outgoing]:
        """Takes out those of other workers' shards. The layout must be settled."""
        homes = impressions.homes[impressions.rows] = self.layout.homes(impressions.id_column)
        if self._owned[homes].all():
            return []
        self.counts["impressions_relayed"] += int(np.count_nonzero(~self._owned[homes]))
        return [impressions.pass_on(ImpressionParcel, ~self._owned[homes])]

    def unpack(
        self, parcels: Sequence[Parcel], shards: Ints, offsets: Ints, now_ms: int
    ) -> Arrivals[Impression]:
        """Take in parcels from these places in the relay. The clicks wait for the tick."""
        clicked = np.array([type(parcel) is ClickParcel for parcel in parcels], np.bool_)
        if len(rows := np.flatnonzero(clicked)):
            clicks, homes = self._waiting(
                [parcels[row] for row in rows.tolist()], shards[rows], offsets[rows], now_ms
            )
            for each, home in zip(clicks, homes, strict=True):
                if outage := each.click.outage:
                    self.note_outage([home], (min(*outage, each.ts), min(max(outage), each.ts)))
                elif each.deed and each.click.id is None:
                    key, attribution = rewarding.shopper(each.click), self._attribution(home)
                    attribution.credit_user(key, each.deed, each.parcel.arrived_ms, self.counts)
                else:
                    self._clicks.append(each)
                    self._click_shards.append(home)
        rows, topic = np.flatnonzero(~clicked), self.settings.kafka.topic("impressions")
        return Arrivals.unpacked(
            self.deciders.kind, topic, [parcels[row] for row in rows.tolist()], shards[rows], now_ms
        )

    def hear(self, note: Note, shard: int) -> None:
        """Take in what another shard, or this one, has written to its relay."""
        self._attribution(shard).hear(note, self.counts)

    def _attribution(self, shard: int) -> Attribution:
        return self.joiner.joins[shard].attribution

    def visits(self, impressions: Arrivals[Impression], now_ms: int) -> list[Visits]:
        """One for each placement. If any are `stranded`, read the arms topic to its end before deciding."""
        self.deciders.advance(min(int(impressions.ts.max(initial=0)), now_ms))
        found = []
        for placement, part in impressions.by_placement():
            try:
                decider = self.deciders.admit(placement)
            except InputError as error:
                part.reject(dict.fromkeys(range(len(part.events)), str(error)))
                self._rejected += part.rejected
                continue
            visits = decider.scorer.visits(part.decoded_as(decider.scorer.kind, now_ms))
            visits.placement, visits.afresh = placement, self.afresh
            visits.find_candidates(decider.pool)
            found.append(visits)
        return found

    def decide(self, found: Sequence[Visits], now_ms: int) -> list[Outgoing]:
        """Decide the visits that are not repeats, and open their windows."""
        tables = ((visits, self.choose(visits, now_ms)) for visits in found)
        decided = [self.open(visits, table) for visits, table in tables if table is not None]
        return [*decided, *self.repeats(), *self.dead_letters()]

    def choose(self, visits: Visits, now_ms: int) -> Decisions | None:
        """The first half of `decide`, for a driver that knows what was really shown. It must then `open`."""
        batch, decider = visits.batch, self.deciders.get(visits.placement)
        self.deciders.advance(0)
        visits.reject_stranded(decider.pool)
        self._rejected += batch.rejected
        seqs = self.joiner.claim(batch.id_column, batch.homes[batch.rows])
        if repeats := int(np.count_nonzero(seqs < 0)):
            self._compare_repeats(batch, seqs < 0)
            visits.keep(np.flatnonzero(seqs >= 0))
        self.counts.update(unknown_candidates=visits.unknown, impressions_repeated=repeats)
        if not batch.events:
            return None
        stale = now_ms - batch.arrived_ms[batch.rows] > 1000 * self.settings.join.max_decision_delay_s
        table = marked(self._table(decider, visits, stale), batch.detailed)
        table.numbers[:, DECIDED], table.numbers[:, SEQ] = now_ms, seqs[seqs >= 0]
        return table

    def _table(self, decider: Decider, visits: Visits, stale: Mask) -> Decisions:
        """A logged decision is taken as it is. It was shown, so it is never stale."""
        batch = visits.batch
        if not (logged := visits.logged):
            return decider.decide(visits, batch.id_column, stale)
        table = as_chosen(decider.codec, [batch.events[at] for at in logged], batch.ts[logged].tolist())
        if len(others := np.delete(np.arange(len(stale)), logged)):
            rest = visits.only(others)
            decided = decider.decide(rest, rest.batch.id_column, stale[others])
            table = concat([table, decided]).take(np.argsort(np.r_[logged, others]))
        return table

    def _compare_repeats(self, batch: Arrivals[Impression], repeated: Mask) -> None:
        """A logged repeat was shown too. Its arms go to its window as a click, which a restore finds."""
        again = {at: each for at in np.flatnonzero(repeated).tolist() if (each := batch.events[at].chosen)}
        if again:
            clicks = [Click(batch.names[at], chosen_again=each.arms) for at, each in again.items()]
            homes = batch.homes[batch.rows[[*again]]].tolist()
            self._repeats.append(batch.notices([*again], homes, clicks))
            self._anticipated += zip(homes, clicks, batch.ts[[*again]].tolist(), strict=True)

    def repeats(self) -> list[Outgoing]:
        """What `choose` has left for the relay."""
        repeats, self._repeats = self._repeats, []
        return repeats

    def open(self, visits: Visits, table: Decisions) -> Outgoing:
        shards, codec = visits.batch.homes[visits.batch.rows], self.deciders.get(visits.placement).codec
        self.joiner.open(self.deciders.mixable(table, visits.placement), shards)
        stale = int(np.count_nonzero(table.numbers[:, FLAGS] & STALE))
        self.counts.update(decisions=table.size, decisions_stale=stale)
        return Outgoing("decisions", visits.batch.names, codec.decisions(table), shards.tolist())

    # A few times a second

    def tick(self, impressions: Horizon, clicks: Horizon, limit: int) -> Iterator[Outgoing]:
        """Join, and close up to `limit` windows. Take all of its records before the next call of anything."""
        joiner, deciders = self.joiner, self.deciders
        # 1. Tell the learner of new windows, and that there will be no more with the arms that have left.
        taught: list[Addressed] = [("", Recount())] if self._recount else []
        for decider, table, _ in chain.from_iterable(map(deciders.tables, joiner.unreported())):
            taught += self._addressed(decider, teaching.opened(table, deciders.names))
        taught += [("", Forget(*span)) for span in sorted(self._mistaught)]
        deciders.advance(0)
        attributions = {shard: join.attribution for shard, join in joiner.joins.items()}
        final_ms = rewarding.final_ms(self.settings.rewards, attributions)
        progress = Progress(
            list(joiner.joins), self.layout.shards, deciders.main.pool.passed, deciders.clock_ms, final_ms
        )
        if progress != self._reported and joiner.joins:
            taught.append(("", progress))
        joiner.forget_unused_names()
        # 2. Credit clicks.
        self._refuse(joiner.match(self._clicks, np.array(self._click_shards, np.int64), self.counts))
        for shard, click, ts in self._anticipated:  # their windows may close before the relay brings them
            if shard in joiner.joins:
                joiner.joins[shard].anticipate(click, ts)
        self._clicks, self._click_shards, self._anticipated = [], [], []
        joiner.drop_orphans(impressions, self.counts)
        # 3. Close the windows that are lost, those that are complete, and those that still do not fit.
        closed = [
            *joiner.abandon(self._abandoned),
            *joiner.close(impressions, clicks, limit),
            *(shed := joiner.shed()),
        ]
        self.counts["outcomes_overflow"] += sum(table.size for _, table in shed)
        self._abandoned, self._mistaught, self._recount, self._reported = {}, set(), False, progress
        for shard, table in closed:
            attributions[shard].close(table, partial(rewarding.outcomes, deciders))
        outcomes = self._outcomes(closed, taught) if closed else iter(())
        # 4. Correct the outcomes of earlier ticks, and store what has changed of the clicked slots.
        corrections = self._corrections(attributions, taught)
        joined_ms = min(impressions.wall_ms, clicks.wall_ms)
        stored = rewarding.store(self.settings.rewards, attributions, joined_ms, self.counts)
        addressed = [lessons.addressed(taught)] if taught else []
        return chain(outcomes, corrections, stored, addressed, self.dead_letters())

    def _addressed(self, decider: Decider, own: Sequence[lessons.Opened]) -> list[Addressed]:
        for lesson in own:
            lesson.columns = self._columns(decider)
        return [(decider.settings.placement, lesson) for lesson in own]

    def _corrections(self, attributions: rewarding.ByShard, taught: list[Addressed]) -> list[Outgoing]:
        """Adds their lessons to `taught`."""
        if not (revisions := [each for own in attributions.values() for each in own.revisions()]):
            return []
        self.counts["corrections"] += len(revisions)
        for decider, table, before in rewarding.revised(self.deciders, revisions):
            own = teaching.corrected(table, before, self.deciders.names, self._examiner(decider))
            taught += self._addressed(decider, own)
        return [rewarding.corrections(revisions)]

    def _outcomes(self, closed: Closed, taught: list[Addressed]) -> Iterator[Outgoing]:
        """Adds their lessons to `taught`. The JSON is written as it is taken, to keep it in the cache."""
        shards = np.repeat([shard for shard, _ in closed], [each.size for _, each in closed])
        self.counts["outcomes"] += len(shards)
        written = []
        for decider, table, rows in self.deciders.tables(concat([table for _, table in closed])):
            own = teaching.closed(table, self.deciders.names, self._examiner(decider))
            taught += self._addressed(decider, own)
            written.append(_in_pieces(decider, table, shards[rows].tolist()))
        return chain(*written)

    def _waiting(
        self, parcels: Sequence[Parcel], shards: Ints, offsets: Ints, now_ms: int
    ) -> tuple[list[Waiting], list[int]]:
        """The clicks in these parcels, and their shards."""
        clicks = Arrivals.unpacked(
            click_kind(self.settings.rewards), self.settings.kafka.topic("clicks"), parcels, shards, now_ms
        )
        deeds = rewarding.deeds(self.settings.rewards, clicks, self.counts)
        self._rejected += clicks.rejected
        columns = clicks.names, clicks.ts.tolist(), offsets[clicks.rows].tolist(), clicks.events
        waiting = map(Waiting, *columns, map(parcels.__getitem__, clicks.rows.tolist()), deeds, strict=True)
        return list(waiting), shards[clicks.rows].tolist()

    def _refuse(self, armless: list[Waiting]) -> None:
        topic = self.settings.kafka.topic("clicks")
        for parcel in (each.parcel for each in armless):
            self._rejected.append(
                Rejected(topic, parcel.partition, parcel.offset, parcel.key, parcel.value, _ARMLESS).traced(
                    parcel.origin
                )
            )

    def dead_letters(self) -> list[Outgoing]:
        rejected, self._rejected = self._rejected, []
        self.counts["dead_letters"] += len(rejected)
        return [dead_letters(rejected, self._record_bytes)] if rejected else []


def _examiner_of(decider: Decider) -> Examiner | None:
    described = decider.pool.descriptions
    return Examiner(Fields(decider.settings), described) if described else None


def _in_pieces(decider: Decider, table: Decisions, shards: list[int]) -> Iterator[Outgoing]:
    for first in range(0, table.size, PIECE):
        piece = table.between(first, min(first + PIECE, table.size))
        outcomes = decider.codec.outcomes(piece)
        yield Outgoing("outcomes", text.strings(piece.ids), outcomes, shards[first : first + PIECE])
