"""A worker as a process: sharing the model, its endpoints and ports, where it starts and how it stops."""

import re
import socket
import time

import numpy as np
import pytest

from tests.broker import _free_ports
from tests.worker.live import get, metrics, refusal


def test_workers_share_one_model_and_one_hosts_ports(site):
    (port,) = _free_ports(1)
    site.configure(worker={"port": port})
    workers = [site.worker(), site.worker()]
    site.wait(lambda: [metrics(each)["partitions"] for each in workers] == [2, 2], "two partitions each")
    assert len({each.wait_for("worker starting")["url"] for each in workers}) == 2
    site.produce("clicks", [("bad", b"{")])
    site.visit(1000)
    counts = site.check()
    learned = counts["learned"]
    site.wait(lambda: [metrics(each)["model_outcomes"] for each in workers] == [learned] * 2, "one model")
    for name in ("impressions", "clicks", "decisions", "outcomes", "dead_letters"):
        assert sum(metrics(each)[name] for each in workers) == counts[name], name
    for worker in workers:
        assert get(worker, "/healthz")[0] == 200
        site.wait(lambda each=worker: get(each, "/readyz")[0] == 200, "readiness")
        assert 'lag_records{topic="clicks"}' in get(worker, "/metrics")[1]
        assert metrics(worker)["commit_seconds_count"] > 0
    site.visit(50)
    assert (
        min(each["model"] for each in site.read("decisions", 1050) if int(each["id"][1:]) >= 1000) >= learned
    )
    for worker in workers:
        worker.stop()
        assert worker.events("worker stopped")


def test_start_at_latest_applies_only_to_a_new_group(site):
    site.configure(kafka={"start_at": "latest"})
    site.visit(50)
    site.ready_worker().stop()
    site.visit(30)
    site.ready_worker()
    site.drain()
    assert sorted(each["id"] for each in site.read("outcomes")) == [f"e{n}" for n in range(50, 80)]


@pytest.mark.long
def test_sigterm_during_start_up_and_during_a_restore_is_clean(site):
    site.configure(join={"window_s": 600.0})
    starting = site.worker()
    starting.wait_for("worker starting")
    starting.stop()
    first = site.ready_worker()
    site.visit(100)
    site.read("decisions", 100)
    first.stop()
    restoring = site.worker(trip="restore")
    restoring.wait_for("tripped")
    assert (
        get(restoring, "/readyz") == (503, "joining or restoring\n") and get(restoring, "/healthz")[0] == 200
    )
    restoring.stop()
    assert not restoring.events("after a failure")


def test_sigterm_is_clean_while_the_broker_has_not_answered(site):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(120)
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        worker = site.start("worker", env={"BANDITSTREAM_KAFKA_BOOTSTRAP_SERVERS": address})
        with silent.accept()[0]:
            worker.stop()


def test_missing_topics_are_named(site):
    worker = site.start("worker", env={"BANDITSTREAM_KAFKA_TOPICS_CLICKS": "absent"})
    message = refusal(worker)
    assert "absent" in message and "banditstream topics create" in message


@pytest.mark.long
def test_a_model_too_large_for_one_transaction_is_stored_and_restarts(site):
    site.configure(model={"context_dim": 257, "arm_dim": 0})
    contexts = np.random.default_rng(0).random((120, 257)).round(2).tolist()
    ts, worker = int(1000 * time.time()), site.ready_worker()
    site.produce("arms", [{"id": n} for n in range(40)])
    site.produce(
        "impressions",
        [{"id": n, "ts": ts, "context": x, "shown": {"arms": [n % 40]}} for n, x in enumerate(contexts)],
    )
    site.drain()
    site.run("model", "forget", "--user", "nobody").finish()  # which ends in a snapshot
    worker.stop()
    assert (
        sum(len(each.value()) for each in site.messages("model") if each.key().startswith(b"snapshot/")) > 1e7
    )
    assert metrics(site.ready_worker())["model_outcomes"] == 120
    assert site.stored().knowledge.cells.rows[:, 0].tolist() == [3] * 40


@pytest.mark.long
def test_what_the_schema_drops_is_counted_and_named(site):
    site.configure(model={"context_dim": None}, features={"context": {"device": ["phone"]}})
    worker = site.ready_worker()
    site.produce("impressions", [{"id": n, "context": {"device": "Phone"}} for n in range(3)])
    worker.wait_for("Phone")
    site.wait(
        lambda: re.search(
            r'features_dropped_total\{kind="[^"]+",side="context"\} 3', get(worker, "/metrics")[1]
        ),
        "the count",
    )
