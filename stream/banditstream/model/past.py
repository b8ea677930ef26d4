"""What an arm earned before its features last changed.

Those outcomes are fitted with the features that it had then, so that its score moves as the shared
coefficients say, and the change itself teaches them. Earlier changes are pooled at their mean.
"""

from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats
from banditstream.model.statistics import COUNT, REWARD, SQUARES, clear_open, columns


class Past(NamedTuple):
    offset: Floats  # u: the features then, less those now
    rows: Floats  # one for each slot: a part of the arm's statistics, without open windows
    until_ms: int = 0  # windows decided up to this time belong here, however late they close

    def faded(self, factor: float) -> Past:
        return self._replace(rows=self.rows * factor)

    def deepened(self, slots: int) -> Past:
        more = slots - len(self.rows)
        return self._replace(rows=np.pad(self.rows, ((0, more), (0, 0)))) if more > 0 else self

    def in_first_slot(self, effects: Floats, dim: int) -> Past:
        """With one row, weighed by the slots' effects as `slots` weighs the whole."""
        effects, rows = effects[: len(self.rows)], self.rows[: len(effects)]
        row, with_reward = effects**2 @ rows, np.r_[REWARD, SQUARES, columns(dim).b]
        row[with_reward] = effects @ rows[:, with_reward]
        return self._replace(rows=row[None])

    def joined(self, other: Past) -> Past:
        """Both as one, at the mean of their features."""
        mine, theirs = self.rows[:, COUNT].sum(), other.rows[:, COUNT].sum()
        offset = self.offset + theirs / ((mine + theirs) or 1) * (other.offset - self.offset)
        rows = self.deepened(len(other.rows)).rows + other.deepened(len(self.rows)).rows
        return Past(offset, rows, max(self.until_ms, other.until_ms))


def after_change(past: Past | None, rows: Floats, step: Floats, now_ms: int = 0) -> Past:
    """The past of an arm with these rows, one a slot, once `step` has been added to its features."""
    rows, count = rows.copy(), rows[:, COUNT].sum()
    clear_open(rows, np.arange(len(rows)))
    earlier = past.offset * (past.rows[:, COUNT].sum() / count) if past and count else 0.0
    return Past(earlier - step, rows, now_ms)
