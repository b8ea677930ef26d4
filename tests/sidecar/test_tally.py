import json

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream import RelativeCtr
from banditstream.sidecar.arms import MAX_ARMS
from banditstream.sidecar.tally import Tally
from tests.sidecar.traffic import START_MS, alarms, encoded, outcome, outcomes, recount, totals

HOUR_MS = 3_600_000


def tallied(values, batch=1000):
    tally = Tally()
    for first in range(0, len(values), batch):
        tally.add(values[first : first + batch])
    return tally


def test_the_totals_are_those_of_relative_ctr():
    records = outcomes(5000)
    lift = RelativeCtr()
    lift.add(*zip(*((each["user"], each["bucket"], each["rewards"][0]) for each in records), strict=True))
    report = tallied(encoded(records)).report()
    assert totals(report) == recount(records)
    assert lift.report()["buckets"]["learn"].items() < report["buckets"]["learn"].items()
    assert report["charts"]["all"]["buckets"]["learn"]["low"][-1] == report["buckets"]["learn"]["low"]


ids = st.text(max_size=4) | st.integers(0, 9) | st.sampled_from(["a", "7", '],"rewards":[1]}'])
rewards = st.sampled_from([0, 1, 0.0, 1.0, 0.125, 1234.5, -2.0, 2.0**-20])


@st.composite
def any_outcome(draw):
    slots = draw(st.lists(st.tuples(ids, rewards), min_size=1, max_size=3))
    return outcome(
        id=draw(ids),
        user=draw(st.none() | ids),
        bucket=draw(st.sampled_from(["holdout", "learn", "deploy", "shadow", "control"])),
        arms=[arm for arm, _ in slots],
        rewards=[reward for _, reward in slots],
        context=draw(st.sampled_from([[1.0], {"rewards": [9.0]}, {"excluded": "stale"}])),
        **draw(st.sampled_from([{}, {}, {"excluded": "stale"}, {"excluded": None}, {"later": [5]}])),
    )


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(any_outcome(), max_size=8))
def test_any_layout_counts_the_same(records):
    spaced = [json.dumps(record, sort_keys=True).encode() for record in records]
    compact = tallied(encoded(records))
    assert totals(compact.report()) == recount(records)
    assert compact.report() == tallied(spaced).report()
    assert np.array_equal(compact.lift.sums, tallied(spaced).lift.sums)


def test_a_bad_record_is_counted_as_such_and_spoils_nothing():
    good = orjson.dumps(outcome())
    wrong = [{"bucket": "x"}, {"rewards": [1, 0]}, {"rewards": [None]}, {"rewards": [1e300]}, {"ts": 2**63}]
    wrong += [{"arms": [], "rewards": []}, {"ts": START_MS // 1000}, {"ts": START_MS * 2}]
    bad = [None, b"\xff", b"[]", b'{"x":' + b"[" * 100_000, *(good[:cut] for cut in range(len(good)))]
    bad += encoded(outcome(**change) for change in wrong)
    tally = Tally()
    causes = tally.add([good, *bad, good], now_ms=START_MS)
    report = tally.report()
    assert len(causes) == report["unreadable"] == len(bad)
    assert totals(report) == {"learn": (2, 0)}
    assert report["from"] == report["to"] == START_MS


def test_excluded_outcomes_are_reported_and_not_counted():
    records = [outcome(excluded="stale"), outcome(excluded="not_shown", rewards=[1.0]), outcome()]
    report = tallied(encoded(records)).report()
    assert report["excluded"] == {"stale": 1, "not_shown": 1, "other": 0}
    assert totals(report) == {"learn": (1, 0)}


def test_ctr_is_given_by_slot_and_by_arm():
    records = [
        outcome(arms=["a", "b"], rewards=[0.0, 1.0]),
        outcome(arms=["b"], rewards=[0.0], bucket="deploy"),
        outcome(arms=["a"], rewards=[0.0]),
        outcome(arms=["b"], rewards=[1.0], bucket="holdout"),
        outcome(arms=["b"], rewards=[1.0], bucket="shadow"),
    ]
    report = tallied(encoded(records)).report()
    slots = report["buckets"]["learn"]["slots"]
    assert [(slot["impressions"], slot["ctr"]) for slot in slots] == [(2, 0), (1, 1)]
    arms = [
        (arm["id"], arm["base"]["ctr"], arm["lifted"]["ctr"], arm["relative_ctr"]) for arm in report["arms"]
    ]
    assert arms == [("b", 1, 0.5, None), ("a", None, 0, None)]


def test_each_arm_has_an_interval_around_its_lift():
    arms = tallied(encoded(outcomes(30_000, lift=3))).report()["arms"]
    assert [1 < arm["low"] < 3 < arm["high"] for arm in arms] == [True] * 5


def test_windows_hold_only_their_outcomes_in_whatever_order_they_come():
    records = outcomes(6000, step_ms=200_000)
    report = tallied(encoded(records), batch=300).report()
    for name, hours in {"hour": 1, "day": 24, "week": 168}.items():
        window = report["windows"][name]
        assert 1 <= (report["to"] - window["from"]) / (hours * HOUR_MS) < 1.05
        assert totals(window) == recount(each for each in records if each["ts"] >= window["from"])
    assert tallied(encoded(records[::-1]), batch=700).report() == report


@pytest.mark.parametrize("span_ms", [30_000, 5000 * HOUR_MS])
def test_the_chart_has_enough_points_at_any_scale(span_ms):
    records = outcomes(3000, step_ms=span_ms // 3000)
    chart = tallied(encoded(records), batch=100).report()["charts"]["all"]
    assert 48 <= len(chart["ts"]) <= 96
    assert chart["shown"][0] == sum(r["ts"] < chart["ts"][0] and r["bucket"] == "learn" for r in records)
    assert sum(chart["shown"]) == recount(records)["learn"][0]
    assert np.sum([arm["share"] for arm in chart["arms"]], axis=0) == pytest.approx(1, abs=1e-3)


def test_arms_that_come_and_go_leave_the_table_bounded_and_the_totals_whole():
    records = [
        outcome(arms=[f"a{row // 4}" if row % 2 else "steady"], ts=START_MS + row) for row in range(20_000)
    ]
    report = tallied(encoded(records), batch=200).report()
    shown = {arm["id"]: arm["lifted"]["impressions"] for arm in report["arms"]}
    assert len(shown) <= MAX_ARMS
    assert (shown["steady"], shown["a4999"]) == (10_000, 2)
    assert sum(shown.values()) + report["other_arms"]["lifted"]["impressions"] == 20_000
    assert sum(report["charts"]["all"]["shown"]) == 20_000


def test_the_alarm_is_raised_while_clicks_have_stopped():
    tally = tallied(encoded(outcomes(3000)))
    assert alarms(tally.report()) == []
    tally.add(encoded([outcome(user="crawler", ts=START_MS + HOUR_MS)] * 1000))
    assert alarms(tally.report()) == []
    tally.add(encoded(outcomes(300, ctr=0, start_ms=START_MS + HOUR_MS)))
    assert alarms(tally.report()) == ["clicks_stopped"]
    tally.add(encoded(outcomes(100, start_ms=START_MS + 2 * HOUR_MS)))
    assert alarms(tally.report()) == []


def test_clicks_that_never_start_raise_the_alarm():
    assert alarms(tallied(encoded(outcomes(500, ctr=0))).report()) == []
    assert alarms(tallied(encoded(outcomes(6000, ctr=0))).report()) == ["clicks_stopped"]
