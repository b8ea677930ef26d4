"""Deciding with the exact model."""

from itertools import chain

import numpy as np
import structlog

from banditstream.arrays import Ints, distinct, starts_of
from banditstream.engine.codec import notes_column
from banditstream.engine.deciding.scorer import Chosen, Offer
from banditstream.engine.deciding.visits import Visits
from banditstream.engine.pool import Pool
from banditstream.engine.routing.arrivals import Arrivals
from banditstream.features.encoders import Encoder
from banditstream.formats import text
from banditstream.formats.events import Candidate, Impression
from banditstream.formats.text import Text
from banditstream.inference import NetworkPolicy
from banditstream.model import Chooser, Requests, spec

IGNORED = (
    "candidates have features, which the exact model cannot use: name them in [features.candidate], "
    "or remove the dimensions and [features] from the settings"
)


class ExactVisits(Visits):
    def __init__(self, batch: Arrivals[Impression], encoder: Encoder) -> None:
        super().__init__(batch)
        self.contexts, causes = encoder.encode([event.context for event in batch.events])
        self.candidates: dict[int, list[int]] = {}  # positions in the pool, for the rows that list some
        self.described = False  # some candidate has features of its own
        if causes:
            self.contexts = self.contexts[batch.reject(causes)]

    def _find(self, pool: Pool) -> list[int]:
        self.candidates, self.unknown = {}, 0
        for at in [at for at, event in enumerate(self.batch.detailed) if event.candidates is not None]:
            listed = self.batch.events[at].candidates or []
            if Candidate in map(type, listed):
                self.described |= any(isinstance(each, Candidate) and each.features for each in listed)
                listed = [each.id if isinstance(each, Candidate) else each for each in listed]
            found = list(map(pool.positions.get, listed))  # type: ignore[arg-type]
            self.unknown += found.count(None)
            self.candidates[at] = [position for position in dict.fromkeys(found) if position is not None]
        if not pool.size:
            return list(range(len(self.contexts)))
        return [at for at, known in self.candidates.items() if not known]

    def _follow(self, kept: Ints) -> None:
        self.contexts = np.ascontiguousarray(self.contexts[kept])
        listed = self.candidates
        self.candidates = {new: listed[old] for new, old in enumerate(kept.tolist()) if old in listed}


class ExactScorer:
    """It places in an offer only the arms that have changed since that was solved."""

    kind = Impression

    def __init__(self, chooser: Chooser, encoder: Encoder, pool: Pool) -> None:
        self._chooser, self._encoder, self._pool = chooser, encoder, pool
        self._taken: Offer | None = None
        self._stamps: Ints = np.zeros(0, np.int64)  # of the arms as the chooser has them
        self._edits, self._warned = -1, False

    def visits(self, batch: Arrivals[Impression]) -> ExactVisits:
        return ExactVisits(batch, self._encoder)

    def weigh(self, crowd: float) -> None:
        self._chooser.crowd = crowd

    def use(self, offer: Offer) -> None:
        pool = self._pool
        if offer is not self._taken:
            self._chooser.use(offer.solved)
            self._taken, self._stamps, self._edits = offer, offer.stamps, -1
        if self._edits != pool.edits:
            common = min(len(self._stamps), pool.size)
            changed = np.r_[np.flatnonzero(self._stamps[:common] != pool.stamps[:common]), common : pool.size]
            ids = [pool.ids[position] for position in changed.tolist()]
            self._chooser.place(pool.size, changed, ids, pool.features[changed])
            self._stamps, self._edits = pool.stamps.copy(), pool.edits

    def choose(
        self, visits: ExactVisits, asked: spec.Visits, users: Text, policy: NetworkPolicy | None
    ) -> Chosen:
        pool, listed = self._pool, np.zeros(len(asked.slots), np.int64)
        if visits.described and not self._warned:
            self._warned = True
            structlog.get_logger().warning(IGNORED)
        listed[list(visits.candidates)] = list(map(len, visits.candidates.values()))
        requests = Requests(
            contexts=visits.contexts,
            buckets=asked.buckets,
            keys=asked.keys,
            slots=np.minimum(asked.slots, np.where(listed > 0, listed, pool.size)),
            counted=asked.counted,
            candidate_starts=starts_of(listed),
            candidates=np.fromiter(chain.from_iterable(visits.candidates.values()), np.int64),
            deploy_probabilities=(
                None
                if policy is None
                else policy.pool_probabilities(visits.contexts, pool.ids, pool.features)
            ),
        )
        starts, arms, propensities = self._chooser.decide(requests)
        shown, which = distinct(arms)
        return Chosen(starts, [pool.ids[position] for position in shown.tolist()], which, propensities)

    def notes(self, visits: ExactVisits, shown: Chosen) -> Text:
        events, plain = visits.batch.events, self._encoder.plain
        if plain and not visits.candidates:
            return text.blank(len(events))
        notes: list[dict[str, object]] = [{} if plain else {"context": event.context} for event in events]
        for at, known in visits.candidates.items():
            notes[at]["candidates"] = list(map(self._pool.ids.__getitem__, known))
        return notes_column(notes)
