"""Deciding with the wide model. Contexts and candidates stay JSON bytes from the event to the decision."""

from collections.abc import Sequence
from itertools import pairwise, repeat
from typing import Any

import msgspec
import numpy as np

from banditstream.arrays import Floats, Hashes, Ints, Mask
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
from banditstream.formats.weave import weave_column
from banditstream.inference import NetworkPolicy
from banditstream.inference.unencoded import ServedPolicy
from banditstream.model import spec
from banditstream.model.wide.chooser import WideChooser
from banditstream.model.wide.rows import Sparse

_encode = msgspec.json.Encoder().encode
_LIST, _NULL = b"[n"
_OFFERS_AT_ONCE = 200_000


class WideVisits(Visits):
    joined: Joined  # the candidates of those that list any
    unlisted: list[int]  # the others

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
        for at in np.flatnonzero(self.written.are(_LIST)).tolist():
            try:
                msgspec.json.decode(self.written.row(at), type=list[float])
            except msgspec.DecodeError:
                causes.setdefault(at, "context must be an object, or a list of numbers")
        return others | causes

    def _find(self, pool: Pool) -> list[int]:
        assert pool.descriptions is not None
        self._pool, self.joined = pool, pool.descriptions.catalogue().join(self.listed, fill=False)
        self.unknown, self.unlisted, starts = (
            self.joined.unknown,
            self.listed.unlisted(),
            self.joined.offers.starts,
        )
        bare = (starts[1:] == starts[:-1]).nonzero()[0].tolist()
        return sorted(set(bare).difference(self.unlisted if pool.size else ()))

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
        self._served = ServedPolicy()

    def visits(self, batch: Arrivals[Impression]) -> WideVisits:
        return WideVisits(batch)

    def weigh(self, crowd: float) -> None:
        self.chooser.weigh(crowd)

    def use(self, offer: Offer) -> None:
        if offer is not self._taken:
            self._taken, self.weights = offer, offer.solved
            self.chooser.forget_pending()

    def choose(
        self, visits: WideVisits, asked: spec.Visits, users: Text, policy: NetworkPolicy | None
    ) -> Chosen:
        keys, count = user_keys(users).view(np.uint64), len(asked.slots)
        if not visits.unlisted:
            served = self._served.weights(policy, visits.written, visits.joined, self.descriptions.live)
            return self._choose(keys, visits.features, visits.joined, asked, served)
        # Each is offered the whole pool, so only a few at a time fit in memory.
        catalogue, parts = self.descriptions.catalogue(), []
        step = max(1, _OFFERS_AT_ONCE // (len(catalogue) + 1))
        for rows in np.split(np.arange(count), range(step, count, step)):
            joined = catalogue.join(visits.listed.between(rows[0], rows[-1] + 1))
            some = spec.Visits(asked.buckets[rows], asked.keys[rows], asked.slots[rows], asked.counted[rows])
            served = self._served.weights(policy, visits.written, joined, self.descriptions.live, rows[0])
            parts.append(self._choose(keys[rows], visits.features.take(rows), joined, some, served))
        ids = [arm for part in parts for arm in part.ids]
        starts, odds = (
            text.join_starts([part.starts for part in parts]),
            [part.propensities for part in parts],
        )
        return Chosen(starts, ids, np.arange(len(ids)), np.concatenate(odds))

    def _choose(
        self, users: Hashes, contexts: Sparse, joined: Joined, asked: spec.Visits, served: Floats
    ) -> Chosen:
        offers = joined.offers
        asked = asked._replace(slots=np.minimum(asked.slots, offers.starts[1:] - offers.starts[:-1]))
        starts, chosen, propensities = self.chooser.decide(
            self.weights, users, contexts, offers, asked, served
        )
        return Chosen(starts, joined.ids(chosen), np.arange(len(chosen)), propensities)

    def notes(self, visits: WideVisits, shown: Chosen) -> Text:
        """The shown arms' records are logged too, since they may change before the window closes.

        The candidates come last, so that learning need not read past those that were shown.
        """
        described = self._described(list(map(shown.ids.__getitem__, shown.which.tolist())), shown.starts)
        unlisted = visits.listed.source.are(_NULL)
        listed = _field(b',"candidates":', visits.joined.written(), unlisted)
        return weave_column([b',"context":', visits.written.column, *described, *listed])

    def _described(self, ids: list[str], starts: Ints) -> tuple[bytes | Text, ...]:
        """The pieces of `arm_features`. Nearly always every record has room, and then they go as columns."""
        rows = list(map(self.descriptions.live.get, ids, repeat(b"null")))
        names, longest = text.json_column(ids), max(map(len, rows))
        if (np.diff(names.starts).max() + longest + 1) * np.diff(starts).max() <= MAX_LOGGED_BYTES:
            pairs = weave_column([names, b":", text.from_rows(rows)])
            return b',"arm_features":{', pairs.with_commas().grouped(starts), b"}"
        records = [self.records(ids[first:last]) for first, last in pairwise(starts.tolist())]
        return _field(b',"arm_features":', text.json_column(records), [not each for each in records])

    def records(self, arms: list[str]) -> dict[str, msgspec.Raw]:
        """As many of these arms' features as a decision has room for."""
        described, records, room = self.descriptions.live, {}, MAX_LOGGED_BYTES
        for arm in arms:
            if (size := len(record := described.get(arm, b"null")) + len(_encode(arm)) + 2) <= room:
                records[arm], room = msgspec.Raw(record), room - size
        return records


def _field(name: bytes, values: Text, absent: Sequence[bool] | Mask) -> tuple[bytes | Text, Text]:
    """The pieces of a field that some rows leave out."""
    if not np.any(absent):
        return name, values
    count, kept = len(absent), np.logical_not(absent)
    rows = np.where(kept, np.arange(count), count)
    return text.from_rows([b"", name]).take(kept.astype(np.int64)), text.concat([values, text.blank(1)]).take(
        rows
    )
