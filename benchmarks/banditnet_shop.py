"""A deployment with no schema trains on its own log, and serves that policy on products that all came later.

    python -m benchmarks.banditnet_shop [SEEDS]

The shop is simulated, and the engine runs without Kafka.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import orjson
import torch
from scipy.special import expit

from banditstream.banditnet import Options, train
from banditstream.banditnet.from_log import read_feedback
from banditstream.offline.logs import open_log
from tests.engine.rig import T0, Rig

BRANDS, SEGMENTS, LISTED = 8, 4, 10


class Shop:
    """Clicks follow the request's score, the product's price, and how its brand suits the visitor."""

    def __init__(self, seed, ctr=0.04):
        self.rng, self.base, self.sent = np.random.default_rng(seed), np.log(ctr / (1 - ctr)) - 0.4, 0
        self.tastes, self.products, self.truth = 0.5 * self.rng.normal(size=(SEGMENTS, BRANDS)), [], {}

    def restock(self, count):
        """Records of products that replace all the others."""
        first, rng = len(self.products), self.rng
        self.live = np.arange(first, first + count)
        self.products += zip(
            rng.integers(BRANDS, size=count).tolist(), rng.normal(size=count).tolist(), strict=True
        )
        return [
            {"id": f"p{at}", "ts": T0, "features": {"brand": f"b{brand}", "price": round(30 * 2**dear, 2)}}
            for at, (brand, dear) in enumerate(self.products[first:], first)
        ]

    def visit(self, ts):
        """An impression. `truth[its id]` has each candidate's chance of a click."""
        rng, self.sent = self.rng, self.sent + 1
        segment, name, chances, candidates = int(rng.integers(SEGMENTS)), f"e{self.sent}", {}, []
        for at, score in zip(rng.choice(self.live, LISTED, False), rng.normal(size=LISTED), strict=True):
            brand, dear = self.products[at]
            chances[f"p{at}"] = expit(self.base + 0.5 * score - 0.5 * dear + self.tastes[segment, brand])
            candidates.append({"id": f"p{at}", "features": {"score": round(float(score), 3)}})
        self.truth[name] = chances
        context = {"visitor": {"segment": f"s{segment}"}, "hour": int(rng.integers(24))}
        return {"id": name, "user": f"u{self.sent}", "ts": ts, "context": context, "candidates": candidates}

    def clicks(self, decisions):
        clicked = (each for each in decisions if self.rng.random() < self.truth[each["id"]][each["arms"][0]])
        return [{"id": each["id"], "ts": each["ts"]} for each in clicked]

    def lift(self, shown):
        """The expected CTR of these arms, by impression id, over that of a random choice."""
        chances = [
            (self.truth[name][arm], np.mean([*self.truth[name].values()])) for name, arm in shown.items()
        ]
        return float(np.divide(*np.sum(chances, axis=0)))


def record(shop, visits, folder, visit=None):
    """The recording of a deployment that chooses at random among 1,000 products."""
    rig, arms = Rig((), model={}, buckets={"holdout": 1.0}), shop.restock(1000)
    rig.arms(*arms)
    for _ in range(visits // 1000):
        rig.tick(*shop.clicks(rig.decide(*((visit or shop.visit)(rig.now) for _ in range(1000)))))
    rig.rewards()
    for name, records in (("arms", arms), ("outcomes", rig.out["outcomes"])):
        (folder / f"{name}.jsonl").write_bytes(b"\n".join(map(orjson.dumps, records)))
    return open_log([folder])


def trial(seed, visits=60_000):
    shop = Shop(seed)
    with tempfile.TemporaryDirectory() as folder:
        policy = train(read_feedback(record(shop, visits, Path(folder))), options=Options(seed=seed)).export()
    rig = Rig((), model={}, buckets={"holdout": 0.0, "deploy": 1.0})
    rig.arms(*shop.restock(1000))
    rig.alone.decider.policy, later = policy, [shop.visit(T0) for _ in range(10_000)]
    ranked = {
        each["id"]: max(each["candidates"], key=lambda it: it["features"]["score"])["id"] for each in later
    }
    return {
        "the policy": shop.lift({each["id"]: each["arms"][0] for each in rig.decide(*later)}),
        "the score alone": shop.lift(ranked),
        "the best possible": shop.lift(
            {name: max(shop.truth[name], key=shop.truth[name].get) for name in ranked}
        ),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 1):
        print(
            f"seed {seed}:", ", ".join(f"{name} {lift:.2f}" for name, lift in trial(seed).items()), flush=True
        )
