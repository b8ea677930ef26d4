"""Clicks against a site's own ranking on real ratings, through the whole engine with default settings.

    python -m benchmarks.movies FOLDER [--seeds N] [--control SHARE] [--anonymous] [--visits N]

FOLDER holds MovieLens 100K (Harper and Konstan, 2015) as the `recbole` package has it: ml-100k.inter,
ml-100k.item and ml-100k.user. Half of the ratings train the site's recommender, which has never seen a
fifth of the films. A visitor is offered 30 of the films in the other half, and clicks by the real rating.
"""

import argparse
from collections import deque
from pathlib import Path

import msgspec
import numpy as np
import orjson
import pandas as pd

from banditstream.arrays import Floats, Ints
from banditstream.engine.routing.clocks import Horizon
from banditstream.engine.standalone import Standalone
from banditstream.formats.records import unkeyed
from banditstream.settings import parse_settings
from benchmarks.regret_shops import BATCH, play, visits_of
from benchmarks.shop_sites import Traffic

VISITS, DELAY, CANDIDATES = 200_000, 5_000, 30
_CTR_BY_STARS = np.array([0.005, 0.01, 0.02, 0.05, 0.15])
_WINDOW_MS = 600_000


def _recommender(ratings: pd.DataFrame, shape: tuple[int, int]) -> Floats:
    """Each user's score for each film: two levels and eight factors, fitted to standardised ratings."""
    left, known = np.zeros(shape), np.zeros(shape)
    left[ratings.user, ratings.film] = (ratings.stars - ratings.stars.mean()) / ratings.stars.std()
    known[ratings.user, ratings.film] = 1
    scores = np.zeros(shape)
    for axis, prior in ((0, 10), (1, 5)):
        scores += ((left - scores) * known).sum(axis, keepdims=True) / (
            known.sum(axis, keepdims=True) + prior
        )
    left, factors = (left - scores) * known, np.random.default_rng(0).normal(0, 0.3, (shape[1], 8))
    for _ in range(16):  # users and films in turn
        grams = np.tensordot(known, np.einsum("ij,ik->ijk", factors, factors), 1) + 12 * np.eye(8)
        others, factors = factors, np.linalg.solve(grams, (left @ factors)[..., None])[..., 0]
        left, known = left.T, known.T
    return scores + others @ factors.T


class Movies:
    def __init__(self, folder: Path, seed: int, anonymous: bool) -> None:
        def table(part: str, names: str) -> pd.DataFrame:
            return pd.read_table(folder / f"ml-100k.{part}", header=0, names=names.split())

        ratings, people = (
            table("inter", "user film stars time"),
            table("user", "user age gender occupation zip"),
        )
        films = table("item", "film title year genres").sort_values("film")
        ratings[["user", "film"]] -= 1
        self.arms = [
            {"genres": film.genres.split(), "year": int(film.year) if str(film.year).isdecimal() else None}
            for film in films.itertuples()
        ]
        self._contexts = people[["age", "gender", "occupation"]].to_dict("records")
        self._random, self._anonymous = np.random.default_rng(seed), anonymous
        stocked = self._random.random(len(films)) >= 0.2
        past = (self._random.random(len(ratings)) < 0.5) & stocked[ratings.film]
        self._scores = _recommender(ratings[past], (len(people), len(films))).round(3)
        future = ratings[~past].groupby("user").filter(lambda own: len(own) >= CANDIDATES)
        self._users = future.user.to_numpy()  # who rates more visits more
        self._rated = {user: own[["film", "stars"]].to_numpy(int) for user, own in future.groupby("user")}

    def traffic(self, first: int, count: int) -> Traffic:
        users = self._random.choice(self._users, count)
        drawn = np.array(
            [self._random.choice(self._rated[user], CANDIDATES, replace=False) for user in users]
        )
        order = np.argsort(-self._scores[users[:, None], drawn[..., 0]], axis=1, kind="stable")
        films, stars = np.take_along_axis(drawn, order[..., None], 1).transpose(2, 0, 1)
        names, ones = [None if self._anonymous else f"u{user}" for user in users], np.ones(films.shape)
        contexts, scores = (
            [self._contexts[user] for user in users],
            {"score": self._scores[users[:, None], films]},
        )
        luck = self._random.random(films.shape)
        return Traffic(names, contexts, films, scores, _CTR_BY_STARS[stars - 1], ones, luck, ones)


class Deployed:
    """The engine, JSON in and out, with time running so that a window lasts `DELAY` visits."""

    def __init__(self, arms: list[dict], seed: int, control: float) -> None:
        tree = {"model": {"seed": seed}, "buckets": {"control": control, "salt": str(seed)}}
        self._alone, self._now_ms, self._sent = Standalone(parse_settings(tree)), 1_700_000_000_000, 0
        self._alone.read_arms(
            unkeyed("", [orjson.dumps({"id": at, "features": arm}) for at, arm in enumerate(arms)])
        )
        self._waiting: deque[tuple[int, int]] = deque()

    def choose(self, traffic: Traffic) -> Ints:
        self._now_ms += _WINDOW_MS * BATCH // DELAY
        visits, alone, now_ms = visits_of(traffic, 1), self._alone, self._now_ms
        events = [{"id": self._sent + at, "ts": now_ms, **visit._asdict()} for at, visit in enumerate(visits)]
        self._waiting.append((self._sent, now_ms))
        self._sent += len(events)
        (decided,) = alone.engine.decide(
            alone.visits(unkeyed("", list(map(msgspec.json.encode, events))), now_ms), now_ms
        )
        decisions = list(map(orjson.loads, decided.values))
        list(alone.tick(Horizon(now_ms), Horizon(now_ms), self._sent))
        return (np.array([each["arms"] for each in decisions], int) == traffic.arms).argmax(axis=1)[:, None]

    def learn(self, rewards: Floats) -> None:
        first, ts = self._waiting.popleft()
        clicks = [orjson.dumps({"id": first + at, "ts": ts + 1}) for at in np.flatnonzero(rewards).tolist()]
        self._alone.read_clicks(unkeyed("", clicks), self._now_ms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--control", type=float, default=0.0, help="the control bucket's share")
    parser.add_argument("--anonymous", action="store_true", help="send no user")
    parser.add_argument("--visits", type=int, default=VISITS)
    arguments = parser.parse_args()
    print("| Seed | The site ÷ random | Ours ÷ the site | In the first 10,000 visits |\n" + "|---" * 4 + "|")
    for seed in range(arguments.seeds):
        site = Movies(arguments.folder, seed, arguments.anonymous)
        sums = play(site, Deployed(site.arms, seed, arguments.control), arguments.visits, 0)
        (ours, theirs, random, _), early = sums.sum(axis=0), sums[: 10_000 // BATCH].sum(axis=0)
        print(
            f"| {seed} | {theirs / random:.3f} | {ours / theirs:.3f} | {early[0] / early[1]:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
