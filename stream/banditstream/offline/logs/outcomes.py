"""This product's outcomes: JSON lines, plain or gzip, alone or in a recording's folder."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.errors import InputError
from banditstream.features.encoders import stated_encoders
from banditstream.files import plain_or_gzip
from banditstream.formats.decisions import arm_term, pool_number, sorted_pool_number
from banditstream.formats.events import Features, Time
from banditstream.offline.logs.arm_history import ArmHistory, pools_over_time
from banditstream.offline.logs.batch import Batch, Pools
from banditstream.offline.logs.encoding import column_names, fitting_encoder
from banditstream.offline.logs.files import json_lines
from banditstream.offline.logs.log import Log, LogOptions, user_hashes
from banditstream.offline.logs.times import times_ms

_VERSION = 1
_PARTLY_KNOWN = "rows whose pool is only partly known (put arms.jsonl beside the outcomes)"


class _Choice(msgspec.Struct, gc=False, kw_only=True):
    """The fields that the first pass needs."""

    arms: tuple[int | str, ...]
    candidates: tuple[int | str, ...] | None = None
    pool: int | str | None = None
    pool_size: Annotated[int, msgspec.Meta(ge=0, le=10**9)] = 0
    would_choose: tuple[int | str, ...] | None = None
    excluded: str | None = None
    stale: bool = False
    v: int = _VERSION


class _Outcome(_Choice, gc=False, kw_only=True):
    rewards: tuple[float, ...]
    id: int | str | None = None
    user: int | str | None = None
    ts: Time | None = None
    propensities: tuple[float | None, ...] | None = None
    context: Features | None = None


class OutcomesLog(Log):
    def __init__(self, paths: Sequence[Path], options: LogOptions) -> None:
        super().__init__([_outcomes_file(path) for path in paths], options)
        arms_files = dict.fromkeys(plain_or_gzip(path.parent, "arms.jsonl") for path in self.paths)
        self._encoder, arm_encoder = stated_encoders(options.settings)
        if self._encoder is None:
            runs = (run for path in self.paths for _, run in json_lines(path, _Outcome) if run)
            contexts = [outcome.context for outcome in next(runs, [])]
            self._encoder, self.schema = fitting_encoder(contexts, "context")
        self.context_dim = self._encoder.dim if self._encoder else 1
        self._context_names = column_names(self._encoder) if self._encoder else [""]

        history = ArmHistory([path for path in arms_files if path], arm_encoder)
        self.arm_dim, self.arm_schema = history.arm_dim, history.schema
        self._arm_names = history.names
        self._changes = history.changes
        self._arm_oddities.update(history.oddities)
        added = [change for change in self._changes if change.features is not None]
        self._update_features = np.array([change.features for change in added])
        self._update_times = [change.time_ms for change in added]
        self._update_arms = np.array([self._number(change.arm) for change in added], np.int64)
        self._described = len(self._arm_ids)

    def _batches(self) -> Iterator[Batch]:
        for path in self.paths:
            for lines, outcomes in json_lines(path, _Outcome):
                for row in np.flatnonzero(np.array([each.v > _VERSION for each in outcomes]))[:1]:
                    raise InputError(
                        f"{path}, line {lines[row]}: this outcome has format version {outcomes[row].v}, "
                        f"and this banditstream reads up to {_VERSION}; upgrade it"
                    )
                kept = [not (each.excluded or each.stale) for each in outcomes]
                self._oddities["outcomes left out as stale or not shown"] += kept.count(False)
                if any(kept):
                    yield self._batch(path, list(compress(lines, kept)), list(compress(outcomes, kept)))

    def _batch(self, path: Path, lines: list[int], outcomes: list[_Outcome]) -> Batch:
        shown, rewards = [each.arms for each in outcomes], [each.rewards for each in outcomes]
        given = [each.propensities or (None,) * len(each.arms) for each in outcomes]
        counts = np.array([list(map(len, column)) for column in (shown, rewards, given)], np.int64)
        for row in np.flatnonzero((counts != counts[0]).any(axis=0))[:1]:
            raise InputError(f"{path}, line {lines[row]}: arms, propensities and rewards differ in length")
        of = np.repeat(np.arange(len(outcomes)), counts[0])  # each row's outcome
        slots = np.arange(len(of)) - (np.cumsum(counts[0]) - counts[0])[of]
        arms = self._numbered(list(chain.from_iterable(shown)))
        would_choose = np.full(len(of), -1)
        for row in np.flatnonzero(np.array([bool(each.would_choose) for each in outcomes])[of]).tolist():
            for arm in (outcomes[of[row]].would_choose or ())[slots[row] :][:1]:
                would_choose[row] = self._number(str(arm))

        times = times_ms([each.ts for each in outcomes], path, lines)
        undated = np.flatnonzero(times == 0)
        pools, pool_of = self._pools(outcomes, times, of, arms)
        known = pools.sizes()[pool_of]
        sizes = np.maximum(
            known, np.array([0 if each.candidates else each.pool_size for each in outcomes])[of]
        )
        self._oddities[_PARTLY_KNOWN] += int(np.count_nonzero(sizes > known))
        users = [each.id if each.user is None else each.user for each in outcomes]
        if None in users:
            users = [
                f"{path}:{line}" if user is None else user for user, line in zip(users, lines, strict=True)
            ]
        return Batch(
            contexts=self._contexts(path, lines, outcomes)[of],
            arms=arms,
            rewards=np.array(list(chain.from_iterable(rewards)), np.float64),
            propensities=np.array(list(chain.from_iterable(given)), np.float64),
            slots=slots,
            pool_of=pool_of,
            pool_sizes=sizes,
            lines=np.array(lines, np.int64)[of],
            users=user_hashes(users)[of],
            times=None if len(undated) else times[of],
            time_fault=f"{path}, line {lines[undated[0]]}: ts is missing" if len(undated) else "",
            would_choose=would_choose,
            pools=pools,
            arm_ids=self._arm_ids[:],
            arm_features=self._arm_features(int(times.min())),
            source=str(path),
        )

    def _numbered(self, ids: Sequence[int | str]) -> Ints:
        numbers = {arm: self._number(str(arm)) for arm in dict.fromkeys(ids)}
        return np.fromiter(map(numbers.__getitem__, ids), np.int64, len(ids))

    def _pools(self, outcomes: list[_Outcome], times: Ints, of: Ints, arms: Ints) -> tuple[Pools, Ints]:
        """The distinct candidate sets, and each row's."""
        keys: list[Any] = [each.candidates or each.pool for each in outcomes]
        if self._changes and None in keys:
            starts, pools_then = self._timeline
            for row, place in enumerate(np.searchsorted(starts, times, "right").tolist()):
                if keys[row] is None and times[row]:
                    keys[row] = pools_then[max(0, place - 1)]
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        pool_of = np.fromiter(map(places.__getitem__, keys), np.int64, len(keys))[of]
        sets = [key if isinstance(key, tuple | frozenset) else self._numbered_pools[key] for key in places]
        members = [self._members(map(str, ids)) for ids in sets]
        # Another system, in shadow mode, may show an arm from outside the pool. It was a candidate there.
        for row in np.flatnonzero(~Pools.of(members).hold(pool_of, arms)).tolist():
            key = (int(pool_of[row]), int(arms[row]), None)
            if key not in places:
                places[key] = len(members)
                members.append([*members[key[0]], key[1]])
            pool_of[row] = places[key]
        return Pools.of(members), pool_of

    def _contexts(self, path: Path, lines: Sequence[int], outcomes: Sequence[_Outcome]) -> Floats:
        if self._encoder is None:
            return np.ones((len(outcomes), 1))
        contexts, refused = self._encoder.encode([outcome.context for outcome in outcomes])
        for row, cause in sorted(refused.items())[:1]:
            raise InputError(f"{path}, line {lines[row]}: {cause}")
        return contexts

    def _arm_features(self, time: int) -> Floats:
        """As they were at `time`, so that no later update leaks back. Arms added later have their first."""
        features = np.zeros((len(self._arm_ids), self.arm_dim))
        if self.arm_dim:
            done = bisect_right(self._update_times, time)
            order = np.concatenate([np.arange(done)[::-1], np.arange(done, len(self._update_times))])
            arms, first = np.unique(self._update_arms[order], return_index=True)
            features[arms] = self._update_features[order[first]]
            lacking = len(features) - self._described
            self._oddities["arms that arms.jsonl lacks (their features are zeros)"] = lacking
        return features

    @cached_property
    def _timeline(self) -> tuple[list[int], list[frozenset[str]]]:
        pools = {time: frozenset(pool) for time, pool in pools_over_time(self._changes)}
        return list(pools), list(pools.values())

    @cached_property
    def _numbered_pools(self) -> dict[int | str | None, frozenset[str]]:
        """Each `pool` number's arms: rebuilt from arms.jsonl, or else those seen under that number."""
        seen: dict[int | str | None, set[int | str]] = defaultdict(set)
        for path in self.paths:
            for _, choices in json_lines(path, _Choice):
                for choice in choices:
                    ours = choice.arms if choice.would_choose is None or choice.pool is None else ()
                    seen[choice.pool].update(ours, choice.would_choose or (), choice.candidates or ())
        seen[None].update(change.arm for change in self._changes if change.features is not None)
        pools = {number: frozenset(map(str, arms)) for number, arms in seen.items()}
        for _, pool in pools_over_time(self._changes):
            for number in (pool_number(sum(map(arm_term, pool))), sorted_pool_number(pool)):
                if number in pools:
                    pools[number] = frozenset(pool)
        return pools


def _outcomes_file(path: Path) -> Path:
    found = plain_or_gzip(path, "outcomes.jsonl") if path.is_dir() else path
    if found is None:
        raise InputError(f"{path} has no outcomes.jsonl; `banditstream record` and `replay` write one")
    return found
