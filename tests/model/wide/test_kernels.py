import copy

import numpy as np
import pytest

from banditstream.formats.decisions import CONTROL, DEPLOY, HOLDOUT, LEARN
from banditstream.model.spec import LINEAR_POLICIES, Visits
from banditstream.model.wide.chooser import WideChooser
from banditstream.model.wide.kernels import layout as k
from banditstream.model.wide.rows import Showings
from banditstream.model.wide.spec import WideSpec
from banditstream.model.wide.weights import Weights
from tests.model.wide.naive import Naive
from tests.model.wide.site import ARMS, BATCH, batch, contexts_of, offers_of, play

WORK = k.Work.new()


@pytest.fixture(scope="module")
def trained():
    weights = play(8, ordered=True, half_life_s=86_400)[1]
    weights.books[k.OPEN : k.OPEN + k.OPEN_PLACES] = 0
    return weights


def outcomes(number):
    users, fields, offers, _ = batch(number)
    rng = np.random.default_rng(number)
    chosen = np.arange(BATCH) * ARMS + rng.integers(ARMS, size=BATCH)
    shown = Showings.of(users, contexts_of(fields), offers, np.arange(BATCH + 1), chosen)
    return shown, 1.0 * (rng.random(BATCH) < 0.2), np.zeros(BATCH, np.int64)


def test_scores_equal_the_naive_twins(trained):
    users, fields, offers, _ = batch(9)
    contexts, naive = contexts_of(fields), Naive(trained.books, trained.table, trained.rule.trust)
    means, steady, own = trained.score(users, contexts, offers, WORK)
    for offer in range(25 * ARMS):
        visit = offer // ARMS
        showing = (
            users[visit],
            contexts,
            visit,
            offers.arms[offer],
            offers.places[offer],
            offers.features,
            offer,
        )
        assert (means[offer], steady[offer] + own[offer]) == pytest.approx(naive.score(*showing), rel=1e-9)


def test_an_offer_scores_the_same_in_a_list_of_any_length(trained):
    """The last one has more terms than are paired, and its known labels come too late to be."""
    users, fields, _, _ = batch(9)
    listed = [
        {"id": arm, "features": {"score": arm % 5, "tags": [f"t{arm % 3}"]}} for arm in range(k.SCORED_TERMS)
    ]
    listed[-1]["features"] = {**{f"f{n}": "x" for n in range(k.MAX_PAIRED)}, **listed[-1]["features"]}
    offers, context = offers_of([listed]), contexts_of(fields[:1])
    together = trained.score(users[:1], context, offers, WORK)
    for at in (0, 7, 700, 1400, len(listed) - 1):
        one = offers_of([[listed[at]]])._replace(places=np.array([at]))
        assert trained.score(users[:1], context, one, WORK)[:, 0].tolist() == together[:, at].tolist()


def test_a_step_equals_the_naive_twins(trained):
    weights, (shown, rewards, times) = copy.deepcopy(trained), outcomes(9)
    for row in range(12):
        one, before = shown.take(np.array([row])), copy.deepcopy(weights)
        weights.learn(one, rewards[row : row + 1], times[:1], WORK)
        # Scales and counts move before the step, and priors after it.
        books = weights.books.copy()
        books[k.PRIORS :][: 2 * k.KINDS**2] = before.books[k.PRIORS :][: 2 * k.KINDS**2]
        for column in range(k.FACTORS, k.FACTORS + 8):
            factors = slice(k.FIELDS + column, k.NO_FIELD, k.FIELD_WIDTH)
            books[factors] = before.books[factors]
        showing = one.users[0], one.contexts, 0, one.arms[0], one.places[0], one.features, 0
        stored = Naive(books, weights.table, 0).stored
        expected = Naive(books, before.table, weights.rule.trust).step(rewards[row], stored, *showing)
        assert len(expected) > 20
        for key, (tau, nu) in expected.items():
            if tau < 200:  # the level's precision has a ceiling
                assert stored[key][:2] == pytest.approx([tau, nu], rel=1e-5, abs=1e-5)


def test_batching_and_a_change_of_learner_leave_no_trace():
    whole, learner, replica = (Weights(WideSpec()) for _ in range(3))
    for number in range(6):
        shown, rewards, times = outcomes(number)
        whole.learn(shown, rewards, times, WORK)
        for rows in np.split(np.arange(BATCH), [1, 300, 301]):
            learner.learn(shown.take(rows), rewards[rows], times[rows], WORK)
        replica.apply(learner.change())
        learner.forget_changes()
        learner, replica = replica, learner
    restored = Weights(WideSpec())
    restored.apply(learner.whole())
    assert len(whole.table) > len(Weights(WideSpec()).table)
    for other in (learner, replica, restored):
        assert np.array_equal(other.books, whole.books) and np.array_equal(other.table, whole.table)


def test_rewards_that_come_as_corrections_teach_what_prompt_ones_do():
    """Clicks on the first two arms lead to purchases of 40, and the second's are refunded."""
    prompt, late = Weights(WideSpec()), Weights(WideSpec())
    users, fields, offers, _ = batch(0)
    for number in range(10):
        shown, clicks, times = outcomes(number)
        bought = clicks * np.where(np.isin(shown.arms, offers.arms[:2]), 40, 1)
        kept = np.where(shown.arms == offers.arms[1], clicks, bought)
        prompt.learn(shown, kept, times, WORK)
        late.learn(shown, clicks, times, WORK)
        before = copy.deepcopy(late)
        late.correct(shown, clicks, bought, WORK)
        late.correct(shown, bought, kept, WORK)
    precisions = (weights.table.reshape(-1, 4, k.WAYS)[:, 1].view("f4") for weights in (late, before))
    assert np.allclose(*precisions, rtol=1e-4, atol=1e-6)
    header = [k.OUTCOMES, k.COUNT, k.SUM, k.CEILING, k.DISPERSION, k.CHANGES]
    assert late.books[header] == pytest.approx(prompt.books[header], rel=1e-3)
    wanted, got = (
        weights.score(users, contexts_of(fields), offers, WORK)[0].reshape(BATCH, ARMS).mean(axis=0)
        for weights in (prompt, late)
    )
    assert wanted[0] - wanted[1:].max() > 2
    assert got - got[2:].mean() == pytest.approx(wanted - wanted[2:].mean(), abs=0.7)


def test_a_change_follows_the_events_and_not_the_model(trained):
    weights, (shown, rewards, times) = copy.deepcopy(trained), outcomes(9)
    weights.forget_changes()
    weights.learn(shown.take(np.arange(1)), rewards[:1], times[:1], WORK)
    change = weights.change()
    assert 0 < len(change.places) < 100 < weights.books[k.WEIGHTS] / 20 and len(change.entries) < 200


@pytest.mark.parametrize("policy", LINEAR_POLICIES)
@pytest.mark.parametrize("served", [False, True])
def test_each_slots_propensity_is_the_observed_frequency(trained, policy, served):
    count, slots, shares = 20_000, 3, (0.1, 0.5, 0.2, 0.2)
    tied = [{"id": "new"}, {"id": "newer"}]
    one = offers_of([[{"id": arm, "features": {"score": arm / 3}} for arm in range(3)] + tied])
    again = np.tile(np.arange(5), count)
    offers = one._make([np.arange(count + 1) * 5, one.arms[again], 0 * again, one.features.take(again)])
    rng = np.random.default_rng(0)
    buckets = rng.choice([HOLDOUT, LEARN, DEPLOY, CONTROL], count, p=shares)
    visits = Visits(buckets, rng.integers(2**64, size=count, dtype="u8"), np.full(count, slots), buckets < 0)
    contexts = contexts_of([{"group": "g1"}]).take(np.zeros(count, np.int64))
    weights = np.tile([0.1, 0.3, 0.1, 0, 0.2], count * served)
    chooser = WideChooser(WideSpec(policy=policy, epsilon=0.2), shares)
    choices = chooser.decide(trained, np.zeros(count, "u8"), contexts, offers, visits, weights)
    arms, propensities = choices.arms.reshape(count, slots) % 5, choices.propensities.reshape(count, slots)
    assert (np.diff(np.sort(arms), axis=1) > 0).all() and (arms[buckets == CONTROL] == [0, 1, 2]).all()
    for slot, arm in np.ndindex(slots, 5):
        shown = arms[:, slot] == arm
        (chance,) = np.unique(propensities[shown, slot])
        assert abs(shown.mean() - chance) < 4 * (chance * (1 - chance) / count) ** 0.5
