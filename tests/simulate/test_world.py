import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.errors import InputError
from banditstream.simulate import Site, World

SPREAD = np.arange(0, 2_000_000, 50)


@pytest.fixture(scope="module")
def world():
    return World()


@pytest.mark.parametrize("ctr", [0.005, 0.04, 0.8])
def test_random_traffic_has_the_asked_ctr(ctr):
    world = World(Site(ctr=ctr), seed=1)
    visits = world.visits(np.arange(0, 2_000_000, 5))
    assert world.clicks(visits, world.random_arms(visits)).mean() == pytest.approx(ctr, rel=0.07)


def test_the_best_policy_doubles_the_ctr_and_needs_the_context(world):
    visits = world.visits(SPREAD)
    truth = world.probabilities(visits, world.pools(visits))
    context_free = truth.reshape(-1, 100, world.live).mean(axis=1).max(axis=1).mean()
    assert 1.8 < truth.max(axis=1).mean() / truth.mean() < 2.2
    assert context_free < 0.9 * truth.max(axis=1).mean()


def test_a_tenth_of_the_users_make_about_half_of_the_visits(world):
    counts = np.sort(np.bincount(world.visits(np.arange(400_000)).users, minlength=20_000))
    assert 0.45 < counts[-2000:].sum() / counts.sum() < 0.6


def test_an_article_lives_for_its_lifetime_and_fades(world):
    visits = world.visits(np.arange(0, 300_000, 10))
    live = (world.pools(visits) == 30).any(axis=1)
    assert live.sum() * 10 == 100_000
    chances = world.probabilities(visits, np.full((len(live), 1), 30))[live]
    assert chances[-1000:].mean() < 0.8 * chances[:1000].mean()


def test_drift_changes_who_likes_what():
    def correlation(drift):
        world = World(Site(lifetime=math.inf, drift=drift))
        visits = world.visits(np.arange(500))
        later = visits._replace(numbers=visits.numbers + 100_000)
        before, after = (world.probabilities(each, world.pools(visits)) for each in (visits, later))
        return np.corrcoef(*((p / p.mean(axis=1, keepdims=True)).ravel() for p in (before, after)))[0, 1]

    assert correlation(math.inf) > 0.999 and correlation(100_000) < 0.4


def test_random_slates_are_distinct_uniform_and_clicked_less_lower_down():
    world = World(Site(live=5, slots=3, lifetime=math.inf, ctr=0.3))
    visits = world.visits(np.arange(50_000))
    shown = world.random_arms(visits)
    assert (np.diff(np.sort(shown), axis=1) > 0).all()
    assert np.allclose([np.bincount(slot) / len(slot) for slot in shown.T], 0.2, atol=0.01)
    assert np.allclose(world.clicks(visits, shown).mean(axis=0), [0.3, 0.2, 0.15], atol=0.01)


@pytest.mark.parametrize("dim", [1, 2, 4, 6, 7, 40])
def test_features_are_a_constant_and_memberships(dim):
    world = World(Site(context_dim=dim, arm_dim=dim, users=200))
    for features in (world.contexts, world.arm_features(np.arange(200))):
        assert features.shape == (200, dim) and (features[:, 0] == 1).all()
        assert np.allclose(features[:, 1:].sum(axis=1), dim > 1, atol=1e-4)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(0, 10**10), min_size=1, max_size=8))
def test_a_visit_is_the_same_in_any_batch(world, numbers):
    def story(numbers):
        visits = world.visits(np.array(numbers))
        shown = world.random_arms(visits)
        parts = visits.contexts, shown, world.probabilities(visits, shown), world.click_delays(visits, 1)
        return np.column_stack(parts)

    assert np.allclose(story(numbers), np.vstack([story([number]) for number in numbers]), rtol=1e-12, atol=0)


def test_the_seed_picks_the_world(world):
    users = world.visits(SPREAD).users
    assert np.array_equal(World(seed=0).visits(SPREAD).users, users)
    assert (World(seed=1).visits(SPREAD).users == users).mean() < 0.01


@pytest.mark.parametrize("wrong", [{"ctr": 1}, {"ctr": math.nan}, {"lifetime": 0}, {"slots": 21}])
def test_an_impossible_site_is_refused(wrong):
    with pytest.raises(InputError):
        World(Site(**wrong))
