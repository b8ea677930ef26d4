"""Merge each arm's rows over the slots of a slate, without blaming an arm for a low slot.

The reward in slot s is modelled as eₛ times what the arm would earn in the first slot. eₛ compares
slot s with the slots above it on the same arms and the same contexts (a Mantel-Haenszel ratio), so it
is not confused by the better arms being ranked higher.
"""

import numpy as np

from banditstream.arrays import Floats
from banditstream.model.archive import Archive
from banditstream.model.linalg import invert
from banditstream.model.spec import Totals
from banditstream.model.statistics import COUNT, REWARD, SQUARES, add_rows, columns, unpack

_PRIOR_REWARDS = 2.0  # this many typical rewards say that a slot is as good as the one above
_CANCELLED = 100.0  # rewards of both signs cancel if their sum tells less than this many clicks would
_RANGE = (0.01, 100.0)


def merge_slots(totals: Totals, dim: int, archive: Archive) -> tuple[Floats, Floats, Floats]:
    """One row an arm in first-slot terms, each slot's effect, and each arm's part in those effects.

    A part is a (slots, 2) array: what was earned in a slot, and what the same visits would have
    earned in the first. The archive holds the sum of the folded arms' parts.
    """
    archived = archive.slot_rewards
    effects, parts = np.ones(len(archived)), np.zeros((len(totals.arms), len(archived), 2))
    merged = _sum(totals, 0)
    count, reward, squares = (totals.rows[:, at].sum() + archive.row[at] for at in (COUNT, REWARD, SQUARES))
    cancelled = reward**2 < _CANCELLED * squares and _has_both_signs(totals)
    for slot in range(1, len(archived)):
        rows = _sum(totals, slot)
        if cancelled:
            # In units of reward, and light enough that folded parts give way once rewards stop cancelling.
            parts[:, slot], typical = _by_squares(merged, rows) / squares**0.5, (squares / count) ** 0.5
        else:
            parts[:, slot] = _by_rewards(merged, rows, dim) * np.sign(reward)
            typical = squares / abs(reward) if reward else 1.0
        prior = _PRIOR_REWARDS * typical * np.array([effects[slot - 1], 1.0])
        earned, expected = parts[:, slot].sum(axis=0) + archived[slot] + prior
        effects[slot] = effect = np.clip(earned / expected, *_RANGE) if expected else effects[slot - 1]
        factors = np.full(rows.shape[1], effect**2)
        factors[[REWARD, SQUARES]] = factors[columns(dim).b] = effect
        merged += rows * factors
    return merged, effects, parts


def _has_both_signs(totals: Totals) -> bool:
    """Whether the lesser of gains and losses is over a tenth of both, in the sums by arm and slot."""
    sums = np.bincount(totals.row_slot * len(totals.arms) + totals.row_arm, totals.rows[:, REWARD])
    return bool(abs(sums.sum()) < 0.8 * np.abs(sums).sum())


def _by_rewards(above: Floats, here: Floats, dim: int) -> Floats:
    (gram_above, b_above), (gram_here, b_here), x = unpack(above, dim), unpack(here, dim), columns(dim).x
    both = gram_above + gram_here
    diagonals = np.einsum("aii->ai", both)
    diagonals += 1e-9 * diagonals + (diagonals == 0)
    return np.asarray(
        np.einsum(
            "kai,aij,kaj->ak", np.stack([above[:, x], here[:, x]]), invert(both), np.stack([b_here, b_above])
        )
    )


def _by_squares(above: Floats, here: Floats) -> Floats:
    """Gains and losses that cancel say nothing about a slot. Their squares do, though only arm by arm."""
    crossed = np.stack([above[:, COUNT] * here[:, SQUARES], here[:, COUNT] * above[:, SQUARES]], axis=1)
    return np.asarray(crossed / np.maximum(above[:, [COUNT]] + here[:, [COUNT]], 1e-300))


def _sum(totals: Totals, slot: int) -> Floats:
    sums = np.zeros((len(totals.arms), totals.rows.shape[1]))
    chosen = totals.row_slot == slot
    add_rows(sums, totals.row_arm[chosen], totals.rows[chosen])
    return sums
