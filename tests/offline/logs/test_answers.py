"""What `evaluate` answers on logs that once misled it."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from banditstream.cli import main
from banditstream.offline.estimators.targets import origin_of
from banditstream.offline.evaluation import evaluate
from banditstream.offline.logs import LogOptions, open_log
from tests import needs
from tests.recording.folders import click, visit, write

pl = needs.module("polars", "offline")


def run(path, *arguments):
    return CliRunner().invoke(main, ["evaluate", str(path), "--json", *arguments])


def visits(count):
    """Arm b suits phones, and arm a the others."""
    rng = np.random.default_rng(0)
    phones, arms = rng.integers(2, size=(2, count))
    rewards = 1 * (rng.random(count) < np.where(phones == arms, 0.8, 0.1))
    return pl.DataFrame(
        {"arm": np.array(["a", "b"])[arms], "reward": rewards, "propensity": 0.5, "phone": phones}
    )


def test_the_logging_policy_needs_no_propensities_and_the_others_do(tmp_path):
    (tmp_path / "log.csv").write_text("arm,reward\n" + "a,0\n" * 81 + "a,1\n" * 9 + "b,0\nb,1\n" * 5)
    [estimate] = json.loads(run(tmp_path / "log.csv", "--policy", "logging").stdout)
    assert estimate["value"] == pytest.approx(0.14)
    assert "the propensity is missing" in run(tmp_path / "log.csv").stderr
    refused = run(tmp_path / "log.csv", "--uniform")
    assert "contradict --uniform" in refused.stderr and not refused.stdout


@pytest.mark.parametrize("nested", [False, True])
def test_a_lone_flag_is_learned_from_on_every_row(tmp_path, nested):
    log = visits(3000)
    if nested:
        context = pl.struct(visitor=pl.struct(phone=pl.col("phone") == 1))
        columns = {"arms": "arm", "rewards": "reward", "propensities": "propensity"}
        log.select(context=context, **{k: pl.concat_list(v) for k, v in columns.items()}).write_ndjson(
            tmp_path / "log"
        )
        log = tmp_path / "log"
    assert evaluate(open_log(log), ["linucb"])[0].value == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("user", [None, pl.when(pl.col("phone") == 1).then(pl.int_range(pl.len()) % 9)])
def test_a_title_and_another_name_change_no_estimate(tmp_path, user):
    text = (visits(120) if user is None else visits(120).with_columns(user=user)).write_csv()
    (tmp_path / "a.csv").write_text(text)
    (tmp_path / "b.csv").write_text("Visits in May\n" + text)
    first, second = (run(tmp_path / name, "--policy", "arm:a").stdout for name in ("a.csv", "b.csv"))
    assert first == second and '"dm"' in first


def test_the_added_constant_does_not_make_it_another_log():
    bare = open_log(visits(50), options=LogOptions(add_constant=False))
    assert (bare.context_dim, open_log(visits(50)).context_dim) == (1, 2)
    assert origin_of(bare).log_digest == origin_of(open_log(visits(50))).log_digest


def test_the_scores_that_a_worker_was_sent_come_back_from_its_outcomes(tmp_path, monkeypatch):
    monkeypatch.setattr("banditstream.log_setup.configure", lambda level: None)
    scores = np.random.default_rng(0).normal(size=(300, 2)).round(2).tolist()
    offers = [
        [{"id": arm, "features": {"score": x}} for arm, x in zip("ab", row, strict=True)] for row in scores
    ]
    impressions = [visit(n, 60 * n, context={}, candidates=each) for n, each in enumerate(offers)]
    clicks = [click(n, 60 * n + 1, arm="ab"[b > a]) for n, (a, b) in enumerate(scores)]
    folder = write(tmp_path / "recording", impressions=impressions, clicks=clicks)
    assert CliRunner().invoke(main, ["replay", str(folder), "--out", str(tmp_path / "out")]).exit_code == 0
    log = open_log(tmp_path / "out")
    [batch] = log
    read = batch.candidate_features[batch.entries()[1], log.candidate_names.index("score")]
    assert np.corrcoef(read, np.ravel(scores))[0, 1] == pytest.approx(1)
    assert evaluate(log, "random", ["dm"])[0].rows == 300
