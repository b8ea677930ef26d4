"""Merge each arm's rows over the slots of a slate, without blaming an arm for a low slot.

The reward in slot s is modelled as eₛ times what the arm would earn in the first slot. eₛ compares
slot s with the slots above it on the same arms and the same contexts (a Mantel-Haenszel ratio), so it
is not confused by the better arms being ranked higher.

A cell is the rows of one arm in one slot. Only cells that have rows cost anything.
"""

from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.kernel_cache import kernel
from banditstream.model.archive import Archive
from banditstream.model.spec import Totals
from banditstream.model.statistics import COUNT, REWARD, SQUARES, columns

_PRIOR_REWARDS = 2.0  # this many typical rewards say that a slot is as good as the one above
_CANCELLED = 100.0  # rewards of both signs cancel if their sum tells less than this many clicks would
_LEAST, _MOST = 0.01, 100.0  # of an effect
_JITTER = 1e-9
_TINY = 1e-300
_B = columns(1).b.start  # where b begins in a row; Σx and G follow it


class Parts(NamedTuple):
    """Each cell's part in its slot's effect."""

    arms: Ints
    slots: Ints
    rewards: Floats  # (cells, 2): what was earned there, and what the same visits would have in the first
    depth: int  # the number of slots

    def of(self, arms: Ints) -> Floats:
        """These arms' parts, summed as the archive holds them: (depth, 2)."""
        sums, chosen = np.zeros((self.depth, 2)), np.isin(self.arms, arms)
        np.add.at(sums, self.slots[chosen], self.rewards[chosen])
        return sums


class _Cells(NamedTuple):
    """In order of slot. Cell i sums `rows[order[starts[i]:starts[i + 1]]]`."""

    rows: Floats
    order: Ints
    starts: Ints
    arms: Ints
    slots: Ints


def merge_slots(totals: Totals, dim: int, archive: Archive) -> tuple[Floats, Floats, Parts]:
    """A new row for each arm in first-slot terms, each slot's effect, and the parts behind those effects.

    The archive must have room for every slot in `totals`. It holds the sum of the folded arms' parts.
    """
    keys = totals.row_slot * len(totals.arms) + totals.row_arm
    order = keys.argsort(kind="stable")
    starts = _starts(keys, order)
    firsts = order[starts[:-1]]
    cells = _Cells(totals.rows, order, starts, totals.row_arm[firsts], totals.row_slot[firsts])
    # NumPy leaves zeros unallocated until they are written, so an arm without rows costs nothing.
    merged, rewards = np.zeros((len(totals.arms), totals.rows.shape[1])), np.zeros((len(firsts), 2))
    effects = _merge(cells, dim, archive.row, archive.slot_rewards, merged, rewards)
    return merged, effects, Parts(cells.arms, cells.slots, rewards, len(effects))


@kernel(nogil=True)
def _starts(keys: Ints, order: Ints) -> Ints:
    starts, count = np.empty(len(order) + 1, np.int64), 0
    for at in range(len(order)):
        if at == 0 or keys[order[at]] != keys[order[at - 1]]:
            starts[count] = at
            count += 1
    starts[count] = len(order)
    return starts[: count + 1]


@kernel(nogil=True, error_model="numpy")
def _merge(
    cells: _Cells, dim: int, folded: Floats, archived: Floats, merged: Floats, parts: Floats
) -> Floats:
    """Fills `merged` and `parts`, and returns the effects."""
    effects, first = np.ones(len(archived)), 0
    cancelled, scale, typical = _measure(cells, folded)
    spare, work = np.empty(_B + 2 * dim + dim * (dim + 1) // 2), np.empty((dim + 4, dim))
    used = np.empty(dim, np.int64)
    for slot in range(len(archived)):
        end = first
        while end < len(cells.slots) and cells.slots[end] == slot:
            end += 1
        if slot:
            earned = archived[slot, 0] + _PRIOR_REWARDS * typical * effects[slot - 1]
            expected = archived[slot, 1] + _PRIOR_REWARDS * typical
            for cell in range(first, end):
                above, here = merged[cells.arms[cell]], _outcomes(cells, cell, spare)
                if above[COUNT] and here[COUNT]:
                    own, at_top = (
                        _by_squares(above, here) if cancelled else _by_rewards(above, here, used, work)
                    )
                    parts[cell, 0], parts[cell, 1] = own * scale, at_top * scale
                    earned, expected = earned + own * scale, expected + at_top * scale
            effects[slot] = min(max(earned / expected, _LEAST), _MOST) if expected else effects[slot - 1]
        for cell in range(first, end):
            for at in range(cells.starts[cell], cells.starts[cell + 1]):
                _add(merged[cells.arms[cell]], cells.rows[cells.order[at]], effects[slot], dim)
        first = end
    return effects


@kernel(nogil=True, error_model="numpy")
def _measure(cells: _Cells, folded: Floats) -> tuple[bool, float, float]:
    """Whether gains and losses cancel, the factor on each part, and a typical reward."""
    count, squares, net, gross = folded[COUNT], folded[SQUARES], 0.0, 0.0
    for cell in range(len(cells.arms)):
        earned = 0.0
        for at in range(cells.starts[cell], cells.starts[cell + 1]):
            row = cells.rows[cells.order[at]]
            count, earned, squares = count + row[COUNT], earned + row[REWARD], squares + row[SQUARES]
        net, gross = net + earned, gross + abs(earned)
    reward = net + folded[REWARD]
    # The lesser of gains and losses must be over a tenth of both, so that one refund changes nothing.
    if reward**2 < _CANCELLED * squares and abs(net) < 0.8 * gross:
        # In units of reward, and light enough that folded parts give way once rewards stop cancelling.
        return True, 1 / np.sqrt(squares), np.sqrt(squares / count)
    return False, np.sign(reward), squares / abs(reward) if reward else 1.0


@kernel(nogil=True)
def _outcomes(cells: _Cells, cell: int, spare: Floats) -> Floats:
    """The cell's statistics, at least up to the end of G. Several rows are summed in `spare`."""
    first, end = cells.starts[cell], cells.starts[cell + 1]
    if end - first == 1:
        return cells.rows[cells.order[first]]  # type: ignore[no-any-return]
    spare[:] = 0.0
    for at in range(first, end):
        row = cells.rows[cells.order[at]]
        for column in range(len(spare)):
            spare[column] += row[column]
    return spare


@kernel(nogil=True)
def _add(merged: Floats, row: Floats, effect: float, dim: int) -> None:
    for column in range(_B + dim):
        with_reward = column in (REWARD, SQUARES) or column >= _B
        merged[column] += row[column] * (effect if with_reward else effect * effect)
    into, rest = merged[_B + dim :], row[_B + dim :]
    for column in range(len(rest)):
        into[column] += rest[column] * (effect * effect)


@kernel(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
def _by_rewards(above: Floats, here: Floats, used: Ints, work: Floats) -> tuple[float, float]:
    """X↑ᵀW bₛ and XₛᵀW b↑, by a Cholesky factor of W⁻¹ over the features that either row has seen.

    The four vectors are further rows of the matrix, so the same loop divides them by the factor.
    """
    dim, size = len(used), 0
    x, gram = _B + dim, _B + 2 * dim
    for i in range(dim):
        diagonal = gram + i * (i + 3) // 2
        if above[diagonal] + here[diagonal] > _TINY:
            used[size] = i
            size += 1
    for k in range(size):
        i = used[k]
        start = gram + i * (i + 1) // 2
        for j in range(k + 1):
            work[k, j] = above[start + used[j]] + here[start + used[j]]
        work[size, k], work[size + 1, k] = above[x + i], here[_B + i]
        work[size + 2, k], work[size + 3, k] = here[x + i], above[_B + i]
    for j in range(size):
        pivot, jitter = work[j, j], _JITTER * work[j, j]
        for k in range(j):
            pivot -= work[j, k] * work[j, k]
        inverse = 1 / np.sqrt(max(pivot, 0.0) + jitter)
        for i in range(j + 1, size + 4):
            known = 0.0
            for k in range(j):
                known += work[i, k] * work[j, k]
            work[i, j] = (work[i, j] - known) * inverse
    earned = expected = 0.0
    for k in range(size):
        earned += work[size, k] * work[size + 1, k]
        expected += work[size + 2, k] * work[size + 3, k]
    return earned, expected


@kernel(nogil=True, error_model="numpy")
def _by_squares(above: Floats, here: Floats) -> tuple[float, float]:
    """Gains and losses that cancel say nothing about a slot. Their squares do, though only arm by arm."""
    both = max(above[COUNT] + here[COUNT], _TINY)
    return above[COUNT] * here[SQUARES] / both, here[COUNT] * above[SQUARES] / both
