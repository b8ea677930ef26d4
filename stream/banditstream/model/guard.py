"""Keeps bad data out of an exact model that tunes itself, by the rules that the wide model has built in."""

import numpy as np

from banditstream.arrays import Floats, Hashes, Ints, Mask
from banditstream.model.wide import kernels

_WILD = 100.0  # times the usual size of a context


class Guard:
    """`books` is all of its state. What it passes over depends on the order of outcomes."""

    def __init__(self) -> None:
        self.books: Floats = np.zeros(kernels.FIELDS)
        self.books[[kernels.CEILING, kernels.DISPERSION]] = 1.0

    def sees_wild(self, contexts: Floats) -> bool:
        """Note new contexts, and say whether any is far larger than those before it."""
        usual, largest = self.books[kernels.USUAL], _largest(contexts)
        tame, wild = largest, 0
        if largest > _WILD * usual:
            sizes = np.abs(contexts).max(axis=1)
            usual = usual or float(np.median(sizes))
            tame, wild = (
                sizes.max(initial=0, where=sizes <= _WILD * usual),
                int((sizes > _WILD * usual).sum()),
            )
        # Each wild one raises the bar a little, so that a change of units is accepted before long.
        raised = min(max(usual * 1.1 ** min(wild, 500), min(tame, 2 * usual)), largest)
        self.books[kernels.USUAL] = max(raised, usual * 0.9999 ** len(contexts))
        return bool(usual and wild)

    def screen(self, users: Hashes, contexts: Floats, rewards: Floats, times_ms: Ints, kept: Mask) -> None:
        """Take what is not to be learned out of `kept`, and cut outlying `rewards` down, in place."""
        self._keep_tame(contexts, kept)
        kernels.screen(self.books, users, rewards, times_ms, kept)

    def rescreen(self, users: Hashes, contexts: Floats, before: Floats, after: Floats, kept: Mask) -> None:
        """The same for rewards that have changed since they were learned."""
        self._keep_tame(contexts, kept)
        kernels.rescreen(self.books, users, before, after, kept)

    def _keep_tame(self, contexts: Floats, kept: Mask) -> None:
        if 0 < (limit := _WILD * self.books[kernels.USUAL]) < _largest(contexts):
            kept &= np.abs(contexts).max(axis=1) <= limit


def _largest(contexts: Floats) -> float:
    """NumPy takes longer over each row's largest magnitude than learning does, but not over that of all."""
    return float(max(contexts.max(), -contexts.min()))
