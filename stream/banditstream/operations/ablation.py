"""What each field does to the wide model's estimates, found by scoring without it.

The model keeps only hashes, so the names come from the decisions in hand.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from banditstream.arrays import Floats, Hashes
from banditstream.engine.descriptions import Descriptions, enter
from banditstream.features.catalogue import Catalogue
from banditstream.features.choice import without
from banditstream.features.sparse import Values, encode_arms, encode_candidates, encode_contexts, hash_users
from banditstream.formats.decisions import Decision, candidate_ids
from banditstream.model.wide.kernels import Work
from banditstream.model.wide.weights import Weights
from banditstream.operations.influence import OWN

_USER, _PLACE = "the user", "its place in the list"
IN_NO_FIELD = (_USER, _PLACE, OWN)
_MOST_FIELDS = 100  # on each side, the commonest first
_MOST_OFFERS = 100_000


class Effect(NamedTuple):
    name: str
    of: str  # "context" or "arm"
    by_offer: Floats  # in log-odds, less the mean among the same request's offers


class Ablation:
    """Scores decisions again, with the present weights and the arms' present records."""

    def __init__(self, weights: Weights, described: Descriptions, decisions: Sequence[Decision]) -> None:
        sizes = np.cumsum([len(each.candidates or described.live) for each in decisions])
        decisions = decisions[: max(1, int(sizes.searchsorted(_MOST_OFFERS)))]
        records = described.changes(whole=True)
        if all(each.candidates for each in decisions):
            named = {str(arm) for each in decisions for arm in candidate_ids(each.candidates)}
            records = {arm: records[arm] for arm in named if arm in records}
        enter(catalogue := Catalogue(), records)
        joined = catalogue.join(encode_candidates(_json([each.candidates for each in decisions]))[0])
        self._weights, self._work, self._offers = weights, Work.new(), joined.offers
        self._users = hash_users([each.user for each in decisions])
        self._contexts = encode_contexts(_json([each.context for each in decisions]))[0]
        self.ids = joined.ids(np.arange(len(joined.lines)))
        self.estimates, steady, own = weights.score(self._users, self._contexts, self._offers, self._work)
        self.widths: Floats = np.sqrt(steady + own)
        items = [each for one in decisions for each in one.candidates or () if isinstance(each, dict)]
        self._samples = {
            "context": [each.context for each in decisions],
            "arm": [each.get("features") for each in items[:2000]]
            + [msgspec.json.decode(each) for each in list(records.values())[:2000] if each],
        }

    def effects(self) -> Iterator[Effect]:
        offers = self._offers
        for name, fields in self._fields("context"):
            yield self._effect(name, "context", contexts=without(self._contexts, fields))
        for name, fields in self._fields("arm"):
            yield self._effect(name, "arm", offers=offers._replace(features=without(offers.features, fields)))
        yield self._effect(_USER, "context", users=~self._users)
        yield self._effect(OWN, "arm", offers=offers._replace(arms=~offers.arms))
        yield self._effect(_PLACE, "arm", offers=offers._replace(places=0 * offers.places))

    def _effect(self, name: str, side: str, **changed: Any) -> Effect:
        given: dict[str, Any] = {"users": self._users, "contexts": self._contexts, "offers": self._offers}
        lost = self.estimates - self._weights.score(**given | changed, work=self._work)[0]
        sizes = np.diff(self._offers.starts)
        requests = np.repeat(np.arange(len(sizes)), sizes)
        return Effect(name, side, lost - np.bincount(requests, lost)[requests] / sizes[requests])

    def _fields(self, side: str) -> Iterator[tuple[str, Hashes]]:
        found: dict[str, list[Any]] = defaultdict(list)
        for sample in self._samples[side]:
            for name, alone in _leaves(sample):
                found[name].append(alone)
        encode = encode_contexts if side == "context" else encode_arms
        for name, _ in Counter({name: len(each) for name, each in found.items()}).most_common(_MOST_FIELDS):
            yield name or "the list", np.unique(encode(_json(found[name][:50]))[0].keys >> np.uint64(32))


def _leaves(value: Any) -> Iterator[tuple[str, Any]]:
    """Each field's dotted name, with a value that has only that field."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from ((f"{key}.{name}" if name else key, {key: alone}) for name, alone in _leaves(inner))
    elif value is not None:
        yield "", value


def _json(rows: Sequence[Any]) -> Values:
    return Values.of(list(map(msgspec.json.encode, rows)))
