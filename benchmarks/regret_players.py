"""The contenders of the regret benchmark. Peers are imported only when they play."""

from collections import deque
from typing import Any

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.formats.decisions import LEARN
from banditstream.model import Chooser, ModelSpec, Requests, Totals, statistics


class Ours:
    """Drives the learner as the engine does, with all traffic in the learn bucket."""

    def __init__(self, spec: ModelSpec) -> None:
        self._learner = Chooser(spec, (0.0, 1.0, 0.0))
        self._keys = np.random.default_rng(spec.seed)
        self._archive = np.empty(0)
        # Arms are numbered in the order they appear and retire. Those before `_first` are folded.
        self._first = 0
        self._rows = np.zeros((0, statistics.row_width(spec.context_dim)))
        self._features = np.zeros((0, spec.arm_dim))
        self._waiting: deque[tuple[Floats, Ints]] = deque()

    def choose(self, contexts: Floats, pool: Ints, features: Floats) -> Ints:
        if new := pool[-1] + 1 - self._first - len(self._rows):
            self._rows = np.concatenate([self._rows, np.zeros((new, self._rows.shape[1]))])
            self._features = np.concatenate([self._features, features[-new:]])
        if pool[0] > self._first and not self._rows[0, statistics.OPEN]:
            self._archive = self._learner.fold(self._totals(len(pool)), np.array([len(pool)]))
            self._first, self._rows, self._features = self._first + 1, self._rows[1:], self._features[1:]
        self._learner.load(self._totals(len(pool)))
        count = len(contexts)
        keys = self._keys.integers(2**64, size=count, dtype=np.uint64)
        ones, nobody = np.ones(count, np.int64), np.zeros(count + 1, np.int64)
        requests = Requests(contexts, LEARN * ones, keys, ones, ones > 0, nobody, nobody[:0], None)
        picks = self._learner.decide(requests).arms
        statistics.add_open(self._rows, pool[picks] - self._first, contexts, 1.0)
        self._waiting.append((contexts, pool[picks]))
        return picks

    def learn(self, rewards: Floats) -> None:
        contexts, arms = self._waiting.popleft()
        statistics.add_open(self._rows, arms - self._first, contexts, -1.0)
        statistics.add_outcomes(self._rows, arms - self._first, contexts, rewards, np.ones(len(arms)))

    def _totals(self, live: int) -> Totals:
        count = len(self._rows)
        order = np.roll(np.arange(count), live)
        names = [str(self._first + arm) for arm in order]
        return Totals.by_arm(names, self._features[order], live, self._rows[order], self._archive)


class VowpalWabbit:
    def __init__(self, options: str, seed: int) -> None:
        from benchmarks.vowpal import Vowpal

        self._model = Vowpal(options, seed)
        self._waiting: deque[list[Any]] = deque()

    def choose(self, contexts: Floats, pool: Ints, features: Floats) -> Ints:
        arms = [self._model.arm(*arm) for arm in zip(pool.tolist(), features.tolist(), strict=True)]
        self._waiting.append([self._model.choose(context, arms) for context in contexts.tolist()])
        return np.array([shown.position for shown in self._waiting[-1]])

    def learn(self, rewards: Floats) -> None:
        for shown, reward in zip(self._waiting.popleft(), rewards.tolist(), strict=True):
            self._model.learn(shown, reward)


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
