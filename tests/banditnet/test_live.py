"""From log to live traffic on real Kafka, with simulated readers at a CTR near 4%."""

import json
import math
import time
from contextlib import closing
from urllib.request import urlopen

import numpy as np
import orjson
import pytest
from confluent_kafka import OFFSET_BEGINNING, TopicPartition

from banditstream import load_policy
from banditstream.inference import save_policy
from banditstream.kafka import clients
from banditstream.simulate.events import Events
from banditstream.simulate.world import Site, World
from tests import needs
from tests.deployment import wait_until
from tests.inference.policies import random_policy

needs.module("torch", "banditnet")
WORLD = World(Site(ctr=0.04, live=10, lifetime=math.inf), seed=2)
ARMS = WORLD.arm_ids(np.arange(10))


class Readers:
    def __init__(self, deployment, consumer):
        self.deployment, self.consumer, self.events, self.count = deployment, consumer, Events(WORLD), 0
        topic = deployment.topic("decisions")
        consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in range(deployment.partitions)])
        deployment.produce("arms", self.events.pool_changes(range(0), range(10), int(1000 * time.time())))

    def visit(self, count):
        """The decisions, in order, after their clicks are sent."""
        return [
            decision for start in range(0, count, 2000) for decision in self._visit(min(2000, count - start))
        ]

    def _visit(self, count):
        visits, decided = WORLD.visits(self.count + np.arange(count)), {}
        ts = np.full(count, int(1000 * time.time()))
        self.deployment.produce("impressions", self.events.impressions(visits, ts))
        self.count += count

        def all_decided():
            for message in self.consumer.consume(count - len(decided), 0.1):
                decided[message.key()] = orjson.loads(message.value())
            return len(decided) == count

        wait_until(all_decided, "decisions", every_s=0)
        decisions = [decided[b"e%d" % number] for number in visits.numbers]
        shown = np.array([[WORLD.arm_number(decision["arms"][0])] for decision in decisions])
        self.deployment.produce("clicks", [click for _, click in self.events.clicks(visits, shown, ts)])
        return decisions


@pytest.fixture
def readers(deployment):
    deployment.configure(join={"window_s": 5.0, "max_decision_delay_s": math.inf})
    with closing(clients.consumer(deployment.settings.kafka, {"fetch.wait.max.ms": 10})) as consumer:
        yield Readers(deployment, consumer)


def ready_worker(deployment, **buckets):
    deployment.configure(buckets=buckets)
    worker = deployment.start("worker")
    worker.wait_for("worker ready")
    return worker


@pytest.mark.long
def test_a_trained_policy_earns_live_what_the_log_said_and_can_be_replaced(deployment, readers, tmp_path):
    path, recording = tmp_path / "policy", tmp_path / "recording"
    worker = ready_worker(deployment, holdout=1.0)
    readers.visit(60_000)
    deployment.read("outcomes", at_least=readers.count)
    worker.stop()
    deployment.start("record", recording).finish()
    training = deployment.start("train", recording, "--out", path, "--steps", 2000, "--json")
    offline = json.loads(training.finish(600))["test"]
    assert offline["logged"] == pytest.approx(0.04, abs=0.01)
    assert offline["gain_low"] > 0

    # The holdout is the logging policy, so the lift over it is the one that the log estimated.
    worker = ready_worker(deployment, holdout=0.5, deploy=0.5, deploy_policy=str(path))
    url, trained = deployment.start("sidecar").wait_for("sidecar listening")["url"], load_policy(path)
    decisions = readers.visit(30_000)
    contexts = [decision["context"] for decision in decisions]
    chances = trained.pool_probabilities(contexts, ARMS, WORLD.arm_features(np.arange(10)))
    shown = chances[np.arange(len(decisions)), [ARMS.index(decision["arms"][0]) for decision in decisions]]
    assert [decision["propensities"][0] for decision in decisions] == pytest.approx(
        0.05 + shown / 2, abs=1e-3
    )

    def counted():
        with urlopen(f"{url}/report") as response:
            buckets = json.load(response)["buckets"]
        return (
            sum(bucket["impressions"] for bucket in buckets.values()) == readers.count and buckets["deploy"]
        )

    live = wait_until(counted, "the sidecar to count every outcome")
    lift, low, high = (1 + offline[name] / offline["logged"] for name in ("gain", "gain_low", "gain_high"))
    print(f"offline {lift:.2f} ({low:.2f} to {high:.2f}); live {live}")
    assert live["low"] > 1.3
    assert abs(live["relative_ctr"] - lift) < math.hypot(high - low, live["high"] - live["low"]) / 2

    def serves(digest):
        def deployed():
            return {each.get("policy") for each in readers.visit(50) if each["bucket"] == "deploy"}

        wait_until(lambda: deployed() == {digest}, f"policy {digest}", 60)

    other = random_policy(ARMS, context_dim=6)
    save_policy(other, path)
    serves(other.digest)
    save_policy(trained, path)
    serves(trained.digest)
    path.write_bytes(b"half a file")
    worker.wait_for("unusable")
    serves(trained.digest)
    path.unlink()
    serves(None)
    worker.stop()
