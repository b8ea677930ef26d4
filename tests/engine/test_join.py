import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.engine.joining import joiner
from tests.engine.rig import T0, Rig, impression


def test_a_click_counts_up_to_the_end_of_the_window_and_is_late_after_it():
    rig = Rig()
    rig.decide(*map(impression, ["599", "600", "601", "none"]))
    rig.tick(*({"id": s, "ts": T0 + s * 1000} for s in (599, 600, 601)), after_s=601)
    assert rig.rewards() == {"599": [1], "600": [1], "601": [0], "none": [0]}
    assert (rig.counts["clicks_joined"], rig.counts["clicks_late"]) == (2, 1)


def test_a_click_after_its_window_has_closed_is_late_and_not_an_orphan():
    rig = Rig()
    rig.decide(impression("e"))
    assert rig.rewards() == {"e": [0]}
    rig.tick({"id": "e", "ts": rig.now})
    rig.tick(after_s=700)
    assert (rig.counts["clicks_late"], rig.counts["clicks_orphan"], rig.joiner.held_clicks) == (1, 0, 0)


def test_a_click_before_its_impression_is_held_and_then_joined():
    rig = Rig()
    rig.tick({"id": "e", "ts": T0 + 5000}, after_s=5)
    assert rig.joiner.held_clicks == 1
    rig.decide(impression("e"))
    assert rig.rewards() == {"e": [1]}


def test_a_held_click_waits_as_long_as_impressions_lag():
    rig = Rig(join={"max_decision_delay_s": float("inf")})
    rig.tick({"id": "e", "ts": T0}, caught_up=["clicks"])
    rig.tick(after_s=5000, caught_up=["clicks"])
    rig.decide(impression("e"))
    assert rig.rewards() == {"e": [1]}


def test_a_click_without_an_impression_is_dropped_after_the_window_and_counted():
    rig = Rig()
    rig.tick({"id": "ghost", "ts": T0})
    rig.tick(after_s=599)
    assert (rig.joiner.held_clicks, rig.counts["clicks_orphan"]) == (1, 0)
    rig.tick(after_s=5)
    assert (rig.joiner.held_clicks, rig.counts["clicks_orphan"]) == (0, 1)


def test_a_flood_of_orphans_makes_room_without_waiting_a_whole_window(monkeypatch):
    monkeypatch.setattr(joiner, "MAX_HELD_CLICKS", 10)
    rig = Rig()
    rig.tick(*({"id": n, "ts": T0} for n in range(10)))
    assert rig.joiner.crowded
    rig.tick(after_s=3)
    assert not rig.joiner.crowded


def test_repeats_count_once():
    rig = Rig()
    assert len(rig.decide(impression(7), impression("7"))) == 1
    rig.tick(*[{"id": 7, "ts": T0}] * 2)
    rig.tick({"id": "7", "ts": T0})
    assert rig.decide(impression(7)) == []
    assert rig.rewards() == {"7": [1]}
    assert (rig.counts["impressions_repeated"], rig.counts["clicks_repeated"]) == (2, 2)


def test_an_id_may_return_after_its_window():
    rig = Rig()
    rig.decide(impression("e"))
    rig.tick({"id": "e", "ts": T0})
    rig.tick(after_s=700)
    rig.decide(impression("e", rig.now))
    rig.tick(after_s=700)
    assert [outcome["rewards"] for outcome in rig.out["outcomes"]] == [[1], [0]]


@pytest.mark.parametrize("rewards", [(1, 5), (5, 1)])
def test_of_differing_repeats_the_largest_reward_stands(rewards):
    rig = Rig()
    rig.decide(impression("e"))
    rig.tick(*({"id": "e", "ts": T0, "reward": reward} for reward in rewards))
    assert rig.rewards() == {"e": [5]}


def test_a_click_on_an_arm_not_shown_earns_nothing_and_blocks_nothing():
    rig = Rig()
    rig.decide(impression("e", candidates=["a"]), impression("f", candidates=["a"]))
    rig.tick(*({"id": id, "ts": T0, "arm": arm} for id, arm in ["eb", "ea", "fz"]))
    assert rig.rewards() == {"e": [1], "f": [0]}
    assert rig.counts["clicks_wrong_arm"] == 2


def test_windows_close_when_traffic_stops():
    rig = Rig()
    rig.decide(impression("e"))
    assert rig.tick(after_s=601) == []
    assert len(rig.tick(after_s=2)) == 1


def test_windows_stay_open_while_clicks_lag():
    rig = Rig()
    rig.decide(impression("e"))
    rig.tick(after_s=5000, caught_up=["impressions"])
    rig.decide(impression("later", rig.now))
    assert rig.tick(caught_up=["impressions"]) == []
    rig.tick({"id": "e", "ts": T0 + 1000}, caught_up=["impressions"])
    assert rig.rewards() == {"e": [1], "later": [0]}


def test_a_backlog_closes_by_event_time_once_both_topics_have_passed_whatever_the_skew():
    rig = Rig()
    rig.now += 10**9
    rig.decide(impression("old"), impression("new", T0 + 700_000))
    assert rig.tick(event_ms=T0 + 722_000) == rig.tick(caught_up=["clicks"], event_ms=T0 + 723_000) == []
    assert [outcome["id"] for outcome in rig.tick(event_ms=T0 + 723_000)] == ["old"]


def test_an_impression_dated_ahead_holds_no_other_window_open_and_keeps_its_click():
    rig = Rig()
    rig.now += 10**9
    rig.decide(impression("before"), impression("ahead", T0 + 3_600_000), impression("after"))
    assert [outcome["id"] for outcome in rig.tick(event_ms=T0 + 800_000)] == ["before", "after"]
    rig.tick({"id": "ahead", "ts": T0 + 3_600_000})
    assert rig.rewards() == {"before": [0], "ahead": [1], "after": [0]}


@pytest.mark.parametrize("skew_s", [-60, -11, 11, 60])
def test_stale_means_that_the_impression_waited_however_the_sites_clocks_are_off(skew_s):
    rig = Rig()
    ts = T0 + 1000 * skew_s
    assert not rig.decide(impression("fresh", ts), fresh=True)[0].get("stale")
    rig.now += 9000
    assert not rig.decide(impression("waited a little", ts))[0].get("stale")
    rig.now += 2000
    assert rig.decide(impression("waited", ts))[0]["stale"]
    assert rig.decide(impression("came late", rig.now - 71_000), fresh=True)[0]["stale"]


def test_only_the_windows_that_do_not_fit_are_left_out_whatever_their_rewards():
    sizer = Rig()
    sizer.decide(*map(impression, range(1000, 2000)))
    rig = Rig(join={"max_memory_mb": sizer.joiner.nbytes / 1e6})
    assert len(rig.decide(*map(impression, range(1000, 2100)))) == 1100
    shed = rig.tick(*({"id": n, "ts": T0} for n in range(1000, 2100, 2)))
    assert {outcome["excluded"] for outcome in shed} == {"overflow"}
    assert len(shed) == rig.counts["outcomes_overflow"] == pytest.approx(100, abs=2)
    assert sum(outcome["rewards"][0] for outcome in shed) == pytest.approx(len(shed) / 2, abs=1)
    assert len(rig.rewards()) == 1100 and rig.learned == 1100 - len(shed)


def test_a_shown_arm_outside_the_pool_keeps_its_name_while_other_arms_come_and_go():
    rig = Rig(arms=range(70))
    rig.decide(impression("e", shown={"arms": ["outside"]}), *map(impression, range(500)))
    for number in range(100, 400):
        rig.arms({"id": number}, {"id": number - 1, "retired": True})
        rig.decide(impression(f"old{number}", T0 - 10**7, candidates=[number]))
        rig.tick(event_ms=T0 - 10**6)
    assert len(rig.engine.deciders.names.ids) < 250
    rig.tick({"id": "e", "ts": T0, "arm": "outside"})
    assert rig.rewards()["e"] == [1]
    decided = {decision["id"]: decision["arms"] for decision in rig.out["decisions"]}
    assert {outcome["id"]: outcome["arms"] for outcome in rig.out["outcomes"]} == decided


def test_a_full_engine_closes_a_backlog_that_has_no_clicks():
    rig = Rig(join={"max_memory_mb": 0.05})
    rig.now += 10**7
    rig.decide(*map(impression, range(1000)))
    assert rig.joiner.full
    assert rig.tick(caught_up=[]) == []
    assert len(rig.tick(caught_up=["clicks"])) == 1000
    assert not rig.joiner.full


def test_stale_and_undisplayed_decisions_get_outcomes_but_teach_nothing():
    rig = Rig()
    rig.decide(impression("stale", T0 - 11_000), impression("hidden"), impression("seen"))
    rig.tick({"id": "hidden", "ts": T0, "shown": False})
    rig.rewards()
    assert [outcome.get("excluded") for outcome in rig.out["outcomes"]] == ["stale", "not_shown", None]
    assert rig.learned == 1
    assert rig.model().totals().rows[:, :3].sum(axis=0).tolist() == [1, 0, 0]


def test_a_slate_credits_clicks_by_arm():
    rig = Rig(arms="abcde")
    (decision,) = rig.decide(impression("e", slots=3))
    assert len(set(decision["arms"])) == len(decision["propensities"]) == 3
    rig.tick({"id": "e", "ts": T0, "arm": decision["arms"][2]}, {"id": "e", "ts": T0})
    assert rig.rewards() == {"e": [0, 0, 1]}
    assert "must name its arm" in rig.out["dead_letters"][0]["cause"]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from("iict"), st.integers(0, 40), st.integers(0, 900)), max_size=80))
def test_rewards_do_not_depend_on_the_order_or_the_batches_of_arrival(steps):
    rig = Rig()
    decided, clicked = set(), set()
    for kind, id, delay_s in steps:
        if kind == "i":
            rig.decide(impression(id))
            decided.add(str(id))
        elif kind == "c":
            rig.tick({"id": id, "ts": T0 + delay_s * 1000})
            clicked |= {str(id)} if delay_s <= 600 else set()
        else:
            rig.tick()
    assert rig.rewards() == {id: [float(id in clicked)] for id in decided}
    assert len(rig.out["decisions"]) == len(rig.out["outcomes"]) == len(decided)
