"""The commit protocol under seeded faults. To replay one: `SEED=n pytest tests/worker -k schedules`."""

import os
from collections import Counter

import msgspec
import orjson
import pytest
import structlog

from banditstream.errors import ClusterError
from banditstream.worker import member
from tests.worker.simulation import Simulation, run_schedule

SCHEDULES = 400


@pytest.fixture(autouse=True)
def quiet():
    with structlog.testing.capture_logs():
        yield


def served(seed=0, seconds=4, workers=1, **traffic):
    simulation = Simulation(seed)
    for _ in range(workers):
        simulation.start()
    simulation.traffic(seconds, **traffic)
    simulation.run(seconds)
    simulation.drain()
    return simulation


def test_random_schedules_lose_and_double_nothing(monkeypatch):
    seen = Counter()
    for seed in [int(os.environ["SEED"])] if "SEED" in os.environ else range(SCHEDULES):
        # Small pieces make transactions that go on reading after they have begun to write.
        monkeypatch.setattr(member, "PIECE", 2 if seed % 2 else 1000)
        try:
            seen += run_schedule(seed)
        except Exception as error:
            raise AssertionError(f"the schedule with SEED={seed} failed") from error
    if "SEED" not in os.environ:
        steps = [f"{fault} in {at}" for fault in ("crash", "freeze") for at in ("read", "offsets", "commit")]
        wanted = [*steps, "fenced", "timed out", "answer lost", "abort", "full", "fold", "stale", "rewarded"]
        assert [name for name in wanted if seen[name] < 10] == []


def test_a_seed_replays_its_schedule():
    assert run_schedule(7) == run_schedule(7) != run_schedule(10)


def _change(entries, at, **fields):
    entries[at] = entries[at]._replace(value=orjson.dumps(orjson.loads(entries[at].value) | fields))


@pytest.mark.parametrize(
    ("role", "damage", "fault"),
    [
        ("decisions", lambda entries: entries.pop(0), "lost decision"),
        ("decisions", lambda entries: entries.insert(0, entries[0]), "doubled decision"),
        ("outcomes", lambda entries: entries.pop(0), "lost outcome"),
        ("outcomes", lambda entries: entries.append(entries[0]), "doubled outcome"),
        ("outcomes", lambda entries: _change(entries, 0, rewards=[7.0]), "wrong reward"),
        ("outcomes", lambda entries: _change(entries, 0, user="x"), "altered outcome"),
        ("dead_letters", lambda entries: entries.pop(0), "lost dead letter"),
        ("dead_letters", lambda entries: entries.append(entries[0]), "doubled dead letter"),
    ],
)
def test_the_audit_notices_damage(role, damage, fault):
    simulation = served(seconds=10)
    simulation.check()
    damage(simulation.cluster.logs[role][0].entries)
    assert simulation.audit().faults[fault]


def test_the_audit_notices_a_model_that_is_slightly_off():
    simulation = served(seconds=10, churn=1)
    audit = simulation.check()
    for part in ("rows", "archive"):
        engine = simulation.stored().engine
        getattr(engine.ledger, part)[:] *= 1 + 1e-5
        with pytest.raises(AssertionError, match="away from the outcomes"):
            audit.check_model(engine)


def test_workers_learn_from_each_other_within_a_second():
    simulation = Simulation(0, checkpoint_s=0.25)
    members = [simulation.members[simulation.start()] for _ in range(3)]
    simulation.traffic(10, every_s=0.1)
    simulation.run(4)
    for _ in range(6):
        committed = simulation.stored().engine.sharing.learned
        simulation.run(1)
        assert min(member.follower.engine.sharing.learned for member in members) >= committed > 0


def test_state_and_restores_follow_what_is_live_and_not_the_history():
    simulation, sizes = served(workers=2), []
    model = simulation.cluster.logs["model"][0]
    for _ in range(3):
        simulation.traffic(150, churn=1)
        simulation.run(150)
        for link in list(simulation.members):
            simulation.stop(link)
        link = simulation.start()
        member = simulation.members[link]
        while not member.status.serving:
            member.step()
        engine, keys = member.follower.engine, {entry.key: entry.value for entry in model.entries}
        sizes.append(
            {
                "live keys": sum(value is not None for value in keys.values()),
                "rows": engine.ledger.size,
                "arm numbers": len(engine.pool.arms.numbers),
                **{role: link.readers[role].records_read for role in ("model", "decisions", "clicks")},
            }
        )
    limits = {"live keys": 60, "rows": 60, "arm numbers": 100, "model": 2500, "decisions": 80, "clicks": 80}
    assert all(size[name] < limit for size in sizes for name, limit in limits.items()), sizes
    assert (
        len(model.entries) > 3 * limits["model"] and simulation.count("decisions") > 50 * limits["decisions"]
    )
    simulation.drain()
    simulation.check()


def test_a_worker_frozen_for_longer_than_tombstones_last_restores_the_model():
    simulation = served(workers=2, churn=0)
    frozen = next(iter(simulation.members))
    member = simulation.members.pop(frozen)
    simulation.traffic(10, churn=1)
    simulation.run(10)
    simulation.drain()
    simulation.cluster.sleep(3600)
    simulation.cluster.logs["model"][0].compact(tombstones=False)
    simulation.members[frozen] = member
    simulation.drain()
    assert member.status.serving
    simulation.check()


@pytest.mark.parametrize("role", ["impressions", "clicks", "decisions", "model"])
def test_records_that_open_windows_need_are_missed_loudly(role):
    simulation = Simulation(0)
    link = simulation.start()
    simulation.traffic(6, visits=20)
    simulation.run(4)
    simulation.stop(link)
    simulation.run(6)
    for log in simulation.cluster.logs[role]:
        log.cut(log.end)
    link = simulation.start()
    with pytest.raises(ClusterError, match=f"{role}.*--accept-loss"):
        simulation.run(2)
    simulation.stop(link)
    simulation.start(accept_loss=True)
    simulation.drain()
    closed = [orjson.loads(value) for *_, value in simulation.cluster.read("outcomes")]
    assert any(outcome.get("excluded") == "lost" for outcome in closed) or role == "decisions"


def test_checkpoints_that_list_nothing_of_retired_arms_open_whole_and_are_then_completed():
    simulation = served(seconds=10, churn=1)
    entries = simulation.cluster.logs["model"][0].entries
    for at, entry in enumerate(entries):
        if entry.key.startswith(b"partition/"):
            fields = msgspec.msgpack.decode(entry.value[26:])
            del fields["retired"]
            entries[at] = entry._replace(value=entry.value[:26] + msgspec.msgpack.encode(fields))

    def restart():
        simulation.stop(*simulation.members)
        simulation.start()
        simulation.drain()

    restart()
    simulation.check()
    entries[:] = [entry for entry in entries if entry.key != b"archive/0"]
    with pytest.raises(ClusterError, match="has lost the archive"):
        restart()
