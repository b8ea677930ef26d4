"""A simulated news site, with known click probabilities.

    world = World(Site(ctr=0.04, lifetime=100_000), seed=0)
    visits = world.visits(np.arange(0, 1000))          # any numbers, in any batches: same result
    pools = world.pools(visits)                        # (n, live) article numbers, oldest first
    world.arm_features(np.unique(pools))               # (articles, arm_dim)
    truth = world.probabilities(visits, pools)         # (n, live): truth.max(1) is the best possible
    shown = world.random_arms(visits)                  # (n, slots), or your policy's choice
    clicked = world.clicks(visits, shown)              # (n, slots)

A user is a mix of clusters and an article a mix of topics. The log-odds of a click add up the
user's own keenness, the article's quality less its age, how much the user's clusters like its
topics (shared by all articles), and how much they like this article in particular.
"""

import math
import re
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, ndtri, softmax

from banditstream.arrays import Floats, Ints
from banditstream.errors import InputError
from banditstream.simulate.source import ARTICLE, MISJUDGED, RETRIEVED, VISITOR, Source, Visits

CLUSTERS = 5

# Spreads of the terms, in log-odds. Together they put the best policy near twice the random one.
_KEENNESS, _QUALITY, _TOPIC_TASTE, _OWN_TASTE = 0.3, 0.25, 0.5, 0.2
_MISJUDGEMENT = 1.2  # the error in the score of the site's own recommender
_ACTIVITY = 1.3  # σ of the users' log-normal visit rates
_PURITY = 3.5  # how far a mix leans to its main cluster or topic


@dataclass(frozen=True)
class Site:
    """The world's parameters. Durations are counted in visits, and may be `math.inf`."""

    ctr: float = 0.04  # of a random article in the top slot
    live: int = 20
    lifetime: float = 100_000  # one article retires, and one appears, every lifetime / live visits
    drift: float = math.inf  # tastes become unrelated to what they were after this long
    users: int = 20_000
    context_dim: int = 6  # a constant, then memberships that sum to 1
    arm_dim: int = 6  # the same; may be 0
    slots: int = 1
    ageing: float = 0.4  # the log-odds that an article loses over its lifetime
    candidates: int = 0  # how many articles the site's own recommender lists and scores, if it has one

    def __post_init__(self) -> None:
        if not 0 < self.ctr < 1:
            raise InputError(f"the CTR must be between 0 and 1, not {self.ctr}")
        if self.candidates and not self.slots <= self.candidates <= self.live:
            raise InputError(
                f"{self.candidates} candidates must fill {self.slots} slot(s) from {self.live} live arms"
            )
        for name in ("live", "lifetime", "drift", "users", "context_dim"):
            if not getattr(self, name) >= 1:
                raise InputError(f"{name} must be at least 1, not {getattr(self, name)}")


class World(Source):
    """See the module's docstring. `user_clusters`, `user_mixes` and `contexts` have a row for each user."""

    def __init__(self, site: Site | None = None, seed: int = 0) -> None:
        self.site = site = site or Site()
        super().__init__(site.live, site.slots, seed)
        self.choices = site.candidates or site.live
        rng = np.random.default_rng(seed)
        # Two sets of tastes, between which drift turns. Centred, so that every seed is about as hard.
        tastes = rng.normal(size=(2, CLUSTERS, CLUSTERS))
        tastes -= tastes.mean(axis=1, keepdims=True)
        self._topic_tastes = _TOPIC_TASTE * tastes / tastes.std(axis=(1, 2), keepdims=True)
        self.user_clusters: Ints = rng.integers(CLUSTERS, size=site.users)
        self.user_mixes = _mixes(self.user_clusters, rng.normal(size=(site.users, CLUSTERS)))
        self._keenness = _KEENNESS * rng.normal(size=site.users)
        activity = np.cumsum(rng.lognormal(sigma=_ACTIVITY, size=site.users))
        self._activity = activity / activity[-1]
        self.contexts = _features(self.user_mixes, rng.random((site.users, site.context_dim)))
        self._level = self._calibrate()

    def visits(self, numbers: Ints) -> Visits:
        users = np.searchsorted(self._activity, self.uniform(VISITOR, numbers, 1)[:, 0])
        return Visits(numbers, users, self.contexts[users], self._turnover(numbers).astype(np.int64))

    def probabilities(self, visits: Visits, arms: Ints) -> Floats:
        chances: Floats = expit(self._level + self._log_odds(visits, arms))
        return chances

    def recommended(self, visits: Visits) -> tuple[Ints, Floats] | None:
        """One article from each of `candidates` equal parts of the pool, scored by the truth and an error."""
        if not (count := self.site.candidates):
            return None
        bounds = np.arange(count + 1) * self.live // count
        within = (self.uniform(RETRIEVED, visits.numbers, count) * np.diff(bounds)).astype(np.int64)
        arms = visits.first_arm[:, None] + bounds[:-1] + within
        errors = _MISJUDGEMENT * ndtri(self.uniform(MISJUDGED, visits.numbers, count))
        scores = expit(self._log_odds(visits, arms) + errors)
        order = np.argsort(-scores, axis=1)
        return np.take_along_axis(arms, order, 1), np.take_along_axis(scores, order, 1).round(4)

    def arm_ids(self, arms: Ints) -> list[str]:
        return [f"a{arm}" for arm in arms.tolist()]

    def arm_number(self, arm_id: str) -> int:
        return int(arm_id[1:]) if re.fullmatch(r"a[0-9]{1,14}", arm_id) else -1

    def arm_features(self, arms: Ints) -> Floats:
        shares = self.uniform(ARTICLE, -1 - arms, self.site.arm_dim)
        return _features(self.article_mixes(arms), shares)

    def article_mixes(self, arms: Ints) -> Floats:
        """Each article's true mix of topics, (articles, CLUSTERS)."""
        return self._articles(arms)[0]

    def _turnover(self, numbers: Ints) -> Floats:
        return numbers * self.live / self.site.lifetime

    def _articles(self, arms: Ints) -> tuple[Floats, Floats]:
        """Topic mixes, and each cluster's liking (2, articles, CLUSTERS) under both sets of tastes."""
        draws = self.uniform(ARTICLE, arms, 4 * CLUSTERS).reshape(len(arms), 4, CLUSTERS).swapaxes(0, 1)
        main, noise, own, quality = draws[0, :, 0], ndtri(draws[1]), ndtri(draws[2:]), ndtri(draws[0, :, 1:3])
        mixes = _mixes((main * CLUSTERS).astype(np.int64), noise)
        liking = (
            mixes @ self._topic_tastes.swapaxes(1, 2) + _OWN_TASTE * own + _QUALITY * quality.T[..., None]
        )
        return mixes, liking

    def _log_odds(self, visits: Visits, arms: Ints) -> Floats:
        distinct, where = np.unique(arms, return_inverse=True)
        where = where.reshape(arms.shape)
        liking, mixes = self._articles(distinct)[1], self.user_mixes[visits.users]
        odds: Floats = np.einsum("nc,nkc->nk", mixes, liking[0][where])
        if math.isfinite(self.site.drift):
            angle = visits.numbers[:, None] * (math.pi / 2 / self.site.drift)
            odds = np.cos(angle) * odds + np.sin(angle) * np.einsum("nc,nkc->nk", mixes, liking[1][where])
        age = (self._turnover(visits.numbers)[:, None] - arms - 1) / self.live + 1
        return odds + self._keenness[visits.users, None] - self.site.ageing * age

    def _calibrate(self) -> float:
        """The log-odds offset at which random traffic, over many lifetimes, has the site's CTR."""
        spacing = 1 if math.isinf(self.site.lifetime) else math.ceil(self.site.lifetime / 100)
        visits = self.visits(np.arange(20_000 // math.ceil((self.site.candidates + 1) / 100)) * spacing)
        odds = self._log_odds(visits, self.random_arms(visits)[:, :1])
        level = 0.0
        for _ in range(20):
            level += logit(self.site.ctr) - logit(expit(level + odds).mean())
        return float(level)


def _mixes(main: Ints, noise: Floats) -> Floats:
    mixes: Floats = softmax(noise + _PURITY * np.eye(CLUSTERS)[main], axis=1)
    return mixes


def _features(mixes: Floats, shares: Floats) -> Floats:
    """A constant and memberships, shaped like `shares`: clusters merge, or split by `shares`, to fit."""
    features = np.zeros_like(shares)
    features[:, :1] = 1
    width = shares.shape[1] - 1
    for cluster in range(CLUSTERS if width > 0 else 0):
        columns = np.arange(1 + cluster % width, 1 + width, CLUSTERS)
        features[:, columns] += (
            mixes[:, [cluster]] * shares[:, columns] / shares[:, columns].sum(1, keepdims=True)
        )
    return features.round(6)
