"""Columns recorded after the decision are left out and named, and honest ones stay."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from scipy.special import softmax

from banditstream.cli import main
from banditstream.offline.estimators import Estimate, screening
from banditstream.offline.estimators.estimate import cross_checked
from banditstream.offline.estimators.screening import FOLLOWS_ARM, TELLS_REWARD, Sample, Screening
from banditstream.offline.evaluation import evaluate
from banditstream.offline.logs import open_log
from banditstream.offline.replay import evaluate_by_replay
from banditstream.offline.screened import by_visit, screen
from benchmarks.estimator_screening import HONEST, LATE, left_out
from tests import needs
from tests.offline.sites import choices, saved, spending


def test_spend_is_left_out_and_every_estimator_is_right(tmp_path):
    arguments = ["evaluate", str(saved(spending(), tmp_path)), "--policy", "arm:1"]
    for found in json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout):
        assert found["low"] < 0.1 < found["high"] < 0.12
        assert (found["status"], found["features"], list(found["left_out"])) == ("ok", ["age"], ["spend"])
    text = CliRunner().invoke(main, arguments).stdout
    assert "Features used: age.\nLeft out 'spend', which seems recorded after the decision" in text


def test_a_learner_does_not_profit_from_it_and_still_learns_with_nothing_left(tmp_path):
    log = open_log(saved(spending().drop("age"), tmp_path))
    deployed = evaluate_by_replay(log, ["linucb"])["linucb"].deploy
    assert deployed.low < 0.3 < deployed.high
    assert (deployed.features, list(deployed.left_out)) == ((), ["spend"])


def test_a_category_goes_whole_and_a_short_log_is_enough(tmp_path):
    log = spending(200, wins=(0.3, 0.3)).with_columns(
        spend=pl.when(pl.col("spend") > 0).then(pl.lit("paid")).otherwise(pl.lit("left"))
    )
    screened = screen(open_log(saved(log, tmp_path)))
    assert screened.screening.left_out == {"spend": TELLS_REWARD}
    varying = np.ptp(next(iter(screened)).contexts, axis=0) > 0
    assert set(np.array(screened.context_names)[varying]) == {"age"}


@pytest.mark.parametrize("name", LATE)
def test_other_columns_that_follow_the_decision_are_found(name):
    assert left_out(LATE[name], 20_000, seed=0) == ["column"]


@pytest.mark.parametrize("name", HONEST)
def test_a_feature_that_the_logger_goes_by_stays(name):
    assert [left_out(HONEST[name], 20_000, seed) for seed in range(3)] == [[]] * 3


@pytest.mark.parametrize("campaign", ["bts/all", "random/men"])
def test_real_user_features_stay(campaign):
    found = screen(open_log(needs.data(f"obd/{campaign}"))).screening
    assert (len(found.used), found.left_out) == (4, {})


def test_the_sample_is_bounded_covers_the_log_and_ignores_how_it_is_batched(tmp_path, monkeypatch):
    monkeypatch.setattr(screening, "_MAX_ROWS", 3000)
    log = open_log(saved(spending().sort("arm"), tmp_path))
    whole = Sample.of(by_visit(log))
    pieces = Sample.of(
        by_visit(batch.take(slice(at, at + 99)) for batch in log for at in range(0, len(batch), 99))
    )
    assert 1000 < len(whole.lots) <= 3000
    assert all(map(np.array_equal, whole, pieces, strict=True))
    assert Screening.of(whole, log.context_names).left_out == {"spend": FOLLOWS_ARM}


def test_estimators_that_contradict_each_other_are_not_all_ok(tmp_path, monkeypatch):
    monkeypatch.setattr(Screening, "of", lambda sample, names: Screening())  # a leak that was missed
    log = open_log(saved(spending().with_columns(pl.col("spend") > 0), tmp_path))
    found = {each.estimator: each for each in evaluate(log, ["arm:1"])}
    assert found["dr"].value > 0.18
    assert {each.status for each in found.values()} == {"weak"}
    assert "contradicts ips and snips" in evaluate(log, ["arm:1"], ["dr"])[0].flag


def test_a_wrong_reward_model_casts_doubt_on_the_direct_method_alone():
    dr = Estimate(policy="", estimator="dr", value=0.4, low=0.38, high=0.42)
    dm, snips = replace(dr, estimator="dm", value=0.25, low=0.24), replace(dr, estimator="snips", value=0.41)
    assert [each.status for each in cross_checked([dm, dr, snips])] == ["weak", "ok", "ok"]


def test_a_title_line_or_a_blank_one_changes_no_estimate(tmp_path):
    lines = saved(spending(120).drop("spend"), tmp_path).read_text().splitlines(keepends=True)
    (tmp_path / "titled.csv").write_text("".join(["Export\n", *lines[:50], "\n", *lines[50:]]))
    assert evaluate(open_log(tmp_path / "titled.csv")) == evaluate(open_log(tmp_path / "log.csv"))


def test_the_reward_model_uses_a_feature_that_starts_late(tmp_path):
    rng, rows = np.random.default_rng(0), 20_000
    member = (np.arange(rows) > 5000) & (rng.random(rows) < 0.5)
    shown, propensities = choices(rng, softmax(np.outer(member, [0, 2]), axis=1))
    rewards = rng.normal(0.2 + 0.6 * member, 0.05)
    columns = {"arm": shown, "reward": rewards, "propensity": propensities, "member": member * 1.5}
    (dm,) = evaluate(open_log(saved(pl.DataFrame(columns), tmp_path)), ["arm:1"], ["dm"])
    assert dm.value == pytest.approx(0.2 + 0.6 * member.mean(), abs=0.005)
