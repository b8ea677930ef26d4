"""The wide model's kernels on one request, in arrays made once: making them costs more than the work."""

from typing import Any

import numpy as np
from msgspec import Raw

from banditstream.arrays import Hashes
from banditstream.engine.deciding.wide import WideScorer
from banditstream.features import walk
from banditstream.features.catalogue import listed_id
from banditstream.features.sparse import END, FEATURES_END, Values, is_respelled
from banditstream.formats.events import MAX_SLOTS
from banditstream.model import spec
from banditstream.model.compiling import pinned
from banditstream.model.wide.chooser import KERNELS
from banditstream.model.wide.rows import Offers, Sparse

# The arms, their propensities, the candidates on offer as JSON, and the records of the arms.
Pick = tuple[list[str], list[float], Any, dict[str, Any] | None]

_MOST_BYTES = 1 << 17  # of a request. Only the pages in use take any room
_MOST = _MOST_BYTES // 2  # candidates or values in so many bytes
_MOST_VALUES = 1 << 20  # with those of the arms' records
_LIST, _BYTE = ord("["), np.dtype(np.uint8)


class WideSingle:
    def __init__(self, scorer: WideScorer, asked: spec.Visits, users: Hashes) -> None:
        """`asked` and `users` have one row, which the caller fills in before each `pick`."""
        self._scorer, self._asked, self._users = scorer, asked, users
        self._kernels = pinned(KERNELS[0]), pinned(KERNELS[1])
        self._walk_rows, self._walk_candidates = pinned(walk.walk_rows), pinned(walk.walk_candidates)
        self._first, self._second, self._bounds = (np.zeros(2, np.int64) for _ in range(3))
        self._faults, self._stack = np.zeros(1, np.uint8), np.empty(walk.STACK, np.uint64)
        self._context = Sparse(np.zeros(2, np.int64), np.empty(_MOST, np.uint64), np.empty(_MOST))
        self._found = np.empty((_MOST, FEATURES_END + 1), np.int64)
        self._own = np.empty(_MOST, np.uint64), np.empty(_MOST)
        self._table, self._scores = np.empty((5, _MOST + 1), np.int64), np.empty((3, _MOST))
        merged = Sparse(self._table[4], np.empty(_MOST_VALUES, np.uint64), np.empty(_MOST_VALUES))
        self._offers = Offers(np.zeros(2, np.int64), self._table[0].view(np.uint64), self._table[1], merged)
        self._choices = spec.Choices(
            np.zeros(2, np.int64), np.empty(MAX_SLOTS, np.int64), np.empty(MAX_SLOTS)
        )
        # A memoryview reads and writes single numbers several times as fast as NumPy does.
        self._views: list[Any] = [
            each.data for each in (self._faults, self._second, self._bounds, *self._choices)
        ]

    def pick(self, request: Any, slots: int) -> Pick | None:
        """None where the batch's code is needed: a fault, a skipped candidate, no list, or a great size."""
        context, candidates = request.context, request.candidates
        text, second = b"\t".join((context, candidates, END)), len(context) + 1
        if is_respelled(text):
            text, starts, causes = Values.of([context, candidates])
            if causes:
                return None
            second = starts.item(1)
        if len(text) > _MOST_BYTES or text[0] == _LIST or text[second] != _LIST:
            return None
        data, faults, found, scorer = np.frombuffer(text, _BYTE), self._faults, self._found, self._scorer
        fault, list_start, bounds, slot_starts, lines, propensities = self._views
        self._walk_rows(data, self._first, walk.CONTEXT, *self._context, faults, self._stack)
        if fault[0]:
            return None
        list_start[0] = second
        self._walk_candidates(data, self._second, self._bounds, found, *self._own, faults, self._stack)
        if not (count := bounds[1]):
            return None
        catalogue = scorer.descriptions.catalogue()
        if not catalogue.join_whole(data, self._bounds, found, *self._own, self._table, self._offers):
            return None
        slots = slot_starts[1] = min(slots, count)
        scorer.chooser.decide_into(
            scorer.weights,
            self._users,
            self._context,
            self._offers,
            self._asked,
            count,
            self._scores,
            self._choices,
            compiled=self._kernels,
        )
        arms = [listed_id(text, found, line) for line in lines[:slots]]
        records = {arm: Raw(record) for arm, record in scorer.records(arms).items()}
        return arms, propensities[:slots].tolist(), candidates, records or None
