import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.formats.decisions import DEPLOY
from banditstream.model import Chooser, LinUCB, ModelSpec
from tests.model.naive import Paper, requests_of, totals_of


def twins(rng, d, m, arms, alpha=1.0, ridge=1.0, shared_ridge=1.0):
    model, paper = LinUCB(d, m, alpha, ridge, shared_ridge), Paper(d, m, ridge, shared_ridge)
    for arm in range(arms):
        features = rng.normal(size=m)
        model.add_arm(arm, features)
        paper.add_arm(arm, features)
    return model, paper


def assert_same(model, paper, contexts):
    expected = np.array([paper.score(x) for x in contexts]).transpose(1, 0, 2)
    assert model.arms == list(paper.state)
    np.testing.assert_allclose(model.score(contexts), expected, rtol=0, atol=1e-9)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    st.integers(1, 11),
    st.integers(0, 5),
    st.integers(1, 20),
    st.sampled_from([0.1, 1, 30]),
    st.integers(0, 999),
)
def test_scores_match_the_paper_while_arms_come_and_go(d, m, arms, ridge, seed):
    rng = np.random.default_rng(seed)
    model, paper = twins(rng, d, m, arms, ridge=ridge, shared_ridge=2.0)
    for step in range(60):
        move = rng.random()
        if move < 0.1:
            arm, features = arms + step, rng.normal(size=m)
            model.add_arm(arm, features)
            paper.add_arm(arm, features)
        elif move < 0.2 and len(model.arms) > 1:
            arm = rng.choice(model.arms)
            model.retire_arm(arm)
            paper.retire_arm(arm)
        elif move < 0.3:
            events = rng.normal(size=(9, d)), rng.choice(model.arms, 9), rng.random(9)
            model.learn_batch(*events)
            for event in zip(*events, strict=True):
                paper.learn(*event)
        else:
            x, reward = rng.normal(size=d), rng.random()
            arm = model.choose(x)
            assert sum(paper.score(x))[model.arms.index(arm)] >= sum(paper.score(x)).max() - 1e-9
            model.learn(x, arm, reward)
            paper.learn(x, arm, reward)
        if step % 20 == 19:
            assert_same(model, paper, rng.normal(size=(9, d)))


def test_folded_arms_keep_their_part_in_the_shared_block():
    rng = np.random.default_rng(1)
    model, paper = twins(rng, 3, 2, 3)
    for arm in range(3, 120):
        features, oldest = rng.normal(size=2), model.arms[0]
        events = [(rng.normal(size=3), arm, rng.random()) for _ in range(3)]
        for twin in (model, paper):
            twin.add_arm(arm, features)
            for event in events:
                twin.learn(*event)
            twin.retire_arm(oldest)
    assert len(model.totals().arms) < 40
    assert_same(model, paper, rng.normal(size=(3, 3)))


def test_arms_that_were_not_read_during_many_updates_catch_up():
    rng = np.random.default_rng(2)
    model, paper = twins(rng, 4, 3, 70)
    for _ in range(200):
        x, reward, candidates = rng.normal(size=4), rng.random(), rng.choice(70, 2, replace=False)
        arm = model.choose(x, candidates)
        assert arm == candidates[sum(paper.score(x))[candidates].argmax()]
        model.learn(x, arm, reward)
        paper.learn(x, arm, reward)
    assert_same(model, paper, rng.normal(size=(2, 4)))


@pytest.mark.parametrize("m", [0, 3])
def test_a_large_batch_and_its_choices_match_the_paper(m):
    rng = np.random.default_rng(3)
    model, paper = twins(rng, 5, m, 11)
    events = rng.normal(size=(1500, 5)), rng.integers(11, size=1500), rng.random(1500)
    model.choose(events[0][0])
    model.learn_batch(*events)
    for event in zip(*events, strict=True):
        paper.learn(*event)
    contexts = rng.normal(size=(21, 5))
    assert_same(model, paper, contexts)
    assert model.choose_batch(contexts).tolist() == [sum(paper.score(x)).argmax() for x in contexts]


@pytest.mark.parametrize("m", [0, 3])
def test_the_learner_with_explicit_values_is_the_papers_model(m):
    rng = np.random.default_rng(4)
    features, paper = rng.normal(size=(12, m)), Paper(4, m, 2.0, 3.0)
    events = rng.normal(size=(90, 4)), rng.integers(12, size=90), rng.random(90)
    for arm in range(12):
        paper.add_arm(arm, features[arm])
    for event in zip(*events, strict=True):
        paper.learn(*event)
    learner = Chooser(ModelSpec(4, m, alpha=0.7, ridge=2.0, shared_ridge=3.0), (0, 0.5, 0.5))
    totals = totals_of(features, *events, live=9)
    archive = learner.fold(totals, np.array([10, 11]))
    kept = {"features": features[:10], "rows": totals.rows[:10], "row_arm": totals.row_arm[:10]}
    learner.load(
        totals._replace(arms=totals.arms[:10], row_slot=totals.row_slot[:10], archive=archive, **kept)
    )
    contexts = rng.normal(size=(100, 4))
    means, widths = np.array([paper.score(x) for x in contexts]).transpose(1, 0, 2)[:, :, :9]
    np.testing.assert_array_equal(
        learner.decide(requests_of(contexts)).arms, (means + 0.7 * widths).argmax(1)
    )
    np.testing.assert_array_equal(learner.decide(requests_of(contexts, DEPLOY)).arms, means.argmax(1))


@pytest.mark.parametrize("m", [0, 2])
@pytest.mark.parametrize("epsilon", [None, 0.0])
def test_replay_learns_where_the_pick_is_the_logged_arm(m, epsilon):
    rng = np.random.default_rng(5)
    model, paper = twins(rng, 3, m, 6)
    x, rewards, learnable = rng.normal(size=(300, 3)), rng.random(300), rng.random(300) < 0.7
    pools = np.array([rng.permutation(6)[:3] for _ in x])
    logged = pools[np.arange(300), rng.integers(3, size=300)]
    out = model.walk_log(
        x, logged, rewards, learnable, np.arange(301) * 3, pools.ravel(), epsilon=epsilon, random_ties=False
    )
    for i, pool in enumerate(pools):
        means, widths = paper.score(x[i])
        assert out.greedy_picks[i] == pool[means[pool].argmax()]
        assert out.picks[i] == pool[(means + widths * (epsilon is None))[pool].argmax()]
        if out.picks[i] == logged[i] and learnable[i]:
            paper.learn(x[i], logged[i], rewards[i])
    np.testing.assert_array_equal(out.logged_probabilities, out.picks == logged)
    assert_same(LinUCB.from_totals(model.spec, model.totals()._replace(arms=model.arms)), paper, x[:3])


def test_replay_probabilities_match_how_often_arms_are_picked():
    model = LinUCB(1, alpha=1, ridge=1)
    for arm in range(4):
        model.add_arm(arm)
    model.learn_batch([[1], [1]], [0, 1], [1, 1])
    count = 20_000
    out = model.walk_log(
        np.ones((count, 1)), np.full(count, 3), np.zeros(count), np.zeros(count, bool), epsilon=0.2
    )
    chances = np.array([0.45, 0.45, 0.05, 0.05])
    np.testing.assert_allclose(out.probabilities, chances[out.picks])
    np.testing.assert_allclose(np.bincount(out.picks) / count, chances, atol=0.01)
    np.testing.assert_allclose(out.logged_probabilities, 0.05)
    assert set(out.greedy_probabilities) == {0.5}
    assert not out.greedy_logged_probabilities.any()


@pytest.mark.parametrize(("d", "m"), [(1, 1), (3, 3), (5, 4)])
def test_a_few_candidates_of_a_large_pool_are_scored_as_the_paper_does_despite_repeats_and_strangers(d, m):
    rng = np.random.default_rng(4)
    model, paper = twins(rng, d, m, 40)
    for arm in range(40, 1000):
        model.add_arm(arm, np.zeros(m))
    model.retire_arm(999)
    for extra in ([], [999], ["nobody"], None) * 10:
        x, reward, candidates = rng.normal(size=d), rng.random(), rng.choice(40, 11, replace=False).tolist()
        arm = model.choose(x, candidates + (candidates * 100 if extra is None else extra))
        assert arm == candidates[sum(paper.score(x))[candidates].argmax()]
        model.learn(x, arm, reward)
        paper.learn(x, arm, reward)
