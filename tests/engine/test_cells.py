"""The exact model's statistics, fed with lessons."""

import msgspec
import numpy as np
import pytest

from banditstream import LinUCB
from banditstream.engine.learning.cells import Cells
from banditstream.formats.journal import Statistics
from banditstream.formats.lessons import Corrected
from banditstream.model import ModelSpec
from tests.engine.lessons import closed, totals

T0 = 10**12


def test_a_million_fading_outcomes_with_collinear_columns_stay_close_to_a_direct_solve():
    """A thousand outcomes share each weight. Added one by one, they leave the model 1e-7 away."""
    rng, spec = np.random.default_rng(0), ModelSpec(6, alpha=1, ridge=1, half_life_s=120)
    cells, n = Cells(spec), np.arange(1000)
    moments = np.zeros((7, 7), np.longdouble)
    for step in range(1000):
        x = np.c_[np.ones(1000), rng.integers(1024, size=1000) / 1024, np.eye(3)[n % 3], 2 * (n % 2) - 1]
        rewards = 2.5 * (rng.random(1000) < 0.2 * x[:, 1])
        cells.learn(closed(0 * n, x, rewards, T0 + 100 * step))
        both = np.c_[x, rewards]  # whose products add up without rounding
        moments += np.exp2(np.longdouble(step - 999) / 1200) * (both.T @ both)
    precision, b, theta = moments[:6, :6] + np.eye(6), moments[6, :6], np.zeros(6, np.longdouble)
    for _ in range(3):
        theta += np.linalg.solve(precision.astype(float), (b - precision @ theta).astype(float))
    means = LinUCB.from_totals(spec, totals(cells, np.zeros((1, 0)))).score(np.eye(6))[0]
    assert np.abs(means[:, 0] - theta).max() < 2e-10


@pytest.mark.parametrize("priors", [{}, {"ridge": 1}])
@pytest.mark.parametrize("corrected", [2, 40])  # a delta holds the lesson, or the rows
def test_a_correction_leaves_what_the_final_rewards_would_have_taught(priors, corrected):
    rng, spec = np.random.default_rng(0), ModelSpec(3, half_life_s=60, **priors)
    arms, x, first = np.arange(40) % 4, rng.random((40, 3)), 1.0 * (rng.random(40) < 0.5)
    final, some = first + 2 * (np.arange(40) < corrected), slice(corrected)
    late, direct, follower = Cells(spec), Cells(spec), Cells(spec)
    for cells, rewards in ((late, first), (direct, final)):
        cells.learn(closed(arms, x, rewards, T0))
        cells.advance(T0 + 600_000)
    follower.load(late.whole())
    late.forget_changes()
    for to in (arms, arms + 4):  # the second are arms without rows
        new, old = (closed(to[some], x[some], rewards[some], T0) for rewards in (final, first))
        late.learn(Corrected(**msgspec.structs.asdict(new), before=old.rewards))
    delta = msgspec.msgpack.decode(msgspec.msgpack.encode(late.delta()), type=Statistics)
    follower.load(delta)
    assert bool(delta.lessons) == (corrected == 2)
    for cells in (late, follower):
        np.testing.assert_allclose(cells.rows, direct.rows, rtol=1e-12)
        assert cells.standing == direct.standing
