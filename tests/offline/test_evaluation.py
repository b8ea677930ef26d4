"""`banditstream evaluate`, from files to numbers."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from banditstream import LinUCB
from banditstream.cli import main
from banditstream.errors import InputError
from banditstream.inference import Origin, save_policy
from banditstream.offline.estimators import reward_model
from banditstream.offline.estimators.targets import Function
from banditstream.offline.evaluation import evaluate
from banditstream.offline.logs import open_log
from tests import needs
from tests.inference.policies import random_policy

ARMS = np.array(["a", "b", "c"])


def run(*arguments):
    return CliRunner().invoke(main, ["evaluate", *map(str, arguments)], catch_exceptions=False)


def estimates(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return {row["estimator"]: row for row in json.loads(result.stdout)}


def table(path, **columns):
    pl.DataFrame(columns).write_csv(path)
    return path


def means(contexts):
    return np.column_stack([0.8 * contexts[:, 1], 0.8 - 0.8 * contexts[:, 1], np.full(len(contexts), 0.2)])


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A table in which a is best for a high x and b for a low one, and the log prefers c."""
    rng, rows = np.random.default_rng(0), 20_000
    contexts = np.column_stack([np.ones(rows), rng.random(rows)])
    chances = np.array([0.2, 0.2, 0.6])
    shown = rng.choice(3, rows, p=chances)
    rewards = (rng.random(rows) < means(contexts)[np.arange(rows), shown]).astype(int)
    path = tmp_path_factory.mktemp("shop") / "log.csv"
    table(
        path, arm=ARMS[shown], reward=rewards, propensity=chances[shown], one=contexts[:, 0], x=contexts[:, 1]
    )
    return path, contexts, shown, rewards


def assert_all_near(found, truth):
    assert set(found) == {"replay", "ips", "snips", "dm", "dr"}
    for row in found.values():
        assert row["value"] == pytest.approx(truth, abs=row["high"] - row["low"])
        assert row["high"] - row["low"] < 0.06
        assert row["status"] == "ok"


@pytest.mark.parametrize(
    ("campaign", "ips", "snips", "mean_weight", "clicks"),
    [("all", 0.0023596, 0.0023337, 1.0111, 38), ("men", 0.0030086, 0.0031894, 0.9433, 46)],
)
def test_the_open_bandit_answers(campaign, ips, snips, mean_weight, clicks):
    found = estimates(needs.data(f"obd/bts/{campaign}"), "--format", "obd", "--policy", "random")
    assert (found["ips"]["value"], found["snips"]["value"]) == pytest.approx((ips, snips), abs=5e-8)
    assert found["ips"]["mean_weight"] == pytest.approx(mean_weight, abs=5e-5)
    assert found["snips"]["low"] < clicks / 10_000 < found["snips"]["high"]
    assert list(found["snips"]["slots"]) == ["1", "2", "3"]


def test_fixed_policies_get_their_true_values(shop):
    assert_all_near(estimates(shop[0], "--policy", "random"), 1 / 3)
    assert_all_near(estimates(shop[0], "--policy", "arm:a"), 0.4)
    assert estimates(shop[0], "--policy", "logging")["mean"]["value"] == pytest.approx(shop[3].mean())


def test_an_exported_linucb_model_is_served_greedily(shop, tmp_path):
    path, contexts, shown, rewards = shop
    model = LinUCB(2, alpha=5.0, ridge=1.0)
    for arm in ["c", "retired", "a", "b"]:
        model.add_arm(arm)
    model.learn_batch(contexts[:2000], ARMS[shown[:2000]], rewards[:2000])
    model.save(tmp_path / "model")
    found = estimates(path, "--policy", tmp_path / "model")
    assert_all_near(found, 0.6)
    assert "Better than the logging policy" in run(path, "--policy", tmp_path / "model").stdout


def test_a_hybrid_model_scores_arms_it_has_never_seen(shop, tmp_path):
    model, contexts = LinUCB(2, 2), shop[1][:3000]
    for arm, features in {"old-a": [1, 0], "old-b": [0, 1]}.items():
        model.add_arm(arm, features)
        model.learn_batch(contexts, [arm] * 3000, means(contexts)[:, features[1]])
    model.save(tmp_path / "model")
    arms = table(tmp_path / "arms.csv", arm=ARMS, f=[1, 0, 0], g=[0, 1, 0])
    assert_all_near(estimates(shop[0], "--policy", tmp_path / "model", "--arms-table", arms), 0.6)
    blind = estimates(shop[0], "--policy", tmp_path / "model")["snips"]
    assert "knows none of the candidates on 20,000 rows" in blind["flag"]


def test_a_policy_file_finds_its_columns_by_name(shop, tmp_path):
    policy = random_policy(arms=["c", "a", "b"], origin=Origin(("X", "one")), seed=3)
    save_policy(policy, tmp_path / "policy")
    chances = policy.probabilities(shop[1][:, ::-1])[:, [1, 2, 0]]
    found = estimates(shop[0], "--policy", tmp_path / "policy")
    assert_all_near(found, (chances * means(shop[1])).sum(axis=1).mean())
    weights = chances[np.arange(len(chances)), shop[2]] / np.array([0.2, 0.2, 0.6])[shop[2]]
    assert found["ips"]["value"] == pytest.approx(np.mean(weights * shop[3]), rel=1e-5)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (random_policy(context_dim=3), "takes 3 context features"),
        (random_policy(origin=Origin(("x", "age"))), "column 'age'"),
        (random_policy(origin=Origin(context_encoding="named:1")), "encoded differently"),
    ],
)
def test_a_policy_for_other_features_is_refused(shop, policy, cause):
    with pytest.raises(InputError, match=cause):
        evaluate(open_log(shop[0]), {"policy": policy})


def test_a_python_function_is_a_policy_and_dr_beats_ips(shop):
    def best(contexts, arms):
        return means(contexts) == means(contexts).max(axis=1, keepdims=True)

    ips, dr = evaluate(open_log(shop[0]), {"best": Function(best)}, ["ips", "dr"])
    assert dr.low < 0.6 < dr.high
    assert dr.high - dr.low < 0.7 * (ips.high - ips.low)
    with pytest.raises(InputError, match=r"line 2.*not all 0"):
        evaluate(open_log(shop[0]), {"none": Function(lambda contexts, arms: 0 * means(contexts))})


def test_no_reward_reaches_its_own_prediction(shop):
    batch = next(iter(open_log(shop[0]))).take(slice(300))
    batch = replace(batch, users=np.arange(300, dtype=np.uint64) // 3)
    flipped = replace(batch, rewards=np.where(batch.users == 0, 1 - batch.rewards, batch.rewards))
    before, after = (reward_model.RewardModel([each]).predict(batch) for each in (batch, flipped))
    assert np.array_equal(before[:3], after[:3])
    assert not np.array_equal(before, after)


def test_arms_past_the_memory_limit_share_a_reward_model(shop, monkeypatch):
    monkeypatch.setattr(reward_model, "_MAX_BYTES", 600)
    (dr,) = evaluate(open_log(shop[0]), ["arm:b"], ["dr"])
    (dm,) = evaluate(open_log(shop[0]), ["arm:b"], ["dm"])
    assert dr.value == pytest.approx(0.4, abs=0.02)
    assert dm.value == pytest.approx(0.25, abs=0.02)  # b and c together
    assert dm.low < 0.4 < dm.high


def test_small_pools_do_not_count_for_more(tmp_path):
    sizes, number = np.repeat([2, 20], 5000), np.arange(10_000)
    path = table(
        tmp_path / "log.csv",
        arm=np.random.default_rng(0).integers(sizes),
        reward=(number % (5 * np.minimum(sizes, 10)) == 0).astype(int),
        propensity=1 / sizes,
        candidates=[" ".join(map(str, range(size))) for size in sizes],
    )
    found = estimates(path, "--policy", "random")
    assert [found[name]["value"] for name in ("replay", "ips", "snips")] == pytest.approx([0.06] * 3)
    assert found["dr"]["value"] == pytest.approx(0.06, abs=0.002)
    assert estimates(path, "--policy", "arm:7")["snips"]["rows"] == 5000


def test_each_row_may_have_its_own_few_candidates_among_many_arms(tmp_path):
    firsts = 2 * np.arange(3000)
    shown = firsts + np.random.default_rng(0).integers(2, size=3000)
    candidates = [f"{first} {first + 1}" for first in firsts]
    log = open_log(
        table(tmp_path / "log.csv", arm=shown, reward=shown % 2, propensity=0.5, candidates=candidates)
    )
    odd = Function(lambda contexts, arms: np.tile([int(arm) % 2 for arm in arms], (len(contexts), 1)))
    (found,) = evaluate(log, {"odd": odd}, ["snips"])
    assert (found.value, found.rows) == (1, 3000)


@pytest.mark.parametrize("propensity", ["", "0", "1.5"])
def test_an_unusable_propensity_is_refused_by_line(tmp_path, propensity):
    (tmp_path / "log.csv").write_text(f"arm,reward,propensity\na,1,0.5\nb,0,{propensity}\n")
    result = run(tmp_path / "log.csv", "--policy", "random")
    assert result.exit_code == 1
    assert "line 3: the propensity" in result.stderr


@pytest.mark.parametrize("policy", ["random", "arm:a", "arm:unseen"])
def test_a_deterministic_log_gives_no_number_for_another_policy(tmp_path, policy):
    path = table(tmp_path / "log.csv", arm=["a", "b"] * 500, reward=[0, 1] * 500, propensity=1.0)
    for row in estimates(path, "--policy", policy).values():
        assert (row["value"], row["low"], row["high"]) == (None, None, None)
        assert row["flag"].startswith("no support")
    assert "no support" in run(path, "--policy", policy).stdout


def test_a_log_of_one_arm_does_not_pass_for_the_random_policy(tmp_path):
    path = table(tmp_path / "log.csv", arm="a", reward=[0, 1] * 500, propensity=1.0)
    for row in estimates(path, "--policy", "random").values():
        assert (row["value"], row["status"]) == (None, "unsupported")
        assert "only one arm" in row["flag"]
    assert "no support" in run(path, "--policy", "random").stdout
    assert estimates(path, "--policy", "arm:a")["snips"]["value"] == 0.5


def test_a_weak_estimate_is_never_a_plain_number(tmp_path):
    propensities = [1e-6] + [0.5] * 999
    path = table(tmp_path / "log.csv", arm=["a", "b"] * 500, reward=[1, 0] * 500, propensity=propensities)
    lines = run(path, "--policy", "random").stdout.splitlines()
    assert all(line.endswith("[1]") for line in lines[2:7])
    assert "[1] only 1 effective rows of 1,000" in lines[7]


def outcomes(path, records):
    path.write_text("".join(json.dumps({"id": n, **record}) + "\n" for n, record in enumerate(records)))
    return path


def test_shadow_traffic_shows_the_gain_over_the_current_system(tmp_path):
    rng = np.random.default_rng(0)
    shadow = [
        {
            "bucket": "shadow",
            "arms": [arm],
            "propensities": [0.5],
            "would_choose": ["b"],
            "rewards": [int(rng.random() < (0.3 if arm == "b" else 0.1))],
        }
        for arm in rng.choice(["a", "b"], 4000)
    ]
    live = [{"bucket": "holdout", "arms": ["a"], "propensities": [0.5], "rewards": [1]}] * 100
    path = outcomes(tmp_path / "outcomes.jsonl", shadow + live)
    found = estimates(path, "--policy", "shadow")["snips"]
    assert found["rows"] == 4000
    assert 0.07 < found["gain_low"] < 0.1 < found["gain_high"]
    assert "Better than the logging policy" in run(path).stdout.partition("shadow, on 4,000 rows")[2]


def test_slates_are_estimated_by_slot_as_a_worker_would_fill_them(tmp_path):
    rng, worth = np.random.default_rng(0), {"a": 0.9, "b": 0.5, "c": 0.1}
    orders = [ARMS[list(order)].tolist() for order in [(0, 1), (1, 2), (2, 0)] * 200]
    path = outcomes(
        tmp_path / "outcomes.jsonl",
        (
            {"context": [1, 0], "arms": arms, "propensities": [1 / 3] * 2}
            | {"rewards": [worth[arms[0]], worth[arms[1]] / 2]}
            for arms in rng.permutation(orders).tolist()
        ),
    )
    chances = np.array([0.6, 0.3, 0.1])
    own = np.pad(np.log(chances)[:, None], ((0, 0), (8, 0))).astype(np.float32)
    model = LinUCB(2)
    for arm, reward in worth.items():
        model.add_arm(arm)
        model.learn_batch([[1, 0]] * 50, [arm] * 50, [reward] * 50)
    drawn, ranked = evaluate(open_log(path), {"1": replace(random_policy(), own=own), "2": model}, ["snips"])
    # The second slot gets b after a was drawn, and a otherwise.
    expected = [chances @ list(worth.values()), (0.6 * 0.5 + 0.4 * 0.9) / 2]
    assert [slot.value for slot in drawn.slots.values()] == pytest.approx(expected, rel=1e-5)
    assert drawn.value == pytest.approx(np.mean(expected), rel=1e-5)
    assert [slot.value for slot in ranked.slots.values()] == pytest.approx([0.9, 0.25])


def test_a_learning_policy_is_replayed_with_its_options(shop):
    found = estimates(shop[0], "--policy", "epsilon-greedy-disjoint", "--epsilon", 1)
    assert found["replay"]["value"] == pytest.approx(1 / 3, abs=0.02)
    assert found["replay-deploy"]["value"] > 0.55
    untaught = estimates(shop[0], "--policy", "linucb", "--alpha", 0.5, "--learn-fraction", 0)
    assert untaught["replay-deploy"]["value"] == pytest.approx(1 / 3, abs=0.02)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--policy", "randon"], "did you mean random"),
        (["--policy", "missing.policy"], "path of a file"),
        (["--policy", "linucb", "--estimator", "dr"], "only estimator is replay"),
        (["--policy", "random", "--alpha", "1"], "applies to none"),
        (["--policy", __file__], "not a usable model file"),
    ],
)
def test_likely_mistakes_are_explained(shop, arguments, cause):
    result = run(shop[0], *arguments)
    assert result.exit_code != 0
    assert cause in result.stderr
