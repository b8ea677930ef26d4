"""Impressions as the columns that the model takes."""

import numpy as np

from banditstream.arrays import Ints
from banditstream.engine.pool import Pool
from banditstream.engine.routing.arrivals import Arrivals
from banditstream.features.encoders import Encoder
from banditstream.formats.events import Impression


class Visits:
    """The impressions of a batch that can be decided. Those whose contexts do not fit are rejected."""

    def __init__(self, batch: Arrivals[Impression], encoder: Encoder) -> None:
        self.batch = batch
        self.contexts, causes = encoder.encode([event.context for event in batch.events])
        self.candidates: dict[int, list[int]] = {}  # positions in the pool, for the rows that list some
        self.stranded: dict[int, str] = {}  # the rows for which the pool has nothing, each with the cause
        self.unknown, self._pool_edits = 0, -1
        if causes:
            self.contexts = self.contexts[batch.reject(causes)]

    def find_candidates(self, pool: Pool) -> None:
        if pool.edits == self._pool_edits:
            return
        self.candidates, self.unknown, self._pool_edits = {}, 0, pool.edits
        for at in [at for at, event in enumerate(self.batch.events) if event.candidates is not None]:
            found = list(map(pool.positions.get, self.batch.events[at].candidates or ()))
            self.unknown += found.count(None)
            self.candidates[at] = [position for position in dict.fromkeys(found) if position is not None]
        if pool.size:
            cause = "none of the candidates is in the pool"
            self.stranded = {at: cause for at, known in self.candidates.items() if not known}
        else:
            cause = "the pool is empty: publish arms to the arms topic first"
            self.stranded = dict.fromkeys(range(len(self.contexts)), cause)

    def reject_stranded(self, pool: Pool) -> None:
        self.find_candidates(pool)
        if self.stranded:
            self._follow(self.batch.reject(self.stranded))
            self.stranded = {}

    def keep(self, positions: Ints) -> None:
        self._follow(self.batch.keep(positions))

    def _follow(self, kept: Ints) -> None:
        self.contexts = np.ascontiguousarray(self.contexts[kept])
        listed = self.candidates
        self.candidates = {new: listed[old] for new, old in enumerate(kept.tolist()) if old in listed}
