"""The contenders of the regret benchmark. Peers are imported only when they play."""

from collections import deque
from functools import partial
from typing import Any

import numpy as np

from banditstream import LinUCB
from banditstream.arrays import Floats, Ints
from banditstream.engine.learning.cells import Cells
from banditstream.engine.learning.teacher import Teacher
from banditstream.engine.pool import Lineup
from banditstream.formats.decisions import LEARN
from banditstream.model import Chooser, ModelSpec, Requests
from benchmarks.peers import Remote
from tests.engine.lessons import closed, opened


class Ours:
    """The worker's own statistics and choosing, with all traffic in the learn bucket."""

    def __init__(self, spec: ModelSpec) -> None:
        self._chooser, self._cells = Chooser(spec, (0.0, 1.0, 0.0)), Cells(spec)
        self._keys = np.random.default_rng(spec.seed)
        self._features: dict[str, Floats] = {}
        self._teacher = Teacher([], self._features.__getitem__)
        self._waiting: deque[tuple[Ints, Floats, int]] = deque()
        self._batches = 0

    def choose(self, contexts: Floats, pool: Ints, features: Floats) -> Ints:
        cells, ids, count = self._cells, list(map(str, pool.tolist())), len(contexts)
        self._features |= zip(ids, features, strict=True)
        cells.fold(list(filter(cells.is_idle, sorted(cells.slots.keys() - ids))), self._features.__getitem__)
        self._chooser.load(cells.totals(Lineup(ids, features, pool), self._features.__getitem__))
        keys = self._keys.integers(2**64, size=count, dtype=np.uint64)
        ones, nobody = np.ones(count, np.int64), np.zeros(count + 1, np.int64)
        requests = Requests(contexts, LEARN * ones, keys, ones, ones > 0, nobody, nobody[:0], None)
        picks = self._chooser.decide(requests).arms
        self._batches += 1
        self._waiting.append((pool[picks], contexts, self._batches))
        self._teacher.teach(cells, opened(*self._waiting[-1]), {})
        return picks

    def learn(self, rewards: Floats) -> None:
        arms, contexts, time_ms = self._waiting.popleft()
        self._teacher.teach(self._cells, closed(arms, contexts, rewards, time_ms), {})
        self._cells.forget_changes()


class Library:
    """`LinUCB` with default settings, on a pool that does not change."""

    def __init__(self, seed: int, **settings: Any) -> None:
        self._make = partial(LinUCB, seed=seed, **settings)
        self.model: LinUCB | None = None

    def choose(self, contexts: Floats, pool: Ints, features: Floats) -> Ints:
        if self.model is None:
            self.model = self._make(contexts.shape[1], features.shape[1])
            for arm, own in enumerate(features):
                self.model.add_arm(arm, own)
        picks = self.model.choose_batch(contexts)
        self._learn = partial(self.model.learn_batch, contexts, picks)
        return picks

    def learn(self, rewards: Floats) -> None:
        self._learn(rewards)


class VowpalWabbit:
    def __init__(self, options: str, seed: int) -> None:
        remote = Remote("benchmarks.library_vowpal:Player", options, seed)
        self.choose, self.learn = remote.choose, remote.learn


class ContextualBandits:
    """`contextualbandits`' disjoint LinUCB. It takes new arms only once fitted, and is random until then."""

    def __init__(self, alpha: float, seed: int) -> None:
        self._alpha, self._random = alpha, np.random.default_rng(seed)
        self._model: Any = None
        self._pool: list[int] = []
        self._waiting: deque[tuple[Floats, Ints]] = deque()

    def choose(self, contexts: Floats, pool: Ints, features: Floats) -> Ints:
        scores = self._random.random((len(contexts), len(pool)))
        if self._model is not None:
            for _ in range(pool[0] - self._pool[0]):
                self._model.add_arm()
                self._model.drop_arm(0)
                self._model.choice_names = None  # so that arms go by position
            scores = self._model.decision_function(contexts) + 1e-9 * scores
        self._pool, picks = pool.tolist(), scores.argmax(axis=1)
        self._waiting.append((contexts, pool[picks]))
        return picks

    def learn(self, rewards: Floats) -> None:
        from contextualbandits.online import LinUCB

        if self._model is None:
            self._model = LinUCB(len(self._pool), self._alpha, use_float=False, random_state=self._random)
        contexts, arms = self._waiting.popleft()
        if (live := arms >= self._pool[0]).any():
            self._model.partial_fit(contexts[live], arms[live] - self._pool[0], rewards[live])
