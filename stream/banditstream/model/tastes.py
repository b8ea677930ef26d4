"""Notices when tastes have changed for good, so that a model with no half-life lets its past go.

A CUSUM test weighs two accounts of each block of new outcomes: that arms still differ from the average arm
as the model said, or that three quarters of that difference is gone. Under both, the whole site's level may
swing. It reads only sums of the statistics, so it costs nothing for each outcome.
"""

from collections.abc import Callable, Sequence

import numpy as np

from banditstream.arrays import Floats
from banditstream.model.priors import reward_variance
from banditstream.model.statistics import COUNT, SQUARES, unpack

_LEAST = 5000  # outcomes, before which there is no steady run to leave
_RENEW_AT = 1.5  # times the outcomes that the expectations came from
_REMAINS, _SWING = 0.25, 1.5
_BLOCK_MOST, _ALARM = 4.0, 14.0  # log likelihood ratios: no single burst is enough
_KEPT = 0.125  # the weight left to the past, over that of the outcomes which showed the change

RowsOf = Callable[[Sequence[str]], Floats]  # each arm's row in the first slot, or zeros


class TasteWatch:
    """Count outcomes into `unseen`. When `is_due`, call `review`, and then `expect` if it is `stale`."""

    def __init__(self) -> None:
        self.unseen = 0
        self.stale = True
        self._block = 1000.0
        self._evidence = self._suspect = 0.0  # the sum, and the outcomes since it was 0
        self._outcomes = self._since = self._noise = 0.0
        self._arms: dict[str, int] = {}
        self._counts = self._predictors = self._sums = np.zeros(0)

    @property
    def is_due(self) -> bool:
        return self.unseen >= self._block

    def wants(self, outcomes: float) -> bool:
        """Whether to give `expect` a model of this many outcomes."""
        return self.stale and outcomes >= _LEAST

    def expect(self, arms: Sequence[str], theta: Floats, rows: Floats) -> None:
        """Judge the outcomes to come by these coefficients, which were fitted to these rows."""
        if not (known := np.flatnonzero(rows[:, COUNT] > 0)).size:
            return
        theta, rows = theta[known], rows[known]
        self._arms = {arms[arm]: at for at, arm in enumerate(known.tolist())}
        self._counts, self._noise = rows[:, COUNT].copy(), reward_variance(rows.sum(axis=0))
        average, dim = theta.mean(axis=0), theta.shape[1]
        taste = theta - average
        # A difference that noise alone could have made would seem to vanish, so it is not counted on.
        squares = np.einsum("aij,ai,aj->a", unpack(rows, dim)[0], taste, taste)
        taste *= np.maximum(1 - dim * self._noise / np.maximum(squares, 1e-300), 0)[:, None]
        self._predictors = np.stack([average + taste, average + _REMAINS * taste], axis=1)
        self._sums, self._outcomes = self._summed(rows), float(self._counts.sum())
        self._block = max(min(self._outcomes / 64, 32_768), 1000, 16 * len(known))
        self.unseen, self._since, self.stale = 0, 0, False

    def ignore(self, arm: str) -> None:
        """Its outcomes no longer bear on what was expected of it."""
        if arm in self._arms:
            self._counts[self._arms[arm]] = 0.0

    def review(self, rows_of: RowsOf) -> float:
        """The factor by which to scale all that has been learned: 1, unless tastes have changed."""
        unseen, self.unseen = self.unseen, 0
        if not self._arms:
            return 1.0
        before, self._sums = self._sums, self._summed(rows_of(list(self._arms)))
        new, counts = self._sums - before, self._sums[:, COUNT]
        # An arm can refute only as much as its own outcomes had established.
        weights = (new[:, COUNT] > 0) * (self._counts / np.maximum(counts, self._counts + 1e-300)) ** 2
        block = weights @ new
        self._since += unseen
        is_blind = block[COUNT] < unseen / 10 and self._since > 8 * self._block
        self.stale |= is_blind or self._since > (_RENEW_AT - 1) * self._outcomes
        if block[SQUARES] > 0:  # some reward came: silence says nothing about tastes
            fits, squares = block[-4:-2], np.maximum(block[-2:], 1e-300)
            levels = np.clip(fits / squares, 1 / _SWING, _SWING)
            same, changed = levels * (2 * fits - levels * squares)
            ratio = (changed - same) / (2 * max(self._noise, reward_variance(block)))
            self._evidence = max(self._evidence + min(ratio, _BLOCK_MOST), 0.0)
            self._suspect = self._suspect + unseen if self._evidence else 0.0
        if self._evidence < _ALARM:
            return 1.0
        factor = min(_KEPT * self._suspect / (self._outcomes + self._since), _KEPT)
        vars(self).update(vars(TasteWatch()))
        return float(factor)

    def _summed(self, rows: Floats) -> Floats:
        """Each row's first four sums, then Σrp and Σp² for the prediction p of each account."""
        grams, b = unpack(rows, self._predictors.shape[-1])
        squares = np.einsum("aki,aki->ak", self._predictors @ grams, self._predictors)
        return np.hstack([rows[:, :4], np.einsum("aki,ai->ak", self._predictors, b), squares])
