"""What 0.1.0 stored opens whole. `released/` holds bytes that it really wrote."""

import gzip
import json
import urllib.request
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner
from confluent_kafka import TopicPartition

from banditstream import LinUCB, load_policy
from banditstream.cli import main
from banditstream.features.conjoint import load_conjoint
from banditstream.kafka import clients, topics
from tests.deployment import wait_until
from tests.recording.folders import read
from tests.worker.live import Site, metrics, refusal

RELEASED = Path(__file__).parent / "released"
STORED = msgspec.msgpack.decode(gzip.decompress((RELEASED / "deployment.msgpack.gz").read_bytes()))
PROBE = np.linspace(0.1, 1, 6)[None]


class Released(Site):
    """The stopped deployment, with every record at its old offset, and without the topics that came later."""

    def add_arm(self):
        pass

    def __enter__(self):
        super().__enter__()
        kafka = self.settings.kafka
        for future in self.admin.delete_topics([*map(self.topic, ("relay", "lessons", "ledger"))]).values():
            future.result()
        wait_until(
            lambda: sum(not each.partitions for each in topics.inspect_topics(kafka)) == 3, "the deletion"
        )
        producer = clients.producer(kafka, {"transactional.id": kafka.group})
        producer.init_transactions(60)
        for role, records in STORED["topics"].items():
            for partition, own in groupby(
                sorted(records, key=lambda record: record[:2]), lambda record: record[0]
            ):
                self._put_back(producer, role, partition, list(own))
        group = clients.consumer(kafka, {"group.id": kafka.group})
        offsets = [TopicPartition(self.topic(role), *place) for role, *place in STORED["commits"]]
        group.commit(offsets=offsets, asynchronous=False)
        group.close()
        self.sent = 350
        return self

    def _put_back(self, producer, role, partition, records):
        """A gap was a transaction's marker, so a transaction ends there."""
        prefixes = STORED["prefix"].encode(), self.settings.kafka.topic_prefix.encode()
        runs = [list(run) for _, run in groupby(enumerate(records), lambda pair: pair[1][1] - pair[0])]
        for run in runs:
            if len(runs) == 1:
                return self.produce(
                    role,
                    [(key, value.replace(*prefixes)) for _, (*_, key, value) in run],
                    partition=partition,
                )
            producer.begin_transaction()
            for _, (*_, key, value) in run:
                producer.produce(self.topic(role), value, key, partition)
            producer.commit_transaction(60)


@pytest.fixture
def site(kafka, tmp_path):
    join = {"window_s": 25.0, "grace_s": 2.0, "max_decision_delay_s": float("inf")}
    with Released(kafka, tmp_path, 2, join=join) as released:
        yield released


def test_a_stopped_deployment_goes_on_with_its_model_windows_and_totals_whole(site):
    for role, records in STORED["topics"].items():
        assert sorted((each.partition(), each.offset()) for each in site.messages(role)) == sorted(
            tuple(each[:2]) for each in records
        )
    old_worker = clients.consumer(
        site.settings.kafka,
        {
            "group.id": site.settings.kafka.group,
            "partition.assignment.strategy": "range",
            "auto.offset.reset": "latest",
        },
    )
    old_worker.subscribe([site.topic("impressions")])
    wait_until(lambda: old_worker.poll(0.1) or old_worker.assignment(), "an old worker to be in the group")
    first = site.worker(trip="SIGKILL:outcomes:offsets")
    first.wait_for("waiting until the workers of 0.1.0")
    assert not first.events("worker ready")
    old_worker.close()
    assert first.wait_for("worker ready")["open_windows"] == 100
    first.wait(120)
    workers, sidecar = [site.worker(), site.worker()], site.start("sidecar")
    counts = site.check()
    assert (counts["outcomes"], counts["dead_letters"]) == (351, 1)
    outcomes = {each["id"]: each for each in site.read("outcomes")}
    assert outcomes["early"]["rewards"] == [1] and any(
        outcomes[f"e{n}"]["rewards"] == [1] for n in range(200, 300)
    )
    assert sum(metrics(each)["impressions_relayed"] for each in workers) == 0
    assert site.stored().knowledge.pool.size == 19

    def totals():
        with urllib.request.urlopen(sidecar.wait_for('"url"')["url"] + "/report") as response:
            buckets = json.load(response)["buckets"].values()
        return [sum(each[name] for each in buckets) for name in ("impressions", "clicks")]

    site.wait(lambda: totals() == [351, counts["rewarded"]], "the sidecar's totals")
    refused = site.run("model", "forget", "--since", outcomes["e0"]["ts"])
    assert "cannot be taken out" in refusal(refused)


def test_its_model_policy_and_feature_files_give_the_same_answers():
    answers = {
        "model": LinUCB.load(RELEASED / "export.npz").score(PROBE),
        "policy": load_policy(RELEASED / "policy.npz").probabilities(PROBE),
        "features": load_conjoint(RELEASED / "features.npz").users.transform(PROBE),
    }
    for name, then in json.loads((RELEASED / "answers.json").read_text()).items():
        np.testing.assert_allclose(np.ravel(answers[name]), then, rtol=1e-6)


def test_its_recording_replays_to_the_same_outcomes_and_is_a_log_with_whole_pools(tmp_path):
    (tmp_path / "s.toml").write_text("[model]\ncontext_dim = 6\narm_dim = 6\n[join]\nwindow_s = 25\n")
    recording, config = str(RELEASED / "recording"), ["--config", str(tmp_path / "s.toml")]
    assert (
        CliRunner().invoke(main, ["replay", recording, "--out", str(tmp_path / "out"), *config]).exit_code
        == 0
    )
    now = {each["id"]: each for each in read(tmp_path / "out/outcomes.jsonl")}
    then = list(
        map(json.loads, gzip.decompress((RELEASED / "recording/outcomes.jsonl.gz").read_bytes()).splitlines())
    )
    facts = ("arms", "rewards", "propensities", "bucket", "pool")
    assert len(then) == 200 and all(now[each["id"]][name] == each[name] for each in then for name in facts)
    judged = CliRunner().invoke(main, ["evaluate", recording, "--policy", "random", *config])
    assert judged.exit_code == 0 and "partly known" not in judged.output
