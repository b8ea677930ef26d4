"""`banditstream train`, from a table to a policy file."""

import json

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from banditstream import load_policy
from banditstream.cli import main
from tests import needs

torch = needs.module("torch", "banditnet")
QUICK = ["--steps", 300, "--hidden", 16]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    torch.set_num_threads(1)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def shop(seed=0, rows=3000):
    """Arm 10 is best for the old, and arm 9 for the young."""
    rng = np.random.default_rng(seed)
    age, arm = rng.uniform(20, 80, rows), rng.choice([9, 10], rows)
    reward = ((age > 50) == (arm == 10)).astype(int)
    return pl.DataFrame(
        {"noise": rng.random(rows), "arm": arm, "age": age, "reward": reward, "propensity": 0.5}
    )


def test_a_table_becomes_a_policy_on_its_raw_columns_with_a_report(folder):
    shop().write_parquet("log.parquet")
    result = run("train", "log.parquet", "--format", "table", "--out", "<b>policy", "--json", *QUICK)
    document, policy = json.loads(result.stdout), load_policy("<b>policy")
    assert (policy.arms, policy.origin.columns) == (["9", "10"], ("noise", "age"))
    assert policy.probabilities([[0.5, 25], [0.5, 75]]).diagonal().min() > 0.99
    assert document["policy"] == policy.digest
    assert document["verdict"].startswith("Better than the logging policy")
    assert document["rows"] == {"training": 2250, "selection": 300, "test": 450}
    assert len(document["trials"]) == 6
    page = (folder / "<b>policy.html").read_text()
    assert "<svg" in page
    assert document["verdict"] in page
    assert "<b>" not in page

    shop(seed=1).write_csv("later.csv")
    again, later = (
        json.loads(run("evaluate", log, "--policy", "<b>policy", "--estimator", "snips", "--json").stdout)[0]
        for log in ("log.parquet", "later.csv")
    )
    assert "trained on this log" in again["flag"]
    assert later["status"] == "ok"
    assert later["value"] == pytest.approx(document["test"]["value"], abs=0.05)


def test_a_proposed_schema_is_saved_and_then_required():
    for seed, name in enumerate(["log.csv", "later.csv"]):
        group = pl.when(pl.col("age") > 50).then(pl.lit("old")).otherwise(pl.lit("young"))
        shop(seed).with_columns(age=group, noise=pl.col("noise") + seed).write_csv(name)
    trained = run("train", "log.csv", "--out", "policy", "--lambda", 0.5, *QUICK)
    assert "policy.features.toml" in trained.stderr
    assert "chosen" in trained.stdout
    arguments = ["evaluate", "later.csv", "--policy", "policy", "--json"]
    assert "encoded differently" in run(*arguments).stderr
    assert json.loads(run(*arguments, "--config", "policy.features.toml").stdout)[0]["value"] > 0.95


def test_candidate_lists_and_arm_features_come_from_tables():
    number = pl.int_range(pl.len())
    first = 2 * (number % 3)
    shop().with_columns(
        arm=pl.col("arm") + first, candidates=pl.format("{} {}", first + 9, first + 10)
    ).write_csv("log.csv")
    pl.DataFrame({"arm": range(9, 15), "for_the_old": [0, 1] * 3}).write_csv("arms.csv")
    run("train", "log.csv", "--arms-table", "arms.csv", "--out", "policy", "--lambda", 0.5, *QUICK)
    served = load_policy("policy").pool_probabilities([[0.5, 25], [0.5, 75]], ["x", "y"], [[0], [1]])
    assert served.diagonal().min() > 0.95


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--out", "log.csv"], "will not be replaced"),
        (["--out", "policy", "--report", "log.csv"], "is an input"),
        (["--out", "nowhere/policy"], "there is no folder"),
        (["--out", "policy", "--device", "abacus"], "device 'abacus'"),
        (["--out", "policy", "--lambda", "nan"], "finite"),
        (["--out", "policy", "--max-memory-mb", 1], "--max-memory-mb"),
    ],
)
def test_a_mistake_is_explained_and_costs_no_file(folder, arguments, cause):
    shop(rows=10_000).write_csv("log.csv")
    before = (folder / "log.csv").read_bytes()
    result = run("train", "log.csv", *arguments)
    assert result.exit_code != 0
    assert cause in result.stderr
    assert [path.read_bytes() for path in folder.iterdir()] == [before]
