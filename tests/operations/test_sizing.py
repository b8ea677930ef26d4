import numpy as np
import orjson
import pytest

from banditstream.cli.bench import _lines, _simulated
from banditstream.errors import InputError
from banditstream.kafka import clients
from banditstream.operations.traffic import Recorded
from banditstream.settings import parse_settings

T0 = 1_700_000_000_000
BANNER = {"banner": {"model": {"context_dim": 2}}}


@pytest.fixture
def recording(tmp_path):
    """Slates of scored candidates in a carousel, and a banner that has vectors and arms of its own."""
    listed = [{"id": f"p{at}", "features": {"score": at / 40}} for at in range(40)]
    carousel = {"placement": "carousel", "slots": 3, "context": {"device": "phone"}, "candidates": listed}
    banner = {"placement": "banner", "context": [1, 0.5], "chosen": None}
    files = {
        "arms": [
            {"id": "p1", "ts": T0, "features": {"brand": "x"}},
            {"id": "sale", "ts": T0, "placement": "banner", "expires": T0 + 5000},
            {"id": "over", "ts": T0, "placement": "banner", "expires": T0 + 5},
            {"no": "id"},
        ],
        "impressions": [
            *({"id": at, "ts": T0 + at, "user": "u"} | (carousel if at % 2 else banner) for at in range(10)),
            {"id": "bad", "ts": T0, "placement": "banner", "context": [1]},
        ],
        "clicks": [{"id": 0, "ts": T0, "arm": "over"}, {"id": 1, "arm": "p3", "reward": 2}, {"id": "stray"}],
    }
    for name, records in files.items():
        (tmp_path / f"{name}.jsonl").write_bytes(b"\n".join(map(orjson.dumps, records)))
    return tmp_path


def test_a_recording_is_sent_over_and_over_as_new_events(recording):
    traffic = Recorded(recording, parse_settings({"placements": BANNER}))
    assert (len(traffic), len(traffic.refusals), traffic.arm_count) == (10, 1, 2)
    impressions, clicks = (
        [orjson.loads(value) for _, value in records]
        for records in traffic.visits(np.arange(10, 22), T0 + 99)
    )
    assert [each["id"] for each in impressions] == [f"e{at}" for at in range(10, 22)]
    assert impressions[0] == {
        "id": "e10",
        "ts": T0 + 99,
        "user": "u",
        "placement": "banner",
        "context": [1, 0.5],
    }
    assert len(impressions[11]["candidates"]) == 40
    assert clicks[2:] == [
        {"id": "e20", "ts": T0 + 99},
        {"id": "e21", "ts": T0 + 99, "arm": "p3", "reward": 2},
    ]
    assert Recorded(recording, parse_settings({"placements": BANNER}).of("banner")).placements == {"banner"}
    with pytest.raises(InputError, match="no impression that these settings can decide, as context"):
        Recorded(recording, parse_settings({"model": {"context_dim": 9}}))


@pytest.mark.parametrize(("placement", "arms", "listed"), [("", 5000, 30), ("banner", 20, 0)])
def test_simulated_traffic_suits_the_placements_model(placement, arms, listed):
    traffic, _ = _simulated(parse_settings({"placements": BANNER}).of(placement), None, None, None)
    impression = orjson.loads(traffic.visits(np.arange(1), T0)[0][0][1])
    assert (len(traffic.arms(T0)), len(impression.get("candidates", ()))) == (arms, listed)
    assert impression.get("placement", "") == placement


def bench(deployment, *arguments):
    def names():
        everything = clients.admin(deployment.settings.kafka).list_topics(timeout=30).topics
        return {name for name in everything if name.startswith(deployment.settings.kafka.topic_prefix)}

    deployment.produce("impressions", [{"id": "mine"}])
    before = names()
    command = deployment.start(
        *("bench", "--rate", 100, "--partitions", 2, "--json", *arguments),
        env={"BANDITSTREAM_KAFKA__TOPIC_PREFIX": deployment.settings.kafka.topic_prefix},
    )
    found = orjson.loads(command.finish(300))
    assert found["events_per_s"] > 0 and 0 < found["latency_p50_ms"] <= found["latency_p99_ms"]
    assert names() == before
    assert deployment.read("impressions") == [{"id": "mine"}]
    assert deployment.read("decisions") == []
    return found


@pytest.mark.long
def test_bench_measures_in_its_own_topics_and_removes_only_those(deployment):
    found = bench(deployment, "--events", 5000, "--arms", 7)
    assert (found["events"], found["arms"], found["context_dim"]) == (5000, 7, 6)
    assert 100 < found["bytes_per_open_window"] < 1000
    assert "6 context features" in _lines(found)[0]


@pytest.mark.long
def test_bench_measures_a_recordings_placements_through_a_worker_and_serve(deployment, recording):
    deployment.configure(model={"context_dim": None, "arm_dim": None}, placements=BANNER)
    found = bench(deployment, recording, "--events", 1000, "--serve")
    assert (found["model"], found["placements"]) == ("wide", ["banner", "carousel"])
    assert found["bytes_per_open_window"] > found["impression_bytes"] > 700
    serve = found["serve"]
    assert serve["requests_per_cpu_s"] > 0 and 0 < serve["latency_p50_ms"] <= serve["latency_p99_ms"]
    assert "request to answer" in _lines(found)[-1]
