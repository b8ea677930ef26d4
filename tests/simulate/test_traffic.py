"""Simulated readers and a worker process, on real Kafka."""

import threading
from collections import Counter

import orjson
import pytest

from banditstream import RelativeCtr
from banditstream.simulate import read_labelled
from banditstream.simulate.fitting import table_events
from banditstream.simulate.readers import Readers
from banditstream.simulate.traffic import run_readers
from tests import needs
from tests.deployment import Deployment, wait_until

NO_DIMENSIONS = {"context_dim": None, "arm_dim": None}


def start_worker(deployment):
    deployment.start("worker").wait_for("worker ready", timeout_s=300)


def simulate(deployment, *arguments):
    return orjson.loads(deployment.start("simulate", "--json", *arguments).finish(300))


def test_a_worker_learns_the_letters_with_one_decision_and_one_outcome_each(deployment):
    letters = needs.data("uci/letter.csv.gz")
    deployment.configure(model={"context_dim": 17, "arm_dim": 0}, buckets={"holdout": 0.2})
    start_worker(deployment)
    settings = deployment.settings
    readers = Readers(table_events(settings, read_labelled(letters), 1, 0), settings.join)
    # Readers wait for their decisions, so that a busy machine makes this slower and not different.
    run_readers(settings.kafka, readers, threading.Event(), events=100_000, rate=4000, max_unanswered=500)
    outcomes = deployment.read("outcomes", at_least=100_000)
    asked = Counter(impression["id"] for impression in deployment.read("impressions"))
    assert len(asked) == asked.total() == readers.counts.decisions == 100_000
    assert Counter(decision["id"] for decision in deployment.read("decisions")) == asked
    assert Counter(outcome["id"] for outcome in outcomes) == asked
    lift = RelativeCtr()
    lift.add(
        *zip(
            *((o["user"], o["bucket"], o["rewards"][0]) for o in outcomes if "excluded" not in o), strict=True
        )
    )
    assert lift.report()["buckets"]["learn"]["relative_ctr"] > 10


@pytest.mark.long
def test_named_features_and_slots_work_in_shadow_and_then_live(deployment):
    schema = {"age": "number", "device": ["phone", "tv"], "city": {"type": "hashed", "buckets": 4}}
    features = {"context": schema, "arm": {"new": "boolean"}}
    deployment.configure(model=NO_DIMENSIONS, features=features, join={"window_s": 5})
    start_worker(deployment)
    site = "--events", 1500, "--rate", "inf", "--slots", 2, "--ctr", 0.2, "--users", 100, "--click-delay", 0.1
    shadow = simulate(deployment, *site, "--shadow", "--arms", 8)
    live = simulate(deployment, *site, "--arms", 5)
    outcomes = deployment.read("outcomes", at_least=3000)
    rewards = Counter()
    for outcome in outcomes:
        rewards[outcome["bucket"] == "shadow"] += sum(outcome["rewards"])
    assert rewards == {True: shadow["clicks"], False: live["clicks"]} and live["clicks"] > 300
    assert not deployment.read("dead_letters")
    # The second run retired the three arms that only the first one had.
    assert [arm["id"] for arm in deployment.read("arms") if arm.get("retired")] == ["a5", "a6", "a7"]


def test_readers_keep_coming_without_a_worker_and_stop_cleanly(deployment):
    readers = deployment.start("simulate", "--json", "--rate", 200)
    wait_until(lambda: len(deployment.read("impressions")) >= 50, "impressions")
    counts = orjson.loads(readers.stop())
    assert counts["impressions"] == len(deployment.read("impressions")) and counts["decisions"] == 0


def test_missing_topics_are_named(kafka, tmp_path):
    with Deployment(kafka, tmp_path, partitions=None) as deployment:
        process = deployment.run("simulate", "--events", 1)
    assert process.returncode == 1 and "banditstream topics create" in process.log
