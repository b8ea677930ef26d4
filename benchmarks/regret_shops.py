"""Regret of the wide model on sites that have a recommender, against their own ranking and Vowpal Wabbit.

    python -m benchmarks.regret_shops [--cache FILE] [--only NAME ...] [--seeds N] [--grid N]

Vowpal Wabbit's best setting for each shop is chosen in hindsight. Each takes about a minute a shop.
"""

import argparse
import gc
import json
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np

from banditstream import Visit, WideBandit
from banditstream.arrays import Floats, Ints
from benchmarks.peers import Remote
from benchmarks.shop_informed import Informed
from benchmarks.shop_sites import SHOPS, SLOT_EFFECTS, Shop, SimulatedShop, Site, Traffic, batches

BATCH = 250
VOWPAL = (
    "--gamma_scale 1000 -l 0.02",
    "--gamma_scale 1000 -l 0.02 -q ua",
    "--gamma_scale 1000 -l 0.08",
    "--gamma_scale 1000 -l 0.005",
    "--gamma_scale 100 -l 0.02",
)


class Player(Protocol):
    def choose(self, traffic: Traffic) -> Ints:
        """(visits, slots) places among each visit's candidates."""

    def learn(self, rewards: Floats) -> None:
        """The rewards of the oldest batch that has had none."""


@cache
def _struct(*names: str) -> Any:
    """Written as a JSON object, and several times as quick to make as a dictionary."""
    return msgspec.defstruct("Fields", names, gc=False)


def visits_of(traffic: Traffic, slots: int) -> list[Visit]:
    arms, *columns = (each.ravel().tolist() for each in (traffic.arms, *traffic.features.values()))
    features = map(_struct(*traffic.features), *columns, strict=True)
    listed = list(map(_struct("id", "features"), arms, features, strict=True))
    count = traffic.arms.shape[1]
    return [
        Visit(context, listed[at * count : (at + 1) * count], user, slots)
        for at, (user, context) in enumerate(zip(traffic.users, traffic.contexts, strict=True))
    ]


class Ours:
    def __init__(self, arms: list[dict[str, Any]], slots: int, seed: int, **settings: Any) -> None:
        self.model, self._slots, self._waiting = WideBandit(seed=seed, **settings), slots, deque()
        self.model.add_arms(dict(enumerate(arms)))

    def choose(self, traffic: Traffic) -> Ints:
        self._waiting.append(self.model.choose_batch(visits_of(traffic, self._slots), expect=True))
        arms = np.array([slate.arms for slate in self._waiting[-1]], np.int64)
        return (arms[:, :, None] == traffic.arms[:, None]).argmax(axis=2)

    def learn(self, rewards: Floats) -> None:
        self.model.learn_batch(self._waiting.popleft(), rewards)


class Vowpal:
    def __init__(self, options: str, arms: list[dict[str, Any]], slots: int, seed: int) -> None:
        self._peer = Remote("benchmarks.shop_vowpal:VowpalShop", options, arms, slots, seed)

    def choose(self, traffic: Traffic) -> Ints:
        return self._peer.choose(traffic._asdict())

    def learn(self, rewards: Floats) -> None:
        self._peer.learn(rewards)


def play(site: Site, player: Player, visits: int, delay: int) -> Floats:
    """For each batch, the expected reward a visit: the player's, the site's, random and the best."""
    waiting: deque[Floats] = deque()
    sums = []
    for traffic in batches(site, visits, BATCH):
        picks, values = player.choose(traffic), traffic.chances * traffic.worths
        slots, shown = picks.shape[1], (np.arange(len(picks))[:, None], picks)
        effects = SLOT_EFFECTS[:slots]
        slates = (
            values[shown],
            values[:, :slots],
            np.full(picks.shape, values.mean()),
            -np.sort(-values)[:, :slots],
        )
        sums.append([(slate @ effects).mean() for slate in slates])
        waiting.append((traffic.luck[shown] < traffic.chances[shown] * effects) * traffic.amounts[shown])
        if (len(waiting) - 1) * BATCH >= delay:
            player.learn(waiting.popleft())
    return np.array(sums)


def regret(earned: float, _: float, random: float, best: float) -> float:
    return (best - earned) / (best - random)


def play_shop(shop: Shop, name: str, seed: int, known: dict[str, Any]) -> list[float]:
    """`name` is "ours", "informed", or Vowpal Wabbit's options, whose results `known` keeps."""
    key = repr((shop, name, seed))
    if key in known:
        return known[key]
    site = SimulatedShop(shop, seed)
    if name == "ours":
        player: Player = Ours(site.arms, shop.slots, seed)
    elif name == "informed":
        player = Informed(shop, site.arms)
    else:
        player = Vowpal(name, site.arms, shop.slots, seed)
    sums = play(site, player, shop.visits, shop.delay).mean(axis=0).tolist()
    if name != "ours":
        known[key] = sums
    return sums


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps the others' results between runs")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="play only these shops")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument(
        "--grid", type=int, default=len(VOWPAL), metavar="N", help="play Vowpal Wabbit's first N settings"
    )
    arguments = parser.parse_args()
    file, grid = arguments.cache, VOWPAL[: arguments.grid]
    known = json.loads(file.read_text()) if file and file.exists() else {}
    gc.set_threshold(200_000)
    heads = ["Shop", "The site's order", "banditstream", "Informed"]
    heads += ["Vowpal Wabbit", "Ratio", "Its best setting"] if grid else []
    print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
    for shop in SHOPS:
        if arguments.only and shop.name not in arguments.only:
            continue
        regrets = {}
        for name in ("ours", "informed", *grid):
            sums = np.mean([play_shop(shop, name, seed, known) for seed in range(arguments.seeds)], axis=0)
            regrets[name] = regret(*sums)
            if file:
                file.write_text(json.dumps(known))
        cells = [shop.name + " (held out)" * shop.held_out]
        cells += [
            f"{each:.3f}" for each in (regret(sums[1], *sums[1:]), regrets["ours"], regrets["informed"])
        ]
        if grid:
            best = min(grid, key=regrets.__getitem__)
            cells += [f"{regrets[best]:.3f}", f"{regrets['ours'] / regrets[best]:.2f}", f"`{best}`"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
