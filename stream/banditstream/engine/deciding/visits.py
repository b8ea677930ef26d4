"""The impressions of a batch that can be decided."""

from abc import ABC, abstractmethod
from copy import copy
from typing import Self

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.engine.deciding import rules
from banditstream.engine.pool import Pool
from banditstream.engine.routing.arrivals import Arrivals
from banditstream.errors import InputError
from banditstream.formats.events import Impression


class Visits(ABC):
    """Each model has a kind of its own, which holds them in the form that it takes."""

    contexts: Floats  # the columns that open windows keep
    afresh = False  # whether to decide again those that a `Client` has decided

    def __init__(self, batch: Arrivals[Impression]) -> None:
        self.batch = batch
        self.stranded: dict[int, str] = {}  # the rows for which the pool has nothing, each with the cause
        self.unknown = 0
        self.placement = ""
        # Those that exclude or pin, by identity, each with the candidates that it came with.
        self.ruled = {id(e): e.candidates for e in batch.detailed if e.exclude or e.pin}
        self._looked_in: tuple[Pool, int] | None = None

    @property
    def logged(self) -> list[int]:
        """The rows that have been decided already."""
        return [] if self.afresh else [at for at, event in enumerate(self.batch.detailed) if event.chosen]

    def find_candidates(self, pool: Pool) -> None:
        if (pool, pool.edits) != self._looked_in:
            refused = self._narrow(pool) if self.ruled else {}
            cause = "none of the candidates is in the pool"
            if not pool.size:
                cause = "the pool is empty, so there are no candidates: publish arms to the arms topic first"
            self.stranded, self._looked_in = (
                dict.fromkeys(self._find(pool), cause) | refused,
                (pool, pool.edits),
            )
            for at in self.logged if self.stranded else ():
                self.stranded.pop(at, None)

    def _narrow(self, pool: Pool) -> dict[int, str]:
        events, logged, causes = self.batch.events, set(self.logged), {}
        for at, event in enumerate(events):
            if id(event) in self.ruled and at not in logged:
                try:
                    event.candidates = rules.narrowed(event, self.ruled[id(event)], pool)
                except InputError as error:
                    causes[at] = str(error)
        self._follow(np.arange(len(events)))
        return causes

    def reject_stranded(self, pool: Pool) -> None:
        self.find_candidates(pool)
        if self.stranded:
            self._follow(self.batch.reject(self.stranded))
            self.stranded = {}

    def keep(self, positions: Ints) -> None:
        self._follow(self.batch.keep(positions))

    def only(self, positions: Ints) -> Self:
        """A copy with these rows alone."""
        some = copy(self)
        some.batch = copy(self.batch)
        some.keep(positions)
        return some

    @abstractmethod
    def _find(self, pool: Pool) -> list[int]:
        """Look the candidates up, count the `unknown`, and return the rows that are left with none."""

    @abstractmethod
    def _follow(self, kept: Ints) -> None:
        """The batch has kept only these positions."""
