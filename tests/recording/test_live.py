"""Recording and feeding, on real Kafka."""

import json
import time

import numpy as np
import pytest

from banditstream import LinUCB
from banditstream.kafka import clients
from banditstream.operations.live import read_model
from tests.deployment import wait_until
from tests.recording.folders import read, traffic, write


def _now_ms():
    return int(time.time() * 1000)


def _share_of(worker):
    return len(worker.events("worker ready")[-1]["partitions"])


def _live_model(deployment):
    return read_model(deployment.settings).model()


def _abort(deployment, value):
    producer = clients.producer(deployment.settings.kafka, {"transactional.id": deployment.config.stem})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(deployment.topic("impressions"), json.dumps(value), value["id"])
    producer.flush(60)
    producer.abort_transaction(60)


# A retired arm is folded with the priors and slot effects of that moment, so only one run retires one.
@pytest.mark.parametrize(
    ("priors", "slots", "retired"),
    [({"ridge": 1.0, "shared_ridge": 1.0}, 1, ["a0"]), ({}, 2, [])],
    ids=["a retirement", "tuned priors and slots"],
)
@pytest.mark.long
def test_a_live_run_of_two_workers_replays_to_the_same_outcomes_and_model(
    deployment, tmp_path, priors, slots, retired
):
    deployment.configure(
        model={"context_dim": 3, "arm_dim": 2, **priors},
        buckets={"holdout": 0.1, "deploy": 0.1},
        join={"window_s": 5.0, "grace_s": 2.0},
    )
    rng = np.random.default_rng(0)
    arms = [{"id": f"a{n}", "features": [1, rng.random()]} for n in range(7)]
    deployment.produce("arms", arms[:6])
    workers = [deployment.start("worker") for _ in range(2)]
    for worker in workers:
        worker.wait_for("worker ready", timeout_s=300)
    wait_until(lambda: list(map(_share_of, workers)) == [2, 2], "the workers to share the partitions")

    extras = [{}] * 5 + [{"slots": slots}, {"candidates": ["a1", "a2", "a3"]}, {"shown": {"arms": ["a4"]}}]
    for wave in range(10):
        if wave == 4:
            deployment.produce("arms", [arms[6], *((arm, None) for arm in retired)])
            _abort(deployment, {"id": "aborted", "ts": _now_ms(), "context": [1, 0, 0]})
        now_ms, visits, clicks = _now_ms(), [], []
        for n in range(300 * wave, 300 * wave + 300):
            ts = now_ms - 120_000 * (n % 100 == 1)  # too old to be displayed
            dated = {"ts": ts} if n % 7 else {}
            visits.append(
                {"id": n, "user": n % 500, "context": [1, *rng.random(2).tolist()], **dated, **extras[n % 8]}
            )
            if n % 100 != 1:
                kinds = [{}, {"arm": f"a{n % 7}", "reward": 2}, {"shown": False}, {"ts": ts + 65_000}]
                drawn = rng.random(4) < (0.2, 0.3, 0.02, 0.02)
                clicks += [
                    {"id": n, "ts": ts + 50, **kind} for kind, on in zip(kinds, drawn, strict=True) if on
                ]
        deployment.produce("clicks", clicks)  # first, so that no busy machine delays one past its window
        deployment.produce("impressions", [*visits, visits[2], (str(visits[0]["id"]), "not\njson")])
        time.sleep(0.8)
    live = deployment.read("outcomes", at_least=3000)
    for worker in workers:
        worker.stop()

    folder, out = tmp_path / "recording", tmp_path / "out"
    saved = json.loads(deployment.start("record", folder, "--json").finish())["lines"]
    assert list(saved.values()) == [7 + len(retired), 3020, len(deployment.read("clicks")), 3000, 3000]
    deployment.start("replay", folder, "--out", out).finish(300)

    def facts(outcomes):
        own = ("model", "decided", "seq", "would_choose")
        return {o["id"]: {name: value for name, value in o.items() if name not in own} for o in outcomes}

    replayed = read(out / "outcomes.jsonl")
    assert len(replayed) == len(live) == 3000
    assert facts(replayed) == facts(live) == facts(read(folder / "outcomes.jsonl"))
    assert {o.get("excluded") for o in live} == {None, "stale", "not_shown"}
    assert sum(sum(o["rewards"]) for o in live) > 500
    assert len(read(out / "dead-letters.jsonl")) == len(deployment.read("dead_letters"))

    ours, theirs, contexts = LinUCB.load(out / "model.npz"), _live_model(deployment), rng.random((50, 3))
    assert ours.arms == theirs.arms == [f"a{n}" for n in range(len(retired), 7)]
    np.testing.assert_allclose(ours.score(contexts), theirs.score(contexts), rtol=0, atol=1e-9)


@pytest.mark.long
def test_a_worker_learns_from_an_old_recording_that_is_fed_to_it(deployment, tmp_path):
    deployment.configure(model={"context_dim": 2, "arm_dim": 0}, join={"max_decision_delay_s": 120.0})
    files = traffic(1000, every_s=60)
    files["clicks"] = [
        {"id": v["id"], "ts": v["ts"] + (1000, 9000)[n % 2]} for n, v in enumerate(files["impressions"])
    ]
    folder = write(tmp_path / "recording", **files)
    sent = json.loads(deployment.start("replay", folder, "--to-kafka", "--speed", "inf", "--json").finish())
    assert sent == {"arms": 3, "impressions": 1000, "clicks": 1000}
    deployment.start("worker")
    outcomes = deployment.read("outcomes", at_least=1000, timeout_s=300)
    assert {o["id"]: (o["rewards"], o.get("excluded")) for o in outcomes} == {
        f"e{n}": ([1 - n % 2], None) for n in range(1000)
    }
