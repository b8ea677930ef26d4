"""Regret of the library's defaults with many features, beside its full form and the peers.

    python -m benchmarks.regret_features [DATA] [--vowpal]

DATA is as for `benchmarks.regret`, and adds the mushrooms. Vowpal Wabbit takes several minutes.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.special import expit

from benchmarks.regret import ALPHAS, VOWPAL, regret
from benchmarks.regret_players import ContextualBandits, Library, VowpalWabbit
from benchmarks.regret_sites import Result, play, problems

ARMS, TOPICS, VISITS, BATCH = 20, 6, 30_000, 500


def simulated(dim, seed, player):
    """A constant, then noisy mixtures of eight hidden traits, as an embedding is. The CTR is near 10%."""
    rng, sums = np.random.default_rng(seed), np.zeros(3)
    features, mixing = rng.normal(size=(ARMS, TOPICS)), rng.normal(size=(8, dim - 1))
    tastes = 0.1 * rng.normal(size=(9, TOPICS)) @ features.T + 0.15 * rng.normal(size=(9, ARMS))
    for _ in range(VISITS // BATCH):
        traits, ones = rng.normal(size=(BATCH, 8)), np.ones(BATCH)
        contexts = np.c_[ones, (traits @ mixing + 2 * rng.normal(size=(BATCH, dim - 1))) / np.sqrt(12 * dim)]
        truth = expit(np.c_[ones, traits] @ tastes - 2.5)
        earned = truth[np.arange(BATCH), player.choose(contexts, np.arange(ARMS), features)]
        player.learn(1.0 * (rng.random(BATCH) < earned))
        sums += earned.sum(), truth.max(axis=1).sum(), truth.mean(axis=1).sum()
    return Result(*sums)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--vowpal", action="store_true", help="also play Vowpal Wabbit's grid")
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    games = {f"d = {dim}": lambda seed, player, dim=dim: simulated(dim, seed, player) for dim in (64, 256)}
    for table in [each for each in problems(arguments.data) if each.name == "mushroom"]:
        games[table.name] = lambda seed, player, table=table: play(table, table.source(seed), player)
    players = {"default": Library, "diagonal=False": lambda seed: Library(seed, diagonal=False)}
    players |= {f"contextualbandits {a}": lambda seed, a=a: ContextualBandits(a, seed) for a in ALPHAS[:4]}
    if arguments.vowpal:
        players |= {f"Vowpal Wabbit {o}": lambda seed, o=o: VowpalWabbit(o, seed) for o in VOWPAL}
    for name, game in games.items():
        for who, new in players.items():
            if (name, who) == ("d = 256", "diagonal=False"):  # which takes minutes
                continue
            results = [game(seed, new(seed)) for seed in range(5 if name == "mushroom" else arguments.seeds)]
            print(f"{name}, {who}: {regret(results):.3f}", flush=True)


if __name__ == "__main__":
    main()
