import subprocess
import sys

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream import RelativeCtr
from banditstream.errors import InputError
from benchmarks.false_alarms import DEFAULT, SITES, Site, study
from tests.sidecar.traffic import alarms

SPLIT = (0.05, 0.95, 0.0)


def counted(users, buckets, rewards, shares=None):
    lift = RelativeCtr(shares)
    lift.add(users, buckets, rewards)
    return lift


def visits(count=20_000, lift=1.5):
    rng = np.random.default_rng(0)
    users = rng.integers(4000, size=count)
    held_out = users % 5 == 0
    return (
        users,
        np.where(held_out, "holdout", "learn"),
        rng.random(count) < np.where(held_out, 0.1, 0.1 * lift),
    )


@pytest.mark.long
def test_watching_an_a_a_test_rarely_misleads_where_the_usual_interval_often_does():
    rates = study(Site(), runs=40)
    assert rates.ever_wrong <= 0.05
    assert rates.sample_ratio_alarm == 0
    assert rates.usual_ever_wrong > 0.3


@pytest.mark.long
def test_a_lift_of_30_percent_is_found_among_crawlers():
    assert study(Site(lift=1.3, crawlers=20, split=DEFAULT), runs=20).ever_lift >= 0.8


def test_a_changed_split_misleads_only_the_usual_interval():
    rates = study(SITES["A/A, changed split"]._replace(looks=10), runs=20)
    assert max(rates.ever_wrong, rates.ever_either, rates.sample_ratio_alarm) <= 0.05
    assert rates.usual_ever_wrong > 0.9


def test_a_small_bucket_that_has_had_no_large_order_yet_is_no_lift():
    users = np.arange(10_000)
    buckets = np.where(users % 20 == 0, "holdout", "learn")
    orders = np.random.default_rng(1).lognormal(3, 2, len(users)) * (users % 7 == 0)
    orders[(buckets == "holdout") & (orders > 200)] = 0
    learn = counted(users, buckets, orders).report()["buckets"]["learn"]
    assert learn["low"] < 1 < 2 < learn["relative_ctr"]


def test_a_small_bucket_that_a_crawler_fills_is_no_loss():
    lift = counted(*visits())
    lift.add([*range(5000, 5040), *["crawler"] * 5000], ["deploy"] * 5040, np.zeros(5040))
    assert lift.report()["verdict"]["state"] == "lift"


def test_a_control_that_starts_late_is_compared_with_its_own_time_only():
    users, buckets, rewards = visits(lift=1.0)
    lift = counted(users, buckets, rewards * 0.0, (0.2, 0.8, 0))
    buckets = np.where(users % 5 == 1, "control", buckets)
    lift.add(users, buckets, rewards, (0.2, 0.6, 0, 0.2))
    report = lift.report()
    exact = rewards[buckets == "learn"].mean() / rewards[buckets == "control"].mean()
    assert report["buckets"]["learn"]["vs_control"]["relative_ctr"] == pytest.approx(exact)
    assert alarms(report) == []


def test_an_empty_report_has_nulls():
    buckets = RelativeCtr().report()["buckets"]
    empty = {"impressions": 0, "clicks": 0, "ctr": None, "users": 0, "showings": 0, "rewarded_share": None}
    unknown = {"relative_ctr": None, "low": None, "high": None}
    assert buckets == {"holdout": empty, "learn": empty | unknown | {"vs_control": unknown}}


@pytest.mark.parametrize(("lift", "state"), [(1.5, "lift"), (0.5, "loss"), (1.0, "undecided")])
def test_the_verdict_follows_the_interval(lift, state):
    users, buckets, rewards = visits(lift=lift)
    report = counted(users, buckets, rewards).report()
    learn = report["buckets"]["learn"]
    assert report["verdict"]["state"] == state
    assert learn["low"] < lift < learn["high"]
    exact = rewards[buckets == "learn"].mean() / rewards[buckets == "holdout"].mean()
    assert learn["relative_ctr"] == pytest.approx(exact)


def test_many_impressions_from_few_users_are_too_little_data():
    users, buckets, rewards = visits()
    report = counted(users % 15, buckets, rewards).report()
    assert report["buckets"]["learn"]["relative_ctr"] is None
    assert report["verdict"]["state"] == "too_little_data"


@pytest.mark.parametrize("bucket", ["holdout", "learn"])
@pytest.mark.parametrize(
    ("rewards", "named"),
    [([0] * 20_000, "50.0% of the traffic"), ([1] * 5000, "1 user"), ([99_999], "99,999 (odd")],
)
def test_one_odd_user_is_capped_and_named_and_stays_in_the_totals(bucket, rewards, named):
    lift = counted(*visits())
    before = lift.report()
    lift.add(["odd"] * len(rewards), [bucket] * len(rewards), rewards)
    after = lift.report()
    for key in ("low", "high"):
        assert after["buckets"]["learn"][key] == pytest.approx(before["buckets"]["learn"][key], rel=0.01)
    assert after["buckets"][bucket]["clicks"] == before["buckets"][bucket]["clicks"] + sum(rewards)
    assert before["capped"] is None
    assert named in after["capped"]["text"]


@pytest.mark.parametrize("users", [200, 800, 3000])
def test_users_who_are_all_equally_busy_are_not_capped(users):
    ids = np.arange(users).repeat(100)
    assert counted(ids, ["learn"] * len(ids), ids % 2).report()["capped"] is None


def test_ids_count_alike_in_every_form():
    users, buckets, rewards = visits(3000)
    expected = counted(users, buckets, rewards).report()
    for form in (users.tolist(), users.astype(str), list(users), users.astype(float), tuple(map(str, users))):
        assert counted(form, buckets.tolist(), rewards.tolist()).report() == expected


@pytest.mark.parametrize("nobody", [None, ""])
def test_each_visit_without_a_user_is_its_own_unit(nobody):
    _, buckets, rewards = visits()
    lift = counted([nobody] * 10_000, buckets[:10_000], rewards[:10_000])
    lift.merge(counted([nobody] * 10_000, buckets[10_000:], rewards[10_000:]))
    learn = lift.report()["buckets"]["learn"]
    assert learn["low"] > 1
    assert learn["users"] == pytest.approx(learn["impressions"], rel=0.03)


def test_no_ratio_without_a_holdout_for_shadow_traffic_or_for_negative_means():
    users, buckets, rewards = visits()
    assert counted(users, buckets, rewards, (0, 1, 0)).report()["buckets"]["learn"]["low"] is None
    assert counted(users, buckets, rewards - 1.0).report()["buckets"]["learn"]["low"] is None
    shadow = counted(users, np.where(buckets == "learn", "shadow", buckets), rewards).report()["buckets"][
        "shadow"
    ]
    assert shadow["ctr"] > 0.1
    assert shadow["relative_ctr"] is None


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ((["u"], ["learn"], [float("nan")]), r"rewards\[0\] is nan"),
        ((["u"], ["learn"], ["yes"]), "rewards must be numbers"),
        ((["u"], ["treated"], [1]), "'treated'"),
        ((["u", "v"], ["learn"], [1]), "differ in length"),
        (([{"id": 1}], ["learn"], [1]), "users must be"),
    ],
)
def test_bad_input_is_refused_and_counts_nothing(columns, cause):
    lift = RelativeCtr()
    with pytest.raises(InputError, match=cause):
        lift.add(*columns)
    assert lift.report() == RelativeCtr().report()


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.sampled_from([0, 1, -3, 0.5, 2.0**40]), min_size=1, max_size=5), st.integers(0, 400))
def test_merged_halves_equal_the_whole_and_a_ratio_is_never_bare(pattern, cut):
    users, buckets, _ = visits(400)
    rewards = np.resize(pattern, 400)
    merged = counted(users[:cut], buckets[:cut], rewards[:cut])
    merged.merge(counted(users[cut:], buckets[cut:], rewards[cut:]))
    report = merged.report()
    assert report == counted(users, buckets, rewards).report() == orjson.loads(orjson.dumps(report))
    ends = [report["buckets"]["learn"][key] for key in ("low", "relative_ctr", "high")]
    assert ends == [None] * 3 or ends == sorted(ends)


def split(learn, holdout, first=0):
    buckets = ["learn"] * learn + ["holdout"] * holdout
    return counted(range(first, first + len(buckets)), buckets, np.zeros(len(buckets)), SPLIT)


@pytest.mark.parametrize("first", range(0, 500_000, 100_000))
def test_the_sample_ratio_alarm_tells_5000_of_100000_from_4000(first):
    assert alarms(split(95_000, 5000, first).report()) == []
    assert alarms(split(96_000, 4000, first).report()) == ["sample_ratio"]


def test_heavy_users_and_shadow_traffic_do_not_set_off_the_sample_ratio_alarm():
    lift = split(9500, 500)
    lift.add([9999] * 100_000, ["holdout"] * 100_000, np.zeros(100_000))
    lift.add(range(50_000), ["shadow"] * 50_000, np.zeros(50_000))
    assert alarms(lift.report()) == []


def test_traffic_in_a_bucket_that_should_have_none_is_an_alarm():
    assert alarms(counted(["u"], ["deploy"], [0], SPLIT).report()) == ["sample_ratio"]


@pytest.mark.parametrize("users", [1, 30, 5000, 45_000, 400_000])
def test_distinct_users_are_counted_closely(users):
    assert split(users, 0).report()["buckets"]["learn"]["users"] == pytest.approx(users, rel=0.025)


def test_the_statistics_import_neither_kafka_nor_http():
    check = (
        "import sys, banditstream.sidecar.tally; print({'confluent_kafka', 'http.server'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"
