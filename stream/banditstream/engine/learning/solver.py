"""Solves the knowledge for a decider, on whichever thread calls it."""

from banditstream.engine.deciding.decider import Decider, Offer
from banditstream.engine.learning.cells import Cells
from banditstream.engine.learning.knowledge import Knowledge
from banditstream.model.solved import Solved

_POOL_CHANGE = 16  # the tuned priors follow the pool, so solve again when one arm in so many has changed


class Solver:
    def __init__(self, decider: Decider) -> None:
        self._decider = decider
        self._solved: tuple[Cells, int] | None = None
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
        lineup = self._decider.pool.lineup()
        solved = Solved(cells.spec, knowledge.totals(lineup))
        self._decider.offer = Offer(solved, lineup.stamps, cells.standing.learned)
        self._solved = cells, cells.edits
