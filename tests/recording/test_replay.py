import gzip
import json
import random
import shutil
from datetime import UTC, datetime

import numpy as np
import pytest

from banditstream import LinUCB
from banditstream.errors import BanditStreamError, InputError
from banditstream.recording import lines, timeline
from tests.recording.folders import at, click, read, run, traffic, visit, write


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("first") / "recording", **traffic(3000, every_s=2))
    return folder, run(folder)


def test_a_few_thousand_events_are_enough_to_learn(first):
    _, result = first
    late = [outcome["arms"] for outcome in result.outcomes[1000:] if outcome["bucket"] == "learn"]
    assert late.count(["c"]) / len(late) > 0.9
    assert sum(bucket["impressions"] for bucket in result.report["buckets"].values()) == 3000
    assert result.report["buckets"]["learn"]["relative_ctr"] > 1.5
    assert result.report["agreement"] is None


def test_no_decision_knows_an_outcome_from_its_future_and_few_are_missed(first):
    for number, decision in enumerate(first[1].decisions):
        closed = max(0, number - 301)
        assert 0.9 * closed - 16 <= decision["model"] <= closed


def test_the_same_seed_gives_the_same_bytes_and_another_does_not(first, tmp_path):
    folder, result = first
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert run(copy).bytes == result.bytes
    assert run(copy, model={"seed": 1}).decisions != result.decisions


def test_shuffled_files_that_span_many_runs_give_the_same_outcomes(first, tmp_path, monkeypatch):
    for module, name, size in (
        (lines, "_BLOCK_BYTES", 5000),
        (timeline, "_RUN_BYTES", 40_000),
        (timeline, "_PAGE_BYTES", 2000),
    ):
        monkeypatch.setattr(module, name, size)
    files = traffic(3000, every_s=2)
    for name in ("impressions", "clicks"):
        random.Random(0).shuffle(files[name])
    assert run(write(tmp_path / "shuffled", **files)).outcomes == first[1].outcomes


def _iso(event):
    return event | (
        {"ts": datetime.fromtimestamp(event["ts"] / 1000, UTC).isoformat()} if "ts" in event else {}
    )


@pytest.mark.parametrize(
    ("suffix", "respell"),
    [
        ("", lambda events: b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, events)).encode()),
        ("", lambda events: "\n".join(json.dumps(_iso(event)) for event in events).encode()),
        (
            "",
            lambda events: "\n".join(json.dumps({"x": {"ts": 10**12, "id": 1}} | e) for e in events).encode(),
        ),
        (".gz", lambda events: gzip.compress("\n".join(map(json.dumps, events)).encode())),
    ],
    ids=["BOM, CRLF and blank lines", "ISO times", "nested namesakes", "gzip"],
)
def test_other_spellings_read_the_same(first, tmp_path, suffix, respell):
    folder, result = first
    (copy := tmp_path / "copy").mkdir()
    for path in folder.iterdir():
        (copy / f"{path.name}{suffix}").write_bytes(respell(read(path)))
    assert run(copy).bytes == result.bytes


def test_missing_times_come_from_the_lines_around(tmp_path):
    context = {"context": [1, 0]}
    folder = write(
        tmp_path / "recording",
        arms=[{"id": "a", "ts": 0}, {"id": "b", "ts": at(5000)}, {"id": "a", "retired": True}],
        impressions=[{"id": 1} | context, visit(2, 7), visit("é", 9000), {"id": 4} | context],
        clicks=[{"id": "1"}, {"id": "é"}, {"id": "nobody"}],
    )
    found = [(o["id"], o["ts"], *o["arms"], *o["rewards"]) for o in run(folder).outcomes]
    assert found == [
        ("1", at(7), "a", 1),
        ("2", at(7), "a", 0),
        ("é", at(9000), "b", 1),
        ("4", at(9000), "b", 0),
    ]


def test_a_recording_without_any_time_still_learns(tmp_path):
    files = {
        name: [{key: value for key, value in event.items() if key != "ts"} for event in events]
        for name, events in traffic(2000, every_s=1).items()
    }
    last = [outcome["arms"] for outcome in run(write(tmp_path / "recording", **files)).outcomes[-500:]]
    assert last.count(["c"]) > 400


def test_its_own_decisions_are_followed_and_agreed_with(first, tmp_path):
    folder, before = first
    copy = shutil.copytree(folder, tmp_path / "copy")
    shutil.copy(before.out / "decisions.jsonl", copy)
    after = run(copy)
    assert after.outcomes == [outcome | {"would_choose": outcome["arms"]} for outcome in before.outcomes]
    assert (after.report["agreement"]["compared"], after.report["agreement"]["rate"]) == (3000, 1)

    other = run(copy, model={"seed": 5, "policy": "epsilon-greedy", "epsilon": 0.5}, buckets={"salt": "x"})
    fields = ("id", "bucket", "arms", "propensities", "rewards")
    assert [[o[f] for f in fields] for o in other.outcomes] == [
        [o[f] for f in fields] for o in before.outcomes
    ]
    agreed = sum(decision["arms"] == decision["would_choose"] for decision in other.decisions)
    assert other.report["agreement"]["agreed"] == agreed < 2500


def test_hand_written_decisions_say_which_arm_earned_a_click(tmp_path):
    folder = write(
        tmp_path / "recording",
        impressions=[visit(n, n) for n in range(30)] + [visit(0, 5000), visit("two", 40, slots=2)],
        clicks=[click(n, n + 1) for n in range(30)] + [click("two", 41, arm="a")],
        decisions=[{"id": str(n), "arms": ["b"]} for n in range(10)]
        + [{"id": n, "ts": at(n + 0.02), "arms": ["b"], "propensities": [0.25]} for n in range(10, 20)]
        + [{"id": 20, "arms": ["b"], "stale": True}, {"id": 0, "arms": ["a"]}, {"id": "x", "arms": ["a"]}]
        + [{"id": "two", "arms": ["b", "a"]}, {"id": 21, "arms": ["a", "a"]}, b"{"],
    )
    result = run(folder)
    found = [(o["arms"], o["propensities"], o["rewards"], o.get("excluded")) for o in result.outcomes]
    assert found[:20] == [(["b"], None, [1], None)] * 10 + [(["b"], [0.25], [1], None)] * 10
    assert found[20] == (["b"], None, [1], "stale")
    assert [outcome[2:] for outcome in found[21:30]] == [([0], "unrecorded")] * 9
    assert found[30:] == [(["b", "a"], None, [0, 1], None), (["a"], None, [0], None)]
    assert sorted((letter["file"], letter["line"]) for letter in result.letters) == [
        ("decisions.jsonl", 25),
        ("decisions.jsonl", 26),
    ]
    agreement = result.report["agreement"]
    assert (agreement["impressions_without_decision"], agreement["decisions_without_impression"]) == (9, 1)
    assert sum(bucket["impressions"] for bucket in result.report["buckets"].values()) == 22


def test_an_impression_that_says_what_was_shown_needs_no_decision(tmp_path):
    visits = [visit(n, n, shown={"arms": ["b"]}) for n in range(20)]
    folder = write(
        tmp_path / "recording", impressions=visits, clicks=[click(5, 6)], decisions=[{"id": 0, "arms": ["b"]}]
    )
    result = run(folder)
    assert (result.rewards["5"], result.report["buckets"]["shadow"]["impressions"]) == ([1], 20)
    agreed = sum(decision["would_choose"] == ["b"] for decision in result.decisions)
    assert result.report["agreement"]["buckets"]["shadow"] == {
        "compared": 20,
        "agreed": agreed,
        "rate": agreed / 20,
    }


def test_retired_arms_are_folded_away_and_still_shape_the_model(tmp_path):
    rng = np.random.default_rng(0)
    features = rng.random((120, 2))
    arms = [
        {"id": n, "ts": at(10 * n - 20), "expires": at(10 * n + 10), "features": list(features[n])}
        for n in range(120)
    ]
    visits = [visit(n, n, context=[1, rng.random()]) for n in range(1150)]
    clicks = [click(n, n + 1) for n in range(1150) if rng.random() < 0.3]
    fixed = {"arm_dim": 2, "alpha": 1, "ridge": 1, "shared_ridge": 1}
    folder = write(tmp_path / "recording", arms=arms, impressions=visits, clicks=clicks)
    result = run(folder, model=fixed, join={"window_s": 5})

    direct = LinUCB(context_dim=2, **fixed)
    for n in range(120):
        direct.add_arm(str(n), features[n])
    for outcome in result.outcomes:
        direct.learn(outcome["context"], *outcome["arms"], *outcome["rewards"])
    live = [direct.arms.index(arm) for arm in result.model.arms]
    for ours, theirs in zip(result.model.score([[1, 0.3]]), direct.score([[1, 0.3]]), strict=True):
        np.testing.assert_allclose(ours, theirs[:, live], atol=1e-9)
    assert len(result.model.totals().arms) == len(live) == 6


def test_an_empty_recording_gives_empty_results(tmp_path):
    result = run(write(tmp_path / "recording", arms=[], impressions=[]))
    assert result.outcomes == result.decisions == result.letters == []
    assert result.report["buckets"]["learn"]["ctr"] is None


def test_newer_formats_are_refused_and_earlier_results_survive(tmp_path):
    folder = write(tmp_path / "recording", impressions=[visit("e", 0)])
    before = run(folder)
    write(folder, decisions=[{"id": "e", "arms": ["a"], "v": 2}])
    with pytest.raises(BanditStreamError, match="version 2 decision"):
        run(folder)
    assert {path.name: path.read_bytes() for path in before.out.iterdir()} == before.bytes
    (folder / "manifest.json").write_text('{"version": 2, "lines": 5}')
    with pytest.raises(InputError, match="version 2 recording"):
        run(folder)


def test_a_nested_context_does_not_mislead_the_report(tmp_path):
    decoy = {"cart": [{"id": "x", "ts": 1, "rewards": [9], "excluded": "stale", "seq": {"v": [2]}}]}
    folder = write(tmp_path / "in", impressions=[visit("e", 0, context=decoy)], clicks=[click("e", 1)])
    result = run(folder, features={"context": {"member": "boolean"}})
    assert (result.rewards, result.outcomes[0]["context"]) == ({"e": [1]}, decoy)
    assert sum(bucket["impressions"] for bucket in result.report["buckets"].values()) == 1
