"""Solves the knowledge for a decider, on whichever thread calls it."""

import numpy as np

from banditstream.engine.deciding.decider import Decider
from banditstream.engine.deciding.scorer import Offer
from banditstream.engine.learning.cells import Cells
from banditstream.engine.learning.knowledge import Knowledge
from banditstream.engine.learning.wide import WideCells
from banditstream.model.solved import Solved

_POOL_CHANGE = 16  # the tuned priors follow the pool, so solve again when one arm in so many has changed


class Solver:
    def __init__(self, decider: Decider) -> None:
        self._decider = decider
        self._solved: tuple[Cells | WideCells, int] | None = None
        self._pool_edits = 0

    def is_due(self, knowledge: Knowledge) -> bool:
        pool = self._decider.pool
        changed = pool.edits - self._pool_edits > pool.size // _POOL_CHANGE
        return changed or self._solved != (knowledge.cells, knowledge.cells.edits)

    def is_replaced(self, knowledge: Knowledge) -> bool:
        """Whether these are other statistics altogether, as after `model forget`."""
        return self._solved is None or self._solved[0] is not knowledge.cells

    def solve(self, knowledge: Knowledge) -> None:
        cells, self._pool_edits = knowledge.cells, self._decider.pool.edits
        if isinstance(cells, WideCells):
            self._decider.offer = Offer(cells.weights, np.zeros(0, np.int64), cells.standing.learned)
        else:
            lineup = self._decider.pool.lineup()
            solved = Solved(cells.spec, knowledge.totals(lineup))
            self._decider.offer = Offer(solved, lineup.stamps, cells.standing.learned)
        self._solved = cells, cells.edits
