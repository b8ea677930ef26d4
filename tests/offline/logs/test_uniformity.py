import numpy as np
import pytest

from banditstream.errors import InputError
from banditstream.offline.logs import LogOptions, open_log
from tests import needs

pl = needs.module("polars", "offline")


def rows(**columns):
    return open_log(pl.DataFrame(columns | {"reward": 0}), options=LogOptions(uniform=True)).summary.rows


@pytest.mark.parametrize(("count", "users"), [(120, None), (5000, None), (5000, 10), (5000, 2000)])
def test_arms_shown_90_to_10_are_refused(count, users):
    rng = np.random.default_rng(0)
    columns = {"user": rng.integers(users, size=count)} if users else {}
    with pytest.raises(InputError, match=r"contradict --uniform: arm '[ab]' was shown \S+ times, .* about"):
        rows(arm=rng.choice(["a", "b"], count, p=[0.9, 0.1]), **columns)


def test_a_fixed_order_is_refused_though_every_arm_is_shown_as_often():
    with pytest.raises(InputError, match="in slot 1"):
        rows(arm=["a", "b"] * 100, slot=[1, 2] * 100)


def test_a_candidate_that_is_never_shown_is_refused():
    with pytest.raises(InputError, match="arm 'z' was shown 0 times, and uniform draws would give about 100"):
        rows(arm=list("abcdefghi") * 111 + ["a"], candidates="a b c d e f g h i z")


def test_arms_that_come_and_go_need_their_candidates():
    arms, candidates = ["a", "b"] * 400 + ["a", "c"] * 50, ["a b"] * 800 + ["a c"] * 100
    assert rows(arm=arms, candidates=candidates) == 900
    with pytest.raises(InputError, match="its candidates if they varied"):
        rows(arm=arms)


def test_the_logs_own_propensities_may_contradict_it():
    assert rows(arm=list("abc"), propensity=[0.33, 1 / 3, None]) == 3
    with pytest.raises(InputError, match=r"row 2: the propensity is 0\.9, which contradicts --uniform"):
        rows(arm=["a", "b"], propensity=[0.5, 0.9])


@pytest.mark.parametrize("seed", range(10))
def test_uniform_slates_from_varying_pools_pass_in_any_order(seed):
    rng = np.random.default_rng(seed)
    pools = [rng.permutation(size + 3)[:size] for size in rng.integers(3, 40, 12)]
    visits = [pools[at] for at in rng.integers(12, size=1000)]
    frame = pl.DataFrame(
        {
            "arm": np.concatenate([rng.permutation(pool)[:3] for pool in visits]),
            "slot": [1, 2, 3] * len(visits),
            "candidates": [pool.tolist() for pool in visits for _ in range(3)],
        }
    )
    assert rows(**frame.sort("arm").to_dict()) == 3000


@pytest.mark.parametrize("seed", range(10))
def test_an_ab_test_that_draws_once_for_each_user_passes(seed):
    rng = np.random.default_rng(seed)
    users = np.repeat(np.arange(300), rng.lognormal(3, 1.5, 300).astype(int) + 1)
    assert rows(user=users, arm=rng.integers(2 + seed, size=300)[users]) == len(users)
