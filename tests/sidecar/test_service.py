"""Sidecar processes on real Kafka."""

import hashlib
import time
from urllib.error import HTTPError
from urllib.request import urlopen

import orjson
import pytest
from confluent_kafka import OFFSET_END, TopicPartition
from confluent_kafka.admin import NewPartitions

from banditstream.kafka import clients, topics
from banditstream.kafka.checkpoints import Checkpoints
from banditstream.sidecar import checkpoint
from banditstream.sidecar.arms import CROWDED_ARMS, KEPT_ARMS
from tests.deployment import Deployment, wait_until
from tests.sidecar.traffic import START_MS, alarms, outcome, outcomes, recount, totals


class Sidecar:
    def __init__(self, deployment):
        self.process = deployment.start("sidecar")
        self.url = self.process.wait_for("sidecar listening")["url"]

    def status(self, path):
        try:
            with urlopen(self.url + path) as response:
                return response.status
        except HTTPError as error:
            return error.code

    def report(self, when=lambda _: True, query=""):
        """The first report that passes `when`."""
        latest = {}

        def passes():
            with urlopen(f"{self.url}/report?{query}") as response:
                latest.update(orjson.loads(response.read()))
            return when(latest)

        wait_until(
            passes, lambda: f"another report than {totals(latest)}, {alarms(latest)}\n{self.process.log}", 60
        )
        return latest

    def reaches(self, records):
        expected = recount(records)
        return self.report(lambda report: totals(report) == expected)


def transact(deployment, records, *, commit=True):
    producer = clients.producer(deployment.settings.kafka, {"transactional.id": deployment.topic("outcomes")})
    producer.init_transactions(60)
    producer.begin_transaction()
    for record in records:
        producer.produce(deployment.topic("outcomes"), orjson.dumps(record), record["id"])
    producer.flush(60)
    (producer.commit_transaction if commit else producer.abort_transaction)(60)
    return records


def expire_outcomes(deployment):
    """Returns the number of offsets that the topic has had."""
    admin = clients.admin(deployment.settings.kafka)
    ends = [TopicPartition(deployment.topic("outcomes"), n, OFFSET_END) for n in range(deployment.partitions)]
    return sum(future.result().low_watermark for future in admin.delete_records(ends).values())


def stored_offsets(deployment):
    stored = Checkpoints(deployment.settings).load().checkpoint
    return sum(checkpoint.restore(stored)[1].offsets.values()) if stored else 0


@pytest.mark.long
def test_totals_outlive_the_outcomes_and_a_gap_is_reported(deployment):
    deployment.configure(buckets={"holdout": 0.2})
    sidecar = Sidecar(deployment)
    transact(deployment, outcomes(300, seed=1), commit=False)
    deployment.produce("outcomes", [("bad", b"{not json"), ("gone", None)])
    counted = transact(deployment, outcomes(2000, seed=2))
    assert sidecar.reaches(counted)["unreadable"] == 2
    sidecar.report(lambda report: report["sidecar"]["lag"] == 0)
    assert [sidecar.status(path) for path in ("/", "/metrics", "/healthz", "/readyz")] == [200] * 4
    end = expire_outcomes(deployment)
    wait_until(lambda: stored_offsets(deployment) == end, "a checkpoint past the commit markers")
    sidecar.process.kill()

    sidecar = Sidecar(deployment)
    counted += transact(deployment, outcomes(500, seed=3))
    assert alarms(sidecar.reaches(counted)) == []
    sidecar.process.stop()

    deployment.produce("outcomes", outcomes(700, seed=4))
    expire_outcomes(deployment)
    counted += transact(deployment, outcomes(100, seed=5))
    sidecar = Sidecar(deployment)
    report = sidecar.reaches(counted)
    assert alarms(report) == ["outcomes_missed"]
    assert 700 <= report["sidecar"]["missed"] <= 700 + deployment.partitions  # markers take offsets too
    assert sidecar.process.events("counts were lost")[0]["level"] == "error"


@pytest.mark.long
def test_counts_equal_a_recount_with_two_sidecars_and_the_workers_killed(deployment):
    deployment.configure(
        model={"context_dim": 2, "arm_dim": 0},
        buckets={"holdout": 0.2, "deploy": 0.2},
        join={"window_s": 1.0, "max_decision_delay_s": float("inf")},
    )
    deployment.produce("arms", [{"id": f"a{arm}"} for arm in range(5)])
    rounds, size = 3, 4000
    sidecars = [Sidecar(deployment), Sidecar(deployment)]
    for turn in range(rounds):
        # A stable instance id lets each new worker take over at once.
        worker = deployment.start("worker", env={"BANDITSTREAM_KAFKA_INSTANCE_ID": "only"})
        worker.wait_for("worker ready")
        rows, now = range(turn * size, (turn + 1) * size), time.time_ns() // 1_000_000
        # Some windows close soon, and others are still open when the worker dies.
        events = [{"id": row, "ts": now - 3000 + row % size} for row in rows]
        deployment.produce("clicks", events[::7])
        deployment.produce(
            "impressions", [each | {"user": each["id"] % 3001, "context": [1, 0.5]} for each in events]
        )
        sidecars[turn % 2].report(
            lambda report, n=turn * size: sum(i for i, _ in totals(report).values()) > n
        )
        worker.kill()
        before = totals(sidecars[turn % 2].report())
        sidecars[turn % 2].process.kill()
        sidecars[turn % 2] = Sidecar(deployment)
        after = totals(sidecars[turn % 2].report(lambda report: report["sidecar"]["restored"]))
        assert all(after[name] >= before[name] for name in before)
    deployment.start("worker", env={"BANDITSTREAM_KAFKA_INSTANCE_ID": "only"})
    committed = deployment.read("outcomes", at_least=rounds * size)
    assert sum(clicks for _, clicks in recount(committed).values()) > 1000
    first, second = (sidecar.reaches(committed) for sidecar in sidecars)
    assert first["buckets"] == second["buckets"]
    assert alarms(first) == []
    assert sidecars[0].process.events("restored")[0]["offsets"] > 0


@pytest.mark.long
def test_it_waits_for_topics_and_follows_new_partitions_and_a_broker_restart(cluster, tmp_path):
    with (
        cluster() as kafka,
        Deployment(kafka.address, tmp_path, partitions=None, buckets={"holdout": 0.2}) as deployment,
    ):
        sidecar = Sidecar(deployment)
        assert "topics create" in sidecar.report(alarms)["alarms"][0]["message"]
        topics.create_topics(deployment.settings, 2)
        counted = transact(deployment, outcomes(500, seed=1))
        sidecar.reaches(counted)
        admin = clients.admin(deployment.settings.kafka)
        name = deployment.topic("outcomes")
        admin.create_partitions([NewPartitions(name, 3)])[name].result()
        sidecar.process.wait_for('"partitions": 3')
        counted += transact(deployment, outcomes(500, seed=2))
        sidecar.reaches(counted)

        kafka.kill(0)
        assert alarms(sidecar.report(alarms)) == ["kafka_unreachable"]
        assert (sidecar.status("/healthz"), sidecar.status("/readyz")) == (200, 503)
        kafka.start(0)
        counted += transact(deployment, outcomes(500, seed=3))
        assert alarms(sidecar.reaches(counted)) == []


def test_it_creates_its_topic_and_refuses_a_newer_checkpoint(deployment):
    admin = clients.admin(deployment.settings.kafka)
    admin.delete_topics([deployment.topic("sidecar")])[deployment.topic("sidecar")].result()
    sidecar = Sidecar(deployment)
    sidecar.reaches(transact(deployment, outcomes(100)))
    sidecar.process.stop()
    (made,) = (topic for topic in topics.inspect_topics(deployment.settings.kafka) if topic.role == "sidecar")
    assert (made.partitions, made.config["cleanup.policy"]) == (1, "compact")
    deployment.produce("sidecar", [("checkpoint", b'{"v":3}\n')])
    refusal = deployment.run("sidecar")
    assert refusal.returncode == 1
    assert "format 3" in refusal.log
    assert "Traceback" not in refusal.log


@pytest.mark.long
def test_100000_live_arms_stay_exact_in_small_records_that_follow_the_events(deployment):
    ids = [hashlib.md5(b"%d" % number).hexdigest() for number in range(CROWDED_ARMS + 50)]
    # The live arms are those shown longest ago.
    deployment.produce("arms", [{"id": arm, "retired": True} for arm in ids[KEPT_ARMS:]])
    records = [
        outcome(
            id=f"e{first}", user=first, ts=START_MS + first, arms=ids[first : first + 50], rewards=[0] * 50
        )
        for first in range(0, len(ids), 50)
    ]
    sidecar = Sidecar(deployment)
    sidecar.reaches(transact(deployment, records))
    sidecar.report(lambda report: report["arms_found"] == KEPT_ARMS)
    sidecar.process.stop()
    sidecar = Sidecar(deployment)
    assert len(sidecar.reaches(records)["arms"]) == 1000
    for arm, found in ((ids[0], 1), (ids[KEPT_ARMS - 1], 1), (ids[KEPT_ARMS], 0)):
        assert sidecar.report(query=f"search={arm}")["arms_found"] == found

    before = stored_offsets(deployment)
    sidecar.reaches(records := records + transact(deployment, outcomes(5)))
    written = len(list(deployment.messages("sidecar")))
    for seed in range(1, 4):
        time.sleep(0.6)
        sidecar.reaches(records := records + transact(deployment, outcomes(5, seed=seed)))
    assert len(list(deployment.messages("sidecar"))) == written
    sidecar.process.stop()
    assert stored_offsets(deployment) >= before + 20

    messages = list(deployment.messages("sidecar"))
    assert max(len(message.value() or b"") for message in messages) < 1_000_000
    kept = {message.key(): len(message.value() or b"") for message in messages}
    assert sum(kept.values()) == len(Checkpoints(deployment.settings).load().checkpoint) > 2_000_000
