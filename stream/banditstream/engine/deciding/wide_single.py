"""The wide model's kernels on one request, in arrays made once: making them costs more than the work."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba import extending, typeof

from banditstream.arrays import Hashes
from banditstream.engine.deciding.wide import WideScorer
from banditstream.features import walk
from banditstream.features.catalogue import listed_id
from banditstream.features.sparse import END, FEATURES_END, Values, is_respelled
from banditstream.formats.events import MAX_SLOTS
from banditstream.model import spec
from banditstream.model.wide.rows import Offers, Sparse

# The arms, their propensities, the candidates on offer as JSON, and the records of the arms.
Pick = tuple[list[str], list[float], Any, dict[str, Any] | None]

_MOST_BYTES = 1 << 17  # of a request. Only the pages in use take any room
_MOST = _MOST_BYTES // 2 + 40  # candidates or values in so many bytes, and rows that share no cache set
_MOST_VALUES = 1 << 20  # with those of the arms' records
_LIST = ord("[")


_compiled: dict[Any, Any] = {}


def bound(kernel: Any, *arguments: Any, then: tuple[Any, ...] = ()) -> Callable[..., Any]:
    """The kernel with its first arguments, to be called with others of the types that are in `then`.

    Numba never looks at the types again, which takes microseconds, so they must always be the same.
    """
    if kernel not in _compiled:
        types = tuple(map(typeof, (*arguments, *then)))
        _compiled[kernel] = kernel.compile(types) if extending.is_jitted(kernel) else kernel
    return partial(_compiled[kernel], *arguments)


class WideSingle:
    def __init__(self, scorer: WideScorer, asked: spec.Visits, users: Hashes) -> None:
        """`asked` and `users` have one row, which the caller fills in before each `pick`."""
        self._scorer, self._asked, self._users = scorer, asked, users
        self._data, self._stack = np.empty(_MOST_BYTES, np.uint8), walk.new_stack()
        self._found, self._scores = np.empty((_MOST, FEATURES_END + 1), np.int64), np.empty((3, _MOST))
        self._context = Sparse(np.zeros(2, np.int64), np.empty(_MOST, np.uint64), np.empty(_MOST))
        table = np.zeros((7, 2 * _MOST + 8), np.int64)
        merged = Sparse(table[4], np.empty(_MOST_VALUES, np.uint64), np.empty(_MOST_VALUES))
        self._offers = Offers(table[5, :2], table[0].view(np.uint64), table[1], merged)
        self._walked = self._data, self._context.starts, self._found, *self._context[1:], self._stack
        self._joined = self._data, self._found, *self._context[1:], table, *merged[1:]
        self._choices = spec.Choices(
            np.zeros(2, np.int64), np.empty(MAX_SLOTS, np.int64), np.empty(MAX_SLOTS)
        )
        # A memoryview reads and writes single numbers several times as fast as NumPy does.
        self._views: list[Any] = [each.data for each in (self._data, self._found, *self._choices)]

    def prepare(self) -> None:
        """Call it first, and whenever the scorer's weights or its pool have changed."""
        scorer, scored = self._scorer, (self._users, self._context, self._offers, self._asked)
        self._walk = bound(walk.walk_request, *self._walked, then=(0,))
        self._join = bound(*scorer.descriptions.catalogue().joining(), *self._joined, then=(0,))
        steps = scorer.chooser.steps(scorer.weights, *scored, _MOST, self._scores, self._choices)
        self._score, self._decide = (bound(*step) for step in steps)

    def pick(self, request: Any, slots: int) -> Pick | None:
        """None where the batch's code is needed: a fault, a skipped candidate, no list, or a great size."""
        context, candidates = request.context, request.candidates
        text, second = b"\t".join((context, candidates, END)), len(context) + 1
        if is_respelled(text):
            text, starts, causes = Values.of([context, candidates])
            if causes:
                return None
            second = starts.item(1)
        if len(text) > _MOST_BYTES or text[0] == _LIST:
            return None
        data, found, slot_starts, lines, propensities = self._views
        data[: len(text)] = text
        count = self._walk(second)
        if not (count and self._join(count)):
            return None
        slots = slot_starts[1] = slots if slots < count else count
        self._score()
        self._decide()
        arms = [listed_id(text, found, line) for line in lines[:slots]]
        return arms, propensities[:slots].tolist(), candidates, self._scorer.records(arms) or None
