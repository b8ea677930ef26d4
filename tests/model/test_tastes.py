"""Tastes that change for good, on a simulated site with eight arms and three kinds of visitor."""

import numpy as np
import pytest

from banditstream.model import ModelSpec
from benchmarks.regret_players import Library, Ours

STEADY = [1000] * 20 + [10_000] * 60  # the visits in each batch
AFTER = {"worker": [2000] * 30, "library": [300] * 200}  # one of its batches is chosen on one model
PLAYERS = {
    "worker": lambda **settings: Ours(ModelSpec(4, **settings)),
    "library": lambda **settings: Library(0, **settings),
}


def play(player, change, after=()):
    """For each batch, its share of the best arms' clicks."""
    rng, shares = np.random.default_rng(0), []
    ctrs = rng.uniform(0.02, 0.15, (3, 8))
    for step, size in enumerate([*STEADY, *after]):
        kinds = rng.integers(3, size=size)
        now = change(ctrs, step)[kinds]
        picks = player.choose(np.c_[np.ones(size), np.eye(3)[kinds]], np.arange(8), np.zeros((8, 0)))
        chances = now[np.arange(size), picks]
        player.learn(1.0 * (rng.random(size) < chances))
        shares.append(chances.sum() / now.max(axis=1).sum())
    return np.array(shares)


def changed(ctrs, step):
    return ctrs if step < len(STEADY) else np.roll(ctrs, 3, axis=1)


@pytest.mark.parametrize("kind", PLAYERS)
def test_a_change_is_followed_unless_the_papers_priors_are_given(kind):
    tuned, paper = (
        play(PLAYERS[kind](**settings), changed, AFTER[kind])[-len(AFTER[kind]) // 3 :].mean()
        for settings in ({}, {"alpha": 0.6, "ridge": 1})
    )
    assert tuned > 0.9 and paper < 0.85


@pytest.mark.parametrize("swing", [0, 0.3])
def test_a_steady_site_forgets_nothing_even_if_its_level_swings(swing):
    player = PLAYERS["library"]()
    play(player, lambda ctrs, step: ctrs * (1 + swing * np.sin(step / 4)))
    assert player.model.totals().rows[:, 0].sum() == sum(STEADY)
