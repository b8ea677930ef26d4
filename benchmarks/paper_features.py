"""Do the paper's features find planted clusters in simulated raw features, and do they earn clicks?

The policies' figures are relative CTRs in the learning bucket, on traffic that the features never saw.

python -m benchmarks.paper_features
"""

import argparse
from dataclasses import dataclass

import numpy as np
from scipy import sparse, special
from sklearn.metrics import adjusted_rand_score

from banditstream.features.conjoint_fit import fit_conjoint
from banditstream.offline.replay import evaluate_by_replay
from benchmarks.replay_accuracy import BatchLog, uniform_batch

CLUSTERS = 5
POOL = 20
POLICIES = ("omniscient", "ucb", "linucb-disjoint", "linucb-hybrid")


@dataclass
class Site:
    """Binary raw features whose frequencies depend on a hidden cluster, as does the click rate."""

    user_rates: np.ndarray
    articles: np.ndarray
    article_clusters: np.ndarray
    click_rates: np.ndarray  # (user cluster, article)
    rng: np.random.Generator

    @classmethod
    def plant(cls, seed, user_dim=1000, article_dim=80, articles=100):
        rng = np.random.default_rng(seed)
        # Four fifths of the user features say nothing of the cluster, and many are rare.
        user_odds = rng.normal(-1.8, 0.8, user_dim) + rng.normal(0, 1, (CLUSTERS, user_dim)) * (
            rng.random(user_dim) < 0.2
        )
        article_rates = special.expit(rng.normal(-1.2, 1.5, (CLUSTERS, article_dim)))
        clusters = np.arange(articles) % CLUSTERS
        raw = rng.random((articles, article_dim)) < article_rates[clusters]
        tastes = np.eye(CLUSTERS) + rng.normal(0, 0.2, (CLUSTERS, CLUSTERS))
        click_rates = special.expit(-3.5 + tastes[:, clusters] + rng.normal(0, 0.15, articles))
        return cls(special.expit(user_odds), raw.astype(float), clusters, click_rates, rng)

    def visits(self, count, pool=None):
        """Raw users, their clusters, the articles shown (uniformly) and the clicks."""
        clusters = self.rng.integers(CLUSTERS, size=count)
        users = sparse.vstack(
            [
                sparse.csr_array(self.rng.random(rates.shape) < rates, dtype=float)
                for rates in (self.user_rates[clusters[at : at + 10_000]] for at in range(0, count, 10_000))
            ]
        )
        shown = self.rng.integers(pool or len(self.articles), size=count)
        return users, clusters, shown, self.rng.random(count) < self.click_rates[clusters, shown]


def measure(site, fit_events, replay_events):
    users, _, shown, clicks = site.visits(fit_events)
    features = fit_conjoint(users, site.articles, shown, clicks)
    articles = features.articles.transform(site.articles)
    batches, pools = [], np.arange(POOL)[None]
    for _ in range(replay_events // 10_000):
        users, clusters, shown, clicks = site.visits(10_000, POOL)
        contexts = features.users.transform(users.toarray())
        batches.append(uniform_batch(contexts, shown, clicks, pools, np.zeros_like(shown), articles))
    results = evaluate_by_replay(BatchLog(batches), ["random", *POLICIES])
    random = results.pop("random").learn.value
    return {
        "user features kept": int(features.users.kept.sum()),
        "article features kept": int(features.articles.kept.sum()),
        "user clusters (adjusted Rand index)": adjusted_rand_score(clusters, contexts[:, 1:].argmax(axis=1)),
        "article clusters (adjusted Rand index)": adjusted_rand_score(
            site.article_clusters, articles[:, 1:].argmax(axis=1)
        ),
    } | {name: result.learn.value / random for name, result in results.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    for seed in range(parser.parse_args().seeds):
        figures = measure(Site.plant(seed), 200_000, 500_000)
        print(f"seed {seed}: " + "; ".join(f"{name} {value:.3g}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
