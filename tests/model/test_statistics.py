import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.model import statistics
from banditstream.model.statistics import COUNT, OPEN, REWARD


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(1, 40), st.integers(0, 999))
def test_rows_hold_weighted_sums_whatever_happens_to_open_windows(dim, seed):
    rng = np.random.default_rng(seed)
    contexts, index, rewards, weights = rng.normal(size=(30, dim)), np.arange(30) % 2, *rng.random((2, 30))
    rows = np.zeros((2, statistics.row_width(dim)))
    statistics.add_outcomes(rows, index, contexts, rewards, weights)
    x, w, r = contexts[::2], weights[::2], rewards[::2]
    gram, b = statistics.unpack(rows[0], dim)
    np.testing.assert_allclose(gram, x.T * w @ x, atol=1e-12)
    np.testing.assert_allclose([*b, *rows[0, [COUNT, REWARD]]], [*(w * r @ x), w.sum(), w @ r], atol=1e-12)

    closed = rows.copy()
    statistics.add_open(rows, index, contexts, 1.0)
    opened = rows - closed
    statistics.decay(rows, np.array([0.5, 0.25]))
    np.testing.assert_array_equal(rows, closed * [[0.5], [0.25]] + opened)
    assert rows[:, OPEN].tolist() == [15, 15]
    statistics.add_open(rows, index[:15] * 0, x[::-1].copy(), -1.0)
    statistics.clear_open(rows, np.array([1]))
    np.testing.assert_array_equal(rows, closed * [[0.5], [0.25]])


def test_unusable_rows_are_named_with_their_feature():
    causes = statistics.unusable(np.array([[1.7e9, 0.3], [0, np.nan], [-1e13, np.inf]]))
    assert list(causes) == [1, 2]
    assert causes[1] == "[1] is not finite"
    assert causes[2].startswith("[0] is -1e+13, too large")
