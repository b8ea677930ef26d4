"""Each built-in policy against the paper's description, written out an event at a time."""

import math
from collections import defaultdict

import numpy as np
import pytest
from scipy.special import expit

from banditstream import LinUCB
from banditstream.errors import InputError
from banditstream.offline.policies import POLICY_NAMES, Background, Stepwise, make_policy
from benchmarks.replay_accuracy import BatchLog, uniform_batch

ARMS, ROWS = 6, 3000


@pytest.fixture(scope="module")
def log():
    """Pools of three. An arm leaves for whole batches, and comes back. Rewards are continuous, so no ties."""
    rng = np.random.default_rng(0)
    features, batches = rng.random((ARMS, 2)), []
    for offered in ([0, 1, 2, 3], [2, 3, 4, 5], [0, 1, 4], [0, 1, 2, 3, 4, 5]):
        size = ROWS // 4
        pools = np.array(
            [np.sort(rng.permutation(offered)[:3]) for _ in range(1 if len(offered) == 3 else 5)]
        )
        pool_of = rng.integers(len(pools), size=size)
        shown = pools[pool_of, rng.integers(3, size=size)]
        contexts = np.column_stack([np.ones(size), rng.dirichlet([0.3] * 3, size)])
        rewards = rng.random(size) * (0.3 + 0.6 * contexts[np.arange(size), 1 + shown % 3])
        batches.append(uniform_batch(contexts, shown, rewards, pools, pool_of, features))
    return BatchLog(batches)


def chances(policy, log):
    return np.concatenate([policy.replay(batch, np.ones(len(batch), bool)) for batch in log], axis=1)


def counted(log, learned, bonus, segment=lambda context: 0, adjustment=lambda row, context, features: 0):
    """The chances of a policy on counts, given the rows that it learned from."""
    counts, sums, found = defaultdict(lambda: 1e-4), defaultdict(float), []
    for batch in log:
        for context, arm, reward, pool in zip(
            batch.contexts, batch.arms, batch.rewards, batch.pool_of, strict=True
        ):
            row, arms = len(found), batch.pools.members(pool).tolist()
            keys = [(segment(context), each) for each in arms]
            means = np.array(
                [sums[k] / counts[k] + adjustment(row, context, batch.arm_features[k[1]]) for k in keys]
            )
            bounds = means + [bonus(counts[key]) for key in keys]
            tops = [np.isclose(scores, scores.max(), rtol=1e-10, atol=0) for scores in (bounds, means)]
            found.append([top[arms.index(arm)] / top.sum() for top in tops])
            if learned[row]:
                counts[segment(context), arm] += 1
                sums[segment(context), arm] += reward
    return np.array(found).T


@pytest.mark.parametrize("name", ["ucb-seg:alpha=0.4", "ucb-warm:alpha=0.4"])
def test_policies_on_counts_follow_their_formulas(log, name):
    background, details = Background(log), {"bonus": lambda n: 0.4 / math.sqrt(n)}
    if "seg" in name:
        details["segment"] = lambda context: context[1:].argmax()
    if "warm" in name:
        tastes = background.tastes

        def adjustment(row, context, features):
            odds = [[*user, 1] @ tastes.weights @ [*features, 1] for user in (context, tastes.average_user)]
            return (expit(odds[0]) - expit(odds[1])) * (row >= ROWS // 10)

        details["adjustment"] = adjustment
    # Learning only from sure matches leaves no draw to reproduce, but for the first, tied, tries.
    policy, ours, learned = make_policy(name, background), [], []
    for batch in log:
        for row in range(len(batch)):
            one = batch.take(slice(row, row + 1))
            before = _outcomes(policy)
            ours.append(np.ravel(policy.replay(one, np.ones(1, bool))))
            learned.append(_outcomes(policy) > before)
    np.testing.assert_allclose(np.array(ours).T, counted(log, np.array(learned), **details))
    assert all(learned[row] == chance for row, (chance, _) in enumerate(ours) if chance in (0, 1))


def _outcomes(policy):
    return (policy._model.totals().rows.T if hasattr(policy, "_model") else policy._tallies)[0].sum()


class FirstOfTies(LinUCB):
    def add_arm(self, arm, features):
        super().add_arm(arm, features[: self.spec.arm_dim])

    def choose(self, context, candidates, alpha=0.5):
        means, widths = self.score([context])
        bounds = dict(zip(self.arms, (means + alpha * widths)[0].round(10), strict=True))
        return max(candidates, key=bounds.get)

    def best(self, context, candidates):
        return self.choose(context, candidates, 0)


@pytest.mark.parametrize(("form", "arm_dim"), [("disjoint", 0), ("hybrid", 2)])
def test_linucb_equals_the_library_model_driven_an_event_at_a_time(log, form, arm_dim):
    ours = chances(make_policy(f"linucb-{form}:alpha=0.5,ties=first", Background(log)), log)
    assert np.array_equal(ours, chances(Stepwise(FirstOfTies(4, arm_dim, 0.5, 1.0, 1.0)), log))


@pytest.mark.parametrize("name", [name for name in POLICY_NAMES if "epsilon" in name])
def test_epsilon_greedy_mixes_the_deployed_choice_with_a_uniform_one(log, name):
    learn, deploy = chances(make_policy(f"{name}:epsilon=0.3", Background(log)), log)
    np.testing.assert_allclose(learn, 0.1 + 0.7 * deploy)
    assert set(deploy) >= {0, 1}


def one_pool(shown, rewards):
    shown, pools = np.array(shown), [np.arange(max(shown) + 1)]
    features = np.zeros((len(pools[0]), 0))
    return BatchLog(
        [uniform_batch(np.ones((len(shown), 1)), shown, np.array(rewards), pools, 0 * shown, features)]
    )


def test_omniscient_shows_the_best_arms_in_hindsight():
    log = one_pool([0, 1, 2, 0], [0, 1, 1, 1])
    assert chances(make_policy("omniscient", Background(log)), log)[0].tolist() == [0, 0.5, 0.5, 0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("linucb-hybird", "did you mean linucb-hybrid"),
        ("LinUCB (hybrid)", "needs arm features"),
        ("ucb:epsilon=0.1", "no option 'epsilon'; it takes alpha"),
        ("eps_greedy:epsilon=2", "epsilon must be a number from 0 to 1"),
        ("ucb:alpha=nan", "alpha must be a number"),
        ("linucb:ties=last", "ties must be first or random"),
    ],
)
def test_a_wrong_name_or_option_is_explained(text, cause):
    with pytest.raises(InputError, match=cause):
        make_policy(text, Background(one_pool([0], [0])))
