"""The library's form for many features."""

import numpy as np
import pytest

from banditstream import LinUCB
from banditstream.errors import SettingsError
from benchmarks.regret import regret
from benchmarks.regret_features import simulated
from benchmarks.regret_players import Library


def taught(diagonal, dim=12, count=6000, units=1.0):
    """Correlated features in odd units, a retired arm that is folded, and one whose features change."""
    rng, model = np.random.default_rng(0), LinUCB(dim, 2, diagonal=diagonal)
    features, tastes = rng.random((9, 2)), rng.normal(size=(dim, 2)) / dim
    x = np.c_[np.ones(count), rng.random((count, dim - 1)) + rng.random((count, 1))]
    arms = rng.integers(8, size=count)
    rewards = np.vecdot(x @ tastes, features[arms]) + rng.normal(size=count)
    x *= units ** np.linspace(-1, 1, dim)
    for arm, own in enumerate(features):
        model.add_arm(arm, own)
    model.learn_batch(x, arms, rewards)
    model.retire_arm(0)
    model.add_arm(0, features[0])
    model.add_arm(1, features[1] + 0.5)
    return model, x[:200]


def test_it_is_the_default_only_for_many_features_and_no_given_ridge():
    assert LinUCB(48).diagonal and LinUCB(64, 6, alpha=1).diagonal
    assert not (LinUCB(47).diagonal or LinUCB(64, ridge=1).diagonal or LinUCB(64, diagonal=False).diagonal)
    with pytest.raises(SettingsError, match="leave out ridge"):
        LinUCB(64, ridge=1, diagonal=True)


def test_its_means_are_close_to_the_full_models_in_any_units():
    (full, x), (diagonal, _), (raw, raw_x) = taught(False), taught(True), taught(True, units=1e4)
    (means, widths), (own_means, own_widths) = full.score(x), diagonal.score(x)
    assert np.sqrt(np.mean(((own_means - means) / widths) ** 2)) < 0.25
    assert 0.7 < np.median(own_widths / widths) < 1.4
    np.testing.assert_allclose(raw.score(raw_x), (own_means, own_widths), atol=1e-6)


def test_it_is_saved_as_it_is_and_open_windows_narrow_only_its_widths(tmp_path):
    model, x = taught(True)
    model.save(tmp_path / "model.npz")
    loaded, (means, widths) = LinUCB.load(tmp_path / "model.npz"), model.score(x)
    np.testing.assert_array_equal(loaded.score(x), (means, widths))
    loaded.expect(np.tile(x, (10, 1)), [8] * 2000)
    at = loaded.arms.index(8)
    np.testing.assert_allclose(loaded.score(x)[0], means, atol=1e-9)
    narrowed = loaded.score(x)[1] / widths
    assert narrowed.max() < 1 + 1e-9 and narrowed[:, at].mean() < 0.8


def test_with_many_correlated_features_it_loses_less_than_a_quarter_of_what_random_choice_does():
    assert regret([simulated(64, 1, Library(1))]) < 0.25


@pytest.mark.parametrize("arm_dim", [0, 2])
def test_one_event_at_a_time_it_finds_each_visitors_arm(arm_dim):
    rng, model, right = np.random.default_rng(0), LinUCB(64, arm_dim), []
    for arm in range(4):
        model.add_arm(arm, rng.random(arm_dim))
    for best in rng.integers(4, size=2000):
        x = np.r_[1, rng.random(63)]
        x[1 + best] += 2
        right.append((arm := model.choose(x)) == best)
        model.learn(x, arm, right[-1])
    assert np.mean(right[1000:]) > 0.95
