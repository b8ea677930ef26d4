"""Regret of the wide model on sites that have a recommender, against their own ranking and Vowpal Wabbit.

    python -m benchmarks.regret_shops [--cache FILE] [--only NAME ...] [--seeds N]

Vowpal Wabbit plays its whole grid, and its best setting for each shop is chosen in hindsight.
"""

import argparse
import json
from collections import deque
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from banditstream import Visit, WideBandit
from banditstream.arrays import Floats, Ints
from benchmarks.peers import Remote
from benchmarks.shop_sites import SHOPS, SLOT_EFFECTS, Shop, SimulatedShop, Site, Traffic, batches

BATCH = 250
# The best two of five settings in a short trial on a shop that is not held out.
VOWPAL = ("--squarecb --gamma_scale 1000 -l 0.02", "-q ua --squarecb --gamma_scale 1000 -l 0.02")


class Player(Protocol):
    def choose(self, traffic: Traffic) -> Ints:
        """(visits, slots) places among each visit's candidates."""

    def learn(self, rewards: Floats) -> None:
        """The rewards of the oldest batch that has had none."""


def visits_of(traffic: Traffic, slots: int) -> list[Visit]:
    names, values = list(traffic.features), np.stack(list(traffic.features.values()), -1).tolist()
    return [
        Visit(
            context,
            [
                {"id": arm, "features": dict(zip(names, row, strict=True))}
                for arm, row in zip(arms, rows, strict=True)
            ],
            user,
            slots,
        )
        for user, context, arms, rows in zip(
            traffic.users, traffic.contexts, traffic.arms.tolist(), values, strict=True
        )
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


def ours(shop: Shop, seed: int) -> list[float]:
    site = SimulatedShop(shop, seed)
    return play(site, Ours(site.arms, shop.slots, seed), shop.visits, shop.delay).mean(axis=0).tolist()


def vowpal(shop: Shop, options: str, seed: int, cache: Path | None) -> list[float]:
    known = json.loads(cache.read_text()) if cache and cache.exists() else {}
    key = repr((shop, options, seed))
    if key not in known:
        site = SimulatedShop(shop, seed)
        player = Vowpal(options, site.arms, shop.slots, seed)
        known[key] = play(site, player, shop.visits, shop.delay).mean(axis=0).tolist()
        if cache:
            cache.write_text(json.dumps(known))
    return known[key]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--cache", type=Path, help="a JSON file that keeps Vowpal Wabbit's results between runs"
    )
    parser.add_argument("--only", nargs="+", metavar="NAME", help="play only these shops")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--alone", action="store_true", help="leave Vowpal Wabbit out")
    arguments = parser.parse_args()
    seeds = range(arguments.seeds)
    print(
        "| Shop | The site's order | banditstream | Vowpal Wabbit best | Ratio | Best setting |\n"
        + "|---" * 6
        + "|"
    )
    for shop in SHOPS:
        if arguments.only and shop.name not in arguments.only:
            continue
        own = np.mean([ours(shop, seed) for seed in seeds], axis=0)
        cells = [
            shop.name + " (held out)" * shop.held_out,
            f"{regret(own[1], *own[1:]):.3f}",
            f"{regret(*own):.3f}",
        ]
        if not arguments.alone:
            theirs, options = min(
                (
                    regret(
                        *np.mean([vowpal(shop, options, seed, arguments.cache) for seed in seeds], axis=0)
                    ),
                    options,
                )
                for options in VOWPAL
            )
            cells += [f"{theirs:.3f}", f"{regret(*own) / theirs:.2f}", f"`{options}`"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
