"""Bad data under the exact model's default settings, and under the paper's."""

import numpy as np
import pytest

from banditstream.engine.learning.journal import Journal
from banditstream.formats.records import unkeyed
from tests.engine.rig import Rig, impression

CTRS, PAPER = {"a": 0.05, "b": 0.1, "c": 0.2}, {"alpha": 1, "ridge": 1}
PROBES = [[1.0, 0.2], [1.0, 0.8]]


def play(bad=None, **model):
    """Uniform traffic with something bad in the middle. A follower of the model topic must keep up."""
    rig = Rig(model={"context_dim": 2, **model}, buckets={"holdout": 1})
    rng, follower = np.random.default_rng(0), Journal(rig.engine.settings)
    forget, rig.knowledge.forget_changes = rig.knowledge.forget_changes, lambda: None
    for step in range(8):
        visits = [impression(f"{step}-{n}", rig.now, context=[1.0, rng.random()]) for n in range(500)]
        clicked = [each["id"] for each in rig.decide(*visits) if rng.random() < CTRS[each["arms"][0]]]
        rig.tick(*({"id": each, "ts": rig.now} for each in clicked))
        if step == 4 and bad:
            bad(rig)
        for after_s in (0, 700):
            rig.tick(after_s=after_s)
            keys, values = zip(*rig.alone.journal.write(snapshot=not step, position=0), strict=True)
            forget()
            follower.read(unkeyed("model", values)._replace(key=keys.__getitem__))
            np.testing.assert_allclose(follower.knowledge.cells.rows, rig.knowledge.cells.rows, rtol=1e-12)
    assert model or np.array_equal(follower.knowledge.cells.guard.books, rig.knowledge.cells.guard.books)
    return rig.model().score(PROBES)[0]


def huge_reward(rig):
    rig.decide(impression("x", rig.now))
    rig.tick({"id": "x", "ts": rig.now, "reward": 99_999})


def huge_context(rig):
    rig.decide(impression("x", rig.now, context=[1e12, 1e12]))


def keen_user(rig):
    rig.decide(*(impression(n, rig.now, user="bot", candidates=["a"]) for n in range(12_000)))
    rig.tick(*({"id": n, "ts": rig.now} for n in range(12_000)))


def silence(rig):
    rig.decide(*(impression(n, rig.now) for n in range(12_000)))


@pytest.mark.parametrize("bad", [huge_reward, huge_context, keen_user, silence])
def test_bad_data_moves_no_estimate_much_unless_the_papers_priors_are_given(bad):
    assert np.abs(play(bad) - play()).max() < 0.05 < np.abs(play(bad, **PAPER) - play(**PAPER)).max()
