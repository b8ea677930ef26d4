"""A client's deciding against the worker's, with no Kafka. All traffic is simulated."""

from collections import Counter
from random import Random

import orjson
import pytest

from banditstream.client.crowd import Crowd
from banditstream.client.desk import Desk
from banditstream.engine.learning.solver import Solvers
from banditstream.errors import InputError
from banditstream.formats.events import decode
from banditstream.formats.records import unkeyed
from tests.engine.rig import T0, Rig, impression

ARMS = [{"id": name, "features": {"size": len(name)}} for name in ("a", "bb", "ccc", "dddd", 'e"é', "7")]
MODELS = {"exact": {"context_dim": 2}, "wide": {}}
BUCKETS = {"holdout": 0.2, "deploy": 0.2, "control": 0.2}


def rig_of(model, buckets=BUCKETS):
    rig = Rig(arms=(), model=MODELS[model], buckets=buckets)
    rig.arms(*ARMS)
    return rig


def desk_beside(rig):
    desk = Desk(rig.engine.settings)
    desk.deciders.pools.start_from(rig.alone.deciders.pools)
    Solvers(desk.deciders.get).solve(rig.alone.journal.models)
    return desk


def decide(desk, now_ms=T0, **request):
    return desk.decide(decode(desk.kind, orjson.dumps(request, option=orjson.OPT_INDENT_2)), now_ms)


def visit(model, number, random):
    event = {"id": f"e{number}", "ts": T0, "user": random.choice([None, "", number, f"ü{number}"])}
    event |= {"context": [1.0, random.random()], "placement": ["banner", None][number % 2]}
    listed = [arm["id"] for arm in random.sample(ARMS, 4)] + random.choice([[], [], ["unknown"], [7, "a"]])
    if model == "wide":
        event["context"] = random.choice([{"geo": {"city": f"c{number % 3}"}}, None, event["context"]])
        listed[0] = {"id": random.choice([listed[0], "new"]), "features": {"score": random.random()}}
    return event | {
        "candidates": random.choice([listed, listed, listed, None]),
        "slots": random.choice([1, 3, 9]),
    }


def teach(rig, outcomes):
    rig.tick(*({"id": each["id"], "ts": T0, "arm": each["arms"][0]} for each in outcomes[::3]))
    rig.rewards()
    rig.now = T0


@pytest.mark.parametrize("model", MODELS)
def test_it_decides_as_a_worker_does_and_its_log_teaches_the_same(model):
    worker, joiner, random = rig_of(model), rig_of(model), Random(0)
    for first in (0, 80):
        desk = desk_beside(joiner)
        for number in range(first, first + 80):
            event = visit(model, number, random)
            (theirs,), (decision, record) = worker.decide(event), decide(desk, **event)
            assert (decision.arms, decision.bucket) == (theirs["arms"], theirs["bucket"])
            assert theirs.get("placement") == event["placement"]
            assert joiner.decide(record) == [theirs | {"logged": True}]
        for rig in (worker, joiner):
            teach(rig, rig.out["decisions"][first:])
    assert worker.learned == joiner.learned > 50  # of the half without a placement
    assert {each["bucket"] for each in joiner.out["outcomes"]} == {"learn", *BUCKETS}


@pytest.mark.parametrize("model", MODELS)
def test_each_slot_keeps_to_its_exclusions(model):
    desk, seen = desk_beside(rig_of(model, {"holdout": 1})), Counter()
    request = {"context": [1, 0], "candidates": ["a", "bb", "ccc", 7], "slots": 3}
    for number in range(200):
        decision, _ = decide(desk, id=number, **request, excluded_by_slot=[["a", "bb"], [7, "ccc"]])
        assert decision.propensities == [0.5] * 3 and len(set(decision.arms)) == 3
        seen[*decision.arms[:2]] += 1
    assert seen.keys() == {("ccc", "a"), ("ccc", "bb"), ("7", "a"), ("7", "bb")} and min(seen.values()) > 30
    everything = request["candidates"]
    assert len(decide(desk, **request, excluded_by_slot=[[], everything])[0].arms) == 1
    with pytest.raises(InputError, match="excluded_by_slot"):
        decide(desk, **request, excluded_by_slot=[everything])


def test_a_fault_in_a_wide_request_is_named():
    desk = desk_beside(rig_of("wide"))
    for request, cause in [
        ({"context": 5, "candidates": ["a"]}, "context must be an object"),
        ({"candidates": [{"features": {}}]}, r"candidates\[0\].*id"),
        ({"candidates": []}, "none of the candidates"),
    ]:
        with pytest.raises(InputError, match=cause):
            decide(desk, **request)


def test_each_request_meets_the_present_pool_and_model():
    rig = rig_of("wide")
    desk, request = desk_beside(rig), {"candidates": ["a", "bb", "late"], "slots": 3}

    def offered():
        return sorted(decide(desk, **request)[0].arms)

    assert offered() == ["a", "bb"]
    many = [b'{"id": "x%d", "features": {"size": 1}}' % number for number in range(500)]
    desk.read_arms(unkeyed("arms", [*many, b'{"id": "late"}']))
    assert offered() == ["a", "bb", "late"]
    desk.read_arms(unkeyed("arms", [b'{"id": "a", "expires": %d}' % T0]))
    assert offered() == ["bb", "late"]
    teach(rig, rig.decide(*(impression(f"e{number}", context={}) for number in range(9))))
    Solvers(desk.deciders.get).solve(rig.alone.journal.models)
    assert orjson.loads(decide(desk, **request)[1])["chosen"]["model"] == rig.learned > 0


def test_a_retry_gets_the_first_answer_while_its_window_lasts():
    desk = desk_beside(rig_of("wide"))
    first, _ = decide(desk, id=1, candidates=["a"])
    assert decide(desk, T0 + 600_000, id="1", candidates=["bb"]) == (first, None)
    assert decide(desk, T0 + 600_001, id=1, candidates=["bb"])[0].arms == ["bb"]


class Topic:
    def __init__(self):
        self.end = 0

    def partition_counts(self):
        return {"impressions": 1}

    def ask_offsets(self, *_, **__):
        return lambda _, end=self.end: {0: end}


def test_the_crowd_follows_this_process_s_share_and_ignores_its_idle_hours():
    topic, own = Topic(), 0
    crowd = Crowd(topic)
    for clients, each, expected in [(1, 50, 1), (20, 50, 20), (20, 0, 20), (4, 50, 4)]:
        for _ in range(80):
            own, topic.end = own + each, topic.end + 50 * clients
            estimate = crowd.estimate(own, topic.end)
        assert estimate == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("model", MODELS)
def test_twenty_clients_give_a_new_arm_little_more_than_one_would(model):
    rig, random = Rig(arms="ab", model=MODELS[model], buckets={"holdout": 0.5}), Random(0)
    context = [1.0, 0.5] if model == "exact" else {}
    for step in range(20):
        shown = rig.decide(*(impression(f"{step}-{n}", context=context) for n in range(200)))
        rate = {"a": 0.15, "b": 0.05}
        rig.tick(*({"id": each["id"], "ts": T0} for each in shown if random.random() < rate[each["arms"][0]]))
        rig.rewards()
        rig.now, rig.horizons = T0, Rig().horizons

    def shown_new(clients, crowd):
        count = 0
        for client in range(clients):
            desk = desk_beside(rig)
            desk.deciders.main.pool.read(unkeyed("arms", [b'{"id": "new"}']))
            desk.deciders.main.scorer.weigh(crowd)
            visits = (
                decide(desk, id=f"{client}/{n}", user=n, context=context) for n in range(2000 // clients)
            )
            count += sum((decision.arms, decision.bucket) == (["new"], "learn") for decision, _ in visits)
        return count

    alone, together, unaware = shown_new(1, 1), shown_new(20, 20), shown_new(20, 1)
    assert alone > 0 and together <= alone + 25 < unaware, (alone, together, unaware)
