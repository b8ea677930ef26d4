"""Clicks must be read for a full worker's windows to close, but those that wait must not pile up."""

import time
from contextlib import closing

import pytest

from banditstream.engine.joining import joiner
from banditstream.following.thread import keeping
from banditstream.kafka.link import KafkaLink
from banditstream.worker import member, shift
from tests.deployment import wait_until
from tests.worker.simulation import Simulation

CAP, BATCH = 50, 40


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(joiner, "MAX_HELD_CLICKS", CAP)
    monkeypatch.setattr(shift, "_CLICK_LIMIT", BATCH)
    monkeypatch.setattr(shift, "_BATCH_PIECES", 1)
    monkeypatch.setattr(shift, "PIECE", 20)


def clicked_visits(first_ms, count):
    """Ten seconds apart, each with its click."""
    return [{"id": f"e{n}", "ts": first_ms + 10_000 * n, "context": [1.0] * 2} for n in range(count)]


def test_a_backlog_is_joined_whole_while_few_clicks_are_held(site):
    site.configure(
        model={"context_dim": 2},
        join={"max_memory_mb": 0.001, "max_decision_delay_s": float("inf")},
        worker={"checkpoint_s": 0.02},
    )
    visits = clicked_visits(int(1000 * time.time()) - 86_400_000, 1000)
    site.produce("impressions", visits)
    site.produce("clicks", visits)
    held = []

    def finished():
        worker.step()
        if not worker.status.serving:
            return False
        held.append(worker.engine.joiner.held_clicks)
        return worker.status.counts["outcomes"] == len(visits)

    kafka = site.settings.kafka
    with closing(KafkaLink(kafka)) as link:
        second = KafkaLink(kafka, name="learner")
        worker = member.Member(site.settings, (link, second), time)
        with keeping(worker.keeper, second.close):
            wait_until(finished, "every outcome", every_s=0)
    assert max(held) < CAP + BATCH + site.partitions * (BATCH + 50)
    assert site.audit().check().counts["rewarded"] == len(visits)


def test_one_lagging_clicks_partition_does_not_pile_up_the_clicks_of_another():
    simulation = Simulation(0, partitions=2, options=["no staleness", "little memory"], checkpoint_s=0.02)
    cluster = simulation.cluster
    cluster.logs["clicks"][0].lags_until = cluster.now + 40
    for visit in clicked_visits(int(1000 * cluster.now) - 86_400_000, 1000):
        simulation.send("impressions", visit)
        simulation.send("clicks", visit)
    worker, held = simulation.members[simulation.start()], []
    simulation.run(3)
    for _ in range(600):
        simulation.run(0.1)
        held.append(worker.engine.joiner.held_clicks)
    assert CAP <= max(held) < CAP + BATCH + 2 * (BATCH + 50)
    simulation.drain()
    assert simulation.check().counts["rewarded"] == 1000
