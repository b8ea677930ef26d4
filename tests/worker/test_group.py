"""Real worker processes on real Kafka, killed, frozen and rescaled. Every test ends in the audit."""

import signal

import pytest

from tests.worker.live import metrics, refusal

STEPS = ("first record", "all records", "offsets", "committing", "committed")


def test_kill_at_each_step_of_every_commit_loses_and_doubles_nothing(site):
    site.configure(join={"max_decision_delay_s": float("inf")})
    site.produce("impressions", [("bad", b"{")])
    with site.traffic():
        trips = [f"SIGKILL:{topic}:{step}" for topic in ("decisions", "outcomes") for step in STEPS]
        trips += [f"SIGKILL:model:{step}" for step in STEPS]  # the learner's
        for worker in [site.worker(trip=trip) for trip in trips]:
            assert worker.wait(240) == -signal.SIGKILL and worker.events("tripped"), worker.log
        site.ready_worker()
    counts = site.check()
    assert counts["rewarded"] and counts["dead_letters"] == 1


@pytest.mark.long
def test_zombies_are_fenced_before_and_after_sending_offsets(site):
    # The transactions outlive the session, so that the group's generation must do the fencing.
    site.configure(kafka={"client": site.settings.kafka.client | {"transaction.timeout.ms": "60000"}})
    with site.traffic():
        zombie = site.worker(trip="SIGSTOP:decisions:all records")
        zombie.wait_for("tripped")
        heir = site.ready_worker(trip="SIGSTOP:outcomes:offsets")
        heir.wait_for("tripped")
        zombie.send_signal(signal.SIGCONT)
        assert "transaction failed" in zombie.wait_for("after a failure")["cause"]
        # The heir is now evicted in turn, but its offsets were accepted, so its commit may still land.
        group = site.settings.kafka.group
        site.wait(lambda: len(site.admin.describe_consumer_groups([group])[group].result().members) == 1, "")
        heir.send_signal(signal.SIGCONT)
        zombie.wait_for("worker ready", 2)
        heir.wait_for("worker ready", 2)
    site.check()
    zombie.stop()
    heir.stop()


@pytest.mark.long
def test_open_windows_close_once_after_a_kill_with_no_more_traffic(site):
    first = site.ready_worker(trip="SIGKILL:outcomes:offsets")
    site.visit(500)
    assert first.wait(120) == -signal.SIGKILL
    assert site.read("outcomes") == []
    second = site.worker()
    assert second.wait_for("worker ready")["open_windows"] > 0
    assert site.check()["rewarded"]


@pytest.mark.long
def test_scaling_with_full_memory_and_during_a_restore(site):
    site.configure(join={"max_memory_mb": 0.05, "max_decision_delay_s": float("inf")})
    with site.traffic():
        first = site.ready_worker()
        site.wait(lambda: metrics(first)["outcomes_overflow"], "full memory")
        restoring = site.worker(trip="restore")
        restoring.wait_for("tripped")
        assert not restoring.events("worker ready")
        workers = [first, restoring, site.ready_worker()]
        restoring.wait_for("worker ready")
        workers += [site.worker(), site.worker()]
        site.wait(lambda: sorted(metrics(each)["partitions"] for each in workers) == [0, 1, 1, 1, 1], "5")
        workers.pop(0).kill()
        workers.pop().stop()
        workers.pop().stop()
        site.wait(lambda: [metrics(each)["partitions"] for each in workers] == [2, 2], "2 workers")
    site.check()
    for worker in workers:
        worker.stop()


@pytest.mark.long
def test_an_instance_id_ends_its_predecessors_transaction_and_refuses_a_twin(site):
    patient = {"session.timeout.ms": "600000", "max.poll.interval.ms": "600000"}
    site.configure(kafka={"instance_id": "w0", "client": patient | {"transaction.timeout.ms": "600000"}})
    with site.traffic():
        assert site.worker(trip="SIGKILL:outcomes:offsets").wait(120) == -signal.SIGKILL
        second = site.ready_worker()  # long before either timeout
        third = site.worker()
        assert "kafka.instance_id" in refusal(second)
        third.wait_for("worker ready")
    site.check()


def test_sigterm_hands_over_at_once_also_with_an_instance_id(site):
    patient = {
        "session.timeout.ms": "600000",
        "max.poll.interval.ms": "600000",
        "heartbeat.interval.ms": "200",
    }
    workers = []
    for name in "ab":
        site.configure(kafka={"instance_id": name, "client": patient})
        workers.append(site.ready_worker())
    site.wait(lambda: [metrics(each)["partitions"] for each in workers] == [2, 2], "two shards each")
    workers[0].stop()
    site.visit(200)
    site.check()  # long before its session would end


@pytest.mark.long
def test_a_frozen_learner_is_fenced_and_decisions_go_on_meanwhile(site):
    site.configure(kafka={"client": site.settings.kafka.client | {"transaction.timeout.ms": "60000"}})
    site.ready_worker().stop()
    with site.traffic():
        zombie = site.worker(trip="SIGSTOP:model:all records")
        zombie.wait_for("tripped")
        heir = site.ready_worker()
        site.wait(lambda: metrics(heir)["decisions"], "decisions")
        zombie.send_signal(signal.SIGCONT)
        zombie.wait_for("reading the model again after a failure")
    site.check()
