import json

import numpy as np
import orjson
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from banditstream import RelativeCtr
from banditstream.errors import InputError
from banditstream.sidecar.tally import Tally
from tests.sidecar.traffic import (
    START_MS,
    alarms,
    bucketed,
    encoded,
    outcome,
    outcomes,
    recount,
    tallied,
    totals,
)

HOUR_MS = 3_600_000


def test_the_totals_are_those_of_relative_ctr():
    records = outcomes(5000)
    lift = RelativeCtr()
    lift.add(*zip(*((each["user"], each["bucket"], each["rewards"][0]) for each in records), strict=True))
    report = tallied(records).report()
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
    compact = tallied(records)
    assert totals(compact.report()) == recount(records)
    other = Tally()
    other.add(spaced)
    assert compact.report() == other.report()


def test_a_bad_record_is_counted_as_such_and_spoils_nothing():
    good = orjson.dumps(outcome())
    wrong = [{"bucket": "x"}, {"rewards": [1, 0]}, {"rewards": [None]}, {"rewards": [1e300]}, {"ts": 2**63}]
    wrong += [{"split": [1, 1, 0, 0]}, {"split": "x"}, {"rewards": None}, {"ts": None}, {"bucket": None}]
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
    report = tallied(records).report()
    assert report["excluded"] == {"stale": 1, "not_shown": 1, "other": 0}
    assert totals(report) == {"learn": (1, 0)}


def test_a_slot_that_was_not_shown_is_in_no_figure_and_moves_no_other():
    report = tallied([outcome(arms=["a", "b", "c"], rewards=[0.0, 0.0, 1.0], not_shown=[1])]).report()
    slots = report["buckets"]["learn"]["slots"]
    assert [(slot["impressions"], slot["ctr"]) for slot in slots] == [(1, 0), (0, None), (1, 1)]
    assert totals(report) == {"learn": (1, 1)}


def test_ctr_is_given_by_slot_and_by_arm():
    records = [
        outcome(arms=["a", "b"], rewards=[0.0, 1.0]),
        outcome(arms=["b"], rewards=[0.0], bucket="deploy"),
        outcome(arms=["a"], rewards=[0.0]),
        outcome(arms=["b"], rewards=[1.0], bucket="holdout"),
        outcome(arms=["b"], rewards=[1.0], bucket="shadow"),
    ]
    report = tallied(records).report()
    slots = report["buckets"]["learn"]["slots"]
    assert [(slot["impressions"], slot["ctr"]) for slot in slots] == [(2, 0), (1, 1)]
    arms = [
        (arm["id"], arm["base"]["ctr"], arm["lifted"]["ctr"], arm["relative_ctr"]) for arm in report["arms"]
    ]
    assert arms == [("b", 1, 0.5, None), ("a", None, 0, None)]


def test_each_arm_has_an_interval_around_its_lift():
    arms = tallied(outcomes(30_000, lift=3)).report()["arms"]
    assert [1 < arm["low"] < 3 < arm["high"] for arm in arms] == [True] * 5


def test_windows_hold_only_their_outcomes_in_whatever_order_they_come():
    records = outcomes(6000, step_ms=200_000)
    report = tallied(records, batch=300).report()
    for name, hours in {"hour": 1, "day": 24, "week": 168}.items():
        window = report["windows"][name]
        assert 1 <= (report["to"] - window["from"]) / (hours * HOUR_MS) < 1.05
        assert totals(window) == recount(each for each in records if each["ts"] >= window["from"])
    assert tallied(records[::-1], batch=700).report() == report


@pytest.mark.parametrize("span_ms", [30_000, 5000 * HOUR_MS])
def test_the_chart_has_enough_points_at_any_scale(span_ms):
    records = outcomes(3000, step_ms=span_ms // 3000)
    chart = tallied(records, batch=100).report()["charts"]["all"]
    assert 48 <= len(chart["ts"]) <= 96
    assert chart["shown"][0] == sum(r["ts"] < chart["ts"][0] and r["bucket"] == "learn" for r in records)
    assert sum(chart["shown"]) == recount(records)["learn"][0]
    assert np.sum([arm["share"] for arm in chart["arms"]], axis=0) == pytest.approx(1, abs=1e-3)


def test_the_alarm_is_raised_while_clicks_have_stopped():
    tally = tallied(outcomes(3000))
    assert alarms(tally.report()) == []
    tally.add(encoded([outcome(user="crawler", ts=START_MS + HOUR_MS)] * 1000))
    assert alarms(tally.report()) == []
    tally.add(encoded(outcomes(300, ctr=0, start_ms=START_MS + HOUR_MS)))
    assert alarms(tally.report()) == ["clicks_stopped"]
    tally.add(encoded(outcomes(100, start_ms=START_MS + 2 * HOUR_MS)))
    assert alarms(tally.report()) == []


def test_clicks_that_never_start_raise_the_alarm():
    assert alarms(tallied(outcomes(500, ctr=0)).report()) == []
    assert alarms(tallied(outcomes(6000, ctr=0)).report()) == ["clicks_stopped"]


@pytest.mark.parametrize(
    ("rates", "verdict"),
    [
        ({"control": 0.2, "learn": 0.3}, ("lift", "learn", "control")),
        ({"control": 0.3, "learn": 0.2}, ("loss", "learn", "control")),
        ({"control": 0.2, "learn": 0.2}, ("undecided", "learn", "control")),
        ({"control": 0.02, "learn": 0.05}, ("loss", "learn", "holdout")),
        ({"learn": 0.2, "deploy": 0.026}, ("loss", "deploy", "holdout")),
        ({"learn": 0.2, "deploy": 0.0003}, ("loss", "deploy", "holdout")),
        ({"learn": 0.4, "deploy": 0.2}, ("lift", "deploy", "holdout")),
    ],
)
def test_the_verdict_is_the_worst_clear_result_and_leads_with_the_control(rates, verdict):
    report = tallied(bucketed({"holdout": 0.1} | rates)).report()
    for part in (report, report["windows"]["hour"]):
        assert tuple(part["verdict"][key] for key in ("state", "bucket", "against")) == verdict
    assert alarms(report) == ["loss"] * (verdict[0] == "loss")
    if "control" in rates:
        result = report["buckets"]["learn"]["vs_control"]
        assert result["low"] < rates["learn"] / rates["control"] < result["high"]
        assert report["charts"]["all"]["vs_control"]["learn"]["low"][-1] == result["low"]
        assert report["buckets"]["control"].keys() == report["buckets"]["learn"].keys() - {"vs_control"}


def test_a_loss_in_the_last_day_is_an_alarm_after_a_good_past():
    records = outcomes(20_000, lift=3) + outcomes(8000, lift=0.3, start_ms=START_MS + 48 * HOUR_MS)
    report = tallied(records).report()
    assert (report["verdict"]["state"], alarms(report)) == ("lift", ["loss"])


def test_the_split_is_learned_from_the_records_and_a_change_biases_nothing():
    records = [each | {"split": [0.5, 0.5, 0, 0]} for each in outcomes(20_000, lift=1, holdout=0.5, ctr=0.05)]
    later = outcomes(20_000, lift=1, holdout=0.1, ctr=0.3, start_ms=START_MS + 200_000, seed=1)
    records += [each | {"split": [0.1, 0.9, 0, 0]} for each in later]
    tally = Tally((0.05, 0.95, 0))
    tally.add(encoded(records))
    report = tally.report()
    assert report["buckets"]["learn"]["ctr"] > 2 * report["buckets"]["holdout"]["ctr"]
    for figures in (
        report["buckets"]["learn"],
        report["windows"]["day"]["buckets"]["learn"],
        *report["arms"],
    ):
        assert figures["low"] < 1 < figures["high"]
    assert alarms(report) == []


@pytest.mark.parametrize("first", [0, 10_000])
def test_crawlers_and_a_huge_reward_spoil_no_window(first):
    records = outcomes(20_000)
    clean = tallied(records).report()["windows"]["hour"]["buckets"]["learn"]
    odd = outcome(bucket="holdout", ts=records[first]["ts"])
    records[first:first] = [odd | {"id": "order-7", "user": "rich", "rewards": [99_999]}]
    for crawler in range(20):
        records[crawler * 1000 + 1 : crawler * 1000 + 1] = [odd | {"user": f"crawler{crawler}"}] * 500
    tally = tallied(records[: first + 1])
    tally.add(encoded(records[first + 1 :]))
    report = tally.report()
    learn = report["windows"]["hour"]["buckets"]["learn"]
    assert 1 < learn["low"] < clean["relative_ctr"] < learn["high"]
    assert report["capped"]["outliers"] == [{"id": "order-7", "bucket": "holdout", "reward": 99_999}]


def test_revenue_has_its_unit_and_the_share_of_visits_rewarded():
    report = tallied([outcome(rewards=[19.99 * (row % 25 == 0)]) for row in range(1000)]).report()
    for part in (report, report["windows"]["hour"]):
        assert part["buckets"]["learn"]["rewarded_share"] == 0.04
        assert part["buckets"]["learn"]["ctr"] == pytest.approx(0.7996)
    assert (report["unit"], tallied(outcomes(100)).report()["unit"]) == ("reward", "clicks")


@pytest.mark.parametrize("cause", ["stale", "not_shown", "overflow", "lost"])
def test_the_alarm_names_the_cause_while_most_outcomes_are_excluded(cause):
    tally = tallied(outcomes(3000))
    tally.add(encoded([outcome(excluded=cause if row % 20 else None) for row in range(600)]))
    (alarm,) = tally.report()["alarms"]
    words = {
        "stale": "too late",
        "not_shown": '"shown": false',
        "overflow": "memory",
        "lost": "another cause",
    }
    assert (alarm["name"], alarm["message"][:3]) == ("outcomes_excluded", "95%")
    assert words[cause] in alarm["message"]
    tally.add(encoded(outcomes(300)))
    assert alarms(tally.report()) == []


@pytest.mark.parametrize("now_ms", [None, START_MS + 60_000, START_MS + 50 * HOUR_MS])
@pytest.mark.parametrize("alone", [True, False])
def test_an_impression_dated_ahead_moves_no_window_and_silences_no_alarm(now_ms, alone):
    early = [outcome(ts=START_MS + 2 * HOUR_MS, rewards=[1.0])]
    tally = Tally()
    for batch in (outcomes(5000), early) if alone else (early + outcomes(5000),):
        tally.add(encoded(batch), now_ms)
    assert totals(tally.report()["windows"]["hour"]) == recount(outcomes(5000) + early)
    tally.add(encoded(outcomes(1000, ctr=0, start_ms=START_MS + 61_000)), now_ms and now_ms + 20_000)
    assert alarms(tally.report()) == ["clicks_stopped"]


def test_time_moves_on_after_a_real_pause():
    tally = tallied(outcomes(3000))
    for record in outcomes(30, start_ms=START_MS + 2 * HOUR_MS):
        tally.add(encoded([record]))
    assert tally.report()["to"] == record["ts"]


def test_an_empty_user_is_no_user():
    reports = [tallied([each | {"user": user} for each in outcomes(5000)]).report() for user in (None, "")]
    assert reports[0] == reports[1]
    assert reports[0]["verdict"]["state"] == "lift"


def shadow(propensity):
    """The other system shows five arms alike. The model would show the one with twice the mean CTR."""
    return [
        each
        | {"bucket": "shadow", "would_choose": ["a0"], "propensities": propensity and [propensity]}
        | {"rewards": [float(row % 20 < (8 if each["arms"] == ["a0"] else 3))]}
        for row, each in enumerate(outcomes(6000))
    ]


def test_shadow_traffic_is_in_every_window_with_its_estimated_gain():
    report = tallied([outcome(excluded="stale"), *shadow(0.2)]).report()
    for part in (report, report["windows"]["hour"]):
        gain = part["buckets"]["shadow"]["estimated_gain"]
        assert totals(part) == recount(shadow(0.2))
        assert 1 < gain["low"] < 2 < gain["high"]
        assert "estimated" in part["verdict"]["text"]


@pytest.mark.parametrize("propensity", [None, 1.0])
def test_no_gain_is_estimated_from_a_system_that_does_not_explore(propensity):
    report = tallied(shadow(propensity)).report()
    assert report["buckets"]["shadow"]["estimated_gain"] is None
    assert "needs propensities" in report["verdict"]["text"]


def test_placements_are_counted_apart_and_are_bounded():
    records = [
        each | {"placement": f"p{row % 50}" if row % 50 else None} for row, each in enumerate(outcomes(500))
    ]
    tally = Tally(listed=["p48", "unused"], max_placements=10)
    tally.add(encoded(records))
    names = tally.report()["placements"]
    assert set(names) == {"", "(others)", "p48", *(f"p{number}" for number in range(1, 11))}
    assert tally.report("unused")["verdict"]["state"] == "empty"
    assert totals(tally.report()) == recount(records[::50])
    assert totals(tally.report("p7")) == recount(records[7::50])
    assert sum(shown for name in names for shown, _ in totals(tally.report(name)).values()) == 500
    with pytest.raises(InputError, match="placement 'p49'"):
        tally.report("p49")


odd = st.sampled_from([None, 5, -1e300, 2**70, "", "7", "2023-11-14T22:13:20Z", [], [None], ["a"], [0.5], {}])
fields = st.sampled_from([*outcome(), "split", "placement", "would_choose", "excluded"])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(["learn", "shadow"]), st.dictionaries(fields, odd, max_size=2))))
@example([("shadow", {}), ("learn", {"propensities": "7"})])
@example([("learn", {"ts": 5}), ("learn", {"ts": "2023-11-14T22:13:20Z"})])
def test_whatever_records_share_a_batch_each_is_accounted_for(changes):
    tally = Tally()
    tally.add([json.dumps(outcome(bucket=bucket) | change).encode() for bucket, change in changes])
    counted = 0
    for report in map(tally.report, tally.placements):
        counted += sum(shown for shown, _ in totals(report).values())
        counted += sum(report["excluded"].values()) + report["unreadable"]
    assert counted == len(changes)
