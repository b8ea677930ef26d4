"""A known arm's features change."""

import numpy as np
import pytest
from scipy.linalg import block_diag

from banditstream import LinUCB
from banditstream.model.posterior import Posterior
from banditstream.model.solved import Solved

PROBES = np.array([[1.0, 0.2], [1.0, 0.9]])


def shop(**settings):
    """Thirty products whose CTR follows their price. Returns the model, and what teaches it more."""
    rng, model, prices, seen = np.random.default_rng(0), LinUCB(2, 1, **settings), np.linspace(10, 20, 30), []

    def visit(count, arms=30, **repriced):
        for arm, price in repriced.items():
            prices[int(arm[1:])] = price
        for arm, price in enumerate(prices):
            model.add_arm(arm, [price])
        x, shown = np.c_[np.ones(count), rng.random(count)], rng.choice(arms, count)
        rewards = rng.random(count) < 0.5 - 0.02 * prices[shown]
        model.learn_batch(x, shown, rewards)
        seen.append((x, shown, prices[shown], rewards))
        return map(np.concatenate, zip(*seen, strict=True))

    return model, visit


@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [({}, 0.28, 0.32), ({"diagonal": True}, 0.28, 0.32), ({"ridge": 1, "shared_ridge": 1}, 0.09, 0.11)],
)
def test_a_halved_price_triples_the_estimate_unless_the_papers_priors_are_given(settings, least, most):
    model, visit = shop(**settings)
    visit(300_000)
    before = model.score([1, 0.5])[0][0]
    model.add_arm(29, [10])
    after = model.score([1, 0.5])[0][0]
    assert before[29] == pytest.approx(0.1, abs=0.01) and least < after[29] < most
    np.testing.assert_allclose(after[:29], before[:29], atol=0.003)


def test_the_fit_is_one_regression_on_the_features_that_each_outcome_had():
    model, visit = shop()
    visit(900)
    x, arms, prices, rewards = visit(600, p3=18, p29=12, p7=5)
    prior = Posterior(model.spec, totals := model.totals()).tuning.prior

    def design(x, arms, prices):
        own = np.eye(30)[arms][:, :, None] * x[:, None, :]
        return np.c_[
            x[:, :1] * prices[:, None], x[:, :1], x[:, 1:] * prices[:, None], x[:, 1:], own.reshape(-1, 60)
        ]

    z = design(x, arms, prices)
    covariance = np.linalg.inv(z.T @ z + block_diag(prior.shared, *[prior.terms.sum(axis=0)] * 30))
    means, widths = model.score(PROBES)
    for at, probe in enumerate(PROBES):
        for price in (totals.features[:, 0], totals.features[:, 0] + 3):  # as solved, and changed since
            asked = design(np.tile(probe, (30, 1)), np.arange(30), price)
            expected = asked @ covariance @ (z.T @ rewards), np.vecdot(asked @ covariance, asked)
            theta, spread = Solved(model.spec, totals).coefficients(totals.arms, price[:, None])
            np.testing.assert_allclose((theta @ probe, spread @ probe @ probe), expected, rtol=1e-5)
            if price[0] == totals.features[0, 0]:
                np.testing.assert_allclose((means[at], widths[at] ** 2), expected, rtol=1e-5)


def test_a_price_that_goes_back_and_forth_leaves_each_estimate_right():
    model, visit = shop()
    for price in (20, 10, 20, 12, 20):
        visit(40_000, p29=price)
        assert model.score([1, 0.5])[0][0, 29] == pytest.approx(0.5 - 0.02 * price, abs=0.025)


def test_the_past_is_saved_merged_and_folded(tmp_path):
    model, visit = shop()
    visit(5000)
    visit(5000, p29=10, p28=11)
    model.save(tmp_path / "model.npz")
    merged = LinUCB(2, 1)
    merged.merge(LinUCB.load(tmp_path / "model.npz"))
    np.testing.assert_allclose(merged.score(PROBES), model.score(PROBES), rtol=1e-9)
    model.retire_arm(29)
    kept = model.score(PROBES)[0]
    model.add_arm(29, [10])  # which folds the old one
    assert list(model.totals().past) == ["28"]
    np.testing.assert_allclose(model.score(PROBES)[0][:, :29], kept, atol=1e-3)
