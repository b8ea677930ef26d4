"""What a trained policy earns as its arms are replaced, relative to random, on the simulated news site.

python -m benchmarks.banditnet_churn [SEEDS]
"""

import sys
from dataclasses import replace

import numpy as np
import torch
from scipy.special import expit

from banditstream.banditnet import train
from banditstream.banditnet.from_log import read_feedback
from banditstream.inference import NetworkPolicy
from banditstream.simulate import Site, World
from benchmarks.replay_accuracy import BatchLog, random_log, uniform_batch

ROWS, LIFETIME = 60_000, 10_000


def lift(world: World, policy: NetworkPolicy, first: int, last: int) -> float:
    """The true CTR between these visits, over the random policy's."""
    earned = random = 0.0
    for start in np.linspace(first, last, 20, endpoint=False, dtype=np.int64):
        visits = world.visits(start + np.arange(200))
        arms = world.pools(visits)[0]
        truth = world.probabilities(visits, np.tile(arms, (200, 1)))
        chances = policy.pool_probabilities(visits.contexts, list(map(str, arms)), world.arm_features(arms))
        earned, random = earned + (chances * truth).sum(), random + truth.mean(axis=1).sum()
    return earned / random


def repriced_log(seed: int, arms: int = 20, rows: int = 2000) -> BatchLog:
    """A low price sells. In the last of five periods, the arms that were cheap are dear."""
    rng = np.random.default_rng(seed)
    usual, batches = rng.normal(size=(arms, 1)), []
    for prices in [usual] * 4 + [-usual]:
        shown = rng.integers(arms, size=rows)
        clicks = rng.random(rows) < expit(-2 - prices[shown, 0])
        batches.append(uniform_batch(np.ones((rows, 1)), shown, clicks, [range(arms)], 0 * shown, prices))
    return BatchLog(batches)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 1):
        world = World(Site(lifetime=LIFETIME), seed)
        feedback = read_feedback(random_log(world, np.arange(ROWS)))
        for name, each in (("arm features", feedback), ("none", replace(feedback, arm_features=None))):
            policy = train(each).export()
            spans = [(0, 0.5), (0.5, 1), (1, 9)]  # in lifetimes after the log
            lifts = [lift(world, policy, *(ROWS + int(LIFETIME * end) for end in span)) for span in spans]
            print(f"seed {seed}, {name}: under half new, over half, all: {np.round(lifts, 2)}", flush=True)
