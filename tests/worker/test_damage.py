"""Logs with odd endings, and state or records that are gone: a loud stop, and a way on."""

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from banditstream.kafka import clients, topics
from tests.worker.live import metrics, refusal


def run_and_stop(site, visits=200):
    worker = site.ready_worker()
    site.visit(visits)
    site.drain()
    worker.stop()


def cut(site, role, before=None):
    """As retention would: remove all that the topic holds."""
    ends = [TopicPartition(site.topic(role), *end) for end in (before or site.ends(role)).items()]
    for future in site.admin.delete_records(ends).values():
        future.result()


def reconfigure(site, role, config):
    changes = [ConfigEntry(*each, incremental_operation=AlterConfigOpType.SET) for each in config.items()]
    futures = site.admin.incremental_alter_configs(
        [ConfigResource("topic", site.topic(role), incremental_configs=changes)]
    )
    for future in futures.values():
        future.result(60)


@pytest.mark.long
def test_a_restore_ends_when_the_logs_end_in_aborts_markers_or_gaps(site):
    site.ready_worker(trip="SIGKILL:outcomes:all records")
    site.visit(300)
    site.processes[0].wait(120)
    producer = clients.producer(site.settings.kafka, {"transactional.id": site.topic("arms")})
    producer.init_transactions(60)
    producer.begin_transaction()
    for role in ("arms", "model", "impressions", "clicks", "decisions", "relay", "lessons"):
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


@pytest.mark.long
def test_an_emptied_model_topic_is_reported_and_can_be_accepted(site):
    run_and_stop(site)
    site.admin.delete_topics([site.topic("model")])[site.topic("model")].result()
    site.wait(lambda: topics.create_topics(site.settings), "a new model topic")
    message = refusal(site.worker())
    assert f"state is missing from {site.topic('model')}" in message and "--accept-loss" in message
    worker = site.ready_worker("--accept-loss")
    site.visit(100)
    site.drain()
    assert metrics(worker)["losses_accepted"]
    site.check()  # the lessons are all still there, so nothing of the model is lost


def test_a_missing_delta_is_reported(site):
    run_and_stop(site)
    records = [(each.key(), each.value()) for each in site.messages("model")]
    site.admin.delete_topics([site.topic("model")])[site.topic("model")].result()
    site.wait(lambda: topics.create_topics(site.settings), "a new model topic")
    site.produce("model", [record for record in records if record[0] != b"delta/1/0"])
    assert f"state is missing from {site.topic('model')}" in refusal(site.worker())


@pytest.mark.parametrize("damage", ["retention", "a malformed last record"])
@pytest.mark.long
def test_arms_that_their_topic_has_lost_keep_their_place_and_what_they_learned(site, damage):
    run_and_stop(site)
    before = site.stored().model()
    if damage != "retention":
        site.produce("arms", [(arm, b"{") for arm in site.pool])
    # As retention or compaction would: only the malformed records are left, if any.
    reconfigure(site, "arms", {"cleanup.policy": "delete"})
    assert "cleanup.policy=delete" in refusal(site.worker())
    cut(site, "arms", {0: 20})
    reconfigure(site, "arms", {"cleanup.policy": "compact"})
    site.ready_worker()
    site.produce("impressions", [{"id": "probe", "context": [1] * 6, "slots": 20}])
    assert sorted(site.read("decisions", 201), key=lambda each: len(each["arms"]))[-1]["pool_size"] == 20
    site.drain()
    after = site.stored().model()
    assert after.arms == before.arms and (after.totals().rows[:, 0] >= before.totals().rows[:, 0]).all()
    assert site.stored().knowledge.cells.archive.size == 0


def test_huge_records_do_not_stop_a_worker_on_topics_with_the_stock_limit(site):
    stock = {"max.message.bytes": "1048588"}
    for role in ("decisions", "outcomes", "dead_letters", "relay", "lessons"):
        reconfigure(site, role, stock)
    site.configure(model={"context_dim": None}, features={"context": {"a": "number"}})
    growing = b'{"id": "grows", "context": {"a": 1, "b": [%b]}}' % b",".join([b"1e15"] * 100_000)
    site.produce(
        "impressions",
        [("bad", b"{" + b"\xff" * 1_000_000), ("grows", growing), {"id": "e", "context": {"a": 1}}],
    )
    site.produce("clicks", [("bad", b'"' * 1_000_000)])
    site.produce("arms", [("bad", b"\x01" * 1_000_000)])
    site.ready_worker()
    assert [each["id"] for each in site.read("outcomes", 1)] == ["e"]
    letters = site.read("dead_letters", 4)
    assert sum(letter.get("value_bytes", 0) >= 1_000_000 for letter in letters) == 3
    assert sum("max.message.bytes" in letter["cause"] for letter in letters) == 1


@pytest.mark.long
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
@pytest.mark.long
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
