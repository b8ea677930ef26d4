"""From scores to the chance of each arm in each slot."""

from itertools import permutations

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import softmax

from banditstream.offline import choosing

SCORES = arrays(float, 5, elements=st.sampled_from([-np.inf, -1.0, 0.0, 0.5, 2.0]))
OFFERED = arrays(bool, 5).filter(np.any)


def every_slate(scores, offered, first):
    """(slots, arms), by going through each order that ties can take. `first` draws the first slot."""
    arms, found = np.flatnonzero(offered), np.zeros((offered.sum(), len(scores)))
    orders = [o for o in permutations(arms) if list(scores[list(o)]) == sorted(scores[arms], reverse=True)]
    for order in orders:
        for arm, chance in [(order[0], 1.0)] if first is None else zip(arms, first, strict=True):
            slate = [arm, *(other for other in order if other != arm)]
            found[np.arange(len(slate)), slate] += chance / len(orders)
    return found


@settings(derandomize=True, deadline=None, max_examples=150)
@given(SCORES, OFFERED)
def test_chances_are_those_of_going_through_every_slate(scores, offered):
    count = offered.sum()
    rows = np.tile(scores, (count, 1)), np.tile(offered, (count, 1)), np.arange(count)
    first = softmax(np.maximum(scores[offered], -1e9))
    np.testing.assert_allclose(choosing.ranked(*rows), every_slate(scores, offered, None), atol=1e-12)
    np.testing.assert_allclose(choosing.drawn(*rows), every_slate(scores, offered, first), atol=1e-12)
