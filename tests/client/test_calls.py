"""A client on real Kafka, before any worker has run."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from banditstream import Client
from banditstream.errors import ClusterError, InputError
from tests.client.shop import ARMS, CONTEXT, arm
from tests.deployment import Deployment, wait_until


def test_it_decides_with_no_worker_and_logs_what_it_chose(client, deployment):
    slate = client.decide(np.array(CONTEXT), user="u", candidates=[*ARMS[:3], "unknown"], slots=2, id=7)
    other = client.decide_json(b'{"context": [1, 0, 0, 0, 0, 0], "secret": 1}')
    assert slate.id == "7" and len({*slate.arms} & {*ARMS[:3]}) == len(slate.propensities) == 2
    assert client.decide([0] * 6, id="7") == slate
    assert client.reward(7, 2.5, arm=slate.arms[1]) is None
    client.close()
    logged = {each["id"]: each for each in deployment.read("impressions")}
    assert logged.keys() == {"7", other.id} and "secret" not in logged[other.id]
    chosen = logged["7"]["chosen"]
    assert (chosen["arms"], chosen["propensities"]) == (slate.arms, slate.propensities)
    assert chosen["bucket"] == slate.bucket and logged["7"]["candidates"] == ARMS[:3]
    (click,) = deployment.read("clicks")
    assert (click["id"], click["reward"], click["arm"]) == (7, 2.5, slate.arms[1])
    assert {
        "decisions": 2,
        "retries": 1,
        "decisions_dropped": 0,
        "rewards": 1,
    }.items() <= client.counts.items()
    assert not client.ready
    with pytest.raises(ClusterError, match="closed"):
        client.decide(CONTEXT)


def test_bad_input_is_named_and_nothing_is_logged(client, deployment):
    for call, cause in [
        (lambda: client.decide([1.0]), "context has 1 numbers"),
        (lambda: client.decide([np.nan] * 6), r"context\[0\]"),
        (lambda: client.decide(object()), "context: JSON has no object"),
        (lambda: client.decide(CONTEXT, slots=0), "slots"),
        (lambda: client.decide(CONTEXT, candidates=["x"]), "none of the candidates"),
        (lambda: client.decide(CONTEXT, candidates=[ARMS[0], "x" * 256] * 4100), "too large"),
        (lambda: client.decide_json(b'{"ts": 17, "context": [0, 0, 0, 0, 0, 0]}'), "ts 17 is before"),
        (lambda: client.decide_json(b"{"), "not JSON"),
        (lambda: client.reward("e", np.nan), "reward must be a finite number"),
        (lambda: client.reward(None), "id"),
        (lambda: client.report_json(b'{"id": "e", "outage": [0, 1]}'), "outage"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()
    client.close()
    assert deployment.read("impressions") == deployment.read("clicks") == []


def test_it_takes_a_shops_rules_and_events(deployment):
    deployment.configure(
        model={"context_dim": None, "arm_dim": None}, rewards={"events": {"click": 1, "purchase": "revenue"}}
    )
    listed = [{"id": name, "features": {"score": np.float32(0.5)}} for name in "abc"]
    with Client(deployment.settings) as client:
        slate = client.decide(
            {}, user="u", candidates=listed, slots=3, placement="cart", exclude=["a"], pin={7: 0}
        )
        assert slate.arms in (["7", "b", "c"], ["7", "c", "b"]) and slate.propensities[0] == 1
        client.reward(None, arm="b", user="u", event="purchase", event_id="order-1", amount=19.9)
        for call, cause in [
            (lambda: client.reward(slate.id, arm="b", event="purchase"), "amount"),
            (lambda: client.decide({}, candidates=[object()]), "candidates: JSON has no object"),
            (lambda: client.decide({}, candidates=["a"] * 10_001), "candidates.*10000"),
        ]:
            with pytest.raises(InputError, match=cause):
                call()
    ((logged,), (click,)) = deployment.read("impressions"), deployment.read("clicks")
    assert (logged["placement"], logged["pin"], logged["chosen"]["arms"]) == ("cart", {"7": 0}, slate.arms)
    assert click.pop("ts") and click == {
        "arm": "b",
        "user": "u",
        "event": "purchase",
        "event_id": "order-1",
        "amount": 19.9,
    }


def test_it_follows_the_pool(client, deployment):
    deployment.produce("arms", [{"id": ARMS[0], "retired": True}, arm("new")])
    wanted = {"new", *ARMS[1:]}
    wait_until(lambda: {*client.decide(CONTEXT, slots=10).arms} == wanted, "the new pool")


def test_in_an_event_loop_a_report_is_awaited(client, deployment):
    async def report():
        await asyncio.gather(client.reward("1"), client.not_shown("2", arm="a"), client.activate("3"))

    asyncio.run(report())
    clicks = sorted(deployment.read("clicks"), key=lambda click: click.pop("ts") and click["id"])
    assert clicks == [
        {"id": "1"},
        {"id": "2", "arm": "a", "shown": False},
        {"id": "3", "activate": True},
    ]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_and_forked_children_each_log_their_own(client, deployment):
    def visit(_):
        client.reward(client.decide(CONTEXT).id)

    children = []
    with ThreadPoolExecutor(4) as threads:
        visits = threads.map(visit, range(200))
        for _ in range(2):
            if not (child := os.fork()):
                try:
                    list(map(visit, range(10)))
                    client.close()
                finally:
                    os._exit(client.counts["decisions"])
            children.append(child)
        list(visits)
    assert [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children] == [10, 10]
    client.close()
    ids = [each["id"] for each in deployment.read("impressions")]
    assert len(ids) == len(set(ids)) == 220
    assert sorted(ids) == sorted(each["id"] for each in deployment.read("clicks"))


def test_missing_topics_are_named_unless_it_is_told_not_to_wait(kafka, tmp_path):
    with Deployment(kafka, tmp_path, partitions=None) as deployment:
        with pytest.raises(ClusterError, match="topics create"):
            Client(deployment.settings)
        with Client(deployment.settings, wait=False) as client:
            with pytest.raises(ClusterError, match="no model yet"):
                client.decide(CONTEXT)
            deployment.partitions = 1
            deployment.__enter__()
            wait_until(lambda: client.ready, "the client")
