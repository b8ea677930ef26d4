"""Arms arrive, leave and change, on simulated sites."""

# ruff: noqa: E402

from dataclasses import replace

import numpy as np
import pytest

from tests import needs

torch = needs.module("torch", "banditnet")

from banditstream.banditnet import Options, train
from banditstream.banditnet.from_log import read_feedback
from banditstream.offline.evaluation import evaluate
from banditstream.simulate import Site, World
from benchmarks.banditnet_churn import lift, repriced_log
from benchmarks.replay_accuracy import random_log

QUICK = Options(hidden=(32,), steps=500, translations=(0.9,))
ROWS, LIFETIME = 20_000, 5000


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def test_features_beat_random_on_arms_that_arrive_after_training():
    world = World(Site(ctr=0.1, lifetime=LIFETIME), seed=0)
    policy = train(read_feedback(random_log(world, np.arange(ROWS))), options=QUICK).export()
    assert lift(world, policy, ROWS + LIFETIME, ROWS + 9 * LIFETIME) > 1.2
    (later,) = evaluate(random_log(world, 2 * ROWS + np.arange(ROWS)), {"policy": policy}, ["snips"])
    assert later.verdict.startswith("Better than")
    assert later.status == "ok"


def test_without_features_new_arms_take_over_from_old_ones_that_are_below_average():
    world = World(Site(ctr=0.1, lifetime=LIFETIME), seed=0)
    feedback = replace(read_feedback(random_log(world, np.arange(ROWS))), arm_features=None)
    policy = train(feedback, options=QUICK).export()
    assert lift(world, policy, ROWS + LIFETIME // 2, ROWS + LIFETIME) > 0.98


def test_a_row_is_trained_on_the_features_that_its_arms_had_then():
    log = repriced_log(seed=0)
    policy = train(read_feedback(log), options=QUICK).export()
    assert policy.pool_probabilities([1.0], ["cheap", "dear"], [[-1.0], [1.0]])[0, 0] > 0.99
    assert np.array_equal(policy.arm_features, log.batches[-1].arm_features)
    assert len(policy.arms) == len(log.batches[-1].arm_ids)
