"""Training from frames, and on named columns that were recorded after the decision."""

# ruff: noqa: E402

import numpy as np
import polars as pl
import pytest

from tests import needs

torch = needs.module("torch", "banditnet")
needs.module("pandas", "test")

from banditstream import load_policy
from banditstream.banditnet import Feedback, Options, train
from banditstream.banditnet.from_log import read_feedback
from banditstream.errors import InputError
from banditstream.inference import save_policy
from banditstream.offline.evaluation import evaluate
from banditstream.offline.logs import open_log
from tests.offline.sites import as_pandas, spending

QUICK = Options(hidden=(8,), steps=400, translations=(0.8,))
LOG = spending(3000).with_columns(
    user=pl.format("u{}", pl.int_range(3000) // 2), noise=pl.col("age").shuffle(0)
)


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def feedback_of(log, columns):
    return Feedback(log[columns], ["a", "b"], log["arm"], log["reward"], log["propensity"], users=log["user"])


@pytest.mark.parametrize("convert", [as_pandas, pl.DataFrame], ids=["pandas", "polars"])
def test_frames_train_as_arrays_do_and_the_policy_goes_by_name(convert):
    log, contexts = convert(LOG), LOG["age", "noise"].to_numpy()
    result = train(feedback_of(log, ["age", "noise"]), options=QUICK)
    columns = (LOG[name].to_numpy() for name in ("arm", "reward", "propensity"))
    plain = train(Feedback(contexts, ["a", "b"], *columns, users=LOG["user"].to_list()), options=QUICK)
    assert result.export().digest == plain.export().digest
    for ours, theirs in ((result, plain), (result.export(), plain.export())):
        assert np.array_equal(ours.probabilities(log[["noise", "age"]]), theirs.probabilities(contexts))


def test_arm_names_in_place_of_positions_are_explained():
    with pytest.raises(InputError, match="`shown`, which counts from 0, must be numbers"):
        feedback_of(LOG.with_columns(arm=pl.lit("a")), ["age"])


@pytest.mark.parametrize("columns", [["spend", "age"], ["spend"]])
def test_a_policy_neither_learns_from_spend_nor_needs_it(columns):
    result = train(
        read_feedback(open_log(LOG.select("arm", "reward", "propensity", *columns))), options=QUICK
    )
    assert (result.test.features, list(result.test.left_out)) == (tuple(columns[1:]), ["spend"])
    policy, fresh = result.export(), spending(3000, seed=1).drop("spend")
    assert policy.origin.columns == tuple(columns[1:])
    assert policy.probabilities(fresh)[:, 0].mean() > 0.9
    assert result.probabilities(fresh) == pytest.approx(policy.probabilities(fresh), abs=1e-4)
    (later,) = evaluate(fresh, {"policy": policy}, ["snips"])
    assert result.test.low < later.value < result.test.high


def test_a_saved_policy_encodes_a_frame_of_categories_itself(tmp_path):
    log = LOG.select(
        "arm",
        "propensity",
        "noise",
        group=pl.when(pl.col("age") > 50).then(pl.lit("old")).otherwise(pl.lit("young")),
    )
    log = log.with_columns(reward=((pl.col("group") == "old") == (pl.col("arm") == 1)).cast(int))
    save_policy(train(read_feedback(open_log(log)), options=QUICK).export(), tmp_path / "policy")
    policy, visitors = (
        load_policy(tmp_path / "policy"),
        pl.DataFrame({"group": ["young", "old"], "noise": 50}),
    )
    assert policy.probabilities(as_pandas(visitors)).diagonal().min() > 0.9
    with pytest.raises(InputError, match="no column 'group'"):
        policy.probabilities(visitors.drop("group"))
