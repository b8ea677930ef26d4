import pytest

from benchmarks.estimator_coverage import SCENARIOS, coverage


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.long
def test_intervals_hold_the_true_value_in_93_of_100_simulated_runs(name):
    shares = coverage(SCENARIOS[name], runs=300)
    assert min(shares.values()) >= 0.93, shares
