"""Clusters as teams have them: managed, careless, too small, or with a broker down."""

import threading
from concurrent.futures import Future

import pytest
import structlog
from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from banditstream.errors import ClusterError, SettingsError
from banditstream.kafka import clients, topics, transactions
from banditstream.kafka.ports import Commit, Interrupted
from banditstream.operations.doctor import Doctor
from banditstream.settings import parse_settings
from tests.deployment import Deployment, wait_until

_SERVERLESS = {"cleanup.policy", "retention.ms", "retention.bytes", "max.message.bytes"}
# Stand-ins that refuse as the vendors' policies do. The broker behind is real.
POLICIES = {
    "MSK Serverless": lambda key, value: (
        key in _SERVERLESS and (key != "max.message.bytes" or int(value) <= 8 << 20)
    ),
    "Confluent Cloud": lambda key, value: key != "segment.bytes" or int(value) >= 50 << 20,
}


def enforce(monkeypatch, allowed):
    class Managed(AdminClient):
        def create_topics(self, new_topics, **options):
            (topic,) = new_topics
            if all(allowed(*setting) for setting in topic.config.items()):
                return super().create_topics(new_topics, **options)
            refusal = Future()
            refusal.set_exception(KafkaException(KafkaError(KafkaError.POLICY_VIOLATION, "not in this plan")))
            return {topic.topic: refusal}

    monkeypatch.setattr(clients, "AdminClient", Managed)


def faults(settings):
    return " ".join(message for _, level, message in Doctor(settings).findings() if level == "fault")


@pytest.mark.parametrize("vendor", POLICIES)
def test_topics_go_without_the_tuning_that_a_service_refuses(kafka, tmp_path, monkeypatch, vendor):
    enforce(monkeypatch, POLICIES[vendor])
    with structlog.testing.capture_logs() as logs, Deployment(kafka, tmp_path) as site:
        found = topics.inspect_topics(site.settings.kafka)
        assert topics.problems(site.settings, found) == []
        refused = {
            key for line in logs if line.get("topic") == site.topic("model") for key in line["refused"]
        }
        (model,) = (topic.config for topic in found if topic.role == "model")
        for key, value in topics.wanted_config(site.settings, "model").items():
            assert (key in refused) != POLICIES[vendor](key, value)
            assert key in refused or model[key] == value
        assert (topics.check_for_worker(site.settings) < 2 << 20) == (vendor == "MSK Serverless")


def test_no_topic_is_made_without_a_setting_that_keeps_its_state(kafka, tmp_path, monkeypatch):
    enforce(monkeypatch, lambda key, value: value != "compact")
    site = Deployment(kafka, tmp_path, partitions=None)
    with site, pytest.raises(ClusterError, match="not in this plan"):
        topics.create_topics(site.settings)
    assert not any(topic.partitions for topic in topics.inspect_topics(site.settings.kafka))


def test_unclean_leader_election_is_a_fault_in_doctor_and_at_start(deployment):
    entry = ConfigEntry("unclean.leader.election.enable", "true", incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", deployment.topic("decisions"), incremental_configs=[entry])
    admin = clients.admin(deployment.settings.kafka)
    admin.incremental_alter_configs([resource])[resource].result()
    fix = "set unclean.leader.election.enable=false"
    wait_until(lambda: fix in faults(deployment.settings), "the fault")
    with pytest.raises(ClusterError, match=fix):
        topics.check_for_worker(deployment.settings)


def test_one_broker_with_the_stock_transaction_log_is_named_as_the_cause(cluster, tmp_path):
    stock = {"transaction.state.log.replication.factor": 3, "transaction.state.log.min.isr": 2}
    with cluster(properties=stock, heap_mb=256) as lone:
        settings = Deployment(lone.address, tmp_path).settings
        assert "cannot do transactions" in faults(settings)
        for step in (topics.create_topics, topics.check_for_worker):
            with pytest.raises(ClusterError, match=r"replication\.factor=3 and 1 live"):
                step(settings)


@pytest.mark.parametrize("text", ["s3cret.t0ken", "s3cret t0ken", "os:s3cret", "os:sep"])
def test_a_callback_that_is_no_function_is_refused_unseen(text):
    kafka = parse_settings(
        {"kafka": {"bootstrap_servers": "127.0.0.1:1", "client": {"oauth_cb": text}}}
    ).kafka
    with pytest.raises(SettingsError, match="oauth_cb must name a function") as refusal:
        clients.producer(kafka)
    assert text not in str(refusal.value) and refusal.value.__context__ is None


def test_offsets_that_never_return_end_the_transaction(deployment, monkeypatch):
    """The three-broker test meets this in librdkafka itself, but not on every run."""
    released = threading.Event()

    class Stuck(Producer):
        def send_offsets_to_transaction(self, *_):
            released.wait()

    monkeypatch.setattr(clients, "Producer", Stuck)
    writer = transactions.Transactions(deployment.settings.kafka)
    first = writer.connect()
    with monkeypatch.context() as briefly, pytest.raises(Interrupted, match="got no answer"):
        briefly.setattr(transactions, "_CALL_S", 0.01)
        writer.commit([], [Commit("relay", 0, 0, "")], None)
    released.set()
    assert writer.connect() is not first
