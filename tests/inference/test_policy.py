"""The policy file, and inference without PyTorch."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from banditstream import load_policy
from banditstream.errors import InputError
from banditstream.inference import Origin, policy_file, save_policy
from tests.inference.policies import random_policy

CONTEXTS = np.random.default_rng(0).normal(size=(600, 2))


@pytest.fixture
def saved(tmp_path):
    save_policy(random_policy(arm_dim=2, origin=Origin(("x", "y"))), tmp_path / "policy")
    return tmp_path / "policy"


def rewrite(path, **changes):
    with np.load(path) as archive:
        content = dict(archive) | changes
    with path.open("wb") as file:
        np.savez(file, **content)


def test_a_saved_policy_loads_the_same(saved):
    original, loaded = random_policy(arm_dim=2), load_policy(saved)
    assert (loaded.arms, loaded.origin.columns) == (["a", "b", "c"], ("x", "y"))
    assert loaded.digest == original.digest != random_policy(arm_dim=2, seed=1).digest
    assert np.array_equal(loaded.probabilities(CONTEXTS), original.probabilities(CONTEXTS))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(arrays(float, (3, 2), elements=st.floats(-1e300, 1e300)), st.sampled_from([1, 1e4]))
def test_any_finite_context_gives_a_distribution(contexts, sharpness):
    policy = random_policy()
    probabilities = replace(policy, own=policy.own * sharpness).probabilities(contexts)
    assert probabilities.min() >= 0
    assert probabilities.sum(axis=1) == pytest.approx(1, abs=1e-12)


def test_a_pool_restricts_the_policy_and_a_new_arm_without_features_is_the_average_one():
    policy = random_policy()
    full = policy.probabilities(CONTEXTS)
    typical = np.exp(np.log(full).mean(axis=1))
    pool = policy.pool_probabilities(CONTEXTS, ["c", "new", "a"], np.zeros((3, 0)))
    assert pool[:, 0] == pytest.approx(full[:, 2] / (full[:, 0] + typical + full[:, 2]), rel=1e-4)
    assert policy.pool_probabilities(CONTEXTS, ["new", "newer"]) == pytest.approx(0.5)


def test_a_single_context_counts_as_one_row():
    policy = random_policy()
    assert np.array_equal(policy.probabilities([1, 2]), policy.probabilities([[1, 2]]))
    with pytest.raises(InputError, match=r"\(rows, 2\), not \(4,\)"):
        policy.probabilities([1, 2, 3, 4])


def test_a_sharp_policy_still_ranks_the_arms_it_dislikes():
    policy = random_policy(arms="abcdef")
    sharp = replace(policy, own=policy.own * 1e5).pool_probabilities(CONTEXTS[:20], policy.arms)
    assert np.array_equal(sharp.argsort(axis=1), policy.probabilities(CONTEXTS[:20]).argsort(axis=1))


@pytest.mark.parametrize(
    ("contexts", "cause"),
    [([[1, 2, 3]], r"\(rows, 2\)"), ([[0, 0], [1, np.nan]], r"contexts\[1\]\[1\]"), ([["x", 1]], "numbers")],
)
def test_unusable_contexts_are_refused(contexts, cause):
    with pytest.raises(InputError, match=cause):
        random_policy().probabilities(contexts)


def test_a_file_from_the_first_release_opens_whole():
    loaded, original = (
        load_policy(Path(__file__).with_name("files") / "0.1.0.policy"),
        random_policy(arm_dim=2, hidden=(3,)),
    )
    assert (loaded.digest, loaded.origin) == ("f429a43c6871", Origin(("x", "y")))
    assert np.array_equal(loaded.probabilities(CONTEXTS), original.probabilities(CONTEXTS))


def test_a_newer_version_is_refused(saved):
    rewrite(saved, banditnet=np.frombuffer(b'{"version": 3}', np.uint8))
    with pytest.raises(InputError, match=r"version 3.*Upgrade"):
        load_policy(saved)


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        (np.array([{"pickled": True}]), "pickle"),
        (np.zeros((2, 9), np.float32), "wrong shape"),
        (np.full((3, 9), np.nan, np.float32), "unusable numbers"),
    ],
)
def test_wrong_content_is_refused(saved, own, cause):
    rewrite(saved, own=own)
    with pytest.raises(InputError, match=cause):
        load_policy(saved)


def test_a_cut_or_damaged_file_is_refused_or_unharmed(saved):
    whole, digest = saved.read_bytes(), load_policy(saved).digest
    for size in range(0, len(whole), 97):
        saved.write_bytes(whole[:size])
        with pytest.raises(InputError, match="not a usable policy file"):
            load_policy(saved)
    for place in range(0, len(whole), 7):
        saved.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            assert load_policy(saved).digest == digest
        except InputError as error:
            assert str(saved) in str(error)


def test_an_oversized_file_is_refused(saved, monkeypatch):
    monkeypatch.setattr(policy_file, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="limit"):
        load_policy(saved)


def test_a_failed_save_leaves_the_old_policy(saved, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        save_policy(random_policy(seed=1), saved)
    assert [path.read_bytes() for path in saved.parent.iterdir()] == [before]


def test_without_pytorch_train_says_how_to_install_it_and_the_rest_works(saved):
    log = saved.with_name("log.csv")
    log.write_text("arm,reward,propensity,x,y\n" + "a,1,0.4,0,1\nb,0,0.3,1,0\nc,0,0.3,1,1\n" * 20)
    program = "import sys; sys.modules['torch'] = None; from banditstream.cli import main; main()"

    def run(*arguments):
        return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)

    refused = run("train", log, "--out", saved)
    assert refused.returncode == 1
    assert 'pip install ".[banditnet]"' in refused.stderr
    assert "Traceback" not in refused.stderr
    evaluated = run("evaluate", log, "--policy", saved)
    assert evaluated.returncode == 0, evaluated.stderr
    assert "snips" in evaluated.stdout
