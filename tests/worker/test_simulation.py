"""The commit protocol under seeded faults. To replay one: `SEED=n pytest tests/worker -k schedules`."""

import os
from collections import Counter

import orjson
import pytest
import structlog

from banditstream.engine.learning import journal
from banditstream.errors import ClusterError
from banditstream.following import tenure
from banditstream.formats import journal as journal_format
from banditstream.worker import shift
from tests.worker.simulation import Simulation, run_schedule

SCHEDULES, WIDE_SCHEDULES, REWARD_SCHEDULES = 220, 24, 16


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setattr(shift, "_RELAYING_WAIT_S", 0.05)  # simulated time passes only in waits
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
    for seed in [int(os.environ["SEED"])] if "SEED" in os.environ else range(SCHEDULES + WIDE_SCHEDULES):
        # Small pieces make transactions that go on reading after they have begun to write.
        monkeypatch.setattr(shift, "PIECE", 2 if seed % 2 else 1000)
        # And small limits make snapshots, changes of several transactions, and statistics that are kept.
        small = seed % 5 < 2
        monkeypatch.setattr(journal, "MOST_RECORDS", 12 if small else 2000)
        monkeypatch.setattr(journal_format, "PART_BYTES", 500 if small else 900_000)
        monkeypatch.setattr(tenure, "PARTS_AT_ONCE", 3)
        monkeypatch.setattr(tenure, "KEEP_EVERY_MS", 4000 if small else 86_400_000)
        try:
            seen += run_schedule(seed, wide=seed >= SCHEDULES)
        except Exception as error:
            raise AssertionError(f"the schedule with SEED={seed} failed") from error
    if "SEED" not in os.environ:
        steps = [f"{fault} in {at}" for fault in ("crash", "freeze") for at in ("read", "offsets", "commit")]
        faults = [*steps, "fenced", "answer lost", "abort"]
        wanted = [
            *faults,
            *(f"learner {fault}" for fault in faults),
            "timed out",
            "overflow",
            "fold",
            "stale",
        ]
        wanted += ["rewarded", "relayed", "forgot", "logged", "conflict", "slots_hidden"]
        assert [name for name in wanted if seen[name] < 5] == []


def test_random_schedules_credit_every_event_once(monkeypatch):
    monkeypatch.setattr(tenure, "KEEP_EVERY_MS", 4000)
    seen = Counter()
    for seed in [int(os.environ["SEED"])] if "SEED" in os.environ else range(REWARD_SCHEDULES):
        try:
            seen += run_schedule(seed, seconds=8, wide=seed % 4 == 3, rewards=True)
        except Exception as error:
            raise AssertionError(f"the schedule with SEED={seed} failed") from error
    if "SEED" not in os.environ:
        wanted = ("corrections", "credit/", "taken back", "fold", "forgot", "crash in produce", "fenced")
        assert [name for name in wanted if seen[name] < 5] == []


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
        stored = simulation.stored()
        getattr(stored.knowledge.cells, part)[:] *= 1 + 1e-5
        with pytest.raises(AssertionError, match="away from the outcomes"):
            audit.check_model(stored)


def test_workers_learn_from_each_other_within_a_second():
    simulation = Simulation(0, checkpoint_s=0.25)
    members = [simulation.members[simulation.start()] for _ in range(3)]
    simulation.traffic(12, every_s=0.1)
    simulation.run(6)
    for _ in range(6):
        committed = simulation.stored().knowledge.cells.standing.learned
        simulation.run(1)
        assert min(member.deciders.main.offer.learned for member in members) >= committed > 0


@pytest.mark.long
def test_state_and_restores_follow_what_is_live_and_not_the_history(monkeypatch):
    monkeypatch.setattr(journal, "MOST_RECORDS", 40)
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
            simulation.run(0.01)
        knowledge, read = member.keeper.replica.journal.knowledge, Counter()
        for each in (link, member.keeper.replica.waiter.link):
            read.update({role: reader.records_read for (role, _), reader in each.readers.items()})
        sizes.append(
            {
                "live keys": len({entry.key for entry in model.entries}),
                "rows": len(knowledge.cells.rows) + len(knowledge.left),
                "arm names": len(member.deciders.names.ids),
                **{role: read[role] for role in ("model", "arms", "lessons", "decisions")},
                "relay": link.readers["relay", "scan"].records_read,
            }
        )
    limits = {"live keys": 90, "rows": 60, "arm names": 100, "model": 90, "arms": 20, "lessons": 20}
    limits |= {"decisions": 100, "relay": 100}
    assert all(size[name] < limit for size in sizes for name, limit in limits.items()), sizes
    assert all(simulation.count(role) > 5 * limits[role] for role in ("model", "arms", "decisions", "relay"))
    simulation.drain()
    simulation.check()


def test_a_worker_that_compaction_overtakes_catches_up_at_a_snapshot(monkeypatch):
    monkeypatch.setattr(journal, "MOST_RECORDS", 5)
    simulation = served(workers=2, churn=0)
    frozen = next(iter(simulation.members))
    member = simulation.members.pop(frozen)
    simulation.traffic(20, churn=1)
    simulation.run(20)
    simulation.drain()
    simulation.cluster.logs["model"][0].compact(tombstones=False)
    simulation.members[frozen] = member
    simulation.drain()
    assert member.status.serving
    simulation.check()


@pytest.mark.parametrize("role", ["impressions", "clicks", "decisions", "relay", "model"])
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


def test_decisions_and_outcomes_go_on_while_the_second_thread_stands_still():
    simulation = served()
    (member,) = simulation.members.values()
    before, offer, member.keeper.step = simulation.count("outcomes"), member.deciders.main.offer, lambda: 0.5
    simulation.traffic(10, churn=1)
    simulation.run(16)
    outcomes = [orjson.loads(value) for *_, value in simulation.cluster.read("outcomes")]
    assert member.deciders.main.offer is offer and len(outcomes) > before + 100
    assert len({each["pool"] for each in outcomes}) > 10
    assert not any(each.get("stale") for each in outcomes)
    del member.keeper.step
    simulation.drain()
    simulation.check()
