"""Solves the knowledge for a decider, on whichever thread calls it."""

from collections.abc import Callable

import numpy as np

from banditstream.engine.deciding.decider import Decider
from banditstream.engine.deciding.scorer import Offer
from banditstream.engine.learning.cells import Cells
from banditstream.engine.learning.knowledge import Knowledge
from banditstream.engine.learning.models import Models
from banditstream.engine.learning.wide import WideCells
from banditstream.engine.pool import Pool
from banditstream.model.solved import Solved

_POOL_CHANGE = 16  # the tuned priors follow the pool, so solve again when one arm in so many has changed


class Solver:
    def __init__(self, decider: Decider) -> None:
        self.decider = decider
        self._solved: tuple[Cells | WideCells, int] | None = None
        self._pool_edits = 0

    def is_due(self, knowledge: Knowledge) -> bool:
        pool = self.decider.pool
        changed = pool.edits - self._pool_edits > pool.size // _POOL_CHANGE
        return changed or self._solved != (knowledge.cells, knowledge.cells.edits)

    def is_replaced(self, knowledge: Knowledge) -> bool:
        """Whether these are other statistics altogether, as after `model forget`."""
        return self._solved is None or self._solved[0] is not knowledge.cells

    def solve(self, knowledge: Knowledge) -> None:
        self._pool_edits = self.decider.pool.edits
        self.decider.offer = offer_of(knowledge, self.decider.pool)
        self._solved = knowledge.cells, knowledge.cells.edits


def offer_of(knowledge: Knowledge, pool: Pool) -> Offer:
    cells = knowledge.cells
    if isinstance(cells, WideCells):
        return Offer(cells.weights, np.zeros(0, np.int64), cells.standing.learned)
    lineup = pool.lineup()
    return Offer(Solved(cells.spec, knowledge.totals(lineup)), lineup.stamps, cells.standing.learned)


class Solvers:
    """One for each placement."""

    def __init__(self, decider_of: Callable[[str], Decider]) -> None:
        self._decider_of = decider_of
        self._each: dict[str, Solver] = {}

    def solve(self, models: Models, rested: bool = True) -> bool:
        """Those that are due, or unless `rested` only those that must be. True if there were any.

        The main one comes last, since its first offer says that all are ready.
        """
        solved = False
        for name, knowledge in reversed(models.each.items()):
            solver, decider = self._each.get(name), self._decider_of(name)
            if solver is None or solver.decider is not decider:
                solver = self._each[name] = Solver(decider)
            if solver.is_replaced(knowledge) or (rested and solver.is_due(knowledge)):
                solver.solve(knowledge)
                solved = True
        return solved
