"""The pool changes one arm at a time, and the decider's model follows it without a solve."""

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.engine.learning import solver
from banditstream.engine.pool import Pool
from banditstream.features.encoders import Vectors
from banditstream.formats.decisions import arm_term, pool_number
from banditstream.formats.records import unkeyed
from banditstream.model import POLICIES, posterior
from banditstream.model.solved import Solved
from banditstream.model.state import get_lanes
from tests.engine.rig import T0, Rig, impression


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.sampled_from([None, "retired", 1, 2, 3]), st.integers(0, 3)),
        max_size=40,
    )
)
def test_the_pool_behaves_like_a_dictionary(steps):
    pool, naive = Pool(Vectors(1, "arm")), {}
    for at, (arm, fate, clock) in enumerate(steps):
        record = {
            "id": arm,
            "features": [at],
            "retired": fate == "retired",
            "expires": T0 + fate if type(fate) is int else None,
        }
        pool.read(unkeyed("arms", [orjson.dumps(record)]))
        pool.expire(T0 + clock)
        naive[arm] = at, fate
        naive = {
            arm: own
            for arm, own in naive.items()
            if own[1] is None or (own[1] != "retired" and own[1] > clock)
        }
        assert {int(arm): own for arm, (own,) in zip(pool.ids, pool.features, strict=True)} == {
            a: own[0] for a, own in naive.items()
        }
        assert all(pool.ids[pool.positions[arm]] == str(arm) for arm in naive) and len(
            pool.positions
        ) == 2 * len(naive)
        assert pool.number == pool_number(sum(arm_term(str(arm)) for arm in naive))


def trained(arms, **model):
    rig, rng = Rig(arms=[], model={"context_dim": 2, "arm_dim": 2, **model}), np.random.default_rng(0)
    rig.arms(*({"id": n, "features": rng.random(2).tolist()} for n in range(arms)))
    rig.decide(*(impression(n, context=[1, rng.random()], candidates=[n % 7, 7]) for n in range(300)))
    rig.tick(*({"id": n, "ts": T0} for n in range(0, 300, 4)))
    rig.tick(after_s=700)
    rig.decide(*(impression(-n, rig.now, candidates=[0, 1]) for n in range(1, 20)))
    rig.tick()
    return rig


@pytest.mark.parametrize("policy", POLICIES)
def test_placed_arms_score_as_a_whole_solve_would_have_them(policy):
    rig = trained(15, policy=policy, alpha=1.0, ridge=2.0, shared_ridge=3.0)
    decider = rig.alone.decider
    solver.Solver(decider).solve(rig.knowledge)
    decider.refresh()
    rig.arms(
        {"id": 12, "retired": True},
        *({"id": n, "features": [n, 1]} for n in range(100, 140)),
        {"id": 13, "features": [5, 5]},
    )
    decider.refresh()
    whole, everyone = (
        Solved(rig.knowledge.cells.spec, rig.knowledge.totals(decider.pool.lineup())),
        np.arange(54),
    )
    np.testing.assert_allclose(
        get_lanes(decider.scorer._chooser._state, everyone), get_lanes(whole.state, everyone), rtol=1e-9
    )


def test_a_solve_of_only_the_arms_with_outcomes_equals_the_librarys_of_all():
    rig = trained(60)
    model, solved = rig.model(), Solved(rig.knowledge.cells.spec, rig.knowledge.totals())
    (means,), (widths,) = model.score([[1, 0]])
    lanes = get_lanes(solved.state, np.arange(60))
    np.testing.assert_allclose([lanes[:, 1], lanes[:, 3] ** 0.5], [means, widths], rtol=1e-7)


def test_deciding_solves_nothing_and_a_changed_arm_costs_one_arms_work(monkeypatch):
    rig, placed, of = trained(5000), [], posterior.ArmTerms.of
    rig.decide(impression("first", rig.now))
    monkeypatch.setattr(posterior, "invert", None)
    monkeypatch.setattr(
        posterior.ArmTerms, "of", lambda terms, arms, v: placed.append(len(arms)) or of(terms, arms, v)
    )
    for n in range(5):
        rig.arms({"id": f"new{n}", "features": [1, 2]}, {"id": 100 + n, "features": [3, 4]})
        (decision,) = rig.decide(impression(f"e{n}", rig.now, candidates=["unknown", f"new{n}"]))
        assert decision["arms"] == [f"new{n}"] and decision["pool_size"] == 5001 + n
    assert placed == [2] * 5
    assert rig.alone.decider.batch_limit >= 1000
