import gzip
import json

import pytest

from banditstream.errors import ClusterError, InputError
from banditstream.features.encoders import Vectors
from banditstream.formats.records import unkeyed
from banditstream.recording.record import record
from tests.recording.folders import at, click, read, run, visit


def topics(**messages):
    """A message is a dict, or a (key, value, seconds) triple."""

    def reader(role):
        triples = [
            (b"k", json.dumps(m).encode(), 0) if isinstance(m, dict) else m for m in messages.get(role, [])
        ]
        records = unkeyed(role, [value for _, value, _ in triples])
        return [records._replace(key=lambda row: triples[row][0], timestamp=lambda row: at(triples[row][2]))]

    return reader


def test_every_value_becomes_one_line_of_json(tmp_path):
    folder, pretty = tmp_path / "recording", json.dumps(visit("pretty\n", 3), indent=2).replace("\n", "\r\n")
    messages = topics(
        arms=[(b"a", b'{"id":"a"}', 1), (b"b", b'{"id":"b","ts":5}', 1), (b"b", None, 2)],
        impressions=[
            (b"", pretty.encode(), 0),
            (b"", '{"id":"é","ts":null,"context":[1,2]}'.encode(), 4),
            (b"", b"not\njson", 0),
            (b"", b'{"id":"e","ts":1700000000000,"x":"\xff"}', 0),
            (b"", None, 0),
            visit("seconds", 0) | {"ts": 1_700_000_000},
        ],
    )
    assert record(messages, folder, at(100)).lines["impressions"] == 6
    assert read(folder / "arms.jsonl") == [
        {"id": "a", "ts": at(1)},
        {"id": "b", "ts": at(1)},
        {"id": "b", "ts": at(2), "retired": True},
    ]
    saved = read(folder / "impressions.jsonl")
    assert saved[:2] == [visit("pretty\n", 3), {"id": "é", "ts": at(4), "context": [1, 2]}]
    assert (saved[2]["value"], "value_base64" in saved[3], saved[4]["value"]) == ("not\njson", True, None)

    result = run(folder)
    assert [(o["id"], o["arms"]) for o in result.outcomes] == [("pretty\n", ["a"]), ("é", ["a"])]
    causes = [letter["cause"] for letter in result.letters]
    assert all(
        map(str.__contains__, causes, ("not a JSON object", "not a JSON", "null", "seconds"), strict=True)
    )
    assert len(causes) == 4


def test_a_range_keeps_its_pool_and_what_belongs_to_its_impressions(tmp_path):
    arms = [
        {"id": "kept", "ts": at(0), "features": [1]},
        {"id": "kept", "ts": at(1), "features": [2]},
        {"id": "expired", "ts": at(0), "expires": at(10), "features": [1]},
        {"id": "retired", "ts": at(0), "features": [1]},
        (b"retired", None, 5),
        {"id": "new", "ts": at(15)},
        {"id": "too new", "ts": at(20)},
        {"id": "kept", "ts": at(2), "features": [2, "refused"]},
        {"id": "kept", "ts": at(3), "features": [2, 3]},
    ]
    visits = [visit(n, n) for n in (9, 10, 19, 20)]
    clicks = [click(9, 11), click("10", 9), click(19, 500), click(20, 19)]
    messages = topics(arms=arms, impressions=visits, clicks=clicks, decisions=visits, outcomes=visits)
    record(
        messages,
        tmp_path,
        at(1000),
        since_ms=at(10),
        until_ms=at(20),
        compress=True,
        arm_encoder=lambda _: Vectors(1),
    )
    saved = {
        p.name: list(map(json.loads, gzip.decompress(p.read_bytes()).splitlines()))
        for p in tmp_path.glob("*.gz")
    }
    assert saved == {
        "arms.jsonl.gz": [arms[1], arms[5]],
        "clicks.jsonl.gz": clicks[1:3],
        **{f"{name}.jsonl.gz": visits[1:3] for name in ("impressions", "decisions", "outcomes")},
    }


def test_a_placement_keeps_its_own_and_a_range_keeps_each_placements_pool(tmp_path):
    homes = ("", "home", "cart")
    arms = [{"id": arm, "ts": at(0), "placement": home} for arm in "ab" for home in homes]
    visits = [visit(n, 10) | {"placement": home} for n, home in enumerate(homes)]
    outcomes, clicks = [*visits, *({"corrects": each} for each in visits)], [click(n, 11) for n in range(3)]
    messages = topics(arms=[*arms, (b"b", None, 1)], impressions=visits, clicks=clicks, outcomes=outcomes)
    record(messages, tmp_path, at(100), since_ms=at(5), placement="home")
    saved = {role: read(tmp_path / f"{role}.jsonl") for role in ("arms", "impressions", "clicks", "outcomes")}
    assert list(saved.values()) == [arms[:2], visits[1:2], clicks[1:2], outcomes[1::3]]


def test_a_failure_leaves_no_recording_and_a_recording_is_never_overwritten(tmp_path):
    def failing(role):
        if role == "clicks":
            raise ClusterError("gone")
        return topics(arms=[{"id": "a"}])(role)

    with pytest.raises(ClusterError):
        record(failing, tmp_path, at(0))
    assert not list(tmp_path.iterdir())
    record(topics(arms=[{"id": "a"}]), tmp_path, at(0))
    with pytest.raises(InputError, match="already holds a recording"):
        record(topics(), tmp_path, at(0), compress=True)
    assert read(tmp_path / "arms.jsonl") == [{"id": "a", "ts": at(0)}]
