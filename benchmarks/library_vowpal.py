"""Vowpal Wabbit's side of the library and regret benchmarks. This runs in the peers' Python."""

from collections import deque

import numpy as np

from benchmarks.vowpal import Vowpal


def one_at_a_time(features, contexts, rewards, candidates):
    """A function that chooses and learns for every event. All arguments are plain lists."""
    model = Vowpal()
    arms = [model.arm(*arm) for arm in enumerate(features)]
    pools = [[arms[arm] for arm in row] for row in candidates] if candidates else [arms] * len(contexts)
    events = list(zip(contexts, pools, rewards, strict=True))

    def work():
        for context, pool, reward in events:
            model.learn(model.choose(context, pool), reward)
        return len(events)

    return work


class Player:
    """See `regret_sites.Player`."""

    def __init__(self, options, seed):
        self._model, self._waiting = Vowpal(options, seed), deque()

    def choose(self, contexts, pool, features):
        arms = [self._model.arm(*arm) for arm in zip(pool.tolist(), features.tolist(), strict=True)]
        self._waiting.append([self._model.choose(context, arms) for context in contexts.tolist()])
        return np.array([shown.position for shown in self._waiting[-1]])

    def learn(self, rewards):
        for shown, reward in zip(self._waiting.popleft(), rewards.tolist(), strict=True):
            self._model.learn(shown, reward)
