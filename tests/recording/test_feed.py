import json
import math

import pytest

from banditstream.recording import feed
from banditstream.recording.folder import open_recording
from tests.recording.folders import at, click, settings_of, visit, write

NOW_S = 1_900_000_000


class Outside:
    """The clock, the stop event and the cluster."""

    def __init__(self):
        self.seconds, self.sent = 0.0, []

    def monotonic(self):
        return self.seconds

    def time_ns(self):
        return NOW_S * 10**9 + round(self.seconds * 1e9)

    def wait(self, seconds):
        self.seconds += seconds

    def is_set(self):
        return False

    def send(self, role, records, wait=False):
        self.sent += [(role, key.decode(), value, self.seconds) for key, value in records]
        return len(records)


@pytest.fixture
def fed(tmp_path, monkeypatch):
    def send(speed, keep_times=False, **files):
        outside, join = Outside(), settings_of().join
        monkeypatch.setattr(feed, "time", outside)
        with open_recording(write(tmp_path / "recording", **files), join) as recording:
            feed.Feed(recording, join, outside, speed, keep_times).run(outside)
        return outside.sent

    return send


TRAFFIC = {
    "arms": [{"id": 7, "ts": at(-500), "expires": at(1000)}, {"id": "b", "ts": at(50)}],
    "impressions": [visit("e2", 100), visit(1, 0), visit("e3", 1000)],
    "clicks": [click(1, 20), click("e2", 800)],
}


@pytest.mark.parametrize("speed", [1, 100, math.inf])
def test_events_go_out_in_order_keyed_and_dated_now(fed, speed):
    sent = fed(speed, **TRAFFIC)
    assert [(role[0], key) for role, key, *_ in sent] == [
        *[("a", "7"), ("i", "1"), ("c", "1"), ("a", "b")],
        *[("i", "e2"), ("c", "e2"), ("a", "7"), ("i", "e3")],
    ]
    for (role, key, value, seconds), recorded in zip(sent, (0, 0, 20, 50, 100, 800, 1000, 1000), strict=True):
        still_late = 601 if (role, key) == ("clicks", "e2") else 0
        assert json.loads(value)["ts"] / 1000 - NOW_S == pytest.approx(seconds + still_late, abs=0.01)
        assert seconds == pytest.approx(recorded / speed, abs=0.01)
    assert "expires" not in json.loads(sent[0][2]) and json.loads(sent[6][2])["retired"]


def test_times_can_be_kept(fed):
    values = [json.loads(value) for _, _, value, _ in fed(math.inf, keep_times=True, **TRAFFIC)]
    assert len(values) == 7
    assert all(event in values for events in TRAFFIC.values() for event in events)


def test_bad_lines_go_as_they_are_and_nobody_waits_for_2099(fed):
    future = visit("future", 0) | {"ts": "2099-01-01"}
    sent = fed(1, impressions=[b"junk", future, visit("e", 0), visit("huge", 0, pad="x" * 2_000_000)])
    impressions = [(key, value, seconds) for role, key, value, seconds in sent if role == "impressions"]
    assert [key for key, _, _ in impressions] == ["line 1", "e", "future"]
    assert (impressions[0][1], json.loads(impressions[2][1]), impressions[2][2]) == (b"junk", future, 0)
