"""Inputs that break other bandit libraries."""

import tracemalloc
import warnings
from collections import Counter

import numpy as np
import pytest

from banditstream.errors import InputError, SettingsError
from banditstream.model import LinUCB

PAPER = {"alpha": 1.0, "ridge": 1.0, "shared_ridge": 1.0}
either_tuning = pytest.mark.parametrize("values", [PAPER, {}], ids=["explicit", "tuned"])


def with_arms(model, count, seed=0):
    rng = np.random.default_rng(seed)
    for arm in range(count):
        model.add_arm(arm, rng.random(model.spec.arm_dim))
    return model


def events(count, dim, arms, seed=0):
    rng = np.random.default_rng(seed)
    contexts, chosen = rng.random((count, dim)), rng.integers(arms, size=count)
    return contexts, chosen, (rng.random(count) < contexts[np.arange(count), chosen % dim]).astype(float)


def test_ten_million_collinear_updates_stay_accurate():
    rng = np.random.default_rng(0)
    model, patterns = with_arms(LinUCB(4, 0, **PAPER), 1), np.c_[np.ones(3), np.eye(3)]
    contexts, rewards = patterns[rng.integers(3, size=100_000)], rng.random(100_000)
    for _ in range(100):  # replay learns by rank one, as `learn` does
        model.walk_log(contexts, np.zeros(100_000, int), rewards, np.ones(100_000, bool))
    inverse = np.linalg.inv(np.eye(4) + 100 * contexts.T @ contexts)
    probes = np.r_[patterns, np.eye(4)]
    means, widths = model.score(probes)
    np.testing.assert_allclose(means[:, 0], probes @ inverse @ (100 * rewards @ contexts), atol=1e-6)
    np.testing.assert_allclose(widths[:, 0], np.sqrt(((probes @ inverse) * probes).sum(1)), atol=1e-6)
    assert widths.min() > 0


def test_a_long_run_of_collinear_hybrid_updates_equals_a_solve_from_statistics():
    rng = np.random.default_rng(0)
    model, patterns = with_arms(LinUCB(4, 2, **PAPER), 3), np.c_[np.ones(3), np.eye(3)]
    count = 300_000
    contexts = patterns[rng.integers(3, size=count)]
    model.walk_log(contexts, rng.integers(3, size=count), rng.random(count), np.ones(count, bool))
    solved = LinUCB.from_totals(model.spec, model.totals())
    np.testing.assert_allclose(model.score(patterns), solved.score(patterns), atol=1e-8)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, None, 1e300])
def test_unusable_numbers_are_refused_by_name_and_change_nothing(bad):
    model = with_arms(LinUCB(2, 1, **PAPER), 2)
    model.learn([1, 2], 0, 1)
    before = model.score([[1, 1]])
    for field, call in [
        (r"context\[1\]", lambda: model.learn([1, bad], 0, 1)),
        (r"context\[1\]", lambda: model.choose([1, bad])),
        ("reward is", lambda: model.learn([1, 1], 0, bad)),
        (r"contexts\[1\]\[0\]", lambda: model.learn_batch([[1, 1], [bad, 1]], [0, 1], [1, 1])),
        (r"rewards\[1\]", lambda: model.learn_batch([[1, 1], [1, 1]], [0, 1], [1, bad])),
        (r"contexts\[0\]\[0\]", lambda: model.choose_batch([[bad, 1]])),
        (r"features\[0\]", lambda: model.add_arm(0, [bad])),
    ]:
        with pytest.raises(InputError, match=field):
            call()
    np.testing.assert_array_equal(model.score([[1, 1]]), before)


@either_tuning
@pytest.mark.parametrize("arm_dim", [0, 2])
@pytest.mark.parametrize("others", [[], [1.0], [1.7e9]])
def test_a_timestamp_beside_a_small_feature_learns(values, arm_dim, others):
    rng = np.random.default_rng(0)
    model, right = with_arms(LinUCB(2 + len(others), arm_dim, **values), 2), []
    for second in range(1500):
        small = rng.uniform(0, 0.6)
        context = [small, 1.7e9 + second, *others]
        arm = model.choose(context)
        right.append(arm == (small > 0.3))
        model.learn(context, arm, right[-1])
    assert np.mean(right[-500:]) > 0.9


def test_ridge_must_be_positive_and_sets_a_new_arms_width():
    with pytest.raises(SettingsError, match="ridge"):
        LinUCB(2, ridge=0)
    assert with_arms(LinUCB(2, ridge=100), 1).score([[0.6, 0.8]])[1] == pytest.approx(0.1)


@pytest.mark.parametrize("model", [LinUCB(2, 0, **PAPER), LinUCB(2), LinUCB(2, 3)])
def test_a_cold_model_spreads_over_tied_arms(model):
    with_arms(model, 20)
    for chosen in (model.choose_batch(np.ones((10_000, 2))), [model.choose([1, 1]) for _ in range(10_000)]):
        np.testing.assert_allclose(np.bincount(chosen) / 10_000, 0.05, atol=0.01)


def test_ties_follow_the_seed():
    def choices(seed):
        return with_arms(LinUCB(1, seed=seed), 100).choose_batch(np.ones((3000, 1))).tolist()

    assert choices(1) == choices(1) != choices(2)
    assert len(set(choices(1))) == 100


def test_all_zero_contexts_choose_at_random_and_warn_once():
    model = with_arms(LinUCB(2, 0, **PAPER), 4)
    model.learn([1, 1], model.choose([1, 1]), 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts = Counter(model.choose([0, 0]) for _ in range(800))
    assert ["lacks a constant" in str(warning.message) for warning in caught] == [True]
    assert len(counts) == 4
    assert min(counts.values()) > 150


@either_tuning
def test_a_late_arm_starts_from_the_shared_estimate_and_is_explored(values):
    rng = np.random.default_rng(0)
    model, qualities = LinUCB(1, 2, **values), np.linspace(0, 1, 30)
    for arm, quality in enumerate(qualities):
        model.add_arm(arm, [1, quality])
    arms = rng.integers(30, size=100_000)
    model.learn_batch(np.ones((100_000, 1)), arms, rng.random(100_000) < 0.2 + 0.5 * qualities[arms])
    model.add_arm("good", [1, 1])
    model.add_arm("poor", [1, 0])
    good, poor = model.score([[1]])[0][0, -2:]
    assert good == pytest.approx(0.7, abs=0.1)
    assert poor == pytest.approx(0.2, abs=0.1)
    assert model.choose([1]) == "good"


def test_only_candidates_are_chosen_and_the_rest_keep_their_state():
    model = with_arms(LinUCB(1, 0, **PAPER), 4)
    model.learn_batch(np.ones((300, 1)), [1, 2, 3] * 100, [0, 0, 1] * 100)
    before = model.score([[1]])[0][0, 3]
    for _ in range(50):
        arm = model.choose([1], candidates=[1, "2", "nobody"])
        assert arm in (1, 2)
        model.learn([1], arm, 0)
    assert set(model.choose_batch(np.ones((50, 1)), [1, 2])) <= {1, 2}
    assert model.choose_batch(np.ones((12, 1)), [[1], None, [2, 0]] * 4).tolist() == [1, 3, 0] * 4
    assert model.score([[1]])[0][0, 3] == before


def test_memory_follows_the_live_pool():
    model = with_arms(LinUCB(3, 2), 200)

    def churn(arms):
        for arm in arms:
            model.add_arm(arm, [1, arm % 7])
            model.learn([1, 0, 1], arm, arm % 2)
            model.retire_arm(arm - 200)
        model.choose([1, 0, 1])
        return tracemalloc.get_traced_memory()[0]

    churn(range(200, 600))
    tracemalloc.start()
    early, late = churn(range(600, 800)), churn(range(800, 1800))
    tracemalloc.stop()
    assert late < 1.1 * early
    assert len(model.totals().arms) <= 600


@pytest.mark.long
def test_a_million_arms_leave_a_small_model_that_holds_all_their_outcomes(tmp_path):
    model, contexts = LinUCB(1, 1, 1, 1, 1), np.ones((200, 1))
    for arms in np.arange(1_000_000).reshape(-1, 200):
        for arm in arms.tolist():
            model.add_arm(arm, [1])
            if arm >= 200:
                model.retire_arm(arm - 200)
        model.learn_batch(contexts, arms, np.full(200, arms[0] < 250_000))
    model.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 100_000
    model.add_arm("new", [1])
    # Each arm adds ½ to A₀, and half of its reward to b₀.
    assert model.score([1])[0][0, -1] == pytest.approx(125_000 / 500_001, rel=1e-9)


@either_tuning
def test_four_merged_shards_equal_one_learner(values):
    contexts, arms, rewards = events(2000, 3, 6)
    whole, *shards = (with_arms(LinUCB(3, 2, **values, seed=seed), 6) for seed in range(5))
    for part, model in [(slice(None), whole), *((slice(i, None, 4), shards[i]) for i in range(4))]:
        for event in zip(contexts[part], arms[part], rewards[part], strict=True):
            model.learn(*event)
        model.retire_arm(2)
    merged = LinUCB(3, 2, **values)
    for shard in shards:
        merged.merge(shard)
    assert merged.arms == whole.arms
    np.testing.assert_allclose(merged.score(contexts[:9]), whole.score(contexts[:9]), atol=1e-9)


def test_shards_that_forget_merge_exactly_at_different_times():
    contexts, arms, rewards = events(40, 3, 4)
    whole, *shards = (with_arms(LinUCB(3, 2, **PAPER, half_life_s=10), 4) for _ in range(3))
    for second, event in enumerate(zip(contexts, arms, rewards, strict=True)):
        for model in (whole, shards[second % 2]):
            model.advance(second)
            model.learn(*event)
    shards[1].merge(shards[0])
    np.testing.assert_allclose(shards[1].score(contexts), whole.score(contexts), atol=1e-9)


@pytest.mark.parametrize("arm_dim", [0, 2])
def test_an_idle_arm_returns_to_the_prior_and_never_passes_it(arm_dim):
    model = with_arms(LinUCB(2, arm_dim, **PAPER, half_life_s=60), 1)
    prior = model.score([[1, 2]])[1].item()
    model.advance(0)
    model.learn_batch(np.ones((1000, 2)), [0] * 1000, np.ones(1000))
    widths = []
    for half_lives in range(101):
        model.advance(60 * half_lives)
        widths.append(model.score([[1, 2]])[1].item())
    assert widths[0] < 0.9 * prior
    assert max(widths) <= prior + 1e-12
    np.testing.assert_allclose(np.ravel(model.score([[1, 2]])), [0, prior], atol=1e-12)


def test_a_tuned_model_that_has_forgotten_everything_starts_over():
    model = with_arms(LinUCB(3, 2, half_life_s=1), 4)
    model.advance(0)
    model.learn_batch(*events(500, 3, 4))
    for now in (10, 100, 600, 1040, 1070, 5000):
        model.advance(now)
        means, widths = model.score([[1, 0.5, 0]])
        assert np.isfinite(widths).all()
        assert widths.min() > 0
    assert not means.any()


@either_tuning
def test_the_order_of_rewards_does_not_matter(values):
    contexts, arms, rewards = events(500, 3, 5)
    scores = []
    for order in (range(500), np.random.default_rng(0).permutation(500)):
        model = with_arms(LinUCB(3, 2, **values), 5)
        for i in order:
            model.choose(contexts[i])
            model.learn(contexts[i], arms[i], rewards[i])
        scores.append(model.score(contexts[:9]))
    np.testing.assert_allclose(*scores, atol=1e-9)
