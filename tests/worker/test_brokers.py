"""Three brokers of this module's own, to kill and freeze. They also listen with TLS and SASL."""

import signal

import pytest
from confluent_kafka.admin import NewTopic

from banditstream.kafka import topics
from tests.worker.live import Site, get, metrics, refusal


@pytest.fixture(scope="module")
def brokers(cluster):
    quick = {"broker.session.timeout.ms": 4000, "broker.heartbeat.interval.ms": 500}
    with cluster(3, secure=True, properties=quick, heap_mb=384) as running:
        yield running


@pytest.mark.long
def test_tls_with_sasl_works_and_no_password_is_shown(brokers, tmp_path):
    with Site(brokers.secure_address, tmp_path, client=brokers.secure_client, log={"level": "debug"}) as site:
        wrong = "not-" + brokers.password[::-1]
        site.configure(
            kafka={"client": brokers.secure_client | {"sasl.password": wrong, "debug": "conf,security"}}
        )
        refused = site.worker()
        refused.wait_for("Invalid username or password")
        site.configure(kafka={"client": brokers.secure_client})
        worker = site.ready_worker()
        site.visit(200)
        site.check()
        shown = get(worker, "/metrics")[1] + worker.stop()
        assert "SASL" in refusal(refused)
        shown += worker.log + refused.log + refused.output
        assert brokers.password not in shown and wrong not in shown


TOKENS = """
import base64, time

def token(_):
    parts = '{"alg":"none"}', '{"sub":"tester","iat":1000000000,"exp":4000000000}'
    text = "".join(base64.urlsafe_b64encode(part.encode()).decode().rstrip("=") + "." for part in parts)
    return text, time.time() + 3600
"""


@pytest.mark.long
def test_a_named_function_gives_oauth_tokens(brokers, tmp_path, monkeypatch):
    (tmp_path / "made_up_tokens.py").write_text(TOKENS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    client = {key: brokers.secure_client[key] for key in ("security.protocol", "ssl.ca.location")}
    client |= {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": "made_up_tokens:token"}
    with Site(brokers.secure_address, tmp_path, client=client, log={"level": "debug"}) as site:
        worker = site.ready_worker()
        site.visit(200)
        assert site.check()["rewarded"]
        assert "eyJhbGci" not in worker.stop() + worker.log


@pytest.mark.long
def test_the_coordinator_dies_mid_transaction_and_takes_the_clicks_topic_with_it(brokers, tmp_path):
    with Site(brokers.address, tmp_path, join={"max_decision_delay_s": float("inf")}) as site:
        site.ready_worker().stop()
        (tmp_path / "second").mkdir()
        group = site.settings.kafka.group
        node = site.admin.describe_consumer_groups([group])[group].result().coordinator.id
        site.configure(kafka={"topics": {"clicks": "clicks-on-one-broker"}})
        alone = NewTopic(site.topic("clicks"), 4, replica_assignment=[[node]] * 4)
        site.admin.create_topics([alone])[alone.topic].result()
        worker = site.ready_worker(trip="SIGSTOP:decisions:offsets")
        site.visit(500)
        worker.wait_for("tripped")
        brokers.kill(node)
        try:
            worker.send_signal(signal.SIGCONT)
            site.wait(lambda: len(site.admin.list_topics(timeout=30).brokers) == 2, "two live brokers")
            with Site(brokers.address, tmp_path / "second") as second:  # no weaker for being made now
                found = topics.inspect_topics(second.settings.kafka)
                assert {(each.replicas, each.config["min.insync.replicas"]) for each in found} == {(3, "2")}

            def resolved():
                # The transaction may outlast the change of coordinator or time out. If it times out, the
                # restore needs the clicks, so the worker must wait for them and not look ready.
                seen = metrics(worker)
                waiting = seen["restores_after_failure"] and not seen["ready"]
                return seen["decisions"] == 500 or waiting

            site.wait(resolved, "decisions without the coordinator, or a restore that waits")
            assert metrics(worker)["outcomes"] == 0
        finally:
            brokers.start(node)
        assert site.check()["rewarded"]
        worker.stop()


@pytest.mark.long
def test_a_worker_is_not_ready_while_kafka_is_silent_and_can_stop_or_resume(brokers, tmp_path):
    def signal_brokers(number):
        for process in brokers._running.values():
            process.send_signal(number)

    with Site(brokers.address, tmp_path) as site:
        workers = [site.worker(), site.worker()]
        with site.traffic():
            site.wait(lambda: all(metrics(each)["outcomes"] for each in workers), "both workers to serve")
            signal_brokers(signal.SIGSTOP)
            try:
                site.wait(lambda: all(get(each, "/readyz")[0] == 503 for each in workers), "unreadiness")
                assert get(workers[0], "/healthz")[0] == 200
                workers.pop().stop(timeout_s=25)  # Kubernetes waits 30 s
            finally:
                signal_brokers(signal.SIGCONT)
            site.wait(lambda: get(workers[0], "/readyz")[0] == 200, "readiness")
        site.check()
