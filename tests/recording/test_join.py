"""Windows and the pool follow event time exactly, however the impressions fall into batches."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.recording.folders import at, click, run, visit, write


@pytest.fixture
def replayed(tmp_path):
    return lambda **files: run(write(tmp_path / "recording", **files))


def test_a_click_counts_up_to_the_end_of_the_window(replayed):
    delays = (599, 600, 601, 900)
    visits = [visit(delay, 0) for delay in delays] + [visit("later", 800)]
    result = replayed(impressions=visits, clicks=[click(str(delay), delay) for delay in delays])
    assert result.rewards == {"599": [1], "600": [1], "601": [0], "900": [0], "later": [0]}
    assert (result.counts["clicks_late"], result.counts["clicks_orphan"]) == (2, 0)


def test_a_client_s_decisions_replay_alike_with_and_without_the_recorded_ones(tmp_path):
    def logged(name, seconds, arm, **fields):
        chosen = {"arms": [arm], "propensities": [0.5], "bucket": "learn", "split": [0, 1, 0, 0]}
        return visit(name, seconds, chosen=chosen | {"pool": 1, "pool_size": 2, "model": 0}, **fields)

    visits = [logged("kept", 0, "b"), logged("twice", 1, "a"), logged("twice", 2, "b")]
    visits += [logged("deferred", 3, "a", deferred=True), logged("cut off", 2000, "b")]
    clicks = [click("kept", 5), click("outage", 2010, outage=[at(2005), at(2010)])]
    first = run(write(tmp_path / "first", impressions=visits, clicks=clicks))
    second = run(write(tmp_path / "second", impressions=visits, clicks=clicks, decisions=first.decisions))
    for result in (first, second):
        assert [(each["arms"], each["rewards"], each.get("excluded")) for each in result.outcomes] == [
            (["b"], [1], None),
            (["a"], [0], "conflict"),
            (["a"], [0], "not_shown"),
            (["b"], [0], "outage"),
        ]
    assert all("would_choose" in each for each in second.outcomes)


def test_an_early_click_is_held_and_an_orphan_is_counted(replayed):
    result = replayed(
        impressions=[visit("first", 0), visit("e", 5000)],
        clicks=[click("e", 4995), click("nobody", 10), click("nobody either", 9000)],
    )
    assert result.rewards == {"first": [0], "e": [1]}
    assert result.counts["clicks_orphan"] == 2


def test_repeats_count_once_but_an_id_may_return_after_its_window(replayed):
    result = replayed(
        impressions=[visit("e", 0), visit("e", 300), visit("e", 603), visit("e", 604), visit("e", 5000)],
        clicks=[click("e", 1), click("e", 2), click("e", 3), click("e", 5001, reward=2)],
    )
    assert [(o["ts"], o["rewards"]) for o in result.outcomes] == [
        (at(0), [1]),
        (at(603), [0]),
        (at(5000), [2]),
    ]
    assert (result.counts["impressions_repeated"], result.counts["clicks_repeated"]) == (2, 2)


@pytest.mark.parametrize(
    ("ts", "cause"), [(4_070_908_800_000, "2099"), ("2099-01-01", "2099"), (1_700_000_000, "seconds")]
)
def test_an_impossible_time_touches_no_other_window(replayed, ts, cause):
    result = replayed(
        arms=[{"id": "a", "expires": at(100)}, {"id": "b", "ts": ts}],
        impressions=[visit("e1", 0), visit("bad", 1) | {"ts": ts}, visit("e2", 2)],
        clicks=[click("e2", 0) | {"ts": ts}, click("e1", 500)],
    )
    assert result.rewards == {"e1": [1], "e2": [0]}
    assert result.model.arms == ["a"]
    places = {(letter["file"], letter["line"]) for letter in result.letters}
    assert places == {("arms.jsonl", 2), ("impressions.jsonl", 2), ("clicks.jsonl", 1)}
    assert all(cause in letter["cause"] for letter in result.letters)


def test_arms_come_and_go_at_their_exact_times(replayed):
    arms = [
        {"id": "a", "ts": at(10), "retired": True},
        {"id": "c", "ts": at(20)},
        {"id": "b", "ts": at(10), "expires": at(20)},
        {"id": "a", "ts": at(0)},
        {"id": "c", "ts": at(30), "retired": True},
    ]
    result = replayed(arms=arms, impressions=[visit(n, t) for n, t in enumerate((9.999, 10, 19.999, 20, 30))])
    assert [decision["arms"] for decision in result.decisions] == [["a"], ["b"], ["b"], ["c"]]
    assert [(letter["line"], letter["cause"][:17]) for letter in result.letters] == [(5, "the pool is empty")]


def test_an_impression_just_before_the_first_arm_waits_for_it(replayed):
    result = replayed(arms=[{"id": "a", "ts": at(2)}], impressions=[visit("ancient", -9000), visit("e", 0)])
    assert [(d["id"], d["arms"], d["decided"]) for d in result.decisions] == [("e", ["a"], at(0))]
    assert len(result.letters) == 1


def test_known_candidates_are_used_and_unknown_ones_counted(replayed):
    result = replayed(impressions=[visit("e", 0, candidates=["zebra", "b"])])
    assert result.decisions[0]["arms"] == ["b"]
    assert result.counts["unknown_candidates"] == 1


def test_a_click_counts_only_for_the_arm_that_was_chosen(replayed):
    result = replayed(
        impressions=[visit(n, n) for n in range(40)], clicks=[click(n, n + 1, arm="a") for n in range(40)]
    )
    assert {(*o["arms"], *o["rewards"]) for o in result.outcomes} == {("a", 1), ("b", 0)}


def test_bad_lines_become_dead_letters_that_name_their_place(replayed):
    bad = [
        b"not json",
        b"null",
        b'{"id": "short", "ts": 1700000001000, "context": [1.0]}',
        b'{"id": "large", "ts": 1700000001000, "pad": "%b"}' % (b"x" * 25_000_000),
        b'{"id": "deep", "context": %b}' % (b"[" * 100_000),
        b'{"id": "\xff", "ts": 1700000001000}',
    ]
    result = replayed(
        arms=[{"id": "a"}, b"", {"id": "b", "expires": "soon"}],
        impressions=[visit("e1", 0), b"", *bad, visit("e2", 2)],
    )
    assert list(result.rewards) == ["e1", "e2"]
    letters = {(letter["file"], letter["line"]): letter for letter in result.letters}
    assert sorted(letters) == [("arms.jsonl", 3)] + [("impressions.jsonl", line) for line in range(3, 9)]
    assert letters["impressions.jsonl", 3]["value"] == "not json"
    assert "too large" in letters["impressions.jsonl", 6]["cause"]
    assert result.counts["dead_letters"] == 7


events = st.lists(st.tuples(st.integers(0, 12), st.integers(0, 60)), max_size=60)


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck))
@given(visits=events, delays=events)
def test_any_traffic_is_joined_as_if_one_event_at_a_time(tmp_path, visits, delays):
    windows = []
    for name, ts in sorted(visits, key=lambda event: event[1]):
        if not any(name == other and ts <= opened + 12 for other, opened in windows):
            windows.append((name, ts))
    clicks = [(name, opened + delay % 13) for name, opened in windows for who, delay in delays if who == name]
    folder = write(
        tmp_path / "recording",
        impressions=[visit(*event) for event in visits],
        clicks=[click(*event) for event in clicks],
    )
    outcomes = run(folder, join={"window_s": 10, "grace_s": 2}).outcomes
    assert [(int(o["id"]), o["ts"], o["rewards"]) for o in outcomes] == [
        (name, at(opened), [any(who == name and 0 <= ts - opened <= 10 for who, ts in clicks)])
        for name, opened in windows
    ]
