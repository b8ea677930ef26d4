"""The impressions of a batch that can be decided."""

from abc import ABC, abstractmethod

from banditstream.arrays import Floats, Ints
from banditstream.engine.pool import Pool
from banditstream.engine.routing.arrivals import Arrivals
from banditstream.formats.events import Impression


class Visits(ABC):
    """Each model has a kind of its own, which holds them in the form that it takes."""

    contexts: Floats  # the columns that open windows keep

    def __init__(self, batch: Arrivals[Impression]) -> None:
        self.batch = batch
        self.stranded: dict[int, str] = {}  # the rows for which the pool has nothing, each with the cause
        self.unknown, self._pool_edits = 0, -1

    def find_candidates(self, pool: Pool) -> None:
        if pool.edits != self._pool_edits:
            cause = "none of the candidates is in the pool"
            if not pool.size:
                cause = "the pool is empty: publish arms to the arms topic first"
            self.stranded, self._pool_edits = dict.fromkeys(self._find(pool), cause), pool.edits

    def reject_stranded(self, pool: Pool) -> None:
        self.find_candidates(pool)
        if self.stranded:
            self._follow(self.batch.reject(self.stranded))
            self.stranded = {}

    def keep(self, positions: Ints) -> None:
        self._follow(self.batch.keep(positions))

    @abstractmethod
    def _find(self, pool: Pool) -> list[int]:
        """Look the candidates up, count the `unknown`, and return the rows that are left with none."""

    @abstractmethod
    def _follow(self, kept: Ints) -> None:
        """The batch has kept only these positions."""
