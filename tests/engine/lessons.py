"""Lessons made from arrays, for tests that need more outcomes than the whole engine has time for."""

import numpy as np

from banditstream.engine.pool import Lineup
from banditstream.formats.lessons import Closed
from banditstream.formats.packing import pack_floats, pack_ints


def closed(arms, contexts, rewards, time_ms, users=None):
    """Windows of one slot. Arm n has the id `str(n)`."""
    distinct, places = np.unique(arms, return_inverse=True)
    ones, cells = np.ones(len(arms), np.int64), [(str(arm), 0) for arm in distinct]
    counts, times, users = pack_ints(ones, 1), pack_ints(ones * time_ms), 0 * ones if users is None else users
    columns = pack_floats(contexts), times, pack_floats(rewards), counts, times, pack_ints(users)
    return Closed(cells, pack_ints(places, 4), counts, *columns)


def totals(cells, features):
    lineup = Lineup(list(map(str, range(len(features)))), features, np.zeros(len(features), np.int64))
    return cells.totals(lineup, None)
