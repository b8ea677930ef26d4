"""The wide model's weights, behind the calls that the learner makes of the exact model's `Cells`."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from banditstream.arrays import Floats, Ints, starts_of
from banditstream.features.sparse import hash_arms
from banditstream.formats.journal import Standing, Statistics, WeightChange
from banditstream.formats.lessons import Closed, Corrected, Opened
from banditstream.formats.packing import unpack_floats, unpack_ints
from banditstream.model.wide.kernels import Work
from banditstream.model.wide.rows import Showings, Sparse
from banditstream.model.wide.spec import WideSpec
from banditstream.model.wide.weights import Change, Weights

_TYPES = ("<u4", "<f8", "<u4", "<u4")  # of the arrays in a `Change`


class WideCells:
    """No arm has rows here, so none is ever folded: a retired arm's weights give way when room is needed."""

    def __init__(self, spec: WideSpec) -> None:
        self.spec, self.standing, self.weights = spec, Standing(half_life_s=spec.half_life_s), Weights(spec)
        self.slots: dict[str, list[int]] = {}
        self.newcomers: list[str] = []
        self.edits = 0
        self._work = Work.new()

    @property
    def empty(self) -> bool:
        return not self.weights.outcomes

    def learn(self, lesson: Opened | Closed) -> None:
        standing, decided, sizes = self.standing, unpack_ints(lesson.decided), unpack_ints(lesson.sizes, 1)
        cells, events = unpack_ints(lesson.places, 4), np.repeat(np.arange(len(sizes)), sizes)
        arms = hash_arms([arm for arm, _ in lesson.cells])[cells]
        self.edits += 1
        if not isinstance(lesson, Corrected):
            counted = standing.open_since(decided)[events]
            self.weights.expect(arms[counted], -1.0 if isinstance(lesson, Closed) else 1.0)
        if not isinstance(lesson, Closed):
            return
        counts, ts = np.frombuffer(lesson.counts, np.bool_), unpack_ints(lesson.ts)
        rewards = unpack_floats(lesson.rewards)
        times, used = np.minimum(ts, decided)[events], np.flatnonzero(counts[events] & np.isfinite(rewards))
        places, rows = _unpacked(lesson, len(sizes), len(events))
        users, slots = unpack_ints(lesson.users).view(np.uint64), np.array([slot for _, slot in lesson.cells])
        contexts, features = rows.take(events[used]), rows.take(len(sizes) + used)
        shown = Showings(
            users[events[used]], contexts, arms[used], places[used], features, slots[cells[used]]
        )
        if isinstance(lesson, Corrected):
            self.weights.correct(shown, unpack_floats(lesson.before)[used], rewards[used], self._work)
            return
        self.advance(int(times.max()))
        standing.count(counts, ts)
        self.weights.learn(shown, rewards[used], times[used], self._work)

    def advance(self, clock_ms: int) -> None:
        self.standing.clock_ms = max(self.standing.clock_ms, clock_ms)

    def fade_by(self, half_life_s: float | None) -> None:
        self.standing.half_life_s = half_life_s

    def seed(self, statistics: Statistics) -> None:
        """Start again from weights that were learned elsewhere. Take a snapshot next."""
        weights = Weights(self.spec)
        weights.apply(_change(statistics))
        weights.open_windows[:] = self.weights.open_windows
        self.weights = weights
        self.edits += 1

    def recount(self) -> None:
        """Stop counting the windows that are open now."""
        self.standing.counted_after_ms = self.standing.latest_decided_ms
        self.weights.open_windows[:] = 0.0
        self.edits += 1

    def is_idle(self, arm: str) -> bool:
        return True

    def fold(self, arms: Sequence[str], features_of: Callable[[str], Floats]) -> None:
        pass

    def whole(self) -> Statistics:
        return self._statistics(self.weights.whole())

    def delta(self) -> Statistics:
        return self._statistics(self.weights.change())

    def forget_changes(self) -> None:
        self.weights.forget_changes()

    def load(self, dumped: Statistics) -> None:
        """Apply a delta or, to new cells, the whole."""
        change, self.standing = _change(dumped), dumped.standing
        self.weights.apply(change)
        self.edits += len(change.entries) > 0

    def _statistics(self, change: Change) -> Statistics:
        parts = change.entries, change.values, change.places, change.weights
        arrays = (np.asarray(part, kind).tobytes() for part, kind in zip(parts, _TYPES, strict=True))
        return Statistics(
            replace(self.standing), [], [], [], b"", None, WeightChange(change.buckets, *arrays)
        )


def _change(statistics: Statistics) -> Change:
    stored = statistics.weights
    assert stored is not None
    parts = stored.entries, stored.values, stored.places, stored.weights
    entries, values, places, weights = map(np.frombuffer, parts, _TYPES, strict=False)
    return Change(stored.buckets, entries, values, places, weights.reshape(-1, 4))


def _unpacked(lesson: Closed, windows: int, slots: int) -> tuple[Ints, Sparse]:
    """Each slot's place, and a row of features for each window and then for each slot."""
    if (examples := lesson.examples) is None:
        nothing = Sparse(np.zeros(windows + slots + 1, np.int64), np.zeros(0, np.uint64), np.zeros(0))
        return np.zeros(slots, np.int64), nothing
    keys, values = np.frombuffer(examples.keys, "<u8"), np.frombuffer(examples.values, "<f8")
    return unpack_ints(examples.places, 4), Sparse(starts_of(unpack_ints(examples.sizes, 2)), keys, values)
