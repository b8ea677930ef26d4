import numpy as np
import orjson

from banditstream.settings.sections import Join
from banditstream.simulate import Site, World
from banditstream.simulate.events import Events
from banditstream.simulate.readers import Readers

NOW = 1_700_000_000_000
WORLD = World(Site(ctr=0.4, live=4, lifetime=400, users=50, slots=2))


def values(records):
    assert all(orjson.loads(value)["id"] == key.decode() for key, value in records)
    return [orjson.loads(value) for _, value in records]


def arrived(**options):
    readers = Readers(Events(WORLD), Join(window_s=12), **options)
    readers.pool_changes(NOW)
    return readers, values(readers.arrive(100, NOW))


def decisions(impressions, arms, **extra):
    return [orjson.dumps({"id": each["id"], "ts": each["ts"], "arms": arms, **extra}) for each in impressions]


def test_readers_click_what_they_were_shown_after_a_delay_within_the_window():
    readers, impressions = arrived()
    readers.see(decisions(impressions, ["a3", "a1"]), NOW + 5)
    early = values(readers.due_clicks(NOW + 1000))
    assert early and not readers.finished
    clicks = early + values(readers.due_clicks(NOW + 6000))
    rows, slots = np.nonzero(WORLD.clicks(WORLD.visits(np.arange(100)), np.tile([3, 1], (100, 1))))
    expected = {(f"e{row}", ["a3", "a1"][slot]) for row, slot in zip(rows, slots, strict=True)}
    assert {(click["id"], click["arm"]) for click in clicks} == expected
    assert readers.finished and readers.counts.clicks == len(clicks) and clicks[0]["ts"] >= NOW + 5


def test_a_decision_that_comes_too_late_is_reported_as_not_shown():
    readers, impressions = arrived()
    readers.see(decisions(impressions[:50], ["a0", "a1"], stale=True), NOW)
    readers.see(decisions(impressions[50:], ["a0", "a1"]), NOW + 10_001)
    assert [click["shown"] for click in values(readers.due_clicks(NOW + 10**6))] == [False] * 100


def test_other_peoples_arms_and_decisions_get_no_clicks():
    readers, impressions = arrived()
    readers.see(decisions(impressions[:60], ["real-article"]), NOW)
    readers.see(decisions([{"id": "order-e7", "ts": NOW}], ["a0"]), NOW)
    assert readers.counts.decisions == 60 and not readers.due_clicks(NOW + 10**6)


def test_in_shadow_mode_clicks_follow_the_other_system():
    readers, impressions = arrived(shadow=True)
    shown = {each["id"]: each["shown"]["arms"] for each in impressions}
    readers.see(decisions(impressions, ["a0", "a1"], stale=True), NOW)
    clicks = values(readers.due_clicks(NOW + 10**6))
    assert len(clicks) > 30 and all(click["arm"] in shown[click["id"]] for click in clicks)
    assert impressions[0]["shown"]["propensities"] == [0.25, 0.25]


def test_visits_pause_for_each_change_to_the_pool():
    readers, _ = arrived()
    changes = values(readers.pool_changes(NOW))
    assert [(arm["id"], "retired" in arm) for arm in changes] == [("a4", False), ("a0", True)]
    assert len(readers.arrive(1000, NOW)) == 100
