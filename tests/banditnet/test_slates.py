"""`train` judges the slate that a worker would serve."""

# ruff: noqa: E402

import numpy as np
import pytest

from tests import needs

torch = needs.module("torch", "banditnet")

from banditstream.banditnet import train
from banditstream.banditnet.from_log import read_feedback
from banditstream.offline.evaluation import evaluate
from banditstream.offline.logs import open_log
from benchmarks.banditnet_slates import OPTIONS, holds, slate_log, trial
from tests.offline.sites import saved


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.mark.parametrize("slots", [1, 3, 10])
def test_train_and_evaluate_agree_with_each_other_and_the_truth(slots):
    tested, fresh, truth = trial(slots, 6000, seed=0)
    assert holds(tested, fresh.value)
    assert holds(tested, truth)
    assert holds(fresh, truth)
    assert tested.high - tested.low < 0.7 * truth
    assert len(tested.slots) == (slots if slots > 1 else 0)


def test_evaluate_on_the_test_rows_gives_the_same_number_and_no_slate_is_divided(tmp_path):
    log = slate_log(3, 2000, seed=1)
    result = train(read_feedback(open_log(saved(log, tmp_path))), options=OPTIONS)
    assert set(np.bincount(result.split.test // 3)) == {0, 3}
    test_rows = open_log(saved(log[result.split.test], tmp_path, "test.csv"))
    (found,) = evaluate(test_rows, {"policy": result.export()}, ["snips"])
    assert (found.value, found.gain) == pytest.approx((result.test.value, result.test.gain), abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_rewards_have_no_winner(seed):
    for estimate in trial(3, 2000, seed, shuffled=True)[:2]:
        assert estimate.verdict.startswith("No clear difference")
