"""The model as additive statistics: one row for each arm and slot, and the archive of retired arms."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import structlog
from msgspec.structs import replace

from banditstream.arrays import Floats, Hashes, Ints, Mask, with_room
from banditstream.engine.learning.recasting import pack_past, recast_statistics, recast_windows, unpack_past
from banditstream.engine.pool import Lineup
from banditstream.features.columns import recast_between
from banditstream.formats.journal import Standing, Statistics
from banditstream.formats.lessons import Closed, Columns, Corrected, Opened
from banditstream.formats.packing import pack_floats, pack_ints, unpack_floats, unpack_ints
from banditstream.model import ModelSpec, Totals, statistics
from banditstream.model.archive import Archive
from banditstream.model.columns import Recast
from banditstream.model.guard import Guard
from banditstream.model.past import Past, after_change
from banditstream.model.posterior import Posterior, Tuning
from banditstream.model.tastes import TasteWatch

_DRIFT = 8  # half-lives, after which the rows are weighed afresh

Cell = tuple[str, int]
FeaturesOf = Callable[[str], Floats]


class _Slots(NamedTuple):
    """A lesson's columns, with an entry for each slot of each window."""

    windows: Ints | slice
    places: Ints  # among the lesson's cells
    contexts: Floats
    decided: Ints

    @classmethod
    def of(cls, lesson: Opened) -> _Slots:
        decided, places = np.frombuffer(lesson.decided, "<i8"), np.frombuffer(lesson.places, "<i4")
        windows: Ints | slice = slice(None)  # which copies nothing
        if len(places) > len(decided):
            windows = np.repeat(np.arange(len(decided)), unpack_ints(lesson.sizes, 1))
        contexts = unpack_floats(lesson.contexts).reshape(len(decided), -1)
        return cls(windows, places, contexts[windows], decided[windows])

    def users(self, lesson: Closed) -> Hashes:
        return unpack_ints(lesson.users).view(np.uint64)[self.windows]


class Cells:
    """Also remembers what has changed since `forget_changes`, which `delta` gives in its smaller form."""

    def __init__(self, spec: ModelSpec, columns: Columns | None = None) -> None:
        self.spec, self.standing, self.columns = spec, Standing(half_life_s=spec.half_life_s), columns
        self._is_recast = False  # what was last loaded had other columns
        self.past: dict[str, Past] = {}
        self.absent: Floats | None = None
        self._tuning: Tuning | None = None
        self.archive: Floats = np.zeros(0)
        self.slots: dict[str, list[int]] = {}  # of each arm that has rows
        self.newcomers: list[str] = []  # arms that have got their first row, for the caller to clear
        self.edits = 0
        self._cells: list[Cell] = []
        self._where: dict[Cell, int] = {}
        self._rows: Floats = np.zeros((0, statistics.row_width(spec.context_dim)))
        self.guard, self._watch = Guard() if spec.adapts else None, TasteWatch()
        self.forget_changes()

    def forget_changes(self) -> None:
        self._guard_before = self.guard.books.copy() if self.guard else np.zeros(0)
        self._touched: dict[Cell, None] = {}
        self._dropped: list[str] = []
        self._moved: set[str] = set()
        self._archived = False
        self._lessons: list[Opened | Closed | Corrected] | None = []
        self._lesson_bytes = 0

    @property
    def rows(self) -> Floats:
        return self._rows[: len(self._cells)]

    @property
    def empty(self) -> bool:
        return not (self._cells or len(self.archive))

    def learn(self, lesson: Opened | Closed) -> None:
        if not (recast := recast_between(lesson.columns, self.columns)):
            self._add(lesson, self.guard)
            return
        # It is from a worker with another schema, whose windows may open or close with other columns.
        self.standing.open_since(unpack_ints(lesson.decided))
        self.recount()
        self._add(recast_windows(lesson, self.columns), self.guard)
        self._note_absent(recast)

    def _note_absent(self, recast: Recast) -> None:
        """No outcome so far has had the columns that are new."""
        if (is_new := recast.context < 0).any():
            count = (
                self.rows[:, statistics.COUNT].sum() + Archive(self.spec, self.archive).row[statistics.COUNT]
            )
            had = self.rows[:, statistics.columns(len(is_new)).gram].sum(axis=0)
            is_new &= statistics.diagonals(had, len(is_new)) == 0
            self.absent = np.where(is_new, count, 0.0 if self.absent is None else self.absent)

    def _add(self, lesson: Opened, guard: Guard | None) -> None:
        """A lesson that a delta passes on has been guarded already."""
        self._lesson_bytes += len(lesson.contexts) + len(lesson.places) + 3 * len(lesson.decided)
        self._touched.update(dict.fromkeys(lesson.cells))
        slots = _Slots.of(lesson)
        if isinstance(lesson, Corrected):
            lesson = self._correct(lesson, slots, guard)
        elif isinstance(lesson, Closed):
            lesson = self._close(lesson, slots, guard)
        else:
            if guard and guard.sees_wild(slots.contexts):
                self.standing.open_since(slots.decided)
                self.recount()  # taking it out of the open sums again would leave only rounding error
            self._count_open(lesson, slots, 1.0)
        if self._lessons is not None and self._lesson_bytes < self._rows.nbytes:
            self._lessons.append(lesson)
        else:
            self._lessons = None

    def _count_open(self, lesson: Opened, slots: _Slots, sign: float) -> Ints:
        """Returns each slot's row."""
        rows = self._locate(lesson.cells).take(slots.places)
        counted = _only(rows, self.standing.open_since(slots.decided))
        statistics.add_open(self._rows, counted, slots.contexts, sign)
        return rows

    def _close(self, lesson: Closed, slots: _Slots, guard: Guard | None) -> Closed:
        """Returns the lesson as a delta may pass it on."""
        rows, rewards = self._count_open(lesson, slots, -1.0), unpack_floats(lesson.rewards)
        counts, ts = np.frombuffer(lesson.counts, np.bool_), np.frombuffer(lesson.ts, "<i8")
        times = np.minimum(ts[slots.windows], slots.decided)
        used = counts[slots.windows] & np.isfinite(rewards)
        if guard:
            guard.screen(slots.users(lesson), slots.contexts, rewards, times, used)
        self.advance(int(times.max()))
        weights = self._weights(times)
        statistics.add_outcomes(self._rows, _only(rows, used), slots.contexts, rewards, weights)
        for late, index in self._late(lesson, slots):
            statistics.add_outcomes(late, _only(index, used), slots.contexts, rewards, weights)
        self.standing.count(counts, ts)
        self._watch.unseen += len(rows)
        if self._lessons is None:
            return lesson
        return replace(lesson, users=b"", rewards=pack_floats(np.where(used, rewards, np.inf)))

    def _correct(self, lesson: Corrected, slots: _Slots, guard: Guard | None) -> Corrected:
        """Likewise. An arm that has been folded keeps the rewards that it had."""
        rows = np.array([self._where.get(cell, -1) for cell in lesson.cells]).take(slots.places)
        before, after = unpack_floats(lesson.before), unpack_floats(lesson.rewards)
        used = np.frombuffer(lesson.counts, np.bool_)[slots.windows] & (rows >= 0) & (before != after)
        used &= np.isfinite(before) & np.isfinite(after)
        if guard:
            guard.rescreen(slots.users(lesson), slots.contexts, before, after, used)
        weights = self._weights(np.minimum(unpack_ints(lesson.ts)[slots.windows], slots.decided)[used])
        columns = slots.contexts[used], before[used], after[used], weights
        statistics.change_rewards(self._rows, rows[used], *columns)
        for late, index in self._late(lesson, slots):
            own = index[used] >= 0
            statistics.change_rewards(late, index[used][own], *(each[own] for each in columns))
        self.edits += 1
        packed = [pack_floats(np.where(used, rewards, 0.0)) for rewards in (before, after)]
        return replace(lesson, users=b"", before=packed[0], rewards=packed[1])

    def _late(self, lesson: Closed, slots: _Slots) -> Iterator[tuple[Floats, Ints]]:
        """If any were decided before their arm's features changed: rows to add those to, and each one's."""
        if not self.past:
            return
        until = np.array([self.past[arm].until_ms if arm in self.past else -1 for arm, _ in lesson.cells])
        if (is_late := slots.decided <= until[slots.places]).any():
            cells, index = np.unique(slots.places[is_late]), np.full(len(is_late), -1)
            index[is_late] = cells.searchsorted(slots.places[is_late])
            yield (rows := np.zeros((len(cells), self._rows.shape[1]))), index
            for cell, row in zip(cells.tolist(), rows, strict=True):
                arm, slot = lesson.cells[cell]
                self.past[arm] = past = self.past[arm].deepened(slot + 1)
                past.rows[slot] += row

    def move(self, arm: str, step: Floats) -> None:
        """This has been added to the arm's features."""
        if self.spec.adapts and arm in self.slots and step.any():
            now_ms = self.standing.latest_decided_ms
            self.past[arm] = after_change(self.past.get(arm), self._by_slot(arm), step, now_ms)
            self._moved.add(arm)
            self._watch.ignore(arm)
            self.edits += 1

    def move_as(self, later: Cells) -> None:
        """Before learning again what `later` has learned: no lesson says when features changed."""
        for arm, past in later.past.items():
            if arm not in self.past or self.past[arm].until_ms != past.until_ms:
                self.past[arm] = after_change(None, self._by_slot(arm), -past.offset, past.until_ms)

    def _by_slot(self, arm: str) -> Floats:
        slots = self.slots.get(arm, [])
        rows = np.zeros((max(slots, default=0) + 1, self._rows.shape[1]))
        rows[slots] = self._rows[[self._where[arm, slot] for slot in slots]]
        return rows

    def follow_tastes(self, features_of: FeaturesOf) -> None:
        """Let most of the past go, if the latest outcomes show that tastes have changed."""
        watch = self._watch
        if not (watch.is_due and self.spec.watches_tastes):
            return
        if (factor := watch.review(self._first_slots)) < 1:
            structlog.get_logger().info("tastes have changed, so the past now counts less", weight=factor)
            self._scale(factor)
            self._rewrote(self._cells)
            self._archived, self._tuning = True, None
        elif watch.wants(float(self._rows[: len(self._cells), statistics.COUNT].sum())):
            totals = self._unlisted(features_of)
            solved = Posterior(self.spec, totals, self._tuning)
            if solved.tuning is not self._tuning:  # a rough prior serves the watch, so it is kept for long
                self._tuning = solved.tuning._replace(outcomes=8 * solved.outcomes)
            watch.expect(totals.arms, solved.theta, self._first_slots(totals.arms))

    def _first_slots(self, arms: Sequence[str]) -> Floats:
        rows = np.array([self._where.get((arm, 0), -1) for arm in arms])
        return np.where(rows[:, None] < 0, 0.0, self._rows[rows])

    def _unlisted(self, features_of: FeaturesOf) -> Totals:
        return self.totals(Lineup([], np.zeros((0, self.spec.arm_dim)), np.zeros(0, np.int64)), features_of)

    def advance(self, clock_ms: int) -> None:
        """Move event time on, which fades every outcome when there is a half-life."""
        standing = self.standing
        if clock_ms > standing.clock_ms:
            standing.clock_ms = clock_ms
            self.edits += standing.half_life_s is not None
            if standing.half_life_s and clock_ms - standing.anchor_ms > _DRIFT * 1000 * standing.half_life_s:
                self._anchor(clock_ms)

    def fade_by(self, half_life_s: float | None) -> None:
        """From now on. What has faded so far stays faded."""
        if half_life_s != self.standing.half_life_s:
            self._anchor(self.standing.clock_ms)
            self.standing.half_life_s = half_life_s

    def add(self, cells: Sequence[Cell], rows: Floats, archive: Floats, as_of_ms: int) -> None:
        """Take in outcomes that were learned elsewhere, and weighed as of this time. Take a snapshot next."""
        self.advance(as_of_ms)
        (weight,) = self._weights(np.array([as_of_ms]))
        rows, places = rows.copy(), self._locate(cells)
        statistics.clear_open(rows, np.arange(len(rows)))
        statistics.add_rows(self._rows, places, rows * weight)
        if len(archive):
            self.archive = Archive(
                self.spec, self.archive, len(Archive(self.spec, archive).slot_rewards)
            ).flat
            self.archive[: len(archive)] += weight * archive

    def seed(self, whole: Statistics) -> None:
        whole = recast_statistics(whole, self.columns)
        rows = unpack_floats(whole.rows).reshape(-1, self.rows.shape[1])
        self.add(whole.cells, rows, unpack_floats(whole.archive or b""), whole.standing.anchor_ms)
        (weight,) = self._weights(np.array([whole.standing.anchor_ms]))
        for arm, packed in whole.pasts.items():
            self.past.setdefault(arm, unpack_past(packed, self.rows.shape[1]).faded(weight))

    def recount(self) -> None:
        """Stop counting the windows that are open now."""
        self.standing.counted_after_ms = self.standing.latest_decided_ms
        statistics.clear_open(self._rows, np.arange(len(self._cells)))
        self._rewrote(self._cells)

    def settle_columns(self) -> bool:
        """Before learning. True if what was loaded had other columns, in which open windows were summed."""
        if was_recast := self._is_recast:
            self.recount()
        self._is_recast = False
        return was_recast

    def is_idle(self, arm: str) -> bool:
        """Whether it has no open window."""
        return not any(
            self._rows[self._where[arm, slot], statistics.OPEN] for slot in self.slots.get(arm, ())
        )

    def fold(self, arms: Sequence[str], features_of: FeaturesOf) -> None:
        """Move these arms into the archive."""
        if arms := [arm for arm in arms if arm in self.slots]:
            self._anchor(self.standing.clock_ms)
            totals = self._unlisted(features_of)
            self.archive = Posterior(self.spec, totals).fold(np.flatnonzero(np.isin(totals.arms, arms)))
            self._drop(arms)
            self._dropped += arms
            self._archived = True
            if self._lessons:
                self._lessons = None  # learned after the drop, they would bring the arms back

    def totals(self, lineup: Lineup, features_of: FeaturesOf) -> Totals:
        """A copy, faded to the present. The arms of the lineup come first, then the others that have rows."""
        places = {arm: at for at, arm in enumerate(lineup.ids) if arm in self.slots}
        others = [arm for arm in self.slots if arm not in places]
        places.update(zip(others, range(len(lineup.ids), len(lineup.ids) + len(others)), strict=True))
        rows, factor = self.rows.copy(), self._fading(self.standing.clock_ms)
        if factor != 1:
            statistics.decay(rows, np.full(len(rows), factor))
        return Totals(
            arms=lineup.ids + others,
            features=np.vstack([lineup.features, *map(features_of, others)]),
            live=len(lineup.ids),
            rows=rows,
            row_arm=np.array([places[arm] for arm, _ in self._cells], np.int64),
            row_slot=np.array([slot for _, slot in self._cells], np.int64),
            archive=self.archive * factor,
            past={arm: past.faded(factor) for arm, past in self.past.items()},
            absent=None if self.absent is None else self.absent * factor,
        )

    def whole(self) -> Statistics:
        rows, archive = pack_floats(self.rows), pack_floats(self.archive)
        return Statistics(
            replace(self.standing),
            [],
            [],
            self._cells[:],
            rows,
            archive,
            guard=self._guard_since(Guard().books),
            pasts={arm: pack_past(past) for arm, past in self.past.items()},
            absent=None if self.absent is None else pack_floats(self.absent),
            columns=self.columns,
        )

    def delta(self) -> Statistics:
        lessons = self._lessons if self._lesson_bytes < len(self._touched) * self._rows[:1].nbytes else None
        cells = [cell for cell in self._touched if cell in self._where] if lessons is None else []
        rows = pack_floats(self._rows[[self._where[cell] for cell in cells]])
        archive = pack_floats(self.archive) if self._archived else None
        moved = sorted(self.past.keys() & {*self._moved, *(arm for arm, _ in cells)})
        return Statistics(
            replace(self.standing),
            self._dropped,
            lessons or [],
            cells,
            rows,
            archive,
            guard=self._guard_since(self._guard_before),
            pasts={arm: pack_past(self.past[arm]) for arm in moved},
            absent=None if self.absent is None else pack_floats(self.absent),
            columns=self.columns,
        )

    def load(self, dumped: Statistics) -> None:
        """Apply a delta or, to new cells, the whole."""
        recast = recast_between(dumped.columns, self.columns)
        self._is_recast, dumped = bool(recast), recast_statistics(dumped, self.columns)
        self._anchor(dumped.standing.anchor_ms)
        self._drop(dumped.dropped)
        for lesson in dumped.lessons:
            self._add(lesson, None)
        if dumped.cells:
            places = self._locate(dumped.cells)
            self._rows[places] = unpack_floats(dumped.rows).reshape(len(places), -1)
        if dumped.archive is not None:
            self.archive = unpack_floats(dumped.archive)
        self.past |= {arm: unpack_past(past, self.rows.shape[1]) for arm, past in dumped.pasts.items()}
        self.absent = unpack_floats(dumped.absent) if dumped.absent else None
        if recast:
            self._note_absent(recast)
        self.edits += len(dumped.pasts)
        self.advance(dumped.standing.clock_ms)
        self.standing = dumped.standing
        if self.guard and dumped.guard:
            self.guard.books[unpack_ints(dumped.guard[0], 2)] = unpack_floats(dumped.guard[1])
        self.newcomers.clear()
        self.forget_changes()

    def _guard_since(self, before: Floats) -> tuple[bytes, bytes] | None:
        if self.guard is None:
            return None
        places = np.flatnonzero(self.guard.books != before)
        return pack_ints(places, 2), pack_floats(self.guard.books[places])

    def _rewrote(self, cells: Sequence[Cell]) -> None:
        """Note a change that no lesson describes."""
        self._touched.update(dict.fromkeys(cells))
        self._lessons = None
        self.edits += 1

    def _locate(self, cells: Sequence[Cell]) -> Ints:
        """Each cell's row, which the caller is about to change. A new one starts at zero."""
        self.edits += 1
        if new := [cell for cell in dict.fromkeys(cells) if cell not in self._where]:
            first = len(self._cells)
            self._cells += new
            self._where.update(zip(new, range(first, len(self._cells)), strict=True))
            self._rows = with_room(self._rows, len(self._cells))
            self._rows[first : len(self._cells)] = 0.0
            for arm, slot in new:
                if arm not in self.slots:
                    self.newcomers.append(arm)
                self.slots.setdefault(arm, []).append(slot)
        return np.fromiter(map(self._where.__getitem__, cells), np.int64, len(cells))

    def _drop(self, arms: Sequence[str]) -> None:
        for arm in arms:
            self.past.pop(arm, None)
            self._watch.ignore(arm)
        for cell in [(arm, slot) for arm in arms for slot in self.slots.pop(arm, ())]:
            row, last = self._where.pop(cell), self._cells.pop()
            if last != cell:
                self._cells[row], self._where[last], self._rows[row] = last, row, self._rows[len(self._cells)]
            self.edits += 1

    def _anchor(self, anchor_ms: int) -> None:
        if (factor := self._fading(anchor_ms)) != 1 and not self.empty:
            self._scale(factor)
        self.standing.anchor_ms = anchor_ms

    def _scale(self, factor: float) -> None:
        statistics.decay(self.rows, np.full(len(self._cells), factor))
        self.archive = self.archive * factor
        self.past = {arm: past.faded(factor) for arm, past in self.past.items()}
        self.absent = None if self.absent is None else self.absent * factor

    def _fading(self, to_ms: int) -> float:
        """What takes the stored weights to this time."""
        return float(self._weights(np.array([2 * self.standing.anchor_ms - to_ms]))[0])

    def _weights(self, times_ms: Ints) -> Floats:
        if self.standing.half_life_s is None:
            return np.ones(len(times_ms))
        weights: Floats = np.exp2((times_ms - self.standing.anchor_ms) / (1000 * self.standing.half_life_s))
        return weights


def _only(rows: Ints, wanted: Mask) -> Ints:
    """As `statistics` takes them, with -1 for the events to pass over."""
    return rows if wanted.all() else np.where(wanted, rows, -1)
