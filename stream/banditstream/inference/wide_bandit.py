"""The wide model as a library: JSON-like contexts and candidates, with no schema."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, pairwise
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from banditstream.arrays import Hashes, Ints
from banditstream.errors import InputError
from banditstream.features.catalogue import Catalogue, Joined
from banditstream.features.sparse import (
    Values,
    encode_arms,
    encode_candidates,
    encode_contexts,
    hash_arms,
    hash_users,
)
from banditstream.formats.decisions import DEPLOY, LEARN
from banditstream.formats.events import MAX_SLOTS, Id
from banditstream.model import checks
from banditstream.model.spec import Visits
from banditstream.model.wide.chooser import WideChooser
from banditstream.model.wide.rows import Showings, Sparse
from banditstream.model.wide.spec import WideSpec
from banditstream.model.wide.storage import Stored, read_wide_model, write_wide_model
from banditstream.model.wide.weights import Weights

Json = Mapping[str, Any] | Sequence[Any] | None


class Visit(NamedTuple):
    """A request. A candidate is an id, or `{"id": ..., "features": {...}}`; with none, all arms are."""

    context: Json = None
    candidates: Sequence[Any] | None = None
    user: str | int | None = None
    slots: int = 1


@dataclasses.dataclass(slots=True)
class Slate:
    """The arms for a visit's slots, as text. Hand it to `learn` with their rewards."""

    arms: list[str]
    propensities: list[float]
    _batch: Showings = dataclasses.field(repr=False, compare=False)
    _first: int = dataclasses.field(repr=False, compare=False)
    _expected: bool = dataclasses.field(repr=False, compare=False)


class WideBandit:
    """A contextual bandit for many arms and named features. docs/wide.md describes the model.

    A call that raises `InputError` leaves the model unchanged. Calls must not overlap between threads.
    """

    def __init__(
        self, *, ordered: bool = False, alpha: float | None = None, half_life_s: float | None = None,
        max_memory_mb: float = 128.0, seed: int = 0,
    ) -> None:  # fmt: skip
        """With `ordered`, candidates come best first, and the model starts from that order."""
        self._start(
            WideSpec(ordered, alpha=alpha, half_life_s=half_life_s, max_memory_mb=max_memory_mb, seed=seed)
        )

    def _start(self, spec: WideSpec) -> None:
        self.spec, self._draws = spec, 0
        self._weights, self._catalogue = Weights(spec), Catalogue()
        self._exploring, self._greedy = WideChooser(spec, (0, 1, 0, 0)), WideChooser(spec, (0, 0, 1, 0))

    @property
    def outcomes(self) -> int:
        """How many rewards it has learned, zeros included."""
        return self._weights.outcomes

    def add_arm(self, arm: str | int, features: Json = None) -> None:
        """Add an arm, or give one new features."""
        self.add_arms({arm: features})

    def add_arms(self, arms: Mapping[Any, Json]) -> None:
        features, causes = encode_arms(_values(arms.values(), "features"))
        ids = _ids(arms)
        for at, cause in causes.items():
            raise InputError(f"arm {ids[at]!r}: {cause}")
        self._catalogue.publish(ids, features)

    def retire_arm(self, arm: str | int) -> None:
        """It is not chosen again, even as a candidate with features, unless it is added again."""
        self._catalogue.retire(_ids([arm]))

    def choose(
        self, context: Json = None, candidates: Sequence[Any] | None = None, *, user: str | int | None = None,
        slots: int = 1, explore: bool = True, expect: bool = False,
    ) -> Slate:  # fmt: skip
        """The arms with the highest bounds or, without `explore`, the highest estimates.

        With `expect`, the arms are explored less until `learn` gets this slate, which it then must.
        """
        return self.choose_batch([Visit(context, candidates, user, slots)], explore=explore, expect=expect)[0]

    def choose_batch(
        self, visits: Sequence[Visit], *, explore: bool = True, expect: bool = False
    ) -> list[Slate]:
        count, (users, contexts, joined) = len(visits), self._encode(visits)
        if not all(
            isinstance(visit.slots, int | np.integer) and 0 < visit.slots <= MAX_SLOTS for visit in visits
        ):
            raise InputError(f"slots must be a whole number from 1 to {MAX_SLOTS}")
        slots = np.minimum(
            np.array([visit.slots for visit in visits], np.int64), np.diff(joined.offers.starts)
        )
        keys = np.arange(self._draws, self._draws + count, dtype=np.uint64) * np.uint64(0xD1342543DE82EF95)
        self._draws += count
        requests = Visits(
            np.full(count, LEARN if explore else DEPLOY), keys, slots, np.full(count, bool(expect))
        )
        chooser = self._exploring if explore else self._greedy
        starts, chosen, propensities = chooser.decide(self._weights, users, contexts, joined.offers, requests)
        shown = Showings.of(users, contexts, joined.offers, starts, chosen)
        if expect:
            self._weights.expect(shown.arms)
            chooser.forget_pending()
        ids, chances = joined.ids(chosen), propensities.tolist()
        return [Slate(ids[a:b], chances[a:b], shown, a, expect) for a, b in pairwise(starts.tolist())]

    def score(
        self, context: Json = None, candidates: Sequence[Any] | None = None, *, user: str | int | None = None
    ) -> dict[str, tuple[float, float]]:
        """Each candidate's estimate and width, in log-odds and up to a constant that all of them share."""
        users, contexts, joined = self._encode([Visit(context, candidates, user)])
        means, steady, own = self._weights.score(users, contexts, joined.offers, self._greedy.work)
        scores = zip(means.tolist(), np.sqrt(steady + own).tolist(), strict=True)
        return dict(zip(joined.ids(np.arange(len(means))), scores, strict=True))

    def shown(self, visit: Visit, arms: Sequence[str | int]) -> Slate:
        """The slate of a visit that something else decided, so that `learn` can take a log."""
        users, contexts, joined = self._encode([visit])
        ids, requests = _ids(arms), np.zeros(len(arms), np.int64)
        hashed = hash_arms(ids)
        places, features = self._catalogue.shown(joined, hashed)
        showings = Showings(
            users[requests], contexts.take(requests), hashed, places, features, np.arange(len(ids))
        )
        return Slate(ids, [], showings, 0, False)

    def learn(self, slate: Slate, rewards: ArrayLike, *, now_s: float = 0.0) -> None:
        """Take in a reward for each slot. `now_s` is the time that `half_life_s` goes by."""
        self.learn_batch([slate], rewards, now_s=now_s)

    def learn_batch(self, slates: Sequence[Slate], rewards: ArrayLike, *, now_s: float = 0.0) -> None:
        """`rewards` has one number for each slot of each slate, in order."""
        values = checks.vector("rewards", np.ravel(rewards), sum(len(slate.arms) for slate in slates))
        now_ms, done = round(1000 * checks.number("now_s", now_s)), 0
        for _, group in groupby(slates, lambda slate: id(slate._batch)):
            rows: list[int] = []
            closing: list[int] = []
            for slate in group:
                own = range(slate._first, slate._first + len(slate.arms))
                rows += own
                closing += own if slate._expected else ()
                batch, slate._expected = slate._batch, False
            self._weights.expect(batch.arms[closing], -1.0)
            shown, times = batch.take(np.array(rows, np.int64)), np.full(len(rows), now_ms)
            self._weights.learn(shown, values[done : done + len(rows)], times, self._greedy.work)
            done += len(rows)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a versioned file without pickle, atomically. Open windows are not kept."""
        write_wide_model(Path(path), Stored(self.spec, self._weights, *self._catalogue.rows(), self._draws))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a file from `save` or from `banditstream model export`."""
        return cls.of(read_wide_model(Path(path)))

    @classmethod
    def of(cls, stored: Stored) -> Self:
        model = cls.__new__(cls)
        model._start(stored.spec)
        model._weights, model._draws = stored.weights, stored.draws
        model._catalogue.publish(stored.arms, stored.features)
        model._catalogue.restore_retired(stored.retired)
        return model

    def _encode(self, visits: Sequence[Visit]) -> tuple[Hashes, Sparse, Joined]:
        contexts, causes = encode_contexts(_values((visit.context for visit in visits), "context"))
        listed, more = encode_candidates(_values((visit.candidates for visit in visits), "candidates"))
        joined = self._catalogue.join(listed)
        empty: Ints = np.flatnonzero(np.diff(joined.offers.starts) == 0)
        for at, cause in sorted((dict.fromkeys(empty.tolist(), _NO_ARMS) | more | causes).items()):
            raise InputError(cause if len(visits) == 1 else f"visit {at}: {cause}")
        return hash_users([visit.user for visit in visits]), contexts, joined


_NO_ARMS = "there are no arms to choose from: add them, or give candidates as objects with an id"


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} is not a JSON type")


_ENCODE = msgspec.json.Encoder(enc_hook=_plain).encode


def _values(rows: Iterable[Any], name: str) -> Values:
    """NaN and infinity become null, which is a missing value."""
    try:
        return Values.of(list(map(_ENCODE, rows)))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot be written as JSON: {error}") from None


def _ids(arms: Iterable[Any]) -> list[str]:
    try:
        return list(map(str, msgspec.json.decode(_ENCODE(list(arms)), type=list[Id])))
    except (TypeError, ValueError, msgspec.DecodeError) as error:
        raise InputError(f"an arm's id must be a whole number or 1 to 256 letters: {error}") from None
