"""Does `train` tell the truth about slates? On simulated logs whose logger mostly shows a good slate.

python -m benchmarks.banditnet_slates [SEEDS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import torch

from banditstream.banditnet import Options, train
from banditstream.banditnet.from_log import read_feedback
from banditstream.offline import choosing
from banditstream.offline.estimators import Estimate
from banditstream.offline.evaluation import evaluate
from banditstream.offline.logs import open_log

GOOD_SHARE = 0.8
OPTIONS = Options(hidden=(16,), steps=200)


def ctrs(tastes: np.ndarray, arms: int) -> np.ndarray:
    """In the first slot. Each slot below earns 0.85 of the one above."""
    return np.linspace(0.45, 0.08, arms) * (1 + 0.4 * np.outer(tastes, (-1) ** np.arange(arms)))


def slate_log(slots: int, visits: int, seed: int, shuffled: bool = False) -> pl.DataFrame:
    """The logger shows the arms that are best on average, or else a random slate."""
    rng, arms = np.random.default_rng(seed), max(6, 2 * slots)
    tastes, random = rng.uniform(-1, 1, visits), rng.random((visits, arms)).argsort(axis=1)[:, :slots]
    shown = np.where(rng.random((visits, 1)) < GOOD_SHARE, np.arange(slots), random)
    chances = np.take_along_axis(ctrs(tastes, arms), shown, axis=1) * 0.85 ** np.arange(slots)
    rewards = (rng.random(shown.shape) < chances).ravel().astype(int)
    return pl.DataFrame(
        {
            "arm": shown.ravel(),
            "slot": np.tile(np.arange(slots), visits),
            "reward": rng.permutation(rewards) if shuffled else rewards,
            "propensity": ((1 - GOOD_SHARE) / arms + GOOD_SHARE * (shown == np.arange(slots))).ravel(),
            "taste": np.repeat(tastes, slots),
        }
    )


def trial(slots: int, visits: int, seed: int, shuffled: bool = False) -> tuple[Estimate, Estimate, float]:
    """`train`'s test estimate, `evaluate`'s on a fresh log, and the policy's true value on real rewards."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("log.parquet", "fresh.parquet")]
        for at, path in enumerate(paths):
            slate_log(slots, visits, 2 * seed + at, shuffled).write_parquet(path)
        result = train(read_feedback(open_log(paths[0])), options=OPTIONS)
        (fresh,) = evaluate(open_log(paths[1]), {"policy": (policy := result.export())}, ["snips"])
    tastes = np.linspace(-1, 1, 500)
    scores, worth = policy.pool_scores(tastes[:, None], policy.arms), ctrs(tastes, len(policy.arms))
    by_slot = [
        0.85**slot * (choosing.drawn(scores, worth > 0, np.full(500, slot)) * worth).sum(axis=1).mean()
        for slot in range(slots)
    ]
    return result.test, fresh, float(np.mean(by_slot))


def holds(estimate: Estimate, value: float) -> bool:
    return estimate.value is not None and estimate.low <= value <= estimate.high


if __name__ == "__main__":
    torch.set_num_threads(1)
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 100)
    for slots in (1, 3, 10):
        real = [trial(slots, 6000, seed) for seed in seeds]
        noise = [trial(slots, 6000, seed, shuffled=True)[:2] for seed in seeds]
        print(f"{slots} slots, of {len(seeds)} seeds")
        print("  train's interval holds evaluate's value:", sum(holds(t, e.value) for t, e, _ in real))
        for at, name in enumerate(("train", "evaluate")):
            verdicts = [each[at].verdict.split()[0] for each in noise]
            print(
                f"  {name}: holds the true value {sum(holds(each[at], each[2]) for each in real)}, "
                f"mean gain {np.mean([each[at].gain / each[at].logged for each in real]):+.1%}; on shuffled "
                f"rewards better {verdicts.count('Better')}, worse {verdicts.count('Worse')}",
                flush=True,
            )
