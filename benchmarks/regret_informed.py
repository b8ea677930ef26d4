"""A yardstick for the regret benchmark: how little a learner loses when it is told how a site works.

    python -m benchmarks.regret_informed NAME ...

It knows the logistic formula, the spread of each term, the site's CTR, every arm's age and what that
costs, and when each arm and the run end. It must still learn the tastes from late clicks. No real
system knows as much, but it is a good policy, not a proven bound.
"""

import argparse
from collections import deque

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit

from banditstream.arrays import Floats, Ints
from banditstream.simulate import world
from banditstream.simulate.world import CLUSTERS, World
from benchmarks.regret import regret
from benchmarks.regret_sites import Problem, play, problems

ALPHAS = (0.5, 1.0, 1.5, 2.0, 3.0)


class Informed:
    """Bayesian logistic regression by Laplace's method. It explores less as an arm's end nears."""

    def __init__(self, problem: Problem, source: World, alpha: float) -> None:
        self._problem, self._world, self._alpha, self._now = problem, source, alpha, 0
        site = source.site
        own = world._OWN_TASTE**2 * np.eye(CLUSTERS) + world._QUALITY**2
        if not site.arm_dim:  # topics are hidden, so it is told how likings vary with them
            own = own + np.cov(source._topic_tastes[0] @ source.article_mixes(np.arange(1000)).T)
        arms = site.live + int(problem.visits * site.live / site.lifetime)
        centred = np.kron(np.eye(CLUSTERS) - 1 / CLUSTERS, np.eye(CLUSTERS))
        tastes = world._TOPIC_TASTE**2 * centred + 1e-3 * np.eye(CLUSTERS**2)
        self._known = np.linalg.inv(block_diag(tastes, *[own] * arms))
        self._open, self._mean = np.zeros_like(self._known), np.zeros(len(self._known))
        self._waiting: deque[tuple[Floats, Floats, Floats]] = deque()

    def choose(self, contexts: Floats, pool: Ints, features: Floats) -> Ints:
        site, users = self._world.site, contexts[:, 1:]
        likings = np.zeros((len(pool), CLUSTERS, len(self._mean)))  # each cluster's, as weights on the mean
        for at, arm in enumerate(pool):
            if site.arm_dim:
                likings[at, :, : CLUSTERS**2] = np.kron(np.eye(CLUSTERS), features[at, 1:])
            likings[at, :, (CLUSTERS + arm) * CLUSTERS :][:, :CLUSTERS] = np.eye(CLUSTERS)
        age = self._now / site.lifetime - (pool + 1) / site.live + 1
        offsets = self._world._level + world._KEENNESS**2 / 2 - site.ageing * age
        left = np.minimum((1 - age) * site.lifetime, self._problem.visits - self._now) - self._problem.delay
        worth = np.sqrt(np.maximum(left, 0) / min(site.lifetime, self._problem.visits))
        covariances = likings @ np.linalg.inv(self._known + self._open) @ likings.swapaxes(1, 2)
        widths = np.sqrt(np.einsum("ni,aij,nj->na", users, covariances, users))
        odds = offsets + users @ (likings @ self._mean).T
        picks = (odds + self._alpha * worth * widths).argmax(axis=1)
        rows = np.einsum("ni,nij->nj", users, likings[picks])
        information = self._information(rows, expit(offsets[picks] + rows @ self._mean))
        self._open += information
        self._waiting.append((rows, offsets[picks], information))
        self._now += len(contexts)
        return picks

    def learn(self, rewards: Floats) -> None:
        rows, offsets, information = self._waiting.popleft()
        chances = expit(offsets + rows @ self._mean)
        self._open -= information
        self._known += self._information(rows, chances)
        self._mean += np.linalg.solve(self._known, rows.T @ (rewards - chances))

    @staticmethod
    def _information(rows: Floats, chances: Floats) -> Floats:
        return (rows.T * chances * (1 - chances)) @ rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    sites = {problem.name: problem for problem in problems(None) if problem.world.drift == np.inf}
    parser.add_argument("names", nargs="+", choices=sites, metavar="NAME")
    print("| Problem |", " | ".join(f"α = {alpha}" for alpha in ALPHAS), "|")
    print("|---" * (len(ALPHAS) + 1) + "|")
    for problem in map(sites.get, parser.parse_args().names):
        sources = [problem.source(seed) for seed in problem.seeds]
        grid = ([play(problem, each, Informed(problem, each, alpha)) for each in sources] for alpha in ALPHAS)
        print(
            "|", problem.name, "|", " | ".join(f"{regret(results):.3f}" for results in grid), "|", flush=True
        )


if __name__ == "__main__":
    main()
