"""One tracking topic, keyed by user, as both impressions and clicks, on real Kafka."""

from collections import Counter

import orjson
import pytest
from confluent_kafka import TopicPartition

from banditstream import Client
from banditstream.errors import ClusterError
from banditstream.kafka import clients
from banditstream.kafka.places import Places
from banditstream.kafka.ports import Commit
from banditstream.settings import parse_settings
from tests.audit import Audit
from tests.worker.live import Site

FIELDS = {"id": "properties.request", "ts": "sentAt"}
INPUT = {
    "impressions": {
        "where": {"event": "impressions"},
        "fields": FIELDS | {"user": "userId", "context": "properties.vector"},
    },
    "clicks": {"where": {"event": "clicks"}, "fields": FIELDS},
}


class Tracked(Site):
    """Its visitors' events go to the tracking topic, among others. The audit gets them as they were made."""

    def __init__(self, address, folder):
        topics = {"impressions": "tracking", "clicks": "tracking"}
        super().__init__(address, folder, partitions=2, kafka={"topics": topics}, input=INPUT)
        self.made = {"impressions": [], "clicks": []}

    def _write(self, role, events):
        if role == "arms":
            return super()._write(role, events)
        self.made[role] += events
        records = [("0", {"event": "Signed Up"})]
        for each in events:
            properties = {"request": each["id"], "vector": each.get("context")}
            event = {
                "event": role,
                "userId": each.get("user"),
                "sentAt": each["ts"],
                "properties": properties,
            }
            records.append((str(each.get("user", len(records))), event))
        return self.produce(role, records)

    def audit(self):
        def read(role):
            if role in self.made:
                return ((0, -1, orjson.dumps(event)) for event in self.made[role])
            return self.records(role)

        return Audit(read, self.settings, self.delayed)


def test_two_roles_keep_their_own_places_in_one_partition():
    settings = parse_settings({"kafka": {"topics": dict.fromkeys(INPUT, "tracking")}, "input": INPUT})
    places, sizes = (
        Places(settings.kafka, settings),
        {"tracking": 3, "model-impressions": 2, "model-clicks": 2},
    )
    assert [places.count(role, sizes) for role in INPUT] == [5, 5]
    commits = [Commit("impressions", 3, 90, "a"), Commit("clicks", 3, 40, "b")]
    list(places.offsets(commits))
    commits[1] = Commit("clicks", 3, 95, "c")
    (stored,) = places.offsets(commits[1:])
    assert (stored.topic, stored.partition, stored.offset) == ("tracking", 1, 90)
    assert [Places.commit(role, 3, stored) for role in INPUT] == commits
    places = Places(settings.kafka, settings)
    with pytest.raises(ClusterError, match="equally many partitions"):
        [places.count(role, sizes | {"model-clicks": 4}) for role in INPUT]


@pytest.mark.long
def test_each_event_counts_once_while_workers_come_and_die(kafka, tmp_path):
    with Tracked(kafka, tmp_path) as site:
        first = site.ready_worker()
        with site.traffic(batch=10):
            second = site.ready_worker()
            site.read("outcomes", site.sent)
            first.kill()
            site.read("outcomes", site.sent)
        assert site.check()["rewarded"]

        # What a client writes goes to topics of banditstream's own, and is joined all the same.
        ends = site.ends("impressions")
        with Client(site.settings) as client:
            decision = client.decide([1.0] * 6, user="u")
            client.reward(decision.id, 0.5)
        (outcome,) = site.wait(
            lambda: [each for each in site.read("outcomes") if each["id"] == decision.id], "its outcome"
        )
        assert outcome["arms"] == decision.arms and outcome["rewards"] == [0.5]
        assert site.ends("impressions") == ends

        # Tools that watch a group's lag see an ordinary offset.
        watcher = clients.consumer(site.settings.kafka, {"group.id": site.settings.kafka.group})
        found = watcher.committed([TopicPartition(site.topic("clicks"), each) for each in ends], 30)
        watcher.close()
        assert {each.partition: each.offset for each in found} == ends

        # A dead letter names the team's own record, wherever it was refused, and one reader reports junk.
        bad = [{"event": "impressions", "properties": {"request": n, "vector": [1]}} for n in range(6)]
        nameless = {"event": "clicks", "properties": {}}
        site.ready_worker()
        second.wait_for("worker ready", 3)
        site.produce("clicks", [("k", each) for each in (*bad, nameless, "junk")], partition=1)
        site.read("dead_letters", 8)
        site.drain()
        letters = sorted(site.read("dead_letters"), key=lambda letter: letter["offset"])
        assert [(each["topic"], each["partition"], each["offset"]) for each in letters] == [
            (site.topic("clicks"), 1, ends[1] + n) for n in range(8)
        ]
        assert "id is read from properties.request" in letters[6]["cause"]
        assert [each["value"] for each in letters[6:]] == [orjson.dumps(nameless).decode(), "junk"]

        # A recording has native events, from both of a role's topics.
        site.start("record", tmp_path / "recording").finish()
        lines = (tmp_path / "recording" / "clicks.jsonl").read_bytes().splitlines()
        recorded = Counter(orjson.loads(line).get("id") for line in lines)
        assert recorded == Counter([*(each["id"] for each in site.made["clicks"]), decision.id, None])
