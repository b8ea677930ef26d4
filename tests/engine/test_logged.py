"""Decisions that a client has made, and what clicks may say besides a reward."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.engine.joining.outages import merged
from banditstream.formats.lessons import Forget
from banditstream.model import statistics
from tests.engine.rig import T0, Rig, impression

SPLIT = [0.05, 0.95, 0.0, 0.0]


def logged(id, arms=("b",), ts=T0, **fields):
    chosen = {"arms": list(arms), "propensities": [0.25] * len(arms), "bucket": "learn", "split": SPLIT}
    return impression(id, ts, chosen=chosen | {"pool": 7, "pool_size": 4, "model": 9}, **fields)


def click(id, **fields):
    return {"id": id, "ts": T0 + 1, **fields}


def exclusions(rig):
    rig.rewards()
    return {outcome["id"]: outcome.get("excluded") for outcome in rig.out["outcomes"]}


def test_a_logged_decision_is_taken_as_it_was_made_however_late_and_whatever_the_pool():
    rig = Rig()
    rig.now += 30_000
    first, second, third = rig.decide(
        logged("1", ["gone"], candidates=["gone"]), impression("2"), logged("3")
    )
    assert (first["arms"], first["propensities"], first["candidates"]) == (["gone"], [0.25], ["gone"])
    assert (third["pool"], third["pool_size"], third["model"], third["logged"]) == (7, 4, 9, True)
    assert [each["seq"] for each in (first, second, third)] == [0, 1, 2]
    assert exclusions(rig) == {"1": None, "2": "stale", "3": None}
    assert rig.learned == 2


@pytest.mark.parametrize("together", [True, False])
def test_a_repeat_gets_no_outcome_and_spoils_the_first_only_if_it_showed_other_arms(together):
    rig, events = Rig(), [logged("same"), logged("other"), logged("same"), logged("other", ["c"])]
    for batch in [events] if together else [events[:2], events[2:]]:
        rig.decide(*batch)
    rig.tick(click("same"), click("other"))
    assert exclusions(rig) == {"same": None, "other": "conflict"}
    assert len(rig.out["outcomes"]) == 2 and rig.learned == 1


def test_a_deferred_decision_teaches_only_once_activated():
    rig = Rig()
    rig.decide(*(impression(name, deferred=True) for name in ("on", "off", "clicked")))
    rig.tick(click("on", activate=True), click("clicked"))
    assert exclusions(rig) == {"on": None, "off": "not_shown", "clicked": "not_shown"}
    assert rig.rewards()["on"] == [0] and rig.learned == 1


def test_a_reward_may_name_its_slot():
    rig = Rig()
    rig.decide(impression("1", slots=2, slot_ids=["top", 7]), impression("2"), impression("3", slots=2))
    rig.tick(click("1", slot="7"), click("1", slot="side"), click("2", slot="any"), click("3", slot="top"))
    assert rig.rewards() == {"1": [0, 1], "2": [1], "3": [0, 0]}
    assert rig.counts["clicks_wrong_arm"] == 1 and len(rig.out["dead_letters"]) == 1


def test_an_unseen_slot_is_left_out_alone():
    rig = Rig()
    rig.decide(*(logged(name, "abc") for name in ("one", "all", "stranger")))
    rig.tick(click("one", arm="a"), click("one", arm="c", shown=False), click("one", arm="c"))
    rig.tick(*(click("all", arm=arm, shown=False) for arm in "abc"), click("stranger", arm="x", shown=False))
    assert exclusions(rig) == {"one": None, "all": "not_shown", "stranger": "not_shown"}
    assert (rig.out["outcomes"][0]["rewards"], rig.out["outcomes"][0]["not_shown"]) == ([1, 0, 0], [2])
    totals = rig.knowledge.totals()
    seen = {
        totals.arms[arm]: row[statistics.COUNT] for arm, row in zip(totals.row_arm, totals.rows, strict=True)
    }
    assert seen == {"a": 1, "b": 1, "c": 0} and not totals.rows[:, statistics.OPEN].any()


def test_the_wide_model_learns_nothing_from_an_unseen_slot():
    hidden, shorter = Rig(model={}), Rig(model={})
    hidden.decide(logged("1", "abc"))
    shorter.decide(logged("1", "ab"))
    for rig in (hidden, shorter):
        rig.tick(click("1", arm="b"), *[click("1", arm="c", shown=False)] * (rig is hidden))
        rig.rewards()
    assert hidden.learned == 1 and hidden.model().score(None) == shorter.model().score(None)


def test_an_outage_excludes_the_logged_windows_that_it_overlaps_whatever_their_rewards():
    rig = Rig(join={"window_s": 10, "max_decision_delay_s": 100})
    rig.now += 30_000
    times = {"before": 4999, "first": 5000, "clicked": 12_000, "last": 20_000, "after": 20_001}
    rig.tick({"id": "outage", "ts": rig.now, "outage": [T0 + 15_000, T0 + 20_000]})
    rig.decide(*(logged(name, ts=T0 + ms) for name, ms in times.items()), impression("topic", T0 + 12_000))
    rig.tick({"id": "clicked", "ts": T0 + 13_000})
    assert {name for name, cause in exclusions(rig).items() if cause == "outage"} == {
        "first",
        "clicked",
        "last",
    }
    assert rig.learned == 3 and not rig.knowledge.rules


def test_what_was_taught_before_an_outage_was_reported_is_forgotten():
    rig = Rig(join={"window_s": 10})
    rig.decide(logged("1"))
    rig.tick(after_s=20)
    for _ in range(2):
        rig.tick({"id": "outage", "ts": rig.now, "outage": [T0 + 5000, T0 + 6000]})
    assert rig.knowledge.rules == [Forget(T0 - 5000, T0 + 1)]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 9)), max_size=100), st.integers(1, 9))
def test_merged_outages_are_few_and_spare_no_window(starts_and_lengths, window):
    spans = [(start, start + length) for start, length in starts_and_lengths]
    before, after = (
        {ts for since, until in each for ts in range(since - window, until + 1)}
        for each in (spans, merged(spans, window))
    )
    assert len(merged(spans, window)) <= 64
    assert before == after if len(spans) <= 64 else before <= after
