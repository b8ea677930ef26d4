"""The problems that the regret benchmark plays, and the loop that plays one."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.simulate.labelled import LabelledSource, read_labelled
from banditstream.simulate.source import Source
from banditstream.simulate.world import Site, World


@dataclass(frozen=True)
class Problem:
    """`world` is a simulated site or a labelled table. Everything is counted in visits."""

    name: str
    world: Site | Path
    visits: int
    delay: int = 0  # until a reward is known
    batch: int = 250  # decided together; the pool changes only between batches
    held_out: bool = field(default=False, repr=False)  # from the choice of banditstream's defaults

    @property
    def seeds(self) -> range:
        """A fixed pool is one draw of arms, whose regret turns on whether the best is written off early."""
        return range(40 if isinstance(self.world, Site) and math.isinf(self.world.lifetime) else 5)

    def source(self, seed: int) -> Source:
        if isinstance(self.world, Site):
            return World(self.world, seed)
        table = read_labelled(self.world)
        return LabelledSource(table, table.matrix(), seed=seed)


def problems(data: Path | None) -> Iterator[Problem]:
    yield Problem("news", Site(), 400_000, 10_000)
    yield Problem("fast-news", Site(ctr=0.1, lifetime=20_000), 150_000, 4_000)
    yield Problem("catalogue", Site(lifetime=math.inf), 100_000)
    yield Problem("likely-clicks", Site(ctr=0.8, lifetime=20_000), 100_000, 2_000)
    yield Problem("rare-clicks", Site(ctr=0.005, live=10, lifetime=200_000), 300_000, 10_000)
    yield Problem("bare-arms", Site(ctr=0.1, live=10, lifetime=50_000, arm_dim=0), 150_000, 5_000)
    held_out = partial(Problem, held_out=True)
    yield held_out("drifting", Site(ctr=0.06, lifetime=50_000, drift=300_000), 200_000, 5_000)
    yield held_out("wide-pool", Site(ctr=0.2, live=40, lifetime=30_000), 100_000, 3_000)
    yield held_out("adverts", Site(ctr=0.01), 300_000, 10_000)
    yield held_out("evergreen", Site(ctr=0.05, lifetime=50_000, ageing=0.0), 150_000, 5_000)
    yield held_out("small-shop", Site(ctr=0.15, live=8, lifetime=math.inf, arm_dim=0), 50_000)
    if data is not None:
        yield Problem("letter", data / "uci" / "letter.csv.gz", 20_000, batch=20)
        yield Problem("mushroom", data / "uci" / "mushroom.csv", 8_120, batch=20)


class Player(Protocol):
    def choose(self, contexts: Floats, pool: Ints, features: Floats) -> Ints:
        """A position in `pool`, whose arms have these features, for each context."""

    def learn(self, rewards: Floats) -> None:
        """The rewards of the oldest batch that has had none."""


class Result(NamedTuple):
    """Expected rewards summed over the visits, from the true click probabilities."""

    earned: float
    best: float
    random: float


def play(problem: Problem, source: Source, player: Player) -> Result:
    waiting: deque[Floats] = deque()
    sums = np.zeros(3)
    for start in range(0, problem.visits, problem.batch):
        visits = source.visits(np.arange(start, start + problem.batch))
        pools = source.pools(visits)
        pool = pools[0]
        if pools[-1, 0] != pool[0]:
            raise ValueError(f"{problem.name}: the pool changes inside a batch")
        picks = player.choose(visits.contexts, pool, source.arm_features(pool))
        truth = source.probabilities(visits, pools)
        sums += truth[np.arange(len(picks)), picks].sum(), truth.max(axis=1).sum(), truth.mean(axis=1).sum()
        waiting.append(source.clicks(visits, pool[picks, None])[:, 0].astype(float))
        if (len(waiting) - 1) * problem.batch >= problem.delay:
            player.learn(waiting.popleft())
    return Result(*sums.tolist())
