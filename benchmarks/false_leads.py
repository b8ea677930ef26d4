"""How often `compare` finds a lead in a simulated log whose rewards were shuffled.

Run `python -m benchmarks.false_leads`.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from banditstream.offline.compare import compare
from banditstream.offline.logs import open_log


class Site(NamedTuple):
    rows: int = 6000
    ctr: float = 0.1
    revenue: bool = False
    skew: float = 1.0  # how much likelier the logger is to show each next arm


SITES = {
    "Clicks": Site(),
    "Rare clicks": Site(ctr=0.01),
    "Heavy-tailed revenue": Site(revenue=True),
    "A logger that favours some arms": Site(skew=2.0),
}


def table(site: Site, seed: int, shuffled: bool = True) -> pl.DataFrame:
    """Four arms. Each kind of visitor likes one of them 5 times as much as the others."""
    rng = np.random.default_rng(seed)
    chances = site.skew ** np.arange(4) / (site.skew ** np.arange(4)).sum()
    kinds, arms = rng.integers(4, size=site.rows), rng.choice(4, site.rows, p=chances)
    rewards = 1.0 * (rng.random(site.rows) < site.ctr * np.where(kinds == arms, 2.5, 0.5))
    if site.revenue:
        rewards *= rng.lognormal(3, 1.5, site.rows).round(2)
    rewards = rng.permutation(rewards) if shuffled else rewards
    columns = {"arm": arms, "reward": rewards, "propensity": chances[arms]}
    return pl.DataFrame(columns | {"kind": np.array(list("abcd"))[kinds]})


def study(site: Site, seeds: range) -> tuple[int, int]:
    """The seeds on which it names a winner, and those on which any cell is said to beat random."""
    winners = leads = 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            table(site, seed).write_csv(path := Path(folder, "log.csv"))
            comparison = compare(open_log(path), tune_fraction=0.2, seed=seed)
            winners += comparison.winner is not None
            leads += any(cell.beats_random for cell in comparison.cells)
    return winners, leads


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50)
    seeds = parser.parse_args().seeds
    print("| Shuffled log | Names a winner | Claims any lead |\n|---|---|---|")
    for name, site in SITES.items():
        print(
            "| {} | {} of {seeds} | {} of {seeds} |".format(name, *study(site, range(seeds)), seeds=seeds),
            flush=True,
        )
