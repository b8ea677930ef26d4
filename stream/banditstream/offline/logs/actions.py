"""What Vowpal Wabbit's two formats share: each event brings its own actions, with their features."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from banditstream.arrays import Floats
from banditstream.errors import InputError
from banditstream.features.encoders import Encoder, Named, stated_encoders
from banditstream.features.survey import Survey
from banditstream.features.values import FieldPath
from banditstream.offline.logs.batch import Batch, Original, Pools
from banditstream.offline.logs.encoding import column_names, drop_notes, start_counting
from banditstream.offline.logs.log import Log, LogOptions
from banditstream.offline.logs.offers import with_offers

_RUN = 2048  # events
_COLUMNS, _HYBRID_COLUMNS = 256, 64  # of a proposed schema; the hybrid model pairs contexts' with arms'
_THINNED = "events left out at random, so that all had the same chance to be logged (pdrop)"


class Action(NamedTuple):
    name: str | None  # its tag or id, if it has one
    labels: str  # its features that are text, which stand in for a name
    features: dict[str, Any]


class Event(NamedTuple):
    line: int
    context: dict[str, Any]
    actions: Sequence[Action]  # the ones offered
    shown: int  # a place in `actions`
    reward: float
    propensity: float  # NaN if the event has none
    places: Sequence[int] = ()  # each action's number in the file, from 1, if it is not its place here
    offers_all: bool = False  # every arm in the log was a candidate
    time_ms: int = 0
    kept: float = 1.0  # the chance that the event was logged at all


class ActionsLog(Log):
    """Opening reads the log, to name the arms and to fit any schema that the settings do not state."""

    def __init__(self, paths: Sequence[Path], options: LogOptions) -> None:
        super().__init__(paths, options)
        for folder in (path for path in paths if path.is_dir()):
            raise InputError(f"{folder} is a folder; name the files in it, in order, as in {folder}/*")
        self._by_labels, self._least_kept = self._actions_move(), 1.0
        contexts, arms = Survey(absent_is_zero=True), Survey(absent_is_zero=True)
        self._first: dict[str, dict[str, Any]] = {}  # each arm's features
        varying: set[FieldPath] = set()
        for _, events in self._runs(Counter()):
            contexts.add(event.context for event in events)
            self._least_kept = min(self._least_kept, *(event.kept for event in events))
            offered = {(arm, id(a)): (arm, a) for event in events for arm, a in self._offers(event)}.values()
            arms.add(action.features for _, action in offered)
            for arm, action in offered:
                if (first := self._first.setdefault(arm, action.features)) != action.features:
                    varying.update(_differences(first, action.features))
        self._everyone = self._members(self._first)

        self._encoder, arm_encoder = stated_encoders(options.settings)
        if self._encoder is None:
            self.arm_schema = arms.schema(_HYBRID_COLUMNS) or None
            self.schema = contexts.schema(_HYBRID_COLUMNS if self.arm_schema else _COLUMNS)
            self._encoder = Named(self.schema)
            arm_encoder = Named(self.arm_schema, "arm") if self.arm_schema else None
        self._arm_encoder = arm_encoder if any(self._first.values()) else None
        self.context_dim, self._context_names = self._encoder.dim, column_names(self._encoder)
        self.arm_dim = self._arm_encoder.dim if self._arm_encoder else 0
        self._arm_names = column_names(self._arm_encoder)
        start_counting(self._arm_encoder)
        self._first_vectors = self._vectors(self._arm_ids, [self._first[arm] for arm in self._arm_ids])
        self._standing_oddities.update(drop_notes(self._arm_encoder, self.arm_schema is not None))
        stated = options.settings and options.settings.features.candidate
        self.candidate_schema = None if stated else arms.schema(_HYBRID_COLUMNS, varying) or None
        schema = stated or self.candidate_schema
        self._candidate_encoder = Named(schema, "candidate") if schema else None
        self.candidate_names = column_names(self._candidate_encoder)
        start_counting(self._candidate_encoder)  # the fields that it leaves out are the arms' own

    @abstractmethod
    def _events(self, path: Path, oddities: Counter[str]) -> Iterator[Event]:
        """What is skipped is counted in `oddities`."""

    def _runs(self, oddities: Counter[str]) -> Iterator[tuple[Path, list[Event]]]:
        for path in self.paths:
            events = self._events(path, oddities)
            while run := list(islice(events, _RUN)):
                yield path, run

    def _actions_move(self) -> bool:
        """Whether actions without names change places, so that a number is not one arm."""
        labels: dict[int, str] = {}
        for _, events in self._runs(Counter()):
            if all(action.name for action in events[0].actions) and not labels:
                return False
            for event in events:
                for place, action in zip(_places(event), event.actions, strict=True):
                    if not action.name and labels.setdefault(place, action.labels) != action.labels:
                        return True
        return False

    def _offers(self, event: Event) -> Iterator[tuple[str, Action]]:
        """Each action with its arm id. Twins get their numbers added, so that they stay two candidates."""
        ids = [action.name or (self._by_labels and action.labels) or "" for action in event.actions]
        if "" in ids or len(set(ids)) < len(ids):
            counts = Counter(ids)
            ids = [
                f"{arm} {place}".strip() if not arm or counts[arm] > 1 else arm
                for arm, place in zip(ids, _places(event), strict=True)
            ]
        return zip(ids, event.actions, strict=True)

    def _batches(self) -> Iterator[Batch]:
        rng = np.random.default_rng(0)
        features, vectors = dict(self._first), self._first_vectors
        for path, events in self._runs(self._oddities):
            lots = rng.random(len(events)).tolist()
            kept = [
                event for event, lot in zip(events, lots, strict=True) if lot * event.kept < self._least_kept
            ]
            self._oddities[_THINNED] += len(events) - len(kept)
            if not kept:
                continue
            offers = [dict(self._offers(event)) for event in kept]
            # The earliest in the run, so that no later change leaks back.
            earliest = {arm: action.features for each in offers[::-1] for arm, action in each.items()}
            if changed := {arm: new for arm, new in earliest.items() if new != features[arm]}:
                features |= changed
                vectors = vectors.copy()
                vectors[list(map(self._number, changed))] = self._vectors(
                    list(changed), list(changed.values())
                )
            batch = self._batch(path, kept, offers, vectors)
            if self._candidate_encoder:
                described = [{arm: action.features for arm, action in each.items()} for each in offers]
                batch = with_offers(batch, np.arange(len(batch)), described, self._candidate_encoder)
            yield batch

    def _batch(
        self, path: Path, events: list[Event], offers: list[dict[str, Action]], vectors: Floats
    ) -> Batch:
        assert self._encoder is not None
        contexts, refused = self._encoder.encode([event.context for event in events])
        for row, cause in sorted(refused.items())[:1]:
            raise InputError(f"{path}, line {events[row].line}: {cause}")
        keys = [
            None if event.offers_all else frozenset(each) for event, each in zip(events, offers, strict=True)
        ]
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        pools = Pools.of([self._everyone if key is None else self._members(key) for key in places])
        pool_of = np.array([places[key] for key in keys], np.int64)
        shown = [self._number(list(each)[event.shown]) for event, each in zip(events, offers, strict=True)]
        times = np.array([event.time_ms for event in events], np.int64)
        undated = [event.line for event in events if not event.time_ms] if times.any() else []
        return Batch(
            contexts=contexts,
            arms=np.array(shown, np.int64),
            rewards=np.array([event.reward for event in events], np.float64),
            propensities=np.array([event.propensity for event in events], np.float64),
            slots=np.zeros(len(events), np.int64),
            pool_of=pool_of,
            pool_sizes=pools.sizes()[pool_of],
            lines=np.array([event.line for event in events], np.int64),
            times=times if times.all() else None,
            time_fault=f"{path}, line {undated[0]}: Timestamp is missing or unreadable" if undated else "",
            pools=pools,
            arm_ids=self._arm_ids[:],
            arm_features=vectors,
            originals=Original.column(map(_original, events)) if self._keeps_originals else None,
            source=str(path),
        )

    def _vectors(self, arms: Sequence[str], features: list[dict[str, Any]]) -> Floats:
        encoder: Encoder | None = self._arm_encoder
        vectors, refused = encoder.encode(features) if encoder else (np.zeros((len(arms), 0)), {})
        for row, cause in sorted(refused.items())[:1]:
            raise InputError(f"{self.name}: action {arms[row]!r}: {cause}")
        return vectors


def _original(event: Event) -> Original:
    """The actions' order in the file is the site's own."""
    places = _places(event)
    place = sum(other < places[event.shown] for other in places)
    return Original(event.context, None, event.actions[event.shown].features, place)


def _differences(one: Any, other: Any, path: FieldPath = ()) -> Iterator[FieldPath]:
    if isinstance(one, dict) or isinstance(other, dict):
        one, other = (side if isinstance(side, dict) else {} for side in (one, other))
        for key in one.keys() | other.keys():
            yield from _differences(one.get(key), other.get(key), (*path, key))
    elif one != other:
        yield path


def _places(event: Event) -> Sequence[int]:
    return event.places or range(1, len(event.actions) + 1)
