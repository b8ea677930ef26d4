"""pandas and Polars input goes by column name and row position."""

import numpy as np
import polars as pl
import pytest

from banditstream import LinUCB
from banditstream.errors import InputError
from banditstream.inference import Origin
from banditstream.offline.estimators import Accumulator, Predictions
from banditstream.offline.estimators.targets import Function
from banditstream.offline.evaluation import evaluate
from banditstream.offline.logs import LogOptions, open_log
from banditstream.offline.replay import evaluate_by_replay
from tests import needs
from tests.inference.policies import random_policy
from tests.offline.sites import as_pandas, saved, spending

pd = needs.module("pandas", "test")
LIBRARIES = pytest.mark.parametrize("convert", [as_pandas, pl.DataFrame], ids=["pandas", "polars"])


@LIBRARIES
def test_a_frame_is_evaluated_as_its_file_is(convert, tmp_path):
    log = spending(2000)
    from_file = open_log(saved(log, tmp_path))
    assert evaluate(convert(log), ["arm:1"]) == evaluate(from_file, ["arm:1"])
    ours, theirs = (evaluate_by_replay(each, ["linucb"])["linucb"][:2] for each in (convert(log), from_file))
    assert ours == theirs


@LIBRARIES
def test_series_go_by_position_and_a_missing_user_stands_alone(convert):
    rng = np.random.default_rng(0)
    columns = {name: rng.uniform(0.1, 1, 300) for name in "rpqsv"}
    users = [f"u{row // 3}" if row % 2 else None for row in range(300)]
    frame, backwards = convert(pl.DataFrame(columns | {"user": users})), convert(pl.DataFrame(columns)[::-1])
    found, expected = Accumulator(), Accumulator()
    found.add(
        frame["r"], frame["p"], frame["q"], frame["user"], Predictions(frame["s"], backwards["v"][::-1])
    )
    expected.add(*map(columns.get, "rpq"), users, Predictions(columns["s"], columns["v"]))
    assert found.estimate("dr") == expected.estimate("dr")
    nobody = Accumulator()
    nobody.add(frame["r"], frame["p"], frame["q"], convert(pl.DataFrame({"u": [None] * 300}))["u"])
    assert nobody.estimate("ips").value is not None


def test_a_missing_value_in_a_nullable_series_is_named():
    with pytest.raises(InputError, match="row 2: the reward is missing"):
        Accumulator().add(pd.Series([True, None], dtype="boolean"), [0.5, 0.5], [0.5, 0.5])


@LIBRARIES
def test_a_functions_frame_names_the_arms_and_it_sees_no_added_constant(convert):
    log = spending(2000).select("arm", "reward", "propensity", old=(pl.col("age") > 50).cast(int))

    def by_name(contexts, arms):
        return convert(pl.DataFrame({"1": contexts[:, 0], "0": 1 - contexts[:, 0]}))

    (found,) = evaluate(log, {"rule": Function(by_name)}, ["snips"])
    assert found.value == pytest.approx(log.filter(pl.col("arm") == pl.col("old"))["reward"].mean())


@LIBRARIES
def test_a_policy_reads_contexts_and_arm_features_by_name(convert):
    policy = random_policy(arm_dim=2, origin=Origin(("x", "y"), arm_columns=("price", "size")))
    contexts, features = np.random.default_rng(0).normal(size=(2, 3, 2))
    frame = convert(pl.DataFrame({"note": ["a"] * 3, "y": contexts[:, 1], "x": contexts[:, 0]}))
    arms = convert(pl.DataFrame({"size": features[:, 1], "price": features[:, 0]}))
    assert np.array_equal(policy.probabilities(frame), policy.probabilities(contexts))
    assert np.array_equal(
        policy.pool_probabilities(frame, ["a", "d", "e"], arms),
        policy.pool_probabilities(contexts, ["a", "d", "e"], features),
    )
    with pytest.raises(InputError, match="no column 'y'"):
        policy.probabilities(frame[["x", "note"]])
    with pytest.raises(InputError, match="does not know its context columns by name"):
        random_policy().probabilities(frame[["x", "y"]])
    assert np.array_equal(
        random_policy().probabilities(pd.DataFrame(contexts)), random_policy().probabilities(contexts)
    )


def test_an_arms_table_in_another_order_changes_no_estimate():
    policy = random_policy("01", 1, 2, origin=Origin(("age",), arm_columns=("price", "size")))
    arms = pl.DataFrame({"arm": [0, 1], "price": [1.0, -2.0], "size": [0.5, 3.0]})
    one, other = (
        evaluate(open_log(spending(500), options=LogOptions(arms_table=table)), {"policy": policy}, ["ips"])
        for table in (arms, arms.select("size", "arm", "price"))
    )
    assert one == other


def test_a_model_of_flags_is_evaluated_without_the_added_constant_and_tries_new_arms():
    log = spending(2000).select("arm", "reward", "propensity", old=(pl.col("age") > 50).cast(int))
    model = LinUCB(1, alpha=1, ridge=1)
    model.add_arm("1")
    model.learn([1], "1", -1)  # so the old get the arm that it never saw, and the young either
    (found,) = evaluate(log, {"model": model}, ["snips"])
    assert found.low < 0.25 < found.high < 0.3
