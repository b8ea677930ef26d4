"""Named features go by name, in every call and through save, load and merge."""

import json
from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream import LinUCB
from banditstream.cli import main
from banditstream.errors import InputError
from tests.model.test_cases import PAPER, events, with_arms

NAMES, SHUFFLED = ["one", "age", "phone"], ["phone", "one", "age"]
CONTEXTS, ARMS, REWARDS = events(60, 3, 4)


def table(library, order, **more):
    columns = {name: CONTEXTS[:, NAMES.index(name)] for name in order} | more
    return (
        pl.DataFrame(columns)
        if library == "polars"
        else pd.DataFrame(columns, index=np.arange(60)[::-1] // 2 + 5)
    )


each_library = pytest.mark.parametrize("library", ["pandas", "polars"])
ROWS = {
    "pandas rows": lambda order: [row for _, row in table("pandas", order).iterrows()],
    "pandas tuples": lambda order: list(table("pandas", order).itertuples(index=False)),
    "dicts": lambda order: table("polars", order).to_dicts(),
}
SINGLES = ROWS | {
    "pandas frames": lambda order: [table("pandas", order).iloc[[at]] for at in range(60)],
    "polars frames": lambda order: list(table("polars", order).iter_slices(1)),
}
BATCHES = ROWS | {
    "pandas": lambda order: table("pandas", order),
    "polars": lambda order: table("polars", order),
}


def pair():
    return (with_arms(LinUCB(3, 2, **PAPER), 4) for _ in range(2))


@pytest.mark.parametrize("kind", BATCHES)
def test_batches_go_by_name_in_every_call(kind, tmp_path):
    (model, plain), shuffled = pair(), BATCHES[kind](SHUFFLED)
    model.learn_batch(BATCHES[kind](NAMES), ARMS, REWARDS)
    plain.learn_batch(CONTEXTS, ARMS, REWARDS)
    for each, contexts in ((model, shuffled), (plain, CONTEXTS)):
        each.walk_log(contexts, ARMS, REWARDS, np.ones(60, bool))
        each.learn_batch(contexts, ARMS, REWARDS)
        each.expect(contexts, ARMS)
    model.save(tmp_path / "model")
    for each in (model, LinUCB.load(tmp_path / "model")):
        assert each.context_names == tuple(NAMES)
        for contexts in (shuffled, CONTEXTS):
            np.testing.assert_array_equal(each.score(contexts), plain.score(CONTEXTS))
            np.testing.assert_array_equal(each.choose_batch(contexts), plain.choose_batch(CONTEXTS))


@pytest.mark.parametrize("kind", SINGLES)
def test_single_events_go_by_name(kind):
    model, plain = pair()
    rows = [SINGLES[kind](NAMES)[0], *SINGLES[kind](SHUFFLED)[1:]]
    for row, context, reward in zip(rows, CONTEXTS, REWARDS, strict=True):
        arm = plain.choose(context)
        assert model.choose(row) == arm
        model.learn(row, arm, reward)
        plain.learn(context, arm, reward)
    np.testing.assert_allclose(model.score(rows[1]), plain.score(CONTEXTS[1]))


@each_library
def test_arms_rewards_and_candidates_go_by_position_whatever_the_index(library):
    model, plain = pair()
    lists = [None if at % 7 == 0 else [int(arm), 3] for at, arm in enumerate(ARMS)]
    log = table(library, NAMES, arm=ARMS, text=ARMS.astype(str), reward=REWARDS, lists=lists, last=[3] * 60)
    for arms, rewards in ((log["arm"], log["reward"]), (log[["text"]], log[["reward"]])):
        model.learn_batch(log[NAMES], arms, rewards)
        plain.learn_batch(CONTEXTS, ARMS, REWARDS)
    np.testing.assert_array_equal(model.score(CONTEXTS), plain.score(CONTEXTS))
    for candidates, same in (
        (log["lists"], lists),
        (log["last"], [3]),
        (log[["arm", "last"]], [[arm, 3] for arm in ARMS]),
    ):
        assert (
            model.choose_batch(log[NAMES], candidates).tolist() == plain.choose_batch(CONTEXTS, same).tolist()
        )
    assert model.choose(CONTEXTS[0], log["last"]) == 3
    with pytest.raises(InputError, match="mask"):
        model.choose(CONTEXTS[0], log["arm"] > 1)


def test_numbered_columns_are_names_only_to_a_model_that_learned_them():
    model, named = pair()
    model.learn_batch(pd.DataFrame(CONTEXTS), ARMS, REWARDS)
    named.learn_batch(table("pandas", NAMES), ARMS, REWARDS)
    right, turned = model.score(CONTEXTS[0]), pd.DataFrame(CONTEXTS[:1])[[2, 0, 1]]
    for each, context in [
        (model, turned),
        (model, turned.iloc[0]),
        (named, pd.DataFrame(CONTEXTS[:1])),
        (named, pd.Series(CONTEXTS[0], index=[9, 4, 7])),
        (named, pl.Series(CONTEXTS[0])),
    ]:
        np.testing.assert_array_equal(each.score(context), right)


@each_library
def test_other_columns_are_named_and_a_refused_call_sets_no_names(library):
    model, _ = pair()
    with pytest.raises(InputError, match="unknown arm"):
        model.learn_batch(table(library, SHUFFLED), ARMS + 9, REWARDS)
    model.choose_batch(table(library, SHUFFLED))
    assert model.context_names is None
    model.learn_batch(table(library, NAMES), ARMS, REWARDS)
    for frame, message in [
        (table(library, NAMES[:2], Phone=REWARDS), "lacks 'phone' and has the unknown 'Phone'"),
        (table(library, NAMES, reward=REWARDS), "has the unknown 'reward'"),
        (table(library, NAMES[:2], phone=["yes"] * 60), "column 'phone' must be numbers"),
        (table(library, ["phone", "one"], age=[1.0, None] * 30), r"contexts\[1\]\['age'\] is not finite"),
    ]:
        with pytest.raises(InputError, match=message):
            model.choose_batch(frame)
    with pytest.raises(InputError, match="one row, not a frame of 60"):
        model.choose(table(library, NAMES))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(context=st.permutations(NAMES), arm=st.permutations(["price", "size"]))
def test_shards_that_saw_other_orders_merge_by_name(tmp_path_factory, context, arm):
    def shard(context, arm):
        model, features = LinUCB(3, 2), namedtuple("Features", arm)
        for number in range(40):
            model.add_arm(number, features(price=number / 9, size=number % 3))
        model.learn_batch(table("polars", context), np.arange(60) % 40, REWARDS)
        model.expect(table("polars", context), ARMS)
        for number in range(4, 40):
            model.retire_arm(number)
        model.save(path := tmp_path_factory.getbasetemp() / "shard.npz")
        return LinUCB.load(path)

    model, plain = LinUCB(3, 2), shard(NAMES, ["price", "size"])
    assert len(plain.totals().archive)
    model.merge(plain)
    model.merge(shard(context, arm))
    plain.merge(shard(NAMES, ["price", "size"]))
    assert (model.context_names, model.arm_names) == (tuple(NAMES), ("price", "size"))
    for each in (model, plain):
        each.add_arm("new", {"size": 5, "price": 1} if each is model else [1, 5])
    np.testing.assert_allclose(model.score(CONTEXTS), plain.score(CONTEXTS), rtol=1e-7, atol=1e-10)


def test_a_saved_model_is_evaluated_on_a_logs_columns_by_name(tmp_path):
    rng = np.random.default_rng(0)
    log = pl.DataFrame(
        {"x": rng.normal(size=2000), "y": rng.normal(size=2000), "arm": rng.integers(2, size=2000)}
    )
    log = log.with_columns(reward=((pl.col("x") > 0) == (pl.col("arm") == 1)).cast(int), propensity=0.5)
    model = with_arms(LinUCB(2), 2)
    model.learn_batch(log[["y", "x"]], log["arm"], log["reward"])
    model.save(tmp_path / "model.npz")
    log.write_csv(tmp_path / "log.csv")
    arguments = [
        "evaluate",
        f"{tmp_path}/log.csv",
        "--policy",
        f"{tmp_path}/model.npz",
        "--estimator",
        "snips",
    ]
    assert json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)[0]["value"] > 0.95


def test_shards_of_other_features_do_not_merge():
    model, other = pair()
    model.learn({"a": 1, "b": 2, "c": 3}, 0, 1)
    other.learn({"a": 1, "b": 2, "d": 3}, 0, 1)
    with pytest.raises(InputError, match="only one of them has 'c'"):
        model.merge(other)
