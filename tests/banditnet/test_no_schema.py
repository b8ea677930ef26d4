"""A deployment with no schema trains on its own log and serves the policy. The shop is simulated."""

# ruff: noqa: E402

import numpy as np
import orjson
import pytest

from tests import needs

torch = needs.module("torch", "banditnet")

from banditstream import Client
from banditstream.banditnet import Options, train
from banditstream.banditnet.from_log import read_feedback
from banditstream.inference import save_policy
from benchmarks.banditnet_shop import Shop, record
from tests.engine.rig import T0, Rig


def untidy(shop):
    """Now and then a value of the wrong kind, a bare id or an unpublished product: all are allowed."""

    def visit(ts):
        made = shop.visit(ts)
        first, kind = made["candidates"][0], shop.sent % 100
        if kind == 0:
            made["context"]["hour"] = "noon"
        elif kind == 1:
            made["context"] = [None, [1.0]][shop.sent // 100 % 2]
        elif kind == 2:
            first["features"]["score"] = "high"
        elif kind == 3:
            made["candidates"][0] = first["id"]
        elif kind == 4:
            shop.truth[made["id"]]["unpublished"], first["id"] = 0.0, "unpublished"
        return made

    return visit


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    torch.set_num_threads(1)
    shop, folder = Shop(seed=0, ctr=0.2), tmp_path_factory.mktemp("recording")
    log = record(shop, 6000, folder, untidy(shop))
    feedback = read_feedback(log)
    assert any("taken as missing" in note and "'hour'" in note for note in log.notes)
    result = train(feedback, options=Options(hidden=(32,), steps=400, translations=(0.8,)))
    return shop, folder, feedback, result


def serving(policy, arms):
    rig = Rig((), model={}, buckets={"holdout": 0.0, "deploy": 1.0})
    rig.arms(*arms)
    rig.alone.decider.policy = policy
    return rig


@pytest.mark.parametrize("batch", [1, 300])
def test_it_is_served_as_it_was_trained(trained, batch):
    _, folder, feedback, result = trained
    arms, outcomes = (
        list(map(orjson.loads, (folder / f"{name}.jsonl").read_bytes().splitlines()))
        for name in ("arms", "outcomes")
    )
    rig, fields = serving(result.export(), arms), ("id", "user", "ts", "context", "candidates")
    visits = [{name: each.get(name) for name in fields} for each in outcomes[:300]]
    decisions = [each for at in range(0, 300, batch) for each in rig.decide(*visits[at : at + batch])]
    with torch.no_grad():
        chances = result.chosen.policy.logged(feedback, np.arange(300))[0].softmax(dim=1).cpu().numpy()
    pools = [[feedback.arms[arm] for arm in pool] for pool in feedback.candidates(np.arange(300))[0]]
    expected = [chances[row, pools[row].index(each["arms"][0])] for row, each in enumerate(decisions)]
    assert [each["propensities"][0] for each in decisions] == pytest.approx(expected, abs=1e-3)


def test_a_request_without_candidates_is_offered_the_whole_pool(trained, monkeypatch):
    monkeypatch.setattr("banditstream.engine.deciding.wide._OFFERS_AT_ONCE", 100)
    shop, policy = trained[0], trained[3].export()
    arms = shop.restock(20)
    visits = [shop.visit(T0) for _ in range(50)]
    unlisted, listed = (
        serving(policy, arms).decide(*(each | {"candidates": candidates} for each in visits))
        for candidates in (None, sorted(arm["id"] for arm in arms))
    )
    assert [each["arms"] for each in unlisted] == [each["arms"] for each in listed]
    assert len({each["arms"][0] for each in listed}) > 1


def test_a_worker_and_a_client_serve_it_on_products_that_came_later(trained, deployment, tmp_path):
    shop, policy = trained[0], trained[3].export()
    save_policy(policy, tmp_path / "policy")
    deployment.configure(
        model={"context_dim": None, "arm_dim": None},
        buckets={"holdout": 0.0, "deploy": 1.0, "deploy_policy": str(tmp_path / "policy")},
    )
    deployment.produce("arms", shop.restock(200))
    deployment.start("worker").wait_for("worker ready")
    visits = [shop.visit(None) for _ in range(500)]
    deployment.produce("impressions", visits)
    decided = {each["id"]: each for each in deployment.read("decisions", at_least=500)}
    assert {each["policy"] for each in decided.values()} == {policy.digest}
    # The score alone earns 1.5.
    assert shop.lift({name: each["arms"][0] for name, each in decided.items()}) > 1.9
    with Client(deployment.config) as client:
        for visit in visits[:100]:
            ours, theirs = client.decide_json(orjson.dumps(visit)), decided[visit["id"]]
            assert ours.arms == theirs["arms"]
            assert ours.propensities == pytest.approx(theirs["propensities"], abs=1e-3)
