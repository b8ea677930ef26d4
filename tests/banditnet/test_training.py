"""BanditNet on arrays."""

# ruff: noqa: E402

from dataclasses import replace

import numpy as np
import pytest

from tests import needs

torch = needs.module("torch", "banditnet")

from banditstream.banditnet import Feedback, Options, train
from banditstream.banditnet.training import translation_grid
from banditstream.errors import InputError
from banditstream.simulate.world import Site, World

QUICK = Options(hidden=(32,), steps=400, translations=(0.8,))


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def clusters(rows, arms, seed=0):
    """Contexts whose cluster is their label, and a uniform log of them."""
    rng = np.random.default_rng(seed)
    labels, shown = rng.integers(arms, size=(2, rows))
    contexts = 3 * np.random.default_rng(0).normal(size=(arms, 8))[labels] + rng.normal(size=(rows, 8))
    rewards, names = (labels == shown).astype(float), [f"arm{n}" for n in range(arms)]
    return Feedback(contexts, names, shown, rewards, np.full(rows, 1 / arms)), labels


def accuracy(probabilities, labels):
    return probabilities[np.arange(len(labels)), labels].mean()


@pytest.mark.long
def test_many_arms_are_learned_where_plain_ips_fails():
    (log, _), (test, labels) = clusters(30_000, 30), clusters(2000, 30, seed=1)
    options = replace(QUICK, steps=1000, translations=(0.9,))
    result = train(log, options=options)
    earned = accuracy(result.export().probabilities(test.contexts), labels)
    assert earned > 0.9
    assert result.test.low < earned < result.test.high
    assert result.test.verdict.startswith("Better than the logging policy")
    plain = train(log, options=replace(options, warm_start=False, translations=(0.0,)))
    assert accuracy(plain.probabilities(test.contexts), labels) < earned - 0.2


def test_numpy_serves_what_pytorch_trained_whatever_the_features_scale():
    log, labels = clusters(4000, 4)
    raw = np.column_stack([log.contexts * np.logspace(-6, 2, 8), np.ones(4000)])
    raw[:, 7] += 1.7e9
    features = np.random.default_rng(0).normal(size=(4, 3))
    result = train(replace(log, contexts=raw, arm_features=features), options=QUICK)
    served = result.export().probabilities(raw)
    assert served == pytest.approx(result.probabilities(raw), abs=1e-3)
    assert accuracy(served, labels) > 0.95


def test_s_rises_with_lambda_and_a_policy_that_chases_the_log_is_discarded():
    rng = np.random.default_rng(0)
    rewards = (rng.random(600) < 0.5).astype(float)
    noise = Feedback(
        rng.normal(size=(600, 200)), list("abcd"), rng.integers(4, size=600), rewards, np.full(600, 0.25)
    )
    result = train(noise, options=replace(QUICK, steps=150, warm_start=False, translations=(-1, 0.5, 2)))
    weights = [trial.training_weight for trial in result.trials]
    assert weights == sorted(weights)
    assert not result.trials[0].passed
    assert not result.trials[2].passed
    assert result.chosen.passed or "check on S" in result.test.flag


def test_the_test_rows_play_no_part_and_users_are_not_divided():
    log = replace(clusters(3000, 3)[0], users=np.arange(3000, dtype=np.uint64) // 5)
    options = replace(QUICK, steps=60, translations=())
    first = train(log, options=options)
    assert sum(len(set(log.users[rows])) for rows in first.split) == 600
    rewards = log.rewards.copy()
    rewards[first.split.test] = 1 - rewards[first.split.test]
    second = train(replace(log, rewards=rewards), options=options)
    assert second.export().digest == first.export().digest
    assert second.test.value == pytest.approx(1 - first.test.value)
    assert first.chosen.selection.value == max(
        trial.selection.value for trial in first.trials if trial.passed
    )


def test_the_unit_of_the_rewards_does_not_matter():
    log, options = clusters(2000, 3)[0], replace(QUICK, steps=60)
    clicks, money = (
        train(replace(log, rewards=each), options=options) for each in (log.rewards, 500 * log.rewards - 20)
    )
    assert money.export().digest == clicks.export().digest


@pytest.mark.parametrize("ctr", [0.005, 0.04, 0.8])
def test_the_grid_brackets_the_logged_reward_finely(ctr):
    baselines = 1 - np.array(translation_grid(ctr))
    assert baselines.min() == 0
    assert ctr < baselines.max() < min(1, 4 * ctr)
    assert np.isclose(baselines, ctr).any()


@pytest.mark.long
def test_rare_noisy_clicks_are_learned():
    world, rows = World(Site(lifetime=np.inf), seed=2), 20_000
    visits, arms = world.visits(np.arange(rows)), np.arange(20)
    shown = world.random_arms(visits)
    rewards = world.clicks(visits, shown)[:, 0].astype(float)
    log = Feedback(
        visits.contexts,
        world.arm_ids(arms),
        shown[:, 0],
        rewards,
        np.full(rows, 0.05),
        world.arm_features(arms),
    )
    policy = train(log, options=Options(steps=1600, translations=(0.96,))).export()
    truth = world.probabilities(visits, world.pools(visits))
    assert (policy.probabilities(visits.contexts) * truth).sum(axis=1).mean() > 0.85 * truth.max(
        axis=1
    ).mean()


def test_features_carry_over_to_new_arms_under_changing_candidates():
    rng, rows = np.random.default_rng(0), 8000
    features, contexts = rng.normal(size=(60, 1)), rng.normal(size=(rows, 1))
    pools = np.arange(56)[:, None] + np.arange(5)
    pools[::2, 3:], pools[0, 1:] = -1, -1
    pool = rng.integers(56, size=rows)
    sizes = (pools >= 0).sum(axis=1)[pool]
    shown = pools[pool, rng.integers(sizes)]
    rewards = (contexts[:, 0] * features[shown, 0] > 0).astype(float)
    log = Feedback(contexts, list(map(str, range(60))), shown, rewards, 1 / sizes, features, pools, pool)
    result = train(log, options=QUICK)
    assert result.test.mean_weight == pytest.approx(1, abs=0.15)
    served = result.export().pool_probabilities([[1.0], [-1.0]], ["new", "newer"], [[1.0], [-1.0]])
    assert served.diagonal().min() > 0.95


def test_any_module_trains_and_is_left_unchanged():
    log, labels = clusters(4000, 4)
    images = torch.tensor(log.contexts).reshape(-1, 2, 4)
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Flatten(), torch.nn.Linear(8, 4))
    before, steps = network[2].weight.clone(), []
    result = train(replace(log, contexts=images), network, QUICK, lambda *done: steps.append(done))
    assert accuracy(result.probabilities(images), labels) > 0.95
    assert torch.equal(network[2].weight, before)
    assert steps[-1][0] == steps[-1][1]
    with pytest.raises(InputError, match="only the default network"):
        result.export()
    with pytest.raises(InputError, match="must score 4 arms"):
        train(log, torch.nn.Linear(8, 5))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rewards": np.zeros(200)}, "nothing to learn"),
        ({"propensities": np.arange(200) / 200}, "row 1: the propensity is 0"),
        ({"shown": np.full(200, 3)}, "row 1: `shown`"),
        ({"rewards": np.zeros(3)}, "`rewards` has 3 rows"),
        ({"users": np.arange(200, dtype=np.uint64) % 5}, "5 users"),
        ({"contexts": np.full((200, 2), np.nan)}, r"feature \[0\]"),
        ({"pools": np.array([[0, 1]]), "pool": np.zeros(200, int)}, "not among its candidates"),
    ],
)
def test_an_unusable_log_is_refused_with_the_cause(changes, cause):
    with pytest.raises(InputError, match=cause):
        train(replace(clusters(200, 3)[0], **changes), options=QUICK)
