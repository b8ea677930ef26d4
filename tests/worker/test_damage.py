"""Logs with odd endings, and state or records that are gone: a loud stop, and a way on."""

import re

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

from banditstream.kafka import clients, topics
from tests.worker.live import metrics, refusal


def run_and_stop(site, visits=200):
    worker = site.ready_worker()
    site.visit(visits)
    site.drain()
    worker.stop()


def cut(site, role):
    """As retention would: remove all that the topic holds."""
    ends = [TopicPartition(site.topic(role), *end) for end in site.ends(role).items()]
    for future in site.admin.delete_records(ends).values():
        future.result()


def test_a_restore_ends_when_the_logs_end_in_aborts_markers_or_gaps(site):
    site.ready_worker(trip="SIGKILL:outcomes:all records")
    site.visit(300)
    site.processes[0].wait(120)
    producer = clients.producer(site.settings.kafka, {"transactional.id": site.topic("arms")})
    producer.init_transactions(60)
    producer.begin_transaction()
    for role in ("arms", "model", "impressions", "clicks", "decisions"):
        for partition in site.ends(role):
            producer.produce(site.topic(role), b"aborted", b"key", partition)
    producer.flush(60)
    producer.abort_transaction(60)
    second = site.worker()
    assert second.wait_for("worker ready")["open_windows"] > 0
    assert site.check()["dead_letters"] == 0
    second.stop()
    for role in ("impressions", "decisions"):
        cut(site, role)
    site.ready_worker()
    site.visit(10)
    assert {"e300", "e309"} <= {decision["id"] for decision in site.read("decisions", 10)}


def test_an_emptied_model_topic_is_reported_and_can_be_accepted(site):
    run_and_stop(site)
    site.admin.delete_topics([site.topic("model")])[site.topic("model")].result()
    site.wait(lambda: topics.create_topics(site.settings), "a new model topic")
    message = refusal(site.worker())
    assert f"state is missing from {site.topic('model')}" in message and "--accept-loss" in message
    worker = site.ready_worker("--accept-loss")
    site.visit(100)
    site.drain()
    assert metrics(worker)["losses_accepted"] == 4
    site.audit().check()
    assert 0 < site.stored().sharing.learned <= 100


def lose(site, is_lost):
    """As a faulty copy would: make the model topic again, without some of its keys."""
    records = [(each.key(), each.value()) for each in site.messages("model")]
    site.admin.delete_topics([site.topic("model")])[site.topic("model")].result()
    site.wait(lambda: topics.create_topics(site.settings), "a new model topic")
    site.produce("model", [record for record in records if not is_lost(record[0])])


@pytest.mark.parametrize("what", ["the archive", "rows of retired arms"])
def test_the_loss_of_what_retired_arms_left_is_reported_and_can_be_accepted(site, what):
    run_and_stop(site)
    site.configure(join={"window_s": 600.0})
    worker = site.ready_worker()
    # One open window keeps a1 from being folded, while the other partitions seal their rows of it.
    site.produce("impressions", [{"id": "e", "context": [1] * 6, "shown": {"arms": ["a1"]}}])
    site.read("decisions", 201)
    site.produce("arms", [("a0", None), ("a1", None)])
    site.wait(lambda: len(site.stored().ledger.archive), "a0 to be folded")
    worker.stop()
    site.ready_worker().stop()
    sealed = {key for each in site.messages("model") if re.match(rb"cell/./0/[1-9].*a1$", key := each.key())}
    lose(site, ({b"archive/0"} if what == "the archive" else {min(sealed)}).__contains__)
    message = refusal(site.worker())
    assert f"{site.topic('model')} has lost" in message and what in message and "--accept-loss" in message
    worker = site.ready_worker("--accept-loss")
    assert metrics(worker)["losses_accepted"] == 1
    worker.stop()
    site.ready_worker()  # the flag is needed once


def test_retention_past_the_committed_offset_stops_the_worker_until_loss_is_accepted(site):
    run_and_stop(site)
    site.visit(100)
    cut(site, "impressions")
    message = refusal(site.worker())
    assert "retention has removed records" in message and "--accept-loss" in message
    site.ready_worker("--accept-loss").stop()
    site.ready_worker()  # the flag is needed once
    site.visit(100)
    site.drain()
    assert {each["id"] for each in site.read("outcomes")} == {
        f"e{n}" for n in [*range(200), *range(300, 400)]
    }


@pytest.mark.parametrize("change", ["deleted", "reset"])
def test_changed_group_offsets_stop_the_worker_and_the_model_survives(site, change):
    run_and_stop(site)
    group = site.settings.kafka.group
    if change == "deleted":
        site.admin.delete_consumer_groups([group])[group].result()
    else:
        ends = [TopicPartition(site.topic("impressions"), *end) for end in site.ends("impressions").items()]
        site.admin.alter_consumer_group_offsets([ConsumerGroupTopicPartitions(group, ends)])[group].result()
    assert f"group {group} has no worker's offset" in refusal(site.worker())
    site.ready_worker("--accept-loss")
    site.visit(100)
    site.check()
