"""Algorithms 1 and 2 of Li et al. (2010), line by line, and small builders for the model's tests."""

import numpy as np

from banditstream.formats.decisions import LEARN
from banditstream.model import Requests, Totals, statistics


class Paper:
    def __init__(self, context_dim, arm_dim, ridge=1.0, shared_ridge=1.0):
        self.d, self.k, self.ridge = context_dim, context_dim * arm_dim, ridge
        self.A0, self.b0 = shared_ridge * np.eye(self.k), np.zeros(self.k)
        self.state = {}

    def add_arm(self, arm, features):
        self.state[arm] = (
            features,
            self.ridge * np.eye(self.d),
            np.zeros((self.d, self.k)),
            np.zeros(self.d),
        )

    def retire_arm(self, arm):
        del self.state[arm]

    def score(self, x):
        A0_inv = np.linalg.inv(self.A0)
        beta = A0_inv @ self.b0
        means, widths = [], []
        for v, A, B, b in self.state.values():
            z, A_inv = np.kron(x, v), np.linalg.inv(A)
            theta = A_inv @ (b - B @ beta)
            s = z @ A0_inv @ z - 2 * z @ A0_inv @ B.T @ A_inv @ x + x @ A_inv @ x
            s += x @ A_inv @ B @ A0_inv @ B.T @ A_inv @ x
            means.append(z @ beta + x @ theta)
            widths.append(np.sqrt(s))
        return np.array(means), np.array(widths)

    def learn(self, x, arm, r):
        v, A, B, b = self.state[arm]
        z = np.kron(x, v)
        self.A0 += B.T @ np.linalg.solve(A, B)
        self.b0 += B.T @ np.linalg.solve(A, b)
        A += np.outer(x, x)
        B += np.outer(x, z)
        b += r * x
        self.A0 += np.outer(z, z) - B.T @ np.linalg.solve(A, B)
        self.b0 += r * z - B.T @ np.linalg.solve(A, b)


def totals_of(features, contexts, arms, rewards, slots=None, live=None):
    """The statistics of these outcomes, with a row for each arm in each slot."""
    count = len(features)
    slots = np.zeros(len(arms), np.int64) if slots is None else slots
    depth = slots.max(initial=0) + 1
    rows = np.zeros((count * depth, statistics.row_width(contexts.shape[1])))
    statistics.add_outcomes(rows, slots * count + arms, contexts, rewards.astype(float), np.ones(len(arms)))
    row_slot, row_arm = np.divmod(np.arange(len(rows)), count)
    names = [str(arm) for arm in range(count)]
    return Totals(names, features, count if live is None else live, rows, row_arm, row_slot, np.empty(0))


def requests_of(contexts, buckets=LEARN, slots=1, counted=False, candidates=(), served=None, seed=0):
    """Requests that all have the same candidates."""
    count = len(contexts)
    return Requests(
        np.ascontiguousarray(contexts, float),
        np.full(count, buckets),
        np.random.default_rng(seed).integers(2**64, size=count, dtype=np.uint64),
        np.full(count, slots),
        np.full(count, counted),
        np.arange(count + 1) * len(candidates),
        np.tile(np.array(candidates, np.int64), count),
        served,
    )
