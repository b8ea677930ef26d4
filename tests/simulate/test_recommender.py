import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.errors import InputError
from banditstream.settings import parse_settings
from banditstream.simulate import Site, World
from banditstream.simulate.fitting import site_events

VISITS = np.arange(2000)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(2, 12), st.integers(0, 30))
def test_it_lists_distinct_live_articles_best_first(count, more):
    world = World(Site(live=count + more, candidates=count, lifetime=500, users=50, slots=2))
    visits = world.visits(VISITS[::10])
    arms, scores = world.recommended(visits)
    for listed, pool, shown in zip(arms, world.pools(visits), world.random_arms(visits), strict=True):
        assert len(set(listed)) == count and set(shown) <= set(listed) <= set(pool)
    assert (np.diff(scores) <= 0).all()


def test_its_first_choice_beats_random_and_leaves_room():
    world = World(Site(live=200, candidates=10))
    visits = world.visits(VISITS)
    truth = world.probabilities(visits, world.recommended(visits)[0])
    assert 1.1 * truth.mean() < truth[:, 0].mean() < truth.max(axis=1).mean() / 1.2


def test_events_have_a_shops_fields_and_name_their_placement():
    events = site_events(parse_settings({}).of("banner"), Site(candidates=4, users=50), 0)
    visits = events.source.visits(VISITS[:1])
    ((_, value),) = events.impressions(visits, VISITS[:1], events.source.random_arms(visits))
    visit = orjson.loads(value)
    assert visit["placement"] == "banner" and "device" in visit["context"]
    assert visit["shown"]["propensities"] == [0.25]
    assert visit["shown"]["arms"][0] in [each["id"] for each in visit["candidates"]]
    (key, arrival), (_, leaver) = events.pool_changes(range(1), range(1, 2), 0)
    assert key == b"banner/a1" and "department" in orjson.loads(arrival)["features"]
    assert orjson.loads(leaver) == {"id": "a0", "ts": 0, "retired": True, "placement": "banner"}


def test_more_candidates_than_articles_are_refused():
    with pytest.raises(InputError, match="30 candidates must fill 1 slot"):
        Site(candidates=30)
