"""The estimators on arrays."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.errors import InputError
from banditstream.offline.estimators import Accumulator, Predictions
from tests import needs


def evidence(*columns, **more):
    accumulator = Accumulator()
    accumulator.add(*columns, **more)
    return accumulator


def random_log(seed, rows=2000):
    rng = np.random.default_rng(seed)
    logging, target = rng.dirichlet(np.full(4, 5), (2, rows))
    shown = np.arange(rows), rng.multinomial(1, logging).argmax(axis=1)
    return (rng.random(rows) < 0.1 + 0.1 * shown[1]).astype(float), logging[shown], target[shown]


def test_ips_snips_and_the_interval_agree_with_vw_estimators():
    needs.module("estimators", "test")
    from estimators.bandits import gaussian, ips, snips

    log = random_log(0, 50_000)
    peers = ips.Estimator(), snips.Estimator(), gaussian.Interval()
    for reward, propensity, probability in zip(*log, strict=True):
        for peer in peers:
            peer.add_example(propensity, reward, probability)
    ours = evidence(*log)
    assert ours.estimate("ips").value == pytest.approx(peers[0].get(), rel=1e-12)
    assert ours.estimate("snips").value == pytest.approx(peers[1].get(), rel=1e-12)
    low, high = peers[2].get()
    ends = ours.estimate("ips").low, ours.estimate("ips").high
    assert ends == pytest.approx((low, high), abs=0.03 * (high - low))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 1000), st.floats(1, 100) | st.floats(-100, -1), st.floats(0.1, 10))
def test_snips_is_equivariant_and_ips_is_not(seed, shift, scale):
    rewards, *rest = random_log(seed, 200)
    plain, moved = evidence(rewards, *rest), evidence(scale * rewards + shift, *rest)
    assert moved.estimate("snips").value == pytest.approx(scale * plain.estimate("snips").value + shift)
    ips = plain.estimate("ips")
    miss = moved.estimate("ips").value - (scale * ips.value + shift)
    assert miss == pytest.approx(shift * (ips.mean_weight - 1))
    assert abs(miss) > 1e-6


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 1000), st.integers(0, 500))
def test_merged_parts_equal_the_whole(seed, cut):
    columns = [*random_log(seed, 500), np.arange(500) % 70]
    merged = evidence(*(column[:cut] for column in columns))
    merged.merge(evidence(*(column[cut:] for column in columns)))
    whole = evidence(*columns).estimate("snips")
    for name in ("value", "low", "high", "gain_low", "mean_weight", "effective_rows", "rows"):
        assert getattr(merged.estimate("snips"), name) == pytest.approx(getattr(whole, name))


def test_the_formulas_on_a_log_small_enough_to_check_by_eye():
    predictions = Predictions(np.array([0.5, 0.5, 0.0, 1.0]), np.array([0.2, 0.4, 0.6, 0.8]))
    known = evidence([1, 0, 1, 0], [0.5, 0.25, 0.5, 0.5], [1, 0.25, 0.5, 0.5], predictions=predictions)
    values = {name: known.estimate(name).value for name in ("ips", "snips", "dm", "dr")}
    assert values == pytest.approx({"ips": 3 / 4, "snips": 3 / 5, "dm": 0.5, "dr": 0.5 + 0.5 / 4})
    assert known.estimate("ips").mean_weight == 5 / 4
    assert known.estimate("ips").effective_rows == pytest.approx(25 / 7)


@pytest.mark.parametrize("propensity", [np.nan, 0, -0.1, 1.01])
def test_an_unusable_propensity_is_refused_by_row(propensity):
    accumulator = evidence([0, 1], [0.5, 0.5], [0.5, 0.5])
    with pytest.raises(InputError, match="row 4: the propensity"):
        accumulator.add([0, 1], [0.5, propensity], [0.5, 0.5])
    assert accumulator.rows == 2


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (([np.inf], [0.5], [0.5]), "row 1: the reward"),
        (([1], [0.5], [np.nan]), "row 1: the policy's probability"),
        (([1, 0], [0.5], [0.5]), "equally long"),
    ],
)
def test_other_bad_input_names_its_cause(columns, cause):
    with pytest.raises(InputError, match=cause):
        evidence(*columns)


def test_a_deterministic_log_supports_only_its_own_policy():
    rewards, certain = np.arange(1000) % 2, np.ones(1000)
    other = evidence(rewards, certain, np.arange(1000) % 5 > 0).estimate("snips")
    assert (other.value, other.low, other.high, other.status) == (None, None, None, "unsupported")
    assert "no support" in other.flag
    same = evidence(rewards, certain, certain).estimate("snips")
    assert (same.value, same.status, same.gain_low, same.gain_high) == (0.5, "ok", 0, 0)


def test_tiny_propensities_are_flagged_beside_s_and_the_effective_rows():
    rewards, propensities, probabilities = random_log(1)
    assert evidence(rewards, propensities, probabilities).estimate("ips").status == "ok"
    propensities[:3] = 1e-6
    found = evidence(rewards, propensities, probabilities).estimate("ips")
    assert found.status == "weak"
    assert "effective rows" in found.flag
    assert found.effective_rows < 4
    assert found.mean_weight > 100


def test_wrong_propensities_show_in_s():
    rewards, propensities, probabilities = random_log(2)
    assert "mean weight" in evidence(rewards, propensities / 2, probabilities).estimate("snips").flag
    assert evidence(rewards, propensities, probabilities / 4).estimate("snips").value is None


def test_no_rows_and_no_clicks_give_no_false_certainty():
    assert Accumulator().estimate("ips").status == "unsupported"
    found = evidence(np.zeros(1000), np.full(1000, 0.5), np.full(1000, 0.5)).estimate("snips")
    assert (found.value, found.low, found.status) == (0, 0, "weak")
    assert 0.003 < found.high < 0.005


def test_copies_of_a_users_row_do_not_narrow_the_interval():
    log, users = random_log(3, 500), [f"u{n}" for n in range(500)]
    copies = [np.repeat(column, 20) for column in log]
    once, by_user, by_row = (
        found.estimate("snips")
        for found in (evidence(*log, users), evidence(*copies, np.repeat(users, 20)), evidence(*copies))
    )
    assert by_user.high - by_user.low == pytest.approx(once.high - once.low, rel=0.1)
    assert by_row.high - by_row.low < 0.3 * (once.high - once.low)


@pytest.mark.parametrize("seed", range(10))
def test_rounding_does_not_make_the_logging_policy_better_or_worse_than_itself(seed):
    rng = np.random.default_rng(seed)
    rewards = (rng.random(200) < 0.25).astype(float)
    known = evidence(rewards, np.full(200, np.nextafter(0.5, seed % 2)), np.full(200, 0.5))
    for estimator in ("ips", "snips"):
        assert known.estimate(estimator).verdict.startswith("No clear difference")
