"""A worker's policy means the same offline, and every learner fills a slate as a worker would."""

import numpy as np
import polars as pl
import pytest

from banditstream.errors import InputError
from banditstream.model import POLICIES, ModelSpec
from banditstream.offline.estimators.targets import Function
from banditstream.offline.evaluation import evaluate
from banditstream.offline.logs import LogOptions, open_log
from banditstream.offline.policies import Background, make_policy
from banditstream.offline.replay import evaluate_by_replay
from benchmarks.replay_accuracy import BatchLog, uniform_batch
from tests.offline.sites import saved


@pytest.fixture(scope="module")
def tastes():
    """Arm 0 is best on average, at 0.5. Knowing the context earns 0.65."""
    rng, rows = np.random.default_rng(0), 10_000
    kind, shown = rng.integers(2, size=(2, rows))
    clicks = rng.random(rows) < np.array([[0.8, 0.1], [0.2, 0.5]])[kind, shown]
    return BatchLog([uniform_batch(np.eye(2)[kind], shown, clicks, [range(2)], 0 * shown, np.zeros((2, 0)))])


@pytest.mark.parametrize("name", POLICIES)
def test_every_live_policy_is_evaluated_and_reads_the_context_if_a_worker_does(tastes, name):
    learn, deploy = evaluate(tastes, [name])
    best = 0.65 if name in ("linucb", "thompson", "epsilon-greedy") else 0.5
    assert deploy.value == pytest.approx(best, abs=0.02)
    assert learn.value == pytest.approx(best, abs=0.03)


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("epsilon-greedy", {}),
        ("epsilon-greedy:epsilon=0.2", {"epsilon": 0.2}),
        ("linucb:alpha=0.5", {"alpha": 0.5}),
        ("thompson:ridge=3", {"ridge": 3}),
    ],
)
def test_options_and_their_defaults_are_those_of_the_settings(tastes, text, settings):
    assert make_policy(text, Background(tastes))._spec == ModelSpec(2, 0, text.partition(":")[0], **settings)


def test_beta_thompson_takes_a_prior(tastes):
    sure, stubborn = evaluate_by_replay(
        tastes, ["beta-thompson:a=3,b=97", "beta-thompson:a=1e9,b=1e9"]
    ).values()
    assert (sure.learn.value, stubborn.learn.value) == pytest.approx((0.5, 0.4), abs=0.025)
    with pytest.raises(InputError, match="is beta-thompson"):
        evaluate(tastes, ["thompson:a=3,b=97"])


class Mean:
    def __init__(self):
        self.rewards = {}

    def choose(self, context, candidates):
        return max(candidates, key=lambda arm: self.rewards.get(arm, 9))

    def learn(self, context, arm, reward):
        self.rewards[arm] = reward


@pytest.fixture(scope="module")
def slates(tmp_path_factory):
    """Two slots of three arms, worth 0.9, 0.5 and 0.1 in either. So the best slate earns 0.7 a row."""
    folder, shown = (
        tmp_path_factory.mktemp("slates"),
        np.random.default_rng(0).random((1500, 3)).argsort()[:, :2].ravel(),
    )
    columns = {"arm": shown, "slot": [1, 2] * 1500, "reward": 0.9 - 0.4 * shown, "propensity": 1 / 3}
    arms = saved(pl.DataFrame({"arm": range(3), "size": [0.5, 1.5, 2.5]}), folder, "arms.csv")
    return open_log(saved(pl.DataFrame(columns), folder), options=LogOptions(arms_table=arms))


@pytest.mark.parametrize("name", [*POLICIES, "omniscient", "linucb-disjoint:alpha=1", "ucb-seg", "mine"])
def test_no_learner_is_credited_with_its_best_arm_in_every_slot(slates, name):
    result = evaluate_by_replay(slates, {name: Mean() if name == "mine" else name})[name]
    assert result.deploy.value == pytest.approx(0.7, abs=0.02)
    assert 0.6 < result.learn.value < 0.72


def test_nor_is_a_function_or_a_fixed_arm(slates):
    rule = Function(lambda contexts, arms: np.tile([1e9, 1, 0], (len(contexts), 1)))
    ranked, fixed = evaluate(slates, {"rule": rule, "fixed": "arm:0"}, ["snips"])
    assert [slot.value for slot in ranked.slots.values()] == pytest.approx([0.9, 0.5])
    assert fixed.status == "weak"
    assert "one arm in every slot" in fixed.flag
