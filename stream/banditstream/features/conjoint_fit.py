"""Learn the paper's features from randomised traffic: support filter, bilinear model, k-means."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from banditstream import frames
from banditstream.arrays import Floats, Mask
from banditstream.errors import InputError
from banditstream.features.conjoint import Conjoint, Side, unit_rows
from banditstream.features.conjoint_bilinear import fit_bilinear, with_constant

_CLUSTERED_USERS = 20_000


def fit_conjoint(
    users: ArrayLike | sparse.sparray,
    articles: ArrayLike,
    shown: ArrayLike,
    clicks: ArrayLike,
    *,
    clusters: int = 5,
    min_support: float = 0.1,
    seed: int = 0,
) -> Conjoint:
    """`users` has the raw features of each event, dense or sparse, and `articles` those of each article.

    Event `i` showed `articles[shown[i]]` and earned `clicks[i]`, from 0 to 1. A raw feature is kept if
    it is non-zero in at least `min_support` of its rows. Raises `InputError`.

    Either side may be a pandas or Polars frame. Rows go by position, and the columns' names are kept.
    """
    user_names, article_names = (frames.names(x) if frames.is_frame(x) else [] for x in (users, articles))
    users = frames.numbers(users, user_names) if user_names else users
    articles = frames.numbers(articles, article_names) if article_names else articles
    user_rows = sparse.csr_array(users, dtype=np.float64)
    article_rows, arms, rewards = np.asarray(articles, float), np.asarray(shown), np.asarray(clicks, float)
    if user_rows.ndim != 2 or article_rows.ndim != 2:
        raise InputError("users and articles must each be a matrix")
    if not (arms.size and arms.shape == rewards.shape == user_rows.shape[:1]):
        raise InputError("users, shown and clicks must have one row for each event")
    if arms.dtype.kind not in "iu" or arms.min() < 0 or arms.max() >= len(article_rows):
        raise InputError("shown must hold row numbers of articles")
    if not all(np.isfinite(values).all() for values in (user_rows.data, article_rows, rewards)):
        raise InputError("features and clicks must be finite")

    user_kept = _supported("user", user_rows.count_nonzero(axis=0) / len(arms), min_support)
    article_kept = _supported("article", (article_rows != 0).mean(axis=0), min_support)
    user_rows = normalize(user_rows[:, np.flatnonzero(user_kept)], copy=False)
    article_rows = unit_rows(article_rows[:, article_kept])
    weights = fit_bilinear(user_rows, article_rows, arms.astype(np.int64), rewards)

    sample = user_rows[np.random.default_rng(seed).permutation(len(arms))[:_CLUSTERED_USERS]].toarray()
    fitted = Conjoint(
        users=_cluster("users", user_kept, sample, weights, clusters, seed),
        articles=_cluster("articles", article_kept, article_rows, weights.T, clusters, seed),
    )
    return fitted.named(user_names, article_names)


def _supported(side: str, support: Floats, least: float) -> Mask:
    kept = (support >= least) & (support > 0)
    if not kept.any():
        raise InputError(f"no {side} feature is non-zero in at least {least:.0%} of rows; lower the support")
    return kept


def _cluster(side: str, kept: Mask, rows: Floats, projection: Floats, clusters: int, seed: int) -> Side:
    points = with_constant(rows) @ projection
    if (distinct := len(np.unique(points.round(12), axis=0))) < clusters:
        raise InputError(f"{clusters} clusters need as many different {side}, and the log has {distinct}")
    means = KMeans(clusters, n_init=10, random_state=seed).fit(points)
    # The floor matters when every point sits on its centre.
    width = max(means.inertia_ / len(points), 1e-3 * points.var(axis=0).sum())
    return Side(kept, np.ascontiguousarray(projection), means.cluster_centers_, float(width))
