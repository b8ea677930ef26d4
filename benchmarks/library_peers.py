"""Each contender of the library benchmark, as a function that chooses and learns for a whole workload.

Every input is put into the form that a contender likes best before the clock starts.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from banditstream import LinUCB
from banditstream.arrays import Floats, Ints
from benchmarks.peers import Remote

Work = Callable[[], int]


class Workload(NamedTuple):
    """Rewards do not depend on the arm, so every contender does the same bookkeeping around its calls."""

    features: Floats  # (arms, arm_dim)
    contexts: Floats
    rewards: Floats
    candidates: Ints | None  # (events, candidates)

    def first(self, events: int) -> Workload:
        lists = None if self.candidates is None else self.candidates[:events]
        return Workload(self.features, self.contexts[:events], self.rewards[:events], lists)

    def pools(self, arms: list[object]) -> list[list[object]]:
        if self.candidates is None:
            return [arms] * len(self.contexts)
        return [[arms[arm] for arm in row] for row in self.candidates.tolist()]

    def batches(self, size: int, dtype: type) -> list[tuple[np.ndarray, np.ndarray]]:
        starts = range(0, len(self.contexts), size)
        return [
            (self.contexts[i : i + size].astype(dtype), self.rewards[i : i + size].astype(dtype))
            for i in starts
        ]


def history(load: Workload) -> tuple[Floats, Ints, Floats]:
    """Outcomes that give every arm a click and a miss, so that no contender is timed on a cold path."""
    rng, arms = np.random.default_rng(1), len(load.features)
    turns = np.arange(max(2 * arms, 2000))
    return rng.random((len(turns), load.contexts.shape[1])), turns % arms, 1.0 * (turns // arms % 25 == 0)


def _ours(load: Workload, tuned: bool, cold: bool = False) -> LinUCB:
    values = {} if tuned else {"alpha": 0.3, "ridge": 1.0, "shared_ridge": 1.0}
    model = LinUCB(load.contexts.shape[1], load.features.shape[1], **values)
    for arm, features in enumerate(load.features):
        model.add_arm(arm, features)
    if not cold:
        model.learn_batch(*history(load))
    return model


def ours_single(load: Workload, tuned: bool = False) -> Work:
    model = _ours(load, tuned)
    lists = [None] * len(load.contexts) if load.candidates is None else load.candidates.tolist()
    events = list(zip(load.contexts, lists, load.rewards.tolist(), strict=True))

    def work() -> int:
        for context, candidates, reward in events:
            model.learn(context, model.choose(context, candidates), reward)
        return len(events)

    return work


def ours_batch(load: Workload, size: int, tuned: bool = False, cold: bool = False) -> Work:
    """If `cold`, each round makes a new model."""
    warm, batches = None if cold else _ours(load, tuned), load.batches(size, np.float64)

    def work() -> int:
        model = warm or _ours(load, tuned, cold)
        for contexts, rewards in batches:
            model.learn_batch(contexts, model.choose_batch(contexts), rewards)
        return len(load.contexts)

    return work


def contextualbandits(load: Workload, size: int, method: str, cold: bool = False) -> Work:
    """Disjoint only, in float32, with no intercept of its own."""
    from contextualbandits.online import LinUCB as Peer

    new = partial(
        Peer, len(load.features), 0.3, fit_intercept=False, use_float=True, method=method, random_state=1
    )
    warm, batches = None if cold else new().fit(*history(load)), load.batches(size, np.float32)

    def work() -> int:
        model = new() if cold else warm
        for contexts, rewards in batches:
            model.partial_fit(contexts, model.predict(contexts), rewards)
        return len(load.contexts)

    return work


def _named(values: list[float]) -> dict[str, float]:
    return {f"f{i}": value for i, value in enumerate(values)}


def gittins(load: Workload) -> Work:
    import gittins as peer

    state = peer.create(bits=8, horizon=3600.0)
    pools = load.pools([(str(arm), _named(features)) for arm, features in enumerate(load.features.tolist())])
    events = list(zip(map(_named, load.contexts.tolist()), pools, load.rewards.tolist(), strict=True))

    def work() -> int:
        for context, pool, reward in events:
            peer.learn(state, peer.decide(state, context, pool, 0.0, "s").decision_id, reward, 0.0)
        return len(events)

    return work


def vowpal_wabbit(load: Workload) -> Work:
    """In a process of its own, which holds all of the events and keeps its own clock."""
    lists = (None if each is None else each.tolist() for each in load)
    return Remote("benchmarks.library_vowpal:one_at_a_time", *lists)


def coba(load: Workload) -> Work:
    """The exact hybrid model: one ridge regression on the context crossed with arm features and arm id."""
    from coba.learners import LinUCBLearner

    model = LinUCBLearner(0.3, ["ax"])
    pools = load.pools(list(map(tuple, np.c_[load.features, np.eye(len(load.features))].tolist())))
    events = list(zip(load.contexts.tolist(), pools, load.rewards.tolist(), strict=True))

    def work() -> int:
        for context, pool, reward in events:
            arm, probability = model.predict(context, pool)
            model.learn(context, arm, reward, probability)
        return len(events)

    return work
