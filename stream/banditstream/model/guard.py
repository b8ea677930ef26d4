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
        sizes = np.abs(contexts).max(axis=1)
        usual = self.books[kernels.USUAL] or float(np.median(sizes))
        wild = sizes > _WILD * usual
        # Each wild one raises the bar a little, so that a change of units is accepted before long.
        tame = float(sizes.max(initial=0, where=~wild))
        self.books[kernels.USUAL] = min(
            max(usual * 1.1 ** min(wild.sum(), 500), min(tame, 2 * usual)), sizes.max()
        )
        self.books[kernels.USUAL] = max(self.books[kernels.USUAL], usual * 0.9999 ** len(sizes))
        return bool(usual and wild.any())

    def screen(self, users: Hashes, contexts: Floats, rewards: Floats, times_ms: Ints) -> Mask:
        """Which outcomes to learn. Outlying `rewards` are cut down in place."""
        kept: Mask = np.abs(contexts).max(axis=1) <= (_WILD * self.books[kernels.USUAL] or np.inf)
        kernels.screen(self.books, users, rewards, times_ms, kept)
        return kept
