from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from banditstream.cli import main
from banditstream.errors import InputError
from banditstream.offline.logs import LogOptions, open_log
from banditstream.offline.policies import POLICY_NAMES
from banditstream.offline.replay import evaluate_by_replay
from banditstream.simulate import Site, World
from benchmarks.replay_accuracy import BatchLog, random_log, trial, uniform_batch
from tests import needs


class Always:
    def __init__(self, arm):
        self.arm, self.learned = arm, 0

    def choose(self, context, candidates):
        return self.arm

    def learn(self, context, arm, reward):
        self.learned += 1


class Dice(Always):
    def __init__(self):
        self.rng, self.learned = np.random.default_rng(1), 0

    def choose(self, context, candidates):
        return candidates[int(self.rng.random() * len(candidates))]


def context_free(shown, clicks, pools, pool_of):
    return uniform_batch(np.ones((len(shown), 1)), shown, clicks, pools, pool_of, np.zeros((20, 0)))


def test_small_pools_do_not_count_for_more():
    rng, pool_of = np.random.default_rng(0), np.repeat([0, 1], 50_000)
    clicks = np.arange(100_000) % np.array([10, 50])[pool_of] == 0
    batch = context_free(rng.integers(np.array([2, 20])[pool_of]), clicks, [range(2), range(20)], pool_of)
    results = evaluate_by_replay(BatchLog([batch]), {"random": "random", "dice": Dice()})
    assert results["random"].learn.value == pytest.approx(0.06)
    assert 0.05 < results["dice"].learn.low < 0.06 < results["dice"].learn.high < 0.07  # unweighted: 0.093


def test_a_non_uniform_log_is_corrected_and_its_habits_are_not_learned():
    rng, rows = np.random.default_rng(0), 40_000
    keen = rng.random(rows) < 0.5
    favoured = np.where(keen, 0.9, 0.1)  # arm 0 goes to keen users, so its logged CTR is 0.28
    shown = (rng.random(rows) >= favoured).astype(np.int64)
    batch = context_free(shown, rng.random(rows) < np.where(keen, 0.3, 0.1), [range(2)], 0 * shown)
    log, policy = (
        BatchLog([replace(batch, propensities=np.where(shown, 1 - favoured, favoured))]),
        Always("0"),
    )
    estimate = evaluate_by_replay(log, {"zero": policy})["zero"].learn
    assert 0.18 < estimate.low < 0.2 < estimate.high < 0.22
    assert policy.learned == pytest.approx(rows * (0.5 * 0.5 + 0.5 * 0.1), rel=0.03)


def test_a_deterministic_log_gives_no_number_for_another_policy():
    shown = np.zeros(500, np.int64)
    batch = replace(context_free(shown, np.arange(500) % 2, [range(2)], shown), propensities=np.ones(500))
    estimate = evaluate_by_replay(BatchLog([batch]), {"one": Always("1")})["one"].learn
    assert estimate.value is None
    assert estimate.flag.startswith("no support")


def test_a_fraction_is_learned_from_but_every_row_is_evaluated():
    shown, policy = np.arange(10_000) % 2, Always("0")
    log = BatchLog([context_free(shown, shown, [range(2)], 0 * shown)])
    result = evaluate_by_replay(log, {"zero": policy}, learn_fraction=0.1)["zero"]
    assert result.learn.effective_rows == 5000
    assert policy.learned == pytest.approx(500, rel=0.15)
    with pytest.raises(InputError, match="line 1: the policy chose '7', which is not a candidate"):
        evaluate_by_replay(log, {"seven": Always(7)})


@pytest.mark.long
def test_every_policy_that_learns_beats_random_and_a_seed_repeats():
    log = random_log(World(Site(ctr=0.15, live=5, lifetime=1e6)), np.arange(100_000))
    results = evaluate_by_replay(log, POLICY_NAMES, seed=3)
    again = evaluate_by_replay(log, ["thompson", "epsilon-greedy-hybrid"], seed=3)
    assert all(results[name][:2] == again[name][:2] for name in again)
    random = results.pop("random").learn
    assert [name for name, each in results.items() if not each.deploy.low > random.high] == []
    assert results["linucb-hybrid"].learn.low > results["omniscient"].learn.high


@pytest.mark.parametrize("seed", range(3))
def test_replay_agrees_with_the_true_ctr_of_the_policy_run_live(seed):
    estimate, own_truth, live = trial(seed, 30_000, 3, Site(ctr=0.1, live=5, lifetime=60_000))
    assert estimate.low < own_truth < estimate.high
    assert estimate.low < np.mean(live) < estimate.high
    assert estimate.high - estimate.low < 0.025


def test_the_known_answers_on_news10k_are_reproduced():
    needs.module("polars", "offline")
    log = open_log(
        needs.data("news10k/dataset.txt"), "table", LogOptions(header=["arm", "reward"], uniform=True)
    )
    results = evaluate_by_replay(log, [f"linucb:alpha={alpha},ties=first" for alpha in (1.5, 1, 0.5, 0.1)])
    found = [
        (each.learn.value * each.learn.effective_rows, each.learn.effective_rows) for each in results.values()
    ]
    np.testing.assert_allclose(found, [(149, 996), (188, 1004), (268, 1000), (666, 1005)])


@pytest.mark.parametrize(
    ("folder", "value"),
    [("random/all", 0.0038), ("random/men", 0.0046), ("bts/all", 0.0023337), ("bts/men", 0.0031894)],
)
def test_open_bandit_folders_load_and_evaluate(folder, value):
    needs.module("polars", "offline")
    results = evaluate_by_replay(open_log(needs.data(f"obd/{folder}")), ["random", "linucb-disjoint"])
    random, learner = results["random"].learn, results["linucb-disjoint"].learn
    assert random.value == pytest.approx(value, abs=1e-7)
    assert learner.status != "ok"  # too few clicks
    assert learner.value is None or learner.low < random.high


def test_hybrid_linucb_over_r6a_text_matches_a_transcription_of_the_paper(tmp_path):
    needs.module("polars", "offline")
    from benchmarks.logs import our_replay, paper_replay

    options = ["--events", "3000", "--arms", "5", "--ctr", "0.3", "--lifetime", "1500"]
    CliRunner().invoke(main, ["simulate", *options, "--out", str(tmp_path / "log.r6")])
    ours = our_replay(tmp_path / "log.r6")
    expected = paper_replay(tmp_path / "log.r6", 3000)
    assert (ours.effective_rows, ours.value * ours.effective_rows) == pytest.approx(expected)
