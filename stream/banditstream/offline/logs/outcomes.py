"""This product's outcomes: JSON lines, plain or gzip, alone or in a recording's folder."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from banditstream.arrays import Floats, Hashes, Ints
from banditstream.errors import InputError
from banditstream.features.encoders import Named, stated_encoders
from banditstream.features.forgiving import Forgiving
from banditstream.features.survey import Survey
from banditstream.files import plain_or_gzip
from banditstream.formats.corrections import MARK
from banditstream.formats.decisions import VERSION, Decision, candidate_ids, is_summed, part_of_decision
from banditstream.offline.logs.arm_history import ArmHistory, Published
from banditstream.offline.logs.batch import Batch, Original, Pools
from banditstream.offline.logs.catalogue import Catalogue
from banditstream.offline.logs.corrections import FinalRewards
from banditstream.offline.logs.encoding import (
    Schema,
    column_names,
    drop_notes,
    fitting_encoder,
    start_counting,
)
from banditstream.offline.logs.log import CANDIDATES, Log, LogOptions, user_hashes
from banditstream.offline.logs.offers import with_offers
from banditstream.offline.logs.selection import FEATURES, Selection
from banditstream.offline.logs.times import times_ms

_PARTLY_KNOWN = "rows whose pool is only partly known (put arms.jsonl beside the outcomes)"
_CANDIDATE_COLUMNS = 64  # of a proposed schema
_LEFT_OUT: dict[str | None, str] = {"overflow": "outcomes left out as the join had no room for them"}

_CHOICE = ("arms", "candidates", "pool", "pool_size", "would_choose", "placement")
_Choice = part_of_decision(*_CHOICE)
_Context = part_of_decision("context", "excluded", "stale", "placement")
_Outcome = part_of_decision(
    *_CHOICE,
    "id",
    "user",
    "ts",
    "context",
    "propensities",
    "rewards",
    "not_shown",
    "pin",
    "excluded",
    "stale",
    "v",
    "seq",
    raw=("arm_features",),
)


@dataclass(frozen=True)
class _Moment:
    """The pool after so many of the catalogue's changes."""

    changes: int


class OutcomesLog(Log):
    def __init__(self, paths: Sequence[Path], options: LogOptions) -> None:
        super().__init__([_outcomes_file(path) for path in paths], options)
        self._selection = Selection(self.paths, options.settings.placement if options.settings else "")
        self._standing_oddities.update(self._selection.oddities)
        if options.settings and (placement := self._selection.placement) != options.settings.placement:
            self.options = options = replace(options, settings=options.settings.of(placement))
        arms_files = dict.fromkeys(plain_or_gzip(path.parent, "arms.jsonl") for path in self.paths)
        self._encoder, arm_encoder = stated_encoders(options.settings)
        if self._encoder is None:
            runs = (run for path in self.paths for _, run in self._selection.records(path, _Context))
            contexts = ([each.context for each in run if not (each.excluded or each.stale)] for run in runs)
            self._encoder, self.schema = fitting_encoder(contexts, "context")
        self.context_dim = self._encoder.dim if self._encoder else 1
        self._context_names = column_names(self._encoder) if self._encoder else [""]

        self._arms_files = [path for path in arms_files if path]
        history = ArmHistory(self._arms_files, arm_encoder, self._selection.placement)
        self.arm_dim, self.arm_schema, self._arm_names = history.arm_dim, history.schema, history.names
        self._standing_oddities.update(history.oddities)
        self._catalogue = Catalogue(history.changes, self.arm_dim)
        self._numbered(self._catalogue.arms)
        self._final = FinalRewards(self.paths if MARK in self._selection.marks else (), self._selection.takes)

        stated = options.settings and options.settings.features.candidate
        self.candidate_schema = None if stated else self._candidates_schema()
        schema = stated or self.candidate_schema
        self._candidate_encoder = (
            None if schema is None else (Named if stated else Forgiving)(schema, "candidate")
        )
        self.candidate_names = column_names(self._candidate_encoder)

    def _candidates_schema(self) -> Schema | None:
        """None if no candidate has features."""
        survey, found = Survey(), False
        for path in self.paths if FEATURES in self._selection.marks else ():
            for _, choices in self._records(path, _Choice, having=FEATURES):
                described = [(choice, offers) for choice in choices if (offers := _offers(choice))]
                found |= bool(described)
                values = (
                    offers.get(str(arm)) for c, offers in described for arm in candidate_ids(c.candidates)
                )
                survey.add(value if isinstance(value, dict) else {} for value in values)
        return survey.schema(_CANDIDATE_COLUMNS) if found else None

    def _batches(self) -> Iterator[Batch]:
        self._strangers = 0
        start_counting(self._candidate_encoder)
        for path in self.paths:
            for lines, outcomes in self._records(path, _Outcome):
                for row in np.flatnonzero(np.array([each.v > VERSION for each in outcomes]))[:1]:
                    raise InputError(
                        f"{path}, line {lines[row]}: this outcome has format version {outcomes[row].v}, "
                        f"and this banditstream reads up to {VERSION}; upgrade it"
                    )
                self._final.apply(outcomes)
                kept = [not (each.excluded or each.stale) for each in outcomes]
                if not all(kept):
                    self._oddities.update(
                        _LEFT_OUT.get(each.excluded, "outcomes left out as stale or not shown")
                        for each, keep in zip(outcomes, kept, strict=True)
                        if not keep
                    )
                    lines, outcomes = list(compress(lines, kept)), list(compress(outcomes, kept))
                yield from self._parts(path, lines, outcomes)
        if strays := self._final.unapplied:
            self._oddities["corrections left out, as their outcomes are not in the log"] = strays
        self._drops.update(drop_notes(self._candidate_encoder, self.candidate_schema is not None))

    def _parts(self, path: Path, lines: list[int], outcomes: list[Decision]) -> Iterator[Batch]:
        """In runs whose distinct pools fit in memory together."""
        times = times_ms([each.ts for each in outcomes], path, lines)
        keys: list[Any] = [candidate_ids(each.candidates) or each.pool for each in outcomes]
        if self._catalogue.arms and None in keys:
            for row, moment in enumerate(self._catalogue.moments(times).tolist()):
                if keys[row] is None and times[row]:
                    keys[row] = _Moment(moment)
        pools = sum(not isinstance(key, tuple) for key in set(keys))
        step = max(1, len(keys) // (pools * self._catalogue.widest // CANDIDATES + 1))
        for at in range(0, len(keys), step):
            part = slice(at, at + step)
            yield self._batch(path, lines[part], outcomes[part], times[part], keys[part])

    def _batch(
        self, path: Path, lines: list[int], outcomes: list[Decision], times: Ints, keys: list[Any]
    ) -> Batch:
        shown, rewards = [each.arms for each in outcomes], [each.rewards or () for each in outcomes]
        given = [each.propensities or (None,) * len(each.arms) for each in outcomes]
        counts = np.array([list(map(len, column)) for column in (shown, rewards, given)], np.int64)
        for row in np.flatnonzero((counts != counts[0]).any(axis=0))[:1]:
            cause = "arms, propensities and rewards differ in length"
            if outcomes[row].rewards is None:
                cause = "it has no `rewards`, so it is a decision and not an outcome"
            raise InputError(f"{path}, line {lines[row]}: {cause}")
        of = np.repeat(np.arange(len(outcomes)), counts[0])  # each row's outcome
        slots = np.arange(len(of)) - (np.cumsum(counts[0]) - counts[0])[of]
        arms = self._numbered(list(chain.from_iterable(shown)))
        would_choose = np.full(len(of), -1)
        for row in np.flatnonzero(np.array([bool(each.would_choose) for each in outcomes])[of]).tolist():
            for arm in (outcomes[of[row]].would_choose or ())[slots[row] :][:1]:
                would_choose[row] = self._number(str(arm))

        undated = np.flatnonzero(times == 0)
        pools, pool_of = self._pools(keys, of, arms)
        known = pools.sizes()[pool_of]
        sizes = np.maximum(
            known, np.array([0 if each.candidates else each.pool_size or 0 for each in outcomes])[of]
        )
        self._oddities[_PARTLY_KNOWN] += int(np.count_nonzero(sizes > known))
        batch = Batch(
            contexts=self._contexts(path, lines, outcomes)[of],
            arms=arms,
            rewards=np.array(list(chain.from_iterable(rewards)), np.float64),
            propensities=np.array(list(chain.from_iterable(given)), np.float64),
            slots=slots,
            pool_of=pool_of,
            pool_sizes=sizes,
            lines=np.array(lines, np.int64)[of],
            users=self._users(outcomes)[of],
            times=None if len(undated) else times[of],
            time_fault=f"{path}, line {lines[undated[0]]}: ts is missing" if len(undated) else "",
            would_choose=would_choose,
            pools=pools,
            arm_ids=self._arm_ids[:],
            arm_features=self._arm_features(int(times.min())),
            source=str(path),
            originals=Original.column(self._originals(outcomes, times)) if self._keeps_originals else None,
        )
        if self._candidate_encoder is not None:
            batch = with_offers(batch, of, list(map(_offers, outcomes)), self._candidate_encoder)
        return self._chosen_and_seen(batch, outcomes, of)

    def _chosen_and_seen(self, batch: Batch, outcomes: list[Decision], of: Ints) -> Batch:
        """A policy fills only the slots that are not pinned, so those are numbered without the others."""
        if not any(each.not_shown or each.pin for each in outcomes):
            return batch
        places = [(outcomes[row], slot) for row, slot in zip(of.tolist(), batch.slots.tolist(), strict=True)]
        unseen = np.array([slot in (each.not_shown or ()) for each, slot in places])
        pinned = np.array([str(each.arms[slot]) in (each.pin or ()) for each, slot in places])
        self._oddities["slots left out as not shown"] += int(np.count_nonzero(unseen))
        self._oddities["slots left out as pinned"] += int(np.count_nonzero(pinned & ~unseen))
        above = np.cumsum(pinned) - pinned
        slots = batch.slots - (above - above[np.arange(len(of)) - batch.slots])
        return replace(batch, slots=slots).take(~(unseen | pinned))

    def _originals(self, outcomes: list[Any], times: Ints) -> Iterator[Original]:
        """An arm has the features that its decision logged, or else those that it was published with."""
        for outcome, time in zip(outcomes, times.tolist(), strict=True):
            logged, offers = msgspec.json.decode(outcome.arm_features), _offers(outcome)
            logged = logged if isinstance(logged, dict) else {}
            listed = list(map(str, candidate_ids(outcome.candidates)))
            for arm in map(str, outcome.arms):
                record = logged[arm] if arm in logged else self._published.features(arm, time)
                place = listed.index(arm) if arm in listed else 0
                yield Original(outcome.context, record, offers.get(arm), place, outcome.user)

    @cached_property
    def _published(self) -> Published:
        return Published(self._arms_files, self._selection.placement)

    def _numbered(self, ids: Sequence[int | str]) -> Ints:
        numbers = {arm: self._number(str(arm)) for arm in dict.fromkeys(ids)}
        return np.fromiter(map(numbers.__getitem__, ids), np.int64, len(ids))

    def _users(self, outcomes: list[Decision]) -> Hashes:
        """An outcome without a user, or with a blank one, stands alone."""
        users: list[object] = [each.id if each.user in (None, "") else each.user for each in outcomes]
        if None in users or "" in users:
            for row in (row for row, user in enumerate(users) if user in (None, "")):
                users[row], self._strangers = f"\0{self._strangers}", self._strangers + 1
        return user_hashes(users)

    def _pools(self, keys: list[Any], of: Ints, arms: Ints) -> tuple[Pools, Ints]:
        """The distinct candidate sets, and each row's."""
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        pool_of = np.fromiter(map(places.__getitem__, keys), np.int64, len(keys))[of]
        moments = {key: moment for key in places if (moment := self._moment(key)) is not None}
        rebuilt = {moment: self._catalogue.pool(moment) for moment in sorted(set(moments.values()))}
        members: list[Any] = [
            rebuilt[moments[key]]
            if key in moments
            else self._members(map(str, key if isinstance(key, tuple) else self._seen[0][key]))
            for key in places
        ]
        # Another system, in shadow mode, may show an arm from outside the pool. It was a candidate there.
        for row in np.flatnonzero(~Pools.of(members).hold(pool_of, arms)).tolist():
            key = (int(pool_of[row]), int(arms[row]), None)
            if key not in places:
                places[key] = len(members)
                members.append(np.append(members[key[0]], key[1]))
            pool_of[row] = places[key]
        return Pools.of(members), pool_of

    def _contexts(self, path: Path, lines: Sequence[int], outcomes: Sequence[Decision]) -> Floats:
        if self._encoder is None:
            return np.ones((len(outcomes), 1))
        contexts, refused = self._encoder.encode([outcome.context for outcome in outcomes])
        for row, cause in sorted(refused.items())[:1]:
            raise InputError(f"{path}, line {lines[row]}: {cause}")
        return contexts

    def _arm_features(self, time: int) -> Floats:
        lacking = len(self._arm_ids) - len(self._catalogue.arms)
        if self.arm_dim:
            self._oddities["arms that arms.jsonl lacks (their features are zeros)"] = lacking
        return np.pad(self._catalogue.features(time), ((0, lacking), (0, 0)))

    def _moment(self, key: object) -> int | None:
        """When the catalogue had this pool, if it ever did."""
        if isinstance(key, _Moment):
            return key.changes
        if not isinstance(key, int) or not self._catalogue.arms:
            return None
        return (self._catalogue.summed if is_summed(key) else self._sorted).get(key)

    @cached_property
    def _sorted(self) -> dict[int, int]:
        sizes = {
            key: size for key, size in self._seen[1].items() if isinstance(key, int) and not is_summed(key)
        }
        return self._catalogue.sorted_numbers(sizes)

    @cached_property
    def _seen(self) -> tuple[dict[object, set[int | str]], dict[object, int | None]]:
        """From a pass of its own: the arms seen under each `pool` number, and the size that it states."""
        seen: dict[object, set[int | str]] = defaultdict(set)
        sizes: dict[object, int | None] = {}
        for path in self.paths:
            for _, choices in self._records(path, _Choice):
                for choice in choices:
                    ours = choice.arms if choice.would_choose is None or choice.pool is None else ()
                    seen[choice.pool].update(
                        ours, choice.would_choose or (), candidate_ids(choice.candidates)
                    )
                    if not choice.candidates:
                        sizes[choice.pool] = choice.pool_size
        seen[None].update(self._catalogue.arms)
        return seen, sizes

    def _records(
        self, path: Path, kind: Any, having: bytes = b""
    ) -> Iterator[tuple[list[int], list[Decision]]]:
        for lines, records in self._selection.records(path, kind, having):
            for line, record in zip(lines, records, strict=True):
                if record.candidates and dict in map(type, record.candidates):
                    ids = candidate_ids(record.candidates)
                    if "" in ids or not set(map(type, ids)) <= {int, str}:
                        raise InputError(
                            f"{path}, line {line}: a candidate has no id that is text or a whole number"
                        )
            yield lines, records


def _offers(decision: Decision) -> dict[str, Any]:
    """The features of the candidates that have any, by id."""
    objects = (each for each in decision.candidates or () if isinstance(each, dict))
    return {str(each.get("id")): each["features"] for each in objects if each.get("features")}


def _outcomes_file(path: Path) -> Path:
    found = plain_or_gzip(path, "outcomes.jsonl") if path.is_dir() else path
    if found is None:
        raise InputError(f"{path} has no outcomes.jsonl; `banditstream record` and `replay` write one")
    return found
