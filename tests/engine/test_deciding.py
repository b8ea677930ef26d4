from collections import Counter

import msgspec
import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.engine.deciding.decider import assign_buckets
from banditstream.formats.decisions import Decision
from banditstream.formats.records import unkeyed
from banditstream.formats.text import json_column
from tests.engine.rig import T0, Rig, impression


def test_only_impressions_without_any_known_arm_ask_for_the_arms_topic_to_be_read():
    rig = Rig(arms=["a"])
    events = [impression(1, candidates=["a", "new"]), impression(2, candidates=["new"]), impression(3)]
    visits = rig.alone.visits(unkeyed("impressions", list(map(orjson.dumps, events))), T0)
    assert list(visits[0].stranded) == [1]
    rig.arms({"id": "new"})
    (decided,) = rig.engine.decide(visits, T0)
    assert [orjson.loads(value).get("candidates") for value in decided.values] == [
        ["a", "new"],
        ["new"],
        None,
    ]


def test_a_truly_empty_pool_gives_a_dead_letter():
    rig = Rig(arms=[])
    assert rig.decide(impression("e")) == []
    assert "pool is empty" in rig.out["dead_letters"][0]["cause"]


def test_unknown_candidates_are_skipped_and_counted():
    rig = Rig(arms=[7, "b", "c"])
    first, second = rig.decide(
        impression("none", candidates=["x"]),
        impression("e", candidates=["x", 7, "7"], slots=2),
        impression("f", candidates=["b"]),
    )
    assert (first["arms"], first["candidates"], first["propensities"]) == (["7"], ["7"], [1])
    assert second["arms"] == ["b"]
    assert rig.counts["unknown_candidates"] == 2
    assert "none of the candidates" in rig.out["dead_letters"][0]["cause"]


def test_retired_and_expired_arms_are_not_shown():
    rig = Rig(arms="abcd")
    rig.arms({"id": "a", "retired": True}, {"id": "c", "expires": T0 + 1000})
    rig.arms(None, key=b"b")
    assert set(rig.decide(impression("e", slots=4))[0]["arms"]) == {"c", "d"}
    rig.now += 1000
    assert rig.decide(impression("f", rig.now, slots=4))[0]["arms"] == ["d"]


def test_propensities_match_how_often_the_whole_system_shows_each_arm():
    rig = Rig(buckets={"holdout": 0.3, "deploy": 0.2}, model={"context_dim": 2, "alpha": 0.0})
    rig.decide(*map(impression, range(300)))
    rig.tick(*({"id": n, "ts": T0, "arm": "b"} for n in range(300)))
    rig.tick(after_s=700)
    decisions = rig.decide(*(impression(n, rig.now) for n in range(1000, 21_000)))
    shown = Counter((decision["arms"][0], round(decision["propensities"][0], 9)) for decision in decisions)
    assert set(shown) == {("a", 0.1), ("b", 0.8), ("c", 0.1)}
    for (_, propensity), count in shown.items():
        assert count / len(decisions) == pytest.approx(propensity, abs=0.01)


def test_only_the_deploy_bucket_does_not_train():
    rig = Rig(buckets={"holdout": 0.3, "deploy": 0.3})
    buckets = Counter(decision["bucket"] for decision in rig.decide(*map(impression, range(500))))
    rig.rewards()
    assert min(buckets.values()) > 100
    assert rig.learned == buckets["holdout"] + buckets["learn"]


def test_a_user_keeps_a_bucket_and_an_impression_without_one_goes_by_its_id():
    rig = Rig(buckets={"holdout": 0.5})
    named = rig.decide(*(impression(n, user=7 if n % 2 else "7") for n in range(50)))
    anonymous = rig.decide(*(impression(n, user=None if n % 2 else "") for n in range(50, 100)))
    assert len({decision["bucket"] for decision in named}) == 1
    assert len({decision["bucket"] for decision in anonymous[::2]}) == 2
    assert len({decision["bucket"] for decision in anonymous[1::2]}) == 2


def test_buckets_follow_their_shares_and_the_salt():
    users = json_column([f"user-{n}" for n in range(100_000)])
    buckets = assign_buckets(users, "one", (0.05, 0.75, 0.2, 0))
    assert np.bincount(buckets) / 100_000 == pytest.approx([0.05, 0.75, 0.2], abs=0.004)
    assert np.array_equal(assign_buckets(users, "one", (0.05, 0.95, 0, 0)) == 0, buckets == 0)
    resalted = assign_buckets(users, "two", (0.05, 0.75, 0.2, 0))
    assert np.mean(resalted[buckets == 0] == 0) == pytest.approx(0.05, abs=0.015)


def test_shadow_traffic_teaches_what_was_really_shown():
    rig = Rig()
    shadow, bare, live = rig.decide(
        impression("e", T0 - 60_000, shown={"arms": ["c"], "propensities": [0.25]}, candidates=["a"]),
        impression("f", shown={"arms": ["c", "gone"]}),
        impression("g", candidates=["b"]),
    )
    assert (shadow["bucket"], shadow["arms"], shadow["would_choose"]) == ("shadow", ["c"], ["a"])
    assert (shadow["propensities"], bare["propensities"], live["propensities"]) == ([0.25], None, [1])
    rig.tick({"id": "e", "ts": T0})
    assert rig.rewards() == {"e": [1], "f": [0, 0], "g": [0]}
    totals = rig.model().totals()
    assert totals.rows[:3, :2].tolist() == [[0, 0], [1, 0], [2, 1]]


def test_a_new_arm_does_not_take_all_traffic_while_its_windows_are_open():
    rig = Rig(buckets={"holdout": 0})
    rig.decide(*map(impression, range(3000)))
    rig.tick(*({"id": n, "ts": T0} for n in range(0, 3000, 5)))
    rig.tick(after_s=700)
    rig.arms({"id": "new"})
    shown = Counter(d["arms"][0] for d in rig.decide(*(impression(-n, rig.now) for n in range(1, 5000))))
    assert 0 < shown["new"] < 2500


names = st.text(min_size=1, max_size=12)
events = st.fixed_dictionaries(
    {"id": names, "context": st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=2)},
    optional={
        "user": names | st.integers(-(2**63), 2**63),
        "slots": st.integers(1, 4),
        "candidates": st.just(["a,", 'b"\n']),
        "shown": st.builds(lambda arm: {"arms": [arm]}, names),
        "ts": st.just(T0 - 20_000),
    },
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(events, min_size=1, max_size=8, unique_by=lambda event: event["id"]), st.booleans())
def test_decisions_keep_any_text_and_read_back_exactly(impressions, named):
    schema = {"features": {"context": {"size": "number"}}, "model": {}} if named else {}
    if named:
        impressions = [
            each | {"context": {"size": each["context"][0], "x": each["id"]}} for each in impressions
        ]
    rig = Rig(arms=["a,", 'b"\n', "é]"], **schema)
    decisions = rig.decide(*impressions, timestamp=T0)
    assert [(d["id"], d["context"]) for d in decisions] == [(e["id"], e["context"]) for e in impressions]
    table = rig.alone.decider.codec.table(msgspec.convert(decisions, list[Decision]))
    assert list(map(orjson.loads, rig.alone.decider.codec.decisions(table))) == decisions
    outcomes = rig.tick(after_s=700)
    assert [
        {key: outcome[key] for key in d} for outcome, d in zip(outcomes, decisions, strict=True)
    ] == decisions
