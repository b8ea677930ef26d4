"""Late events through `replay` and `record`, and their corrections in the logs that other commands read."""

import json

import numpy as np
import pytest

from banditstream.offline.logs import open_log
from banditstream.recording.record import record
from tests.recording.folders import at, click, read, run, visit, write
from tests.recording.test_record import topics

DAY_S = 86_400
REWARDS = {"events": {"click": 1, "purchase": "revenue", "refund": "-revenue"}, "attribution_s": 2 * DAY_S}
STARTS = [0, *[1000, DAY_S + 100, DAY_S + 300] * 16]  # a replay decides at least 16 together


def order(event, seconds, revenue):
    return {"user": "u", "arm": "a", "ts": at(seconds), "event": event, "event_id": 1, "revenue": revenue}


EVENTS = {
    "arms": [{"id": "a"}],
    "impressions": [visit(f"e{number}", seconds, user="u") for number, seconds in enumerate(STARTS)],
    "clicks": [click("e0", 5), order("purchase", DAY_S, 40), order("refund", DAY_S + 200, 15)],
}


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("rewards") / "recording", **EVENTS)
    return run(folder, rewards=REWARDS, model={"ridge": 1.0})


def test_a_replay_meets_each_event_at_its_own_time(replayed):
    first = [each for each in replayed.outcomes if each.get("corrects", each)["id"] == "e0"]
    assert [each.get("rewards") or each["rewards_after"] for each in first] == [[1], [41], [26]]
    assert sum(bucket["clicks"] for bucket in replayed.report["buckets"].values()) == 26
    means, _ = replayed.model.score(np.array([[1.0, 0.5]]))
    assert means[0, 0] == pytest.approx(26 * 1.25 / (1 + 49 * 1.25))


def test_a_log_has_the_final_rewards_however_its_corrections_are_filed(replayed, tmp_path):
    lines = (replayed.out / "outcomes.jsonl").read_bytes().splitlines()
    corrections = [line for line in lines if "corrects" in json.loads(line)]
    outcomes = [line for line in lines if line not in corrections]
    write(tmp_path, arms=EVENTS["arms"], first=corrections[::-1] * 2, second=outcomes, later=lines[1:])
    for names, rewards in ((["first", "second"], [26] + [0] * 48), (["later"], [0] * 48)):
        log = open_log([tmp_path / f"{name}.jsonl" for name in names])
        assert [reward for batch in log for reward in batch.rewards] == rewards


def test_a_recorded_range_keeps_the_later_events_and_corrections_of_its_impressions(replayed, tmp_path):
    source = topics(**EVENTS, outcomes=replayed.outcomes)
    record(source, tmp_path / "early", at(9 * DAY_S), until_ms=at(10), reach_ms=2000 * DAY_S)
    assert read(tmp_path / "early" / "clicks.jsonl") == EVENTS["clicks"]
    assert len(read(tmp_path / "early" / "outcomes.jsonl")) == 3
    record(source, tmp_path / "other", at(9 * DAY_S), since_ms=at(-5), until_ms=at(0))
    assert not read(tmp_path / "other" / "outcomes.jsonl")
