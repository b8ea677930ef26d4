"""A worker as a process: sharing the model, its endpoints and ports, where it starts and how it stops."""

import socket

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
