"""What would make a naive pipeline learn false zeros, on real Kafka."""

import random
import time
import zlib

import orjson
import pytest
from confluent_kafka.admin import NewPartitions

from banditstream.kafka import clients, topics
from tests.worker.live import metrics, refusal


def grow(site, *roles):
    for future in site.admin.create_partitions(
        [NewPartitions(site.topic(role), 6) for role in roles]
    ).values():
        future.result()


def fnv1a(event):
    """Go's partitioner."""
    state = 0x811C9DC5
    for byte in event["id"].encode():
        state = (state ^ byte) * 0x01000193 & 0xFFFFFFFF
    return event["id"], state % 4


def two_workers(site):
    workers = [site.worker(), site.worker()]
    site.wait(lambda: [metrics(each)["partitions"] for each in workers] == [2, 2], "two shards each")
    return workers


def test_inputs_that_java_keys_by_id_are_decided_where_they_stand(site):
    site.partitioners = dict.fromkeys(site.partitioners, "murmur2_random")
    workers = two_workers(site)
    site.visit(1000)
    assert site.check()["rewarded"]
    assert [metrics(each)["impressions_relayed"] for each in workers] == [0, 0]
    places = [
        {(each.key(), each.partition()) for each in site.messages(role)}
        for role in ("impressions", "decisions")
    ]
    assert places[0] == places[1]


def test_any_key_and_partitioner_joins_through_a_kill(site):
    site.configure(join={"max_decision_delay_s": float("inf")})
    workers, chance = two_workers(site), random.Random(0)
    keyless, by_user = (
        (lambda _: (None, chance.randrange(4))),
        (lambda event: (str(int(event["id"][1:]) % 997),)),
    )
    pairs = [("consistent_random", keyless), (by_user, by_user), (fnv1a, "murmur2_random"), (keyless, fnv1a)]
    for impressions, clicks in pairs:
        site.partitioners = {"impressions": impressions, "clicks": clicks}
        site.visit(500, owe=True)
    site.wait(lambda: all(metrics(each)["impressions_relayed"] for each in workers), "both to pass some on")
    workers[0].kill()
    site.visit(500)
    assert site.check()["rewarded"] > 100


@pytest.mark.long
def test_topics_may_differ_in_partitions_and_grow_while_windows_are_open(site):
    site.configure(join={"window_s": 6.0})
    two_workers(site)
    for roles in (["clicks"], ["impressions"], ["decisions", "outcomes", "relay"]):
        site.visit(300, owe=True)
        grow(site, *roles)
        topics._wait_for_leaders(site.admin, list(map(site.topic, roles)))
        site.partitioners[roles[0]] = lambda event: (event["id"], zlib.crc32(event["id"].encode()) % 6)
        site._writers.clear()
    site.visit(300)
    assert site.check()["rewarded"] > 50


@pytest.mark.parametrize("skew_s", [-60, 60])
def test_a_minute_of_skew_is_harmless(site, skew_s):
    site.ready_worker()
    for _ in range(3):
        site.visit(200, age_s=skew_s)
    counts = site.check()
    assert counts["rewarded"] and not counts["stale"]


def test_one_impression_dated_ahead_in_a_backlog_costs_no_clicks_and_holds_nothing_open(site):
    site.configure(join={"window_s": 60.0, "max_memory_mb": 0.5})
    first_ms = int(1000 * time.time()) - 86_400_000
    visits = [
        {"id": f"e{n}", "ts": first_ms + 1000 * n, "context": [1.0] * 6, "shown": {"arms": ["a0"]}}
        for n in range(12_000)
    ]
    visits[100]["ts"] = int(1000 * time.time()) + 3_600_000
    site.produce("impressions", visits)
    site.produce("clicks", [{"id": each["id"], "ts": each["ts"]} for each in visits])
    worker = site.ready_worker()
    outcomes = site.read("outcomes", 9000)
    assert "e100" not in {each["id"] for each in outcomes}
    assert all(each["rewards"] == [1] and "excluded" not in each for each in outcomes)
    assert metrics(worker)["clicks_orphan"] == 0


def test_decisions_go_on_when_open_windows_need_more_than_their_memory(site):
    site.configure(join={"window_s": 600.0, "max_memory_mb": 0.2})
    worker = site.ready_worker()
    for _ in range(11):
        site.visit(100)
    assert not any(each.get("stale") for each in site.read("decisions", 1100))
    assert "join.max_memory_mb" in worker.wait_for("close early")["event"]
    site.wait(lambda: 0.19e6 < metrics(worker)["open_window_bytes"] <= 0.2e6, "only the excess to go")
    seen = metrics(worker)
    assert seen["outcomes_overflow"] == seen["outcomes"] == seen["decisions"] - seen["open_windows"] > 0
    assert {each["excluded"] for each in site.read("outcomes", 1)} == {"overflow"}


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


@pytest.mark.long
def test_settings_that_do_not_fit_the_stored_model_are_refused(site):
    site.ready_worker().stop()
    ends = site.ends("model")
    site.configure(model={"context_dim": 5})
    message = refusal(site.worker())
    assert "has context_dim 6" in message and "start a new model beside the old one" in message
    site.configure(model={"context_dim": 6}, features={"context": {"a": {"type": "hashed", "buckets": 5}}})
    assert "other [features] settings" in refusal(site.worker())
    assert site.ends("model")[0] <= ends[0] + 1  # at most the last transaction's marker
