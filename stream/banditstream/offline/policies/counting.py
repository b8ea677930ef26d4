"""Policies on each arm's count and clicks whose score is not linear: warm, UCB1 and Thompson sampling.

Warm is from Li et al. (2010), UCB1 from Auer, Cesa-Bianchi and Fischer (2002).
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from banditstream.arrays import Floats, Ints, Mask
from banditstream.errors import InputError
from banditstream.offline.logs import Batch
from banditstream.offline.policies.background import Tastes
from banditstream.offline.policies.interface import Chances
from banditstream.offline.policies.linear import UNTRIED


class Rule(NamedTuple):
    epsilon: float = 0.0
    alpha: float = 0.0
    ucb1: bool = False  # α is √(2 ln t)
    thompson: bool = False
    prior_clicks: float = 0.0
    prior_misses: float = UNTRIED


class _Rows(NamedTuple):
    contexts: Floats
    arms: Ints
    rewards: Floats
    learnable: Mask
    pool_of: Ints
    pool_starts: Ints
    pool_arms: Ints


class Counting:
    """With `tastes`, each CTR gets the user's adjustment, except on the rows that it was fitted to."""

    def __init__(self, rule: Rule, seed: int, tastes: Tastes | None = None, unadjusted_rows: int = 0) -> None:
        self._rule, self._tastes, self._unadjusted_rows = rule, tastes, unadjusted_rows
        self._rng = np.random.default_rng(seed)
        self._tallies = np.zeros((0, 2))

    def replay(self, batch: Batch, learnable: Mask) -> Chances:
        if self._rule.thompson:
            for row in np.flatnonzero((batch.rewards < 0) | (batch.rewards > 1))[:1].tolist():
                raise InputError(f"{batch.where(row)}: Thompson sampling needs rewards from 0 to 1")
        arms = len(batch.arm_ids)
        self._tallies = np.pad(self._tallies, ((0, max(0, arms - len(self._tallies))), (0, 0)))
        odds = self._tastes.by_arm(batch.arm_features) if self._tastes else np.zeros((arms, 0))
        adjusted_from = self._unadjusted_rows if self._tastes else len(batch)
        self._unadjusted_rows = max(0, self._unadjusted_rows - len(batch))
        rows = _Rows(batch.contexts, batch.arms, batch.rewards, learnable, batch.pool_of, *batch.pools)
        return Chances(*_replay(self._rule, self._tallies, rows, odds, adjusted_from, self._rng))


@njit(cache=True)
def _chance(scores: Floats, count: int, logged: int) -> float:
    """That the logged arm comes first, with ties broken at random."""
    ties = 0
    for at in range(count):
        if scores[at] > scores[logged]:
            return 0.0
        ties += scores[at] == scores[logged]
    return 1 / ties


@njit(cache=True, error_model="numpy")
def _replay(
    rule: Rule, tallies: Floats, rows: _Rows, odds: Floats, adjusted_from: int, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Changes `tallies`, each arm's count and clicks. `odds` is from `Tastes.by_arm`."""
    contexts, arms, rewards, learnable, pool_of, pool_starts, pool_arms = rows
    learn, deploy = np.empty(len(arms)), np.empty(len(arms))
    means, scores = np.empty(len(tallies)), np.empty(len(tallies))
    trials = 0.0
    for arm in range(len(tallies)):
        trials += tallies[arm, 0]
    for row in range(len(arms)):
        first = pool_starts[pool_of[row]]
        count, logged = pool_starts[pool_of[row] + 1] - first, 0
        alpha = math.sqrt(2 * math.log(max(trials, 2.0))) if rule.ucb1 else rule.alpha
        for at in range(count):
            arm = pool_arms[first + at]
            logged = at if arm == arms[row] else logged
            seen = tallies[arm, 0] + rule.prior_clicks + rule.prior_misses
            clicks = tallies[arm, 1] + rule.prior_clicks
            means[at] = clicks / seen
            if row >= adjusted_from:
                log_odds = odds[arm, -2]
                for column in range(contexts.shape[1]):
                    log_odds += contexts[row, column] * odds[arm, column]
                means[at] += 1 / (1 + math.exp(-log_odds)) - odds[arm, -1]
            scores[at] = (
                rng.beta(clicks, seen - clicks) if rule.thompson else means[at] + alpha / math.sqrt(seen)
            )
        learn[row] = rule.epsilon / count + (1 - rule.epsilon) * _chance(scores, count, logged)
        deploy[row] = _chance(means, count, logged)
        if learnable[row] and learn[row] > 0 and rng.random() < learn[row]:
            tallies[arms[row], 0] += 1
            tallies[arms[row], 1] += rewards[row]
            trials += 1
    return learn, deploy
