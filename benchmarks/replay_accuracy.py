"""Do replay estimates agree with a policy's true CTR, on the simulated site?

python -m benchmarks.replay_accuracy

A replay learns from one visit in 20, so it stands for the policy live on a twentieth of the traffic.
"""

import argparse
from pathlib import Path

import numpy as np

from banditstream import LinUCB
from banditstream.offline.logs import Batch, Log, LogOptions, Pools
from banditstream.offline.replay import evaluate_by_replay
from banditstream.simulate import Site, World

ALPHA = 0.3


class BatchLog(Log):
    """Batches in memory."""

    def __init__(self, batches):
        super().__init__([Path("memory")], LogOptions())
        self.batches = batches
        self.context_dim, self.arm_dim = batches[0].contexts.shape[1], batches[0].arm_features.shape[1]

    def _batches(self):
        return iter(self.batches)


def uniform_batch(contexts, shown, clicks, pools, pool_of, arm_features):
    sizes = np.array([len(pool) for pool in pools])[pool_of]
    return Batch(
        contexts=contexts,
        arms=shown,
        rewards=clicks.astype(float),
        propensities=1 / sizes,
        slots=np.zeros_like(shown),
        pool_of=pool_of,
        pool_sizes=sizes,
        lines=np.arange(1, len(shown) + 1),
        pools=Pools.of(pools),
        arm_ids=[str(arm) for arm in range(len(arm_features))],
        arm_features=arm_features,
        source="memory",
    )


def random_log(world, numbers):
    visits = world.visits(numbers)
    shown = world.random_arms(visits)
    firsts, pool_of = np.unique(visits.first_arm, return_inverse=True)
    pools = firsts[:, None] + np.arange(world.live)
    features = world.arm_features(np.arange(pools.max() + 1))
    clicks = world.clicks(visits, shown)[:, 0]
    return BatchLog([uniform_batch(visits.contexts, shown[:, 0], clicks, pools, pool_of, features)])


class Witness(LinUCB):
    """The paper's hybrid LinUCB, which remembers what it chose."""

    def __init__(self, seed):
        super().__init__(6, 6, ALPHA, 1.0, 1.0, seed)
        self.chosen = []

    def choose(self, context, candidates=None):
        self.chosen.append(int(super().choose(context, candidates)))
        return self.chosen[-1]

    def true_ctr(self, world, visits):
        return world.probabilities(visits, np.array(self.chosen)[:, None]).mean()


def live_ctr(world, numbers, seed):
    """The true CTR of the policy when it really serves these visits."""
    visits, policy = world.visits(numbers), Witness(seed)
    pools = world.pools(visits)
    clicks = np.random.default_rng(seed).random(pools.shape) < world.probabilities(visits, pools)
    for arm, features in enumerate(world.arm_features(np.arange(pools.max() + 1))):
        policy.add_arm(arm, features)
    for context, pool, clicked in zip(visits.contexts, pools.tolist(), clicks, strict=True):
        arm = policy.choose(context, pool)
        policy.learn(context, arm, float(clicked[arm - pool[0]]))
    return policy.true_ctr(world, visits)


def trial(seed, events, live_runs, site=None):
    """A replay estimate, the true CTR of that very run, and the true CTRs of separate live runs."""
    world, numbers, policy = World(site or Site(lifetime=2 * events), seed), np.arange(events), Witness(seed)
    estimate = evaluate_by_replay(random_log(world, numbers), {"it": policy}, seed=seed)["it"].learn
    live = [live_ctr(world, numbers[run :: world.live], run) for run in range(live_runs)]
    return estimate, policy.true_ctr(world, world.visits(numbers)), live


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=60)
    parser.add_argument("--events", type=int, default=200_000)
    arguments = parser.parse_args()
    estimates, own, live = zip(
        *(trial(seed, arguments.events, 5) for seed in range(arguments.runs)), strict=True
    )
    value, low, high = np.array([(each.value, each.low, each.high) for each in estimates]).T
    for name, truth in (("the replayed run", np.array(own)), ("five live runs", np.mean(live, axis=1))):
        errors = 100 * (value / truth - 1)
        print(
            f"True CTR of {name}: inside the interval in {np.sum((low <= truth) & (truth <= high))} of "
            f"{len(truth)}; mean error {errors.mean():+.1f}% ± {errors.std(ddof=1) / len(truth) ** 0.5:.1f}%"
        )
    spread = np.mean(np.std(live, axis=1, ddof=1) / np.mean(live, axis=1))
    print(
        f"Intervals reach ±{np.mean((high - low) / 2 / value):.1%}; live runs differ by {spread:.1%} (s.d.)"
    )


if __name__ == "__main__":
    main()
