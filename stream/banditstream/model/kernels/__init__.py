"""The kernels that score arms, pick among them and update them. None allocates or checks an index.

docs/mathematics.md derives the updates, with the same symbols.
"""

from banditstream.model.kernels.deciding import Mixture, decide, decide_scored
from banditstream.model.kernels.layout import ALPHA, ARMS, DIAGONAL, DIM, DRAWS, NEVER, ROOM, SEED, bounds
from banditstream.model.kernels.library import (
    LoggedEvents,
    Walked,
    choose_many,
    choose_one,
    learn_many,
    learn_one,
    score_many,
    walk_log,
)

__all__ = [
    "ALPHA",
    "ARMS",
    "DIAGONAL",
    "DIM",
    "DRAWS",
    "NEVER",
    "ROOM",
    "SEED",
    "LoggedEvents",
    "Mixture",
    "Walked",
    "bounds",
    "choose_many",
    "choose_one",
    "decide",
    "decide_scored",
    "learn_many",
    "learn_one",
    "score_many",
    "walk_log",
]
