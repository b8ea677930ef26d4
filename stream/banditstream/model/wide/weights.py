"""All that the wide model has learned, and the changes that carry it to another process."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditstream.arrays import Floats, Hashes, Ints
from banditstream.model.wide.kernels import layout as k
from banditstream.model.wide.kernels import learning, scoring
from banditstream.model.wide.rows import Offers, Showings, Sparse
from banditstream.model.wide.spec import WideSpec

_FIRST_BUCKETS = 1 << 10
_BUCKET_BYTES = 4 * k.BUCKET

# Prior variances of the log-odds before any evidence, by the kinds of a weight's two terms. They were
# chosen on the regret benchmark's shops that are not held out.
GUESSES = {
    k.CONSTANT: {
        k.CONSTANT: 0.5,
        k.ARM: 0.1,
        k.PLACE: 0.02,
        k.LABEL: 0.02,
        k.NUMBER: 0.05,
        k.BIN: 0.005,
        k.SLOT: 0.5,
    },
    k.VISITOR: {k.CONSTANT: 0.1, k.ARM: 0.1, k.PLACE: 0.002, k.LABEL: 0.02, k.NUMBER: 0.005},
    k.LABEL: {k.CONSTANT: 0.05, k.ARM: 0.02, k.PLACE: 0.002, k.LABEL: 0.03, k.NUMBER: 0.005},
    k.NUMBER: {k.CONSTANT: 0.05, k.ARM: 0.02, k.PLACE: 0.002, k.LABEL: 0.03, k.NUMBER: 0.01},
    k.BIN: {k.CONSTANT: 0.005},
}
# The prior mean of the weight on -log(1 + place): where the site's order is to be trusted, and elsewhere,
# since a list is more often best first than worst first.
TRUST, _LEANING = 0.5, 0.02


def _blank_books() -> Floats:
    books = np.zeros(k.BOOKS)
    books[[k.CEILING, k.DISPERSION, k.LEFT_TERMS, k.RIGHT_TERMS]] = 1.0
    books[k.INFORMATION] = 0.05
    books[k.NO_FIELD + k.FACTORS : k.OPEN] = 1.0
    priors = books[k.PRIORS :][: 2 * k.KINDS**2].reshape(k.KINDS, k.KINDS, 2)
    for left, guesses in GUESSES.items():
        for right, variance in guesses.items():
            priors[left, right] = variance, 1.0
    return books


def _new_table(buckets: int) -> k.Table:
    """Zeros, with each bucket in one cache line."""
    memory = np.zeros((buckets + 1) * k.BUCKET, np.uint32)
    skip = -memory.ctypes.data // 4 % k.BUCKET
    return memory[skip : skip + buckets * k.BUCKET]


class Change(NamedTuple):
    """New values for some places in the books and in the table, once that has this many buckets."""

    buckets: int
    entries: NDArray[np.uint32]
    values: Floats
    places: NDArray[np.uint32]
    weights: NDArray[np.uint32]  # (places, 4)


class Weights:
    """Learning is a function of this state and the outcomes in order, however they are batched."""

    def __init__(self, spec: WideSpec) -> None:
        most = 1 << int(spec.max_memory_mb * 2**20 // _BUCKET_BYTES).bit_length() >> 1
        fading = 1e-3 / spec.half_life_s if spec.half_life_s else 0.0
        self.rule = k.Rule(TRUST if spec.ordered else _LEANING, fading, most)
        self.books, self.table = _blank_books(), _new_table(_FIRST_BUCKETS)
        self._touched = np.zeros(_FIRST_BUCKETS * k.WAYS, np.uint8)
        self._published: Floats | None = None

    @property
    def outcomes(self) -> int:
        return int(self.books[k.OUTCOMES])

    @property
    def open_windows(self) -> Floats:
        """Their number, by the low bits of an arm's hash."""
        return self.books[k.OPEN : k.OPEN + k.OPEN_PLACES]

    @property
    def trust(self) -> float:
        """Fixed by the first outcome, since all that is learned is relative to it."""
        return self.books.item(k.TRUST) if self.books.item(k.OUTCOMES) else self.rule.trust

    def score(self, users: Hashes, contexts: Sparse, offers: Offers, work: k.Work) -> Floats:
        """Three rows: see `scoring.score`."""
        out = np.empty((3, len(offers.arms)))
        scoring.score(self.books, self.table, self.trust, users, contexts, offers, work, out)
        return out

    def expect(self, arms: Hashes, windows: float = 1.0) -> None:
        """Open a window on each of these arms, or with -1 close it."""
        np.add.at(self.open_windows, (arms % np.uint64(k.OPEN_PLACES)).astype(np.int64), windows)

    def learn(self, shown: Showings, rewards: Floats, times_ms: Ints, work: k.Work) -> None:
        row = 0
        while True:
            row = learning.learn(
                self.books, self.table, self._touched, self.rule, shown, rewards, times_ms, row, work
            )
            if row == len(rewards):
                return
            self._double()

    def correct(self, shown: Showings, before: Floats, after: Floats, work: k.Work) -> None:
        """Change the rewards of showings that were learned, as a late purchase or a refund does."""
        learning.correct(self.books, self.table, self._touched, shown, before, after, work)

    def whole(self) -> Change:
        """What turns a blank model into this one."""
        return self._change(_blank_books(), np.flatnonzero(self._cells()[:, 0]))

    def change(self) -> Change:
        """What has been learned here since the last `forget_changes`."""
        before = _blank_books() if self._published is None else self._published
        return self._change(before, np.flatnonzero(self._touched.view(np.bool_)))

    def forget_changes(self) -> None:
        if self._published is None:
            self._published = np.empty_like(self.books)
        self._published[:], self._touched[:] = self.books, 0

    def apply(self, change: Change) -> None:
        """Requests are being decided meanwhile, so a snapshot's table is not grown step by step."""
        if len(self.table) < change.buckets * k.BUCKET and not self.table.any():
            self.table, self._touched = (
                _new_table(change.buckets),
                np.zeros(change.buckets * k.WAYS, np.uint8),
            )
        while len(self.table) < change.buckets * k.BUCKET:
            self._double()
        self._cells()[change.places // k.WAYS, :, change.places % k.WAYS] = change.weights
        self.books[change.entries] = change.values
        if self._published is None:
            self._published = self.books.copy()
        self._published[change.entries] = change.values

    def _cells(self) -> k.Table:
        return self.table.reshape(-1, 4, k.WAYS)

    def _change(self, before: Floats, places: Ints) -> Change:
        entries, weights = (
            np.flatnonzero(self.books != before),
            self._cells()[places // k.WAYS, :, places % k.WAYS],
        )
        buckets = len(self.table) // k.BUCKET
        return Change(
            buckets, entries.astype(np.uint32), self.books[entries], places.astype(np.uint32), weights
        )

    def _double(self) -> None:
        """Split each bucket by one more bit of its keys. A weight keeps its way, so replicas split alike."""
        cells = self._cells()
        table, moves = _new_table(2 * len(cells)), (cells[:, :1] & len(cells)).astype(np.bool_)
        halves = table.reshape(2, -1, 4, k.WAYS)
        np.copyto(halves[0], cells, where=~moves)
        np.copyto(halves[1], cells, where=moves)
        self.table, self._touched = table, np.tile(self._touched, 2)
