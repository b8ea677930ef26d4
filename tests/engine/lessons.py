"""Lessons made from arrays, for tests that need more outcomes than the whole engine has time for."""

import numpy as np
from msgspec.structs import asdict

from banditstream.engine.pool import Lineup
from banditstream.formats.lessons import Closed, Opened
from banditstream.formats.packing import pack_floats, pack_ints


def opened(arms, contexts, time_ms):
    """Windows of one slot. Arm n has the id `str(n)`."""
    distinct, places = np.unique(arms, return_inverse=True)
    ones, cells = np.ones(len(arms), np.int64), [(str(arm), 0) for arm in distinct]
    return Opened(
        cells, pack_ints(places, 4), pack_ints(ones, 1), pack_floats(contexts), pack_ints(ones * time_ms)
    )


def closed(arms, contexts, rewards, time_ms, users=None):
    same, users = opened(arms, contexts, time_ms), np.zeros(len(arms), np.int64) if users is None else users
    return Closed(
        **asdict(same),
        rewards=pack_floats(rewards),
        counts=same.sizes,
        ts=same.decided,
        users=pack_ints(users),
    )


def totals(cells, features):
    lineup = Lineup(list(map(str, range(len(features)))), features, np.zeros(len(features), np.int64))
    return cells.totals(lineup, None)
