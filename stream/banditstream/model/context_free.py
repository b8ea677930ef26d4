"""The policies that ignore the context, as a mean and a variance for each arm.

They are one-feature models whose context is always 1, so the kernels that decide serve them too.
"""

import math

import numpy as np

from banditstream.arrays import Floats
from banditstream.model.priors import EXPLORATION, reward_variance
from banditstream.model.spec import ModelSpec
from banditstream.model.state import new_state
from banditstream.model.statistics import COUNT, OPEN, REWARD, SQUARES

_UNTRIED = 1e-6  # the count of an arm without outcomes: it is tried first, and nothing divides by zero


def context_free_state(spec: ModelSpec, rows: Floats) -> tuple[Floats, float]:
    """The kernels' state for the pool's rows, and the information in one decision."""
    pooled = rows.sum(axis=0)
    counts, rewards = rows[:, COUNT], rows[:, REWARD]
    waiting = rows[:, OPEN] if pooled[COUNT] else 0.0
    # Squares outgrow rewards only outside 0 to 1, where no Beta fits. The posterior is then normal.
    if spec.policy == "beta-thompson" and pooled[SQUARES] <= pooled[REWARD] * (1 + 1e-9):
        from scipy.special import digamma, polygamma

        # By default the prior is the pool's CTR, worth one click or one miss.
        ctr = (np.clip(pooled[REWARD], 0, pooled[COUNT]) + 1) / (pooled[COUNT] + 2)
        strength, clicks = 1 / min(ctr, 1 - ctr), np.clip(rewards, 0, counts)
        prior_clicks, prior_misses = spec.beta_prior or (ctr * strength, (1 - ctr) * strength)
        a, b = clicks + prior_clicks, counts - clicks + prior_misses
        # A Beta's log odds are close to normal.
        means = digamma(a) - digamma(b)
        variances = (polygamma(1, a) + polygamma(1, b)) / (1 + waiting / (a + b))
        alpha, information = 1.0, float(ctr * (1 - ctr))
    else:
        average = pooled[REWARD] / (pooled[COUNT] + _UNTRIED)
        means = (rewards + _UNTRIED * average) / (counts + _UNTRIED)
        variances, information = 1 / (counts + waiting + _UNTRIED), 1.0
        if spec.policy == "ucb1":
            alpha = math.sqrt(2 * math.log(max(pooled[COUNT] + pooled[OPEN], 2)))
        elif spec.policy == "context-free-ucb":
            alpha = EXPLORATION * reward_variance(pooled) ** 0.5 if spec.alpha is None else spec.alpha
        elif spec.policy == "beta-thompson":
            alpha = reward_variance(pooled) ** 0.5
        else:
            alpha = 0.0
    return new_state(means[:, None], variances[:, None, None], alpha), information if pooled[COUNT] else 0.0
