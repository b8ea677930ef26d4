"""Regret with default settings against Vowpal Wabbit and contextualbandits.

    python -m benchmarks.regret [DATA] [--cache FILE] [--only NAME ...] [--alone]

DATA is a folder with uci/letter.csv.gz and uci/mushroom.csv. Each peer plays its whole grid on
every seed, and its best setting for each problem is chosen in hindsight.
"""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np

from banditstream.model import ModelSpec
from benchmarks.regret_players import ContextualBandits, Ours, VowpalWabbit
from benchmarks.regret_sites import Problem, Result, play, problems

# Each grid starts with the peer's default.
VOWPAL = (
    "",
    "--squarecb",
    "--squarecb --gamma_scale 100",
    "--squarecb -l 0.005 --power_t 0",
    "--squarecb -l 0.02 --power_t 0",
)
ALPHAS = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
GRIDS = {"Vowpal Wabbit": (VowpalWabbit, VOWPAL), "contextualbandits": (ContextualBandits, ALPHAS)}


def ours(problem: Problem, seed: int, **settings: object) -> Result:
    source = problem.source(seed)
    first = np.arange(1)
    dims = source.visits(first).contexts.shape[1], source.arm_features(first).shape[1]
    return play(problem, source, Ours(ModelSpec(*dims, seed=seed, **settings)))


class Peers:
    """Plays the peers, and remembers their results in a JSON file if given one."""

    def __init__(self, cache: Path | None) -> None:
        self._cache = cache
        self._known = json.loads(cache.read_text()) if cache and cache.exists() else {}

    def result(self, problem: Problem, peer: str, setting: object, seed: int) -> Result:
        key = repr((problem, peer, setting, seed))
        if key not in self._known:
            self._known[key] = play(problem, problem.source(seed), GRIDS[peer][0](setting, seed))
            if self._cache:
                self._cache.write_text(json.dumps(self._known))
        return Result(*self._known[key])

    def default_and_best(self, problem: Problem, peer: str) -> tuple[list[Result], list[Result], object]:
        grid = GRIDS[peer][1]
        played = {each: [self.result(problem, peer, each, seed) for seed in problem.seeds] for each in grid}
        best = min(grid, key=lambda setting: regret(played[setting]))
        return played[grid[0]], played[best], best


def regret(results: list[Result]) -> float:
    """The mean over seeds of the reward lost to the best arm, as a share of what random choice loses."""
    return statistics.fmean((r.best - r.earned) / (r.best - r.random) for r in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps the peers' results between runs")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="play only these problems")
    parser.add_argument("--alone", action="store_true", help="play only banditstream")
    arguments = parser.parse_args()
    chosen = [each for each in problems(arguments.data) if not arguments.only or each.name in arguments.only]
    if arguments.alone:
        for problem in chosen:
            print(
                f"{problem.name}: {regret([ours(problem, seed) for seed in problem.seeds]):.4f}", flush=True
            )
        return
    peers = Peers(arguments.cache)
    names = [f"{peer} {kind}" for peer in GRIDS for kind in ("default", "best")]
    print("| Problem | banditstream |", " | ".join(names), "| Ours ÷ best peer (by seed) | Best settings |")
    print("|---" * (len(names) + 4) + "|")
    delayed = []
    for problem in chosen:
        own = [ours(problem, seed) for seed in problem.seeds]
        played = [peers.default_and_best(problem, peer) for peer in GRIDS]
        columns = [results for default, tuned, _ in played for results in (default, tuned)]
        rival = min(columns, key=regret)
        ratios = [regret([a]) / regret([b]) for a, b in zip(own, rival, strict=True)]
        if problem.delay:
            delayed.append((regret(own), regret(rival)))
        cells = [
            problem.name + " (held out)" * problem.held_out,
            *(f"{regret(results):.3f}" for results in (own, *columns)),
            f"{regret(own) / regret(rival):.2f} ({min(ratios):.2f}–{max(ratios):.2f})",
            "; ".join(f"`{best or 'default'}`" for _, _, best in played),
        ]
        print("|", " | ".join(cells), "|", flush=True)
    if delayed:
        mine, theirs = np.mean(delayed, axis=0)
        print(f"\nOver {len(delayed)} delayed sites: {mine:.3f} against {theirs:.3f}, or {mine / theirs:.2f}")


if __name__ == "__main__":
    main()
