"""`model forget` on real Kafka. The audit solves the remaining outcomes directly."""

import signal
import time

import orjson
import pytest

from tests.worker.live import Site, metrics
from tests.worker.test_damage import cut


@pytest.fixture
def site(kafka, tmp_path):
    with Site(kafka, tmp_path, join={"max_decision_delay_s": float("inf")}) as fresh:
        yield fresh


def now_ms():
    time.sleep(0.005)
    return int(1000 * time.time())


def test_a_wild_range_and_a_user_leave_no_trace_though_arms_were_folded_and_the_learner_is_killed(site):
    first = site.ready_worker()
    site.visit(300)
    since = now_ms()
    wild = [
        {"id": f"w{n}", "ts": since, "context": [1e9] * 6, "shown": {"arms": [site.pool[n]]}}
        for n in range(20)
    ]
    site.produce("impressions", wild)
    site.produce("clicks", [{"id": each["id"], "ts": since, "reward": 99_999} for each in wild])
    site.visit(300)
    until = now_ms()
    site.visit(300)
    site.drain()
    for _ in range(3):
        site.replace_arm()
    site.wait(lambda: site.stored().knowledge.cells.archive.size, "a fold")
    first.stop()

    def forgotten(outcome):
        return since <= outcome["ts"] < until or outcome["user"] == "7"

    stored = orjson.loads(site.run("model", "forget", "--since", since, "--until", until, "--json").finish())
    assert stored == {"in_force": False, "kept_until": None}
    assert site.worker(trip="SIGKILL:model:offsets").wait(120) == -signal.SIGKILL
    worker = site.ready_worker()
    assert "out of the live model" in site.run("model", "forget", "--user", 7).finish()
    learned = site.audit(forgotten=forgotten).counts["learned"]
    assert site.learned() == learned < 600
    site.wait(lambda: metrics(worker)["model_outcomes"] == learned, "the worker to use it")
    site.visit(50)
    site.check(forgotten=forgotten)


@pytest.mark.long
def test_it_says_what_it_cannot_reach(site):
    worker, began = site.ready_worker(), now_ms()
    site.visit(100)
    site.drain()
    worker.stop()
    learned, (end,) = site.learned(), site.ends("lessons").values()
    cut(site, "lessons")
    refused = site.run("model", "forget", "--since", began)
    assert (
        refused.returncode == 1 and "cannot be taken out" in refused.log and site.ends("lessons") == {0: end}
    )
    assert "this user's stay" in site.run("model", "forget", "--user", 7).finish()
    site.ready_worker()
    site.drain()
    assert site.learned() == learned > 0
