"""This product's outcomes: JSON lines, plain or gzip, alone or in a recording's folder."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from banditstream.arrays import Floats
from banditstream.engine.pool import pool_version
from banditstream.errors import InputError
from banditstream.offline.logs.arm_history import Features, Time, pools_over_time, read_changes, time_ms
from banditstream.offline.logs.batch import Batch, Pools
from banditstream.offline.logs.encoding import fitting_encoder, stated_encoders
from banditstream.offline.logs.files import json_lines, plain_or_gzip
from banditstream.offline.logs.log import Log, LogOptions, arm_order, user_hashes

_VERSION = 1


class _Choice(msgspec.Struct, gc=False, kw_only=True):
    """The fields that the first pass needs."""

    arms: list[int | str]
    candidates: list[int | str] | None = None
    pool: int | str | None = None
    pool_size: int = 0
    would_choose: list[int | str] | None = None
    excluded: str | None = None
    stale: bool = False
    v: int = _VERSION


class _Outcome(_Choice, gc=False, kw_only=True):
    rewards: list[float]
    id: int | str | None = None
    user: int | str | None = None
    ts: Time = None
    propensities: list[float | None] | None = None
    context: Features = None


class OutcomesLog(Log):
    def __init__(self, paths: Sequence[Path], options: LogOptions) -> None:
        super().__init__([_outcomes_file(path) for path in paths], options)
        arms_files = dict.fromkeys(plain_or_gzip(path.parent, "arms.jsonl") for path in self.paths)
        changes = [(change, path) for path in arms_files if path for change in read_changes(path)]
        changes.sort(key=lambda pair: pair[0].time_ms)
        self._changes = [change for change, _ in changes]
        added = [(change, path) for change, path in changes if change.live]

        runs = (run for path in self.paths for _, run in json_lines(path, _Outcome) if run)
        contexts = [outcome.context for outcome in next(runs, [])]
        features = [change.features for change, _ in added]
        self._encoder, arm_encoder = stated_encoders(options.settings)
        if self._encoder is None:
            self._encoder, self.schema = fitting_encoder(contexts, "context")
            arm_encoder, self.arm_schema = fitting_encoder(features, "arm")
        self.context_dim = self._encoder.dim if self._encoder else 1
        self._update_features = np.zeros((len(added), 0))
        if arm_encoder and added:
            self.arm_dim = arm_encoder.dim
            self._update_features, refused = arm_encoder.encode(features)
            for row, cause in sorted(refused.items())[:1]:
                raise InputError(f"{added[row][1]}, line {added[row][0].line}: {cause}")
        self._update_times = [change.time_ms for change, _ in added]
        self._update_arms = np.array([self._number(change.arm) for change, _ in added], np.int64)
        self._described = len(self._arm_ids)

    def _batches(self) -> Iterator[Batch]:
        for path in self.paths:
            for lines, outcomes in json_lines(path, _Outcome):
                pairs = zip(lines, outcomes, strict=True)
                kept = [(line, outcome) for line, outcome in pairs if _counts(outcome, path, line)]
                self._oddities["outcomes left out as stale or not shown"] += len(lines) - len(kept)
                if kept:
                    yield self._batch(path, *zip(*kept, strict=True))

    def _batch(self, path: Path, lines: Sequence[int], outcomes: Sequence[_Outcome]) -> Batch:
        times = [time_ms(outcome.ts, path, line) for line, outcome in zip(lines, outcomes, strict=True)]
        arms: list[int] = []
        own_choices: list[int] = []
        propensities: list[float | None] = []
        pool_of: list[int] = []
        pool_numbers: dict[frozenset[str], int] = {}
        for line, time, outcome in zip(lines, times, outcomes, strict=True):
            shown = list(map(str, outcome.arms))
            given = [None] * len(shown) if outcome.propensities is None else outcome.propensities
            if not len(shown) == len(given) == len(outcome.rewards):
                raise InputError(f"{path}, line {line}: arms, propensities and rewards differ in length")
            pool = self._candidates(outcome, time)
            if not pool.issuperset(shown):
                pool = pool.union(shown)
            pool_of.append(pool_numbers.setdefault(pool, len(pool_numbers)))
            arms += map(self._number, shown)
            propensities += given
            own = [self._number(str(arm)) for arm in outcome.would_choose or ()]
            own_choices += (own + [-1] * len(shown))[: len(shown)]

        pools = Pools.of([list(map(self._number, sorted(pool, key=arm_order))) for pool in pool_numbers])
        stated = [0 if outcome.candidates else outcome.pool_size for outcome in outcomes]
        sizes = np.maximum(stated, pools.sizes()[pool_of])
        unknown = int(np.count_nonzero(sizes > pools.sizes()[pool_of]))
        self._oddities["outcomes whose pool is only partly known (put arms.jsonl beside them)"] += unknown
        slot_counts = np.array([len(outcome.arms) for outcome in outcomes], np.int64)
        of = np.repeat(np.arange(len(outcomes)), slot_counts)
        users = [
            next((name for name in (outcome.user, outcome.id) if name is not None), f"{path}:{line}")
            for line, outcome in zip(lines, outcomes, strict=True)
        ]
        return Batch(
            contexts=self._contexts(path, lines, outcomes)[of],
            arms=np.array(arms, np.int64),
            rewards=np.fromiter(chain.from_iterable(outcome.rewards for outcome in outcomes), np.float64),
            propensities=np.array(propensities, np.float64),
            slots=np.arange(len(of)) - (np.cumsum(slot_counts) - slot_counts)[of],
            pool_of=np.array(pool_of, np.int64)[of],
            pool_sizes=sizes[of],
            lines=np.array(lines, np.int64)[of],
            users=user_hashes(users)[of],
            times=np.array(times, np.int64)[of] if all(times) else None,
            would_choose=np.array(own_choices, np.int64),
            pools=pools,
            arm_ids=self._arm_ids[:],
            arm_features=self._arm_features(min(times)),
            source=str(path),
        )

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

    def _candidates(self, outcome: _Outcome, time: int) -> frozenset[str]:
        if outcome.candidates:
            return frozenset(map(str, outcome.candidates))
        if outcome.pool is None and time and self._changes:
            times, pools = self._timeline
            return pools[max(0, bisect_right(times, time) - 1)]
        return self._numbered_pools[outcome.pool]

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
        seen[None].update(change.arm for change in self._changes if change.live)
        pools = {number: frozenset(map(str, arms)) for number, arms in seen.items()}
        for _, pool in pools_over_time(self._changes):
            if (number := pool_version(list(pool))) in pools:
                pools[number] = frozenset(pool)
        return pools


def _counts(outcome: _Outcome, path: Path, line: int) -> bool:
    if outcome.v > _VERSION:
        raise InputError(
            f"{path}, line {line}: this outcome has format version {outcome.v}, "
            f"and this banditstream reads up to {_VERSION}; upgrade it"
        )
    return not (outcome.excluded or outcome.stale)


def _outcomes_file(path: Path) -> Path:
    found = plain_or_gzip(path, "outcomes.jsonl") if path.is_dir() else path
    if found is None:
        raise InputError(f"{path} has no outcomes.jsonl; `banditstream record` and `replay` write one")
    return found
