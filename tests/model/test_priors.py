from unittest.mock import Mock

import numpy as np
import pytest

from banditstream.model import LinUCB, ModelSpec, posterior
from banditstream.model.posterior import Posterior
from banditstream.simulate.world import Site
from benchmarks.regret import ours, regret
from benchmarks.regret_sites import Problem
from tests.model.naive import totals_of


def test_tuned_scores_do_not_depend_on_the_units_of_features_or_rewards():
    rng = np.random.default_rng(0)
    contexts, features = np.c_[np.ones(3000), rng.random((3000, 2))], rng.random((8, 2))
    arms = rng.integers(7, size=3000)
    rewards = rng.random(3000) < contexts[:, 1] * features[arms, 0]
    plain = LinUCB.from_totals(ModelSpec(3, 2), totals_of(features, contexts, arms, rewards))
    raw_contexts = contexts * [5, 1e6, 1e-4]
    raw = LinUCB.from_totals(
        ModelSpec(3, 2), totals_of(features * [300, 0.01], raw_contexts, arms, 50 * rewards)
    )
    (means, widths), (raw_means, raw_widths) = plain.score(contexts[:20]), raw.score(raw_contexts[:20])
    np.testing.assert_allclose(raw_means, 50 * means, atol=1e-5)
    np.testing.assert_allclose(raw.alpha * raw_widths, 50 * plain.alpha * widths, rtol=1e-5)


def test_rank_one_updates_between_retunings_follow_the_solved_model():
    rng = np.random.default_rng(0)
    contexts, arms = np.c_[np.ones(4400), 100 * rng.random((4400, 2))], rng.integers(5, size=4400)
    rewards = rng.random(4400) < 0.3
    rewards[4000:] = arms[4000:] == 3
    model = LinUCB.from_totals(
        ModelSpec(3, 2), totals_of(rng.random((5, 2)), contexts[:4000], arms[:4000], rewards[:4000])
    )
    before = model.choose_batch(contexts)
    model.learn_batch(contexts[4000:], arms[4000:], rewards[4000:])
    solved = LinUCB.from_totals(model.spec, model.totals()).choose_batch(contexts)
    assert np.mean(model.choose_batch(contexts) == solved) > 0.9 > np.mean(before == solved)


@pytest.mark.parametrize(("ctr", "visits"), [(0.005, 200_000), (0.04, 60_000), (0.8, 20_000)])
def test_defaults_beat_the_papers_values_at_any_ctr(ctr, visits):
    problem = Problem("site", Site(ctr=ctr, live=5, lifetime=visits / 2), visits, visits // 50, visits // 100)
    tuned, paper = (
        regret([ours(problem, seed, **values) for seed in (0, 1)])
        for values in ({}, {"alpha": 1, "ridge": 1, "shared_ridge": 1})
    )
    assert tuned < min(0.6, paper)


@pytest.mark.parametrize("level", [1000.0, -1000.0])
def test_a_new_arm_starts_from_the_others_when_rewards_are_far_from_zero(level):
    rng = np.random.default_rng(0)
    arms, contexts = np.arange(30_000) % 3, np.c_[np.ones(30_000), rng.random(30_000)]
    totals = totals_of(np.empty((4, 0)), contexts, arms, level + 0.1 * arms + rng.normal(size=30_000))
    model = LinUCB.from_totals(ModelSpec(2), totals)
    assert model.score([1, 0.5])[0][0, 3] == pytest.approx(level + 0.1, abs=0.1)
    assert model.choose([1, 0.5]) == "3"


def test_exploration_ignores_a_constant_added_to_every_reward():
    rng = np.random.default_rng(0)
    arms, contexts, clicks = np.arange(300) % 3, np.ones((300, 1)), rng.random(300) < 0.2
    for level in (0, 1000, -1000):
        totals = totals_of(np.empty((3, 0)), contexts, arms, clicks + level)
        assert LinUCB.from_totals(ModelSpec(1), totals).alpha == pytest.approx(2 * clicks.std(), rel=1e-6)


@pytest.mark.parametrize("part", [(0, 1), (1, 0), (1, 1), (2, 0), (2, 1)], ids=str)
def test_the_prior_widens_only_where_the_rewards_vary(part):
    rng, count = np.random.default_rng(0), 200_000
    x, v, arms = rng.normal(size=(count, 4)), rng.normal(size=(40, 4)), rng.integers(40, size=count)
    v -= v.mean(axis=0)
    by_arm = (np.ones((40, 4)), v, rng.normal(size=(40, 4)))[part[0]][arms]
    rewards = 0.1 * (by_arm * (x if part[1] else 1)).sum(axis=1) + rng.normal(size=count)
    totals = totals_of(v, np.c_[np.ones(count), x], arms, rewards)
    ratios = Posterior(ModelSpec(5, 4), totals).tuning.prior.ratios
    others = np.delete(ratios.ravel(), [0, 2 * part[0] + part[1]])
    assert 0.02 < ratios[part] < 0.25 and others.max() < 0.1 * ratios[part]


@pytest.mark.parametrize("cuts", [[8000, 8500, 8950, 9500, 10_000], [10_000, 12_000, 19_000, 21_000, 30_000]])
def test_tuned_values_are_kept_for_an_eighth_more_outcomes_or_later_as_many_but_never_by_score(
    cuts, monkeypatch
):
    rng = np.random.default_rng(0)
    contexts, arms, rewards = rng.random((30_000, 3)), rng.integers(4, size=30_000), rng.random(30_000)
    model = LinUCB(3)
    for arm in range(4):
        model.add_arm(arm)
    tunings = Mock(wraps=posterior.Scales)
    monkeypatch.setattr(posterior, "Scales", tunings)
    counts = []
    for part in np.split(np.arange(cuts[-1]), cuts[:-1]):
        model.learn_batch(contexts[part], arms[part], rewards[part])
        model.choose_batch(contexts[:5])
        counts.append(tunings.call_count)
    assert counts == [1, 1, 1, 2, 2]
    afresh = LinUCB.from_totals(model.spec, model.totals())
    np.testing.assert_array_equal(model.score(contexts[:5]), afresh.score(contexts[:5]))


@pytest.mark.parametrize("seed", range(3))
def test_with_only_shared_ridge_given_every_arm_is_tried_however_high_the_rewards(seed):
    rng, model = np.random.default_rng(seed), LinUCB(1, 2, shared_ridge=1, seed=seed)
    for arm in range(8):
        model.add_arm(arm, 0.1 * rng.normal(size=2))
    for _ in range(400):
        arm = model.choose([1])
        model.learn([1], arm, 30 + arm + rng.normal())
    assert model.choose([1]) == 7
