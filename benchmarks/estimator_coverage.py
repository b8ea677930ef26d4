"""How often each estimator's 95% interval holds the true value, on simulated logs.

python -m benchmarks.estimator_coverage [RUNS]
"""

import sys
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from banditstream.offline.estimators import ESTIMATORS, Accumulator, Predictions
from banditstream.offline.estimators.reward_model import RewardModel
from banditstream.offline.logs import Batch, Pools

ARMS, SEGMENTS = 8, 4


class Scenario(NamedTuple):
    rows: int
    ctr: float
    skew: float  # of the logging policy; 0 is uniform
    users: int = 0  # with them, a user's keenness is shared by all of that user's rows
    revenue: bool = False  # a click is worth a log-normal amount


SCENARIOS = {
    "uniform log, 4% CTR": Scenario(5000, 0.04, 0),
    "skewed log, 0.5% CTR": Scenario(5000, 0.005, 1.5),
    "skewed log, 30% CTR, 300 rows": Scenario(300, 0.3, 1),
    "300 users of unequal activity": Scenario(5000, 0.1, 1, users=300),
    "log-normal revenue": Scenario(5000, 0.05, 1, revenue=True),
}


def coverage(scenario: Scenario, runs: int) -> dict[str, float]:
    """By estimator, and for the gain of SNIPS, among the runs that give a number."""
    rng, rows = np.random.default_rng(0), scenario.rows
    means = scenario.ctr * rng.uniform(0.3, 1.7, (SEGMENTS, ARMS))
    logging = softmax(scenario.skew * rng.normal(size=means.shape), axis=1)
    target = softmax(4 * means / scenario.ctr, axis=1)
    truth, logged = ((policy * means).sum(axis=1).mean() for policy in (target, logging))
    hits = {name: [] for name in (*ESTIMATORS, "gain")}
    for _ in range(runs):
        users = np.arange(rows)
        if scenario.users:
            users = rng.choice(scenario.users, rows, p=rng.dirichlet(np.ones(scenario.users)))
        segments = rng.integers(SEGMENTS, size=rows)[users]
        keenness = rng.uniform(0, 2, rows)[users] if scenario.users else 1
        arms = (rng.random((rows, 1)) > logging.cumsum(axis=1)[segments, :-1]).sum(axis=1)
        rewards = (rng.random(rows) < keenness * means[segments, arms]).astype(float)
        if scenario.revenue:
            rewards *= rng.lognormal(-0.5, 1, rows)
        batch = Batch(
            contexts=np.eye(SEGMENTS)[segments],
            arms=arms,
            rewards=rewards,
            propensities=logging[segments, arms],
            slots=np.zeros_like(arms),
            pool_of=np.zeros_like(arms),
            pool_sizes=np.full(rows, ARMS),
            lines=np.arange(rows),
            users=users.astype(np.uint64),
            pools=Pools.of([np.arange(ARMS)]),
            arm_ids=list(map(str, range(ARMS))),
            arm_features=np.zeros((ARMS, 0)),
            source="simulated",
        )
        expected = RewardModel([batch]).predict(batch)
        predictions = Predictions(expected[np.arange(rows), arms], (expected * target[segments]).sum(axis=1))
        evidence = Accumulator()
        evidence.add(rewards, batch.propensities, target[segments, arms], batch.users, predictions)
        for name in ESTIMATORS:
            if (found := evidence.estimate(name)).value is not None:
                hits[name].append(found.low <= truth <= found.high)
                if name == "snips":
                    hits["gain"].append(found.gain_low <= truth - logged <= found.gain_high)
    return {name: float(np.mean(each)) for name, each in hits.items()}


if __name__ == "__main__":
    for title, each in SCENARIOS.items():
        shares = coverage(each, int(sys.argv[1]) if sys.argv[1:] else 1000)
        print(f"{title}: " + ", ".join(f"{name} {share:.1%}" for name, share in shares.items()), flush=True)
