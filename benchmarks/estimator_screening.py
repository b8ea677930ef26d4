"""How often a column is left out as recorded after the decision, on simulated logs.

python -m benchmarks.estimator_screening [SEEDS]
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from banditstream.offline.estimators.screening import Sample, Screening
from benchmarks.replay_accuracy import uniform_batch


class Scenario(NamedTuple):
    """`column(rng, x, shown, won)` is what the log holds, where the logger went by `x`."""

    column: Callable[..., np.ndarray] = lambda rng, x, shown, won: x
    arms: int = 6
    sharpness: float = 1.0
    greedy: bool = False  # only the logger's best two arms are ever shown
    digits: int = 12  # of the propensities
    factor: float = 1.0  # by which they are wrong
    users: int = 0  # each of whom always gets the same arm
    sure: bool = False  # the logger's favourite arm always wins


HONEST = {
    "a logger that goes by it": Scenario(),
    "a sharp logger, with tiny propensities": Scenario(sharpness=8),
    "a logger that never shows most arms": Scenario(greedy=True),
    "propensities rounded to 2 digits": Scenario(lambda rng, x, *_: x.round(), sharpness=2, digits=2),
    "propensities that are all halved": Scenario(factor=0.5),
    "300 users who each keep their arm": Scenario(users=300),
    "a logger that is always right when sure": Scenario(lambda rng, x, *_: x > 0.5, 2, 10, sure=True),
    "500 arms": Scenario(arms=500),
}
LATE = {
    "spend, where the logger is skilled": Scenario(
        lambda rng, x, shown, won: won * rng.lognormal(size=len(x))
    ),
    "a purchase after a third of the clicks": Scenario(
        lambda rng, x, shown, won: won * (rng.random(len(x)) < 1 / 3)
    ),
    "dwell time, longer after a click": Scenario(lambda rng, x, shown, won: rng.normal(4 * won), sharpness=0),
    "the shown arm's price": Scenario(lambda rng, x, shown, won: rng.lognormal(size=6)[shown]),
    "the same, with 500 arms": Scenario(lambda rng, x, shown, won: rng.lognormal(size=500)[shown], 500),
}


def left_out(scenario: Scenario, rows: int, seed: int) -> list[str]:
    rng, arms = np.random.default_rng(seed), scenario.arms
    count = scenario.users or rows
    users = rng.choice(count, rows, p=rng.dirichlet(np.ones(count))) if scenario.users else np.arange(rows)
    x = rng.normal(size=count)[users]
    liking = np.outer(x, np.linspace(-1, 1, arms))
    chances = softmax(scenario.sharpness * liking, axis=1)
    if scenario.greedy:
        chances = (liking >= np.sort(liking)[:, [-2]]) / 2
    shown = (rng.random((count, 1))[users] > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
    each = np.arange(rows), shown
    ctrs = np.linspace(0.05, 0.3, arms)[shown] * (1 + np.tanh(liking[each]))
    won = liking[each] > 0 if scenario.sure else rng.random(rows) < ctrs
    contexts = np.column_stack([scenario.column(rng, x, shown, won), rng.normal(size=count)[users]])
    batch = uniform_batch(contexts, shown, won, [range(arms)], 0 * shown, np.zeros((arms, 0)))
    logged = np.maximum((scenario.factor * chances[each]).round(scenario.digits), 10.0**-scenario.digits)
    sample = Sample.of([replace(batch, propensities=logged, users=users.astype(np.uint64))])
    return list(Screening.of(sample, ["column", "noise"]).left_out)


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 100)
    for title, scenario in (HONEST | LATE).items():
        counts = [sum(bool(left_out(scenario, rows, seed)) for seed in seeds) for rows in (2000, 20_000)]
        print(
            f"{title}: left out in {counts[0]} and {counts[1]} of {len(seeds)} logs of 2,000 and 20,000 rows"
        )
