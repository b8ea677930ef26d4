"""The bilinear logistic model: the log-odds that user `u` clicks article `a` are [u, 1]ᵀ W [a, 1].

As a plain logistic regression, 1,000 user and 80 article features would be 80,000 columns. Here each
article's weights `W a` are formed once a step, so a row costs only its user's non-zero features.
"""

import numpy as np
from scipy import optimize, sparse, special

from banditstream.arrays import Floats, Ints, Mask
from banditstream.errors import InputError

_RIDGES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
_CHECKED_SHARE = 5  # one row in this many chooses the ridge
_STEPS = 40


def with_constant(rows: Floats) -> Floats:
    return np.column_stack([rows, np.ones(len(rows))])


def fit_bilinear(users: sparse.csr_array, articles: Floats, shown: Ints, clicks: Floats) -> Floats:
    """W, of shape (user features + 1, article features + 1).

    `users` has one row an event, and `articles[shown[i]]` is what event `i` showed. The ridge weakens
    until held-out rows stop gaining, and the last fit uses every row.
    """
    if clicks.min() < 0 or clicks.max() > 1:
        raise InputError("the bilinear model needs rewards from 0 to 1")
    if clicks.min() == clicks.max():
        raise InputError(f"the bilinear model cannot be fitted: all {len(clicks):,} rewards are the same")
    problem = _Problem(users, articles, shown, clicks)
    checked = np.arange(len(clicks)) % _CHECKED_SHARE == 0
    weights = np.zeros(problem.shape)
    weights[-1, -1] = special.logit(clicks.mean()) / problem.scales[-1, -1]
    best_ridge, best_loss = _RIDGES[0], np.inf
    for ridge in _RIDGES:
        trial = problem.solve(weights, ridge, ~checked)
        loss = problem.losses(trial)[0][checked].sum()
        if loss >= best_loss:
            break
        weights, best_ridge, best_loss = trial, ridge, loss
    return problem.uncentred(problem.solve(weights, best_ridge, np.ones_like(checked)))


class _Problem:
    """Both sides are centred, so that the ridge shrinks tastes and leaves the mean click rate alone."""

    def __init__(self, users: sparse.csr_array, articles: Floats, shown: Ints, clicks: Floats) -> None:
        used, self._shown = np.unique(shown, return_inverse=True)
        self._clicks = clicks
        self._user_mean = np.asarray(users.mean(axis=0), np.float64)
        self._article_mean = np.average(articles[used], axis=0, weights=np.bincount(self._shown))
        self._articles = with_constant(articles[used] - self._article_mean)
        # Each event's features sit in its article's block of columns.
        width = users.shape[1]
        columns = users.indices + np.repeat(self._shown * width, np.diff(users.indptr))
        self._events = sparse.csr_array((users.data, columns, users.indptr), (len(shown), len(used) * width))
        self.shape = (width + 1, articles.shape[1] + 1)
        # The solver's variables are scaled to similar curvature, which saves most of its steps.
        spreads = (
            np.asarray(users.power(2).mean(axis=0)) - self._user_mean**2,
            np.var(articles[used], axis=0),
        )
        user_scale, article_scale = (
            np.append(1 / np.sqrt(each + each.mean() + 1e-12), 1) for each in spreads
        )
        self.scales = np.outer(user_scale, article_scale) / np.sqrt(clicks.sum())

    def losses(self, variables: Floats) -> tuple[Floats, Floats]:
        """Each event's log loss, and its slope in the log-odds."""
        by_article = self._articles @ (variables * self.scales).T
        offsets = by_article[:, -1] - by_article[:, :-1] @ self._user_mean
        odds = self._events @ by_article[:, :-1].ravel() + offsets[self._shown]
        return np.logaddexp(0, odds) - self._clicks * odds, special.expit(odds) - self._clicks

    def solve(self, start: Floats, ridge: float, rows: Mask) -> Floats:
        penalties = np.full(self.shape, ridge) * self.scales**2
        penalties[-1, -1] = 0

        def objective(flat: Floats) -> tuple[float, Floats]:
            variables = flat.reshape(self.shape)
            losses, slopes = self.losses(variables)
            slopes *= rows
            totals = np.bincount(self._shown, slopes)
            by_article = (self._events.T @ slopes).reshape(len(totals), -1) - np.outer(
                totals, self._user_mean
            )
            gradient = np.column_stack([by_article, totals]).T @ self._articles * self.scales
            pull = penalties * variables
            return losses[rows].sum() + (pull * variables).sum() / 2, (gradient + pull).ravel()

        options = {"maxiter": _STEPS, "ftol": 1e-6}
        found = optimize.minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", options=options)
        return np.asarray(found.x).reshape(self.shape)

    def uncentred(self, variables: Floats) -> Floats:
        weights: Floats = variables * self.scales
        weights[-1] -= self._user_mean @ weights[:-1]
        weights[:, -1] -= weights[:, :-1] @ self._article_mean
        return weights
