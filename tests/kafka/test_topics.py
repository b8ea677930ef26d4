import signal
import socket
import subprocess
import sys

import orjson
import pytest
from confluent_kafka.admin import NewTopic

from banditstream.errors import SettingsError
from banditstream.kafka import clients, topics
from banditstream.settings import parse_settings
from tests.deployment import Deployment, wait_until


@pytest.fixture
def bare(kafka, tmp_path):
    with Deployment(kafka, tmp_path, partitions=None) as deployment:
        yield deployment


def shapes(deployment):
    return {topic.role: topic for topic in topics.inspect_topics(deployment.settings.kafka)}


def test_creating_topics_is_safe_to_repeat(bare):
    bare.configure(join={"window_s": 30 * 86_400})
    first, second = (orjson.loads(bare.run("topics", "create", "--json").finish()) for _ in range(2))
    assert [topic["created"] for topic in first["topics"] + second["topics"]] == [True] * 11 + [False] * 11
    found = shapes(bare)
    assert {role for role, topic in found.items() if topic.partitions == 12} == set(topics.PARTITIONED)
    assert {role for role, topic in found.items() if topic.config["cleanup.policy"] == "compact"} == {
        "arms",
        "ledger",
        "model",
        "sidecar",
    }
    assert int(found["decisions"].config["retention.ms"]) > 60 * 86_400_000


def test_existing_topics_set_the_count_and_their_faults_are_named(bare):
    admin = clients.admin(bare.settings.kafka)
    existing = [NewTopic(bare.topic("clicks"), 3), NewTopic(bare.topic("model"), 2)]
    for future in admin.create_topics(existing).values():
        future.result()
    wait_until(lambda: shapes(bare)["model"].partitions, "the topics")
    assert bare.run("topics", "create").returncode == 1 and shapes(bare)["impressions"].partitions == 3
    process = bare.run("topics", "create", "--partitions", 5)
    for fault in ("5 partitions asked for", "model has 2 partitions", "set cleanup.policy=compact"):
        assert fault in process.log


def test_short_retention_is_a_problem_and_unequal_counts_are_none(deployment):
    found = shapes(deployment)
    assert topics.problems(deployment.settings, found.values()) == []
    found["clicks"] = found["clicks"]._replace(partitions=5)
    found["decisions"].config["retention.ms"] = "1000"
    (retention,) = topics.problems(deployment.settings, found.values())
    assert "decisions has retention.ms=1000" in retention


def test_deleting_one_deployment_spares_another(deployment, bare):
    topics.create_topics(bare.settings, 1)
    topics.delete_topics(bare.settings.kafka)
    wait_until(lambda: not shapes(bare)["arms"].partitions, "the topics to go")
    assert all(topic.partitions for topic in shapes(deployment).values())


def test_two_roles_cannot_share_a_topic():
    with pytest.raises(SettingsError, match="same name"):
        topics.create_topics(parse_settings({"kafka": {"topics": {"clicks": "impressions"}}}))


def test_ctrl_c_does_not_wait_for_a_broker_that_is_gone(tmp_path):
    program = "from banditstream import cli, kafka; import banditstream.kafka.topics; "
    program += "kafka.topics.ANSWER_S = 3000; cli.main()"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(120)
        config = Deployment(f"127.0.0.1:{listener.getsockname()[1]}", tmp_path).config
        command = [sys.executable, "-c", program, "topics", "create", "--config", config]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        for _ in range(4):  # the first attempt to connect can come before the command starts to wait
            listener.accept()[0].close()
    with process:
        try:
            process.send_signal(signal.SIGINT)
            log = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode == 1 and "Aborted!" in log and "Traceback" not in log
