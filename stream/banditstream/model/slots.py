"""Merge each arm's rows over the slots of a slate, without blaming an arm for a low slot.

The reward in slot s is modelled as eₛ times what the arm would earn in the first slot. eₛ compares
slot s with the slots above it on the same arms and the same contexts (a Mantel-Haenszel ratio), so it
is not confused by the better arms being ranked higher.
"""

import numpy as np

from banditstream.arrays import Floats
from banditstream.model.linalg import invert
from banditstream.model.spec import Totals
from banditstream.model.statistics import REWARD, SQUARES, add_rows, columns, unpack

_PRIOR_REWARDS = 2.0  # this many typical rewards say that a slot is as good as the one above
_RANGE = (0.01, 100.0)


def merge_slots(totals: Totals, dim: int, archived: Floats) -> tuple[Floats, Floats, Floats]:
    """One row an arm in first-slot terms, each slot's effect, and each arm's part in those effects.

    A part is a (slots, 2) array: the reward earned in a slot, and what the same visits would have
    earned in the first. `archived` is the sum of the folded arms' parts.
    """
    arms, at = len(totals.arms), columns(dim)
    effects, parts = np.ones(len(archived)), np.zeros((arms, len(archived), 2))
    merged = _sum(totals, 0)
    for slot in range(1, len(archived)):
        rows = _sum(totals, slot)
        (above, b_above), (here, b_here) = unpack(merged, dim), unpack(rows, dim)
        both = above + here
        diagonals = np.einsum("aii->ai", both)
        diagonals += 1e-9 * diagonals + (diagonals == 0)
        weights = invert(both)
        parts[:, slot, 0] = np.einsum("ai,aij,aj->a", merged[:, at.x], weights, b_here)
        parts[:, slot, 1] = np.einsum("ai,aij,aj->a", rows[:, at.x], weights, b_above)
        reward, squares = (merged[:, column].sum() + rows[:, column].sum() for column in (REWARD, SQUARES))
        prior = _PRIOR_REWARDS * (squares / reward if reward else 1.0)
        earned, expected = parts[:, slot].sum(axis=0) + archived[slot] + (prior * effects[slot - 1], prior)
        effects[slot] = effect = np.clip(earned / expected, *_RANGE) if expected else effects[slot - 1]
        factors = np.full(rows.shape[1], effect**2)
        factors[[REWARD, SQUARES]] = factors[at.b] = effect
        merged += rows * factors
    return merged, effects, parts


def _sum(totals: Totals, slot: int) -> Floats:
    sums = np.zeros((len(totals.arms), totals.rows.shape[1]))
    chosen = totals.row_slot == slot
    add_rows(sums, totals.row_arm[chosen], totals.rows[chosen])
    return sums
