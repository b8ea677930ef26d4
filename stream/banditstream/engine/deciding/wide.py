"""Deciding with the wide model. Contexts and candidates stay JSON bytes from the event to the decision."""

from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from banditstream.arrays import Ints
from banditstream.engine.deciding.scorer import Chosen, Offer
from banditstream.engine.deciding.visits import Visits
from banditstream.engine.pool import Pool
from banditstream.engine.routing.arrivals import Arrivals
from banditstream.features.catalogue import Joined
from banditstream.features.sparse import Values, encode_candidates, encode_contexts
from banditstream.formats import text
from banditstream.formats.events import MAX_LOGGED_BYTES, Impression, RawImpression
from banditstream.formats.lessons import user_keys
from banditstream.formats.text import Text
from banditstream.inference import NetworkPolicy
from banditstream.model import spec
from banditstream.model.wide.chooser import WideChooser

_encode = msgspec.json.Encoder().encode
_LIST = ord("[")


class WideVisits(Visits):
    joined: Joined

    def __init__(self, batch: Arrivals[Impression]) -> None:
        super().__init__(batch)
        self._pool: Pool | None = None
        if causes := self._encode():
            self._follow(batch.reject(causes))

    def _encode(self) -> dict[int, str]:
        events: list[Any] = self.batch.events
        self.contexts = np.empty((len(events), 0))
        self.written = Values.of([event.context for event in events])
        self.features, causes = encode_contexts(self.written)
        self.listed, others = encode_candidates(Values.of([event.candidates for event in events]))
        for at in self.written.starting_with(_LIST):
            try:
                msgspec.json.decode(self.written.row(at), type=list[float])
            except msgspec.DecodeError:
                causes.setdefault(at, "context must be an object, or a list of numbers")
        return others | causes

    def _find(self, pool: Pool) -> list[int]:
        assert pool.descriptions is not None
        self._pool, self.joined = pool, pool.descriptions.catalogue().join(self.listed)
        self.unknown, starts = self.joined.unknown, self.joined.offers.starts
        return list((starts[1:] == starts[:-1]).nonzero()[0].tolist())

    def _follow(self, kept: Ints) -> None:
        self._encode()
        if self._pool is not None:
            unknown, _ = self.unknown, self._find(self._pool)
            self.unknown = unknown


class WideScorer:
    kind: type[Impression] = RawImpression

    def __init__(self, chooser: WideChooser, pool: Pool) -> None:
        assert pool.descriptions is not None
        self.chooser, self.descriptions = chooser, pool.descriptions
        self._taken: Offer | None = None

    def visits(self, batch: Arrivals[Impression]) -> WideVisits:
        return WideVisits(batch)

    def weigh(self, crowd: float) -> None:
        self.chooser.crowd = crowd

    def use(self, offer: Offer) -> None:
        if offer is not self._taken:
            self._taken, self.weights = offer, offer.solved
            self.chooser.forget_pending()

    def choose(
        self, visits: WideVisits, asked: spec.Visits, users: Text, policy: NetworkPolicy | None
    ) -> Chosen:
        offers, keys = visits.joined.offers, user_keys(users).view(np.uint64)
        asked = asked._replace(slots=np.minimum(asked.slots, offers.starts[1:] - offers.starts[:-1]))
        starts, chosen, propensities = self.chooser.decide(self.weights, keys, visits.features, offers, asked)
        return Chosen(starts, visits.joined.ids(chosen), np.arange(len(chosen)), propensities)

    def notes(self, visits: WideVisits, shown: Chosen) -> Text:
        """The shown arms' records are logged too, since they may change before the window closes."""
        ids, rows = [shown.ids[at] for at in shown.which.tolist()], []
        columns = visits.written.rows(), visits.joined.written(), pairwise(shown.starts.tolist())
        for context, candidates, (first, last) in zip(*columns, strict=True):
            records = [_encode(arm) + b":" + each for arm, each in self.records(ids[first:last]).items()]
            row = [b',"context":', context]
            row += () if candidates == b"null" else (b',"candidates":', candidates)
            row += (b',"arm_features":{', b",".join(records), b"}") if records else ()
            rows.append(b"".join(row))
        return text.from_rows(rows)

    def records(self, arms: list[str]) -> dict[str, bytes]:
        """As many of these arms' features as a decision has room for."""
        described, records, room = self.descriptions.live, {}, MAX_LOGGED_BYTES
        for arm in arms:
            if (size := len(record := described.get(arm, b"null")) + len(_encode(arm)) + 2) <= room:
                records[arm], room = record, room - size
        return records
