"""What would make a naive pipeline learn false zeros, on real Kafka."""

import time

import orjson
import pytest
from confluent_kafka.admin import NewPartitions

from banditstream.kafka import clients
from tests.worker.live import metrics, refusal


def grow(site, *roles):
    for future in site.admin.create_partitions(
        [NewPartitions(site.topic(role), 6) for role in roles]
    ).values():
        future.result()


def test_javas_partitioner_works_when_both_topics_use_it(site):
    site.partitioners = dict.fromkeys(site.partitioners, "murmur2_random")
    site.ready_worker()
    site.visit(1000)
    assert site.check()["rewarded"]


@pytest.mark.parametrize(
    ("partitioner", "cause"), [("murmur2_random", "murmur2 (Java's partitioner)"), ("random", "have no key")]
)
def test_clicks_in_other_partitions_stop_the_worker_and_teach_nothing(site, partitioner, cause):
    site.configure(join={"window_s": 600.0})
    worker = site.ready_worker()
    now = int(time.time() * 1000)
    site.produce("impressions", [{"id": n, "ts": now, "context": [1.0] * 6} for n in range(300)])
    site.read("decisions", 300)
    keyed = partitioner != "random"
    clicks = [(str(n) if keyed else None, {"id": n, "ts": now}) for n in range(300)]
    site.produce("clicks", clicks, partitioner)
    message = refusal(worker)
    assert cause in message and "Key both topics by the impression id" in message
    if keyed:
        site.ready_worker("--accept-loss")
        assert {outcome.get("excluded") for outcome in site.read("outcomes", 300)} == {"lost"}
    assert site.stored().sharing.learned == 0


def test_a_clicks_topic_that_grows_stops_running_and_starting_workers(site):
    worker = site.ready_worker()
    grow(site, "clicks")
    message = refusal(worker)
    assert f"{site.topic('clicks')} has 6" in message and "the same number of partitions" in message
    grow(site, "impressions", "decisions", "outcomes")
    assert "the partition count went from 4 to 6" in refusal(site.worker())
    site.partitions = 6
    site.ready_worker("--accept-loss")
    site.visit(500)
    site.check()


def test_a_backlog_is_decided_but_not_learned_from(site):
    site.visit(400, age_s=60)
    site.configure(join={"max_decision_delay_s": 50.0})
    site.ready_worker()
    site.visit(300)
    counts = site.check()
    assert counts["stale"] >= 400 and 200 < counts["learned"] <= counts["decisions"] - counts["stale"]


def test_windows_stay_open_while_clicks_lag(site):
    site.configure(join={"max_decision_delay_s": float("inf")})
    worker = site.ready_worker()
    fixed = {"transactional.id": site.topic("clicks"), "transaction.timeout.ms": 600_000}
    producer = clients.producer(site.settings.kafka, fixed)
    producer.init_transactions(60)
    producer.begin_transaction()
    now = int(time.time() * 1000)
    for n in range(100):
        producer.produce(site.topic("clicks"), orjson.dumps({"id": n, "ts": now}), str(n))
    producer.flush(60)
    site.produce("impressions", [{"id": n, "ts": now, "context": [1.0] * 6} for n in range(100)])
    site.read("decisions", 100)
    site.wait(lambda: metrics(worker)["clicks_behind_seconds"] > 4, "the lag to pass the window")
    assert site.read("outcomes") == []
    producer.commit_transaction(60)
    assert [outcome["rewards"] for outcome in site.read("outcomes", 100)] == [[1.0]] * 100


def test_settings_that_do_not_fit_the_stored_model_are_refused(site):
    site.ready_worker().stop()
    ends = site.ends("model")
    site.configure(model={"context_dim": 5})
    message = refusal(site.worker())
    assert "has context_dim 6" in message and "start a new model beside the old one" in message
    site.configure(model={"context_dim": 6}, features={"context": {"a": {"type": "hashed", "buckets": 5}}})
    assert "other [features] settings" in refusal(site.worker())
    assert site.ends("model")[0] <= ends[0] + 1  # at most the last transaction's marker
