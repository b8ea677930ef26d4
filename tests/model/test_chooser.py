import numpy as np
import pytest
from structlog.testing import capture_logs

from banditstream.errors import SettingsError
from banditstream.formats.decisions import DEPLOY, HOLDOUT, LEARN, SHADOW
from banditstream.model import POLICIES, Chooser, LinUCB, ModelSpec, statistics
from banditstream.model.posterior import Posterior
from tests.model.naive import requests_of, totals_of

SHARES = (0.1, 0.6, 0.3)
PAPER = {"alpha": 1.0, "ridge": 1.0, "shared_ridge": 1.0}


def counted_totals(counts, clicks):
    """Arms with a constant context, no features, and exactly these outcomes."""
    arms = np.repeat(np.arange(len(counts)), counts)
    rewards = np.concatenate([np.arange(n) < c for n, c in zip(counts, clicks, strict=True)])
    return totals_of(np.empty((len(counts), 0)), np.ones((len(arms), 1)), arms, rewards)


def loaded(totals, shares=(0, 1, 0), **settings):
    learner = Chooser(ModelSpec(1, **settings), shares)
    learner.load(totals)
    return learner


def assert_true_propensities(learner, count=40_000, slots=3, **requests):
    buckets = np.random.default_rng(1).choice(3, count, p=SHARES)
    choices = learner.decide(requests_of(np.ones((count, 1)), buckets, slots, **requests))
    arms, propensities = choices.arms.reshape(count, slots), choices.propensities.reshape(count, slots)
    assert (np.diff(np.sort(arms), axis=1) > 0).all()
    for slot in range(slots):
        logged = 0.0
        for arm in np.unique(arms[:, slot]):
            shown = arms[:, slot] == arm
            (chance,) = np.unique(propensities[shown, slot])
            assert abs(shown.mean() - chance) < 4 * (chance * (1 - chance) / count) ** 0.5
            logged += chance
        assert logged == pytest.approx(1)
    return arms


@pytest.mark.parametrize("candidates", [(), (9, 4, 0, 1, 2)])
@pytest.mark.parametrize("policy", POLICIES)
def test_each_slots_propensity_is_the_observed_frequency(policy, candidates):
    totals = counted_totals([50, 50, 20, 20, 400, 9, 9, 9, 30, 70], [20, 20, 5, 5, 170, 1, 1, 1, 3, 9])
    arms = assert_true_propensities(loaded(totals, SHARES, policy=policy, epsilon=0.2), candidates=candidates)
    assert set(arms.ravel()) == set(candidates or range(10))


@pytest.mark.parametrize("weights", [[0.1, 0.3, 0.1, 0.0, 0.0], [0.0] * 5])
def test_a_served_policy_is_sampled_for_the_first_slot_and_ranked_after(weights):
    learner = loaded(counted_totals([30] * 5, [1, 2, 3, 4, 5]), SHARES)
    served = np.tile(weights, (40_000, 1))
    assert_true_propensities(learner, served=served, candidates=(4, 3, 1, 0))
    first = learner.decide(requests_of(np.ones((40_000, 1)), DEPLOY, served=served)).arms
    expected = np.array(weights) / sum(weights) if any(weights) else 0.2
    np.testing.assert_allclose(np.bincount(first, minlength=5) / 40_000, expected, atol=0.01)


@pytest.mark.parametrize("policy", ["thompson", "beta-thompson"])
def test_thompson_chances_are_those_of_sampling_the_posteriors(policy):
    counts, clicks = np.array([20, 60, 5000, 300]), np.array([3, 12, 1100, 30])
    rng = np.random.default_rng(0)
    if policy == "thompson":
        draws = rng.normal(clicks / (counts + 1), 0.4 / np.sqrt(counts + 1), (100_000, 4))
    else:
        draws = rng.beta(clicks + 1, counts - clicks + counts.sum() / clicks.sum() - 1, (100_000, 4))
    learner = loaded(counted_totals(counts, clicks), policy=policy, alpha=0.4, ridge=1)
    arms = learner.decide(requests_of(np.ones((20_000, 1)))).arms
    expected = np.bincount(draws.argmax(1), minlength=4) / 100_000
    np.testing.assert_allclose(np.bincount(arms, minlength=4) / 20_000, expected, atol=0.025)


@pytest.mark.parametrize(
    ("policy", "arm"), [("ucb1", 0), ("context-free-ucb", 1), ("context-free-epsilon-greedy", 2)]
)
def test_context_free_policies_follow_their_formulas(policy, arm):
    # Means 0.1, 0.4, 0.5. With α = 1 the bounds are 0.42, 0.54, 0.53; UCB1's are 1.28, 0.93, 0.62.
    learner = loaded(counted_totals([10, 50, 1000], [1, 20, 500]), policy=policy, alpha=1, epsilon=0)
    assert learner.decide(requests_of([[0.0]])).arms == [arm]


@pytest.mark.parametrize("settings", [PAPER, *({"policy": policy} for policy in POLICIES)])
def test_a_cold_model_logs_five_percent_for_each_of_twenty_arms(settings):
    totals = counted_totals([0] * 20, [0] * 20)
    statistics.add_open(totals.rows, np.arange(3), np.ones((3, 1)), 1.0)
    choices = loaded(totals, **settings).decide(requests_of(np.ones((10_000, 1)), counted=True))
    np.testing.assert_allclose(choices.propensities, 0.05)
    np.testing.assert_allclose(np.bincount(choices.arms) / 10_000, 0.05, atol=0.01)


@pytest.mark.parametrize("settings", [PAPER, {}, {"policy": "ucb1"}, {"policy": "beta-thompson"}])
def test_a_new_arm_does_not_take_a_whole_batch(settings):
    totals, contexts = counted_totals([3000, 3000, 3000, 0], [200, 120, 40, 0]), np.ones((10_000, 1))
    learner = loaded(totals, **settings)
    blind = np.mean(learner.decide(requests_of(contexts)).arms == 3)
    arms = learner.decide(requests_of(contexts, counted=True)).arms
    assert 0.001 < np.mean(arms == 3) < 0.4 * blind
    statistics.add_open(totals.rows, arms, contexts, 1.0)
    learner.load(totals)
    assert np.mean(learner.decide(requests_of(contexts)).arms == 3) < 0.5 * blind


def test_narrowing_within_a_batch_follows_reloading_after_every_decision():
    rng = np.random.default_rng(0)
    contexts = np.c_[np.ones(400), rng.random((400, 2))]
    totals = totals_of(np.empty((3, 0)), contexts, np.arange(400) % 2, rng.random(400) < 0.3)
    learner, stepwise = Chooser(ModelSpec(3, **PAPER), (0, 1, 0)), []
    learner.load(totals)
    batched = learner.decide(requests_of(contexts, counted=True)).arms
    for context in contexts:
        learner.load(totals)
        stepwise.append(learner.decide(requests_of([context])).arms[0])
        statistics.add_open(totals.rows, np.array(stepwise[-1:]), context[None], 1.0)
    assert np.sum(batched == 2) == pytest.approx(stepwise.count(2), rel=0.2)


def test_splitting_a_batch_changes_no_decision():
    rng = np.random.default_rng(0)
    contexts, buckets = rng.random((300, 3)), rng.choice(3, 300, p=SHARES)
    totals = totals_of(rng.random((11, 2)), contexts, rng.integers(9, size=300), rng.random(300) < 0.3)
    whole, split = (Chooser(ModelSpec(3, 2), SHARES) for _ in range(2))
    whole.load(totals)
    split.load(totals)
    requests = requests_of(contexts, buckets, slots=2, counted=True)
    parts = [
        split.decide(requests_of(contexts[part], buckets[part], 2, True)._replace(keys=requests.keys[part]))
        for part in np.split(np.arange(300), [1, 4, 4, 30, 101])
    ]
    np.testing.assert_array_equal(np.concatenate([part.arms for part in parts]), whole.decide(requests).arms)


def test_buckets_explore_exploit_or_draw_at_random():
    learner = loaded(counted_totals([1000, 2, 1000], [400, 0, 10]), SHARES, **PAPER)
    shown = {bucket: set(learner.decide(requests_of(np.ones((99, 1)), bucket)).arms) for bucket in range(4)}
    assert shown == {HOLDOUT: {0, 1, 2}, LEARN: {1}, DEPLOY: {0}, SHADOW: {0}}


def test_a_lower_slot_is_not_blamed_on_its_arm():
    # Each of two kinds of user mostly sees its own favourite first, so slot, arm and context are confounded.
    rng, count = np.random.default_rng(0), 200_000
    truth, effects = np.array([[0.3, 0.2, 0.1], [0.1, 0.25, 0.2]]), np.array([1, 0.5, 0.2])
    users = rng.integers(2, size=count)
    slates = np.where(rng.random((count, 1)) < 0.15, rng.random((count, 3)), -truth[users]).argsort(axis=1)
    clicks = rng.random((count, 3)) < truth[users[:, None], slates] * effects
    contexts = np.repeat(np.c_[np.ones(count), users], 3, axis=0)
    totals = totals_of(
        np.empty((3, 0)), contexts, slates.ravel(), clicks.ravel(), np.tile(np.arange(3), count)
    )
    spec = ModelSpec(2)
    np.testing.assert_allclose(Posterior(spec, totals).slot_effects, effects, rtol=0.06)
    np.testing.assert_allclose(LinUCB.from_totals(spec, totals).score([[1, 0], [1, 1]])[0], truth, atol=0.02)
    empty = counted_totals([0], [0])._replace(rows=np.zeros((1, statistics.row_width(2))))
    archived = empty._replace(archive=Chooser(spec, SHARES).fold(totals, np.arange(3)))
    np.testing.assert_allclose(Posterior(spec, archived).slot_effects, effects, rtol=0.06)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("level", [0.0, -3.0])
def test_slots_are_measured_when_gains_and_losses_cancel_or_all_are_losses(seed, level):
    rng, count, effects = np.random.default_rng(seed), 90_000, np.array([1, 0.5, 0.2])
    arms, slots, taste = rng.integers(6, size=count), rng.integers(3, size=count), rng.normal(size=count)
    rewards = (level + taste * (-1) ** arms + rng.normal(size=count)) * (rng.random(count) < effects[slots])
    totals = totals_of(np.empty((6, 0)), np.c_[np.ones(count), taste], arms, rewards, slots)
    np.testing.assert_allclose(Posterior(ModelSpec(2), totals).slot_effects, effects, rtol=0.1)


def test_one_small_refund_does_not_change_how_slots_are_measured():
    rng, count = np.random.default_rng(0), 1000
    users, slots = rng.integers(2, size=(2, count))
    arms = np.where(rng.random(count) < 0.9, users ^ slots, 1 - (users ^ slots))
    rewards = 1.0 * (rng.random(count) < np.where(arms == users, 0.2, 0.02) * 0.6**slots)
    arms[0], effects = 2, []
    for rewards[0] in (0, -0.01):
        totals = totals_of(np.empty((3, 0)), np.c_[np.ones(count), users], arms, rewards, slots)
        effects.append(Posterior(ModelSpec(2), totals).slot_effects[1])
    assert effects[1] == pytest.approx(effects[0], rel=0.01)


@pytest.mark.parametrize("means", [(20, 30, 10), (-0.5, -0.1, -0.3)])
def test_beta_thompson_finds_the_best_arm_when_rewards_are_not_clicks(means):
    arms = np.arange(6000) % 3
    rewards = np.array(means)[arms] * np.random.default_rng(0).exponential(size=6000)
    learner = loaded(totals_of(np.empty((3, 0)), np.ones((6000, 1)), arms, rewards), policy="beta-thompson")
    assert np.mean(learner.decide(requests_of(np.ones((1000, 1)))).arms == 1) > 0.99


def test_all_zero_contexts_are_logged_once():
    learner = loaded(counted_totals([9, 9], [1, 5]))
    with capture_logs() as logs:
        chances = [learner.decide(requests_of([[0.0]], counted=True)).propensities[0] for _ in range(3)]
    assert chances == [0.5] * 3
    assert ["lacks a constant" in log["event"] for log in logs] == [True]


def test_an_unknown_policy_lists_the_known_ones():
    with pytest.raises(SettingsError, match="'ucb2'; choose from linucb"):
        ModelSpec(1, policy="ucb2")


@pytest.mark.parametrize(("arms", "error"), [(2, 0.015), (20, 0.015), (300, 0.04)])
@pytest.mark.parametrize("seed", range(3))
def test_thompson_follows_the_posteriors_whatever_their_number_and_widths(arms, error, seed):
    rng = np.random.default_rng(seed)
    counts = (10 ** rng.uniform(1.5, 4.5, arms)).astype(int) // (1 + arms // 30) + 10
    clicks = rng.binomial(counts, rng.uniform(0.18, 0.22, arms))
    draws = rng.normal(clicks / (counts + 1), 0.4 / np.sqrt(counts + 1), (20_000, arms))
    learner = loaded(counted_totals(counts, clicks), policy="thompson", alpha=0.4, ridge=1)
    choices, chances = learner.decide(requests_of(np.ones((5000, 1)))), np.zeros(arms)
    chances[choices.arms] = choices.propensities
    np.testing.assert_allclose(chances, np.bincount(draws.argmax(1), minlength=arms) / 20_000, atol=error)
