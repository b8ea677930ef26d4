"""Keeps bad data out of an exact model that tunes itself, by the rules that the wide model has built in."""

import numpy as np
from numba import njit

from banditstream.arrays import Floats, Hashes, Ints, Mask
from banditstream.kernel_cache import CACHE
from banditstream.model.wide import kernels

_WILD = 100.0  # times the usual size of a context


class Guard:
    """`books` is all of its state. What it passes over depends on the order of outcomes."""

    def __init__(self) -> None:
        self.books: Floats = np.zeros(kernels.FIELDS)
        self.books[[kernels.CEILING, kernels.DISPERSION]] = 1.0

    def sees_wild(self, contexts: Floats) -> bool:
        """Note new contexts, and say whether any is far larger than those before it."""
        sizes = _sizes(contexts)
        usual = self.books[kernels.USUAL] or float(np.median(sizes))
        wild, largest = sizes > _WILD * usual, float(sizes.max())
        # Each wild one raises the bar a little, so that a change of units is accepted before long.
        tame = float(sizes[~wild].max(initial=0)) if wild.any() else largest
        raised = usual * 1.1 ** min(int(np.count_nonzero(wild)), 500)
        self.books[kernels.USUAL] = min(max(raised, min(tame, 2 * usual)), largest)
        self.books[kernels.USUAL] = max(self.books[kernels.USUAL], usual * 0.9999 ** len(sizes))
        return bool(usual and wild.any())

    def screen(self, users: Hashes, contexts: Floats, rewards: Floats, times_ms: Ints, kept: Mask) -> None:
        """Take what is not to be learned out of `kept`, and cut outlying `rewards` down, in place."""
        kept &= self._is_tame(contexts)
        kernels.screen(self.books, users, rewards, times_ms, kept)

    def rescreen(self, users: Hashes, contexts: Floats, before: Floats, after: Floats, kept: Mask) -> None:
        """The same for rewards that have changed since they were learned."""
        kept &= self._is_tame(contexts)
        kernels.rescreen(self.books, users, before, after, kept)

    def _is_tame(self, contexts: Floats) -> Mask:
        return _sizes(contexts) <= (_WILD * self.books[kernels.USUAL] or np.inf)


@njit(cache=CACHE, nogil=True)
def _sizes(contexts: Floats) -> Floats:
    """Each row's largest magnitude, for which NumPy takes longer than learning does."""
    sizes = np.empty(len(contexts))
    for row in range(len(contexts)):
        size = 0.0
        for column in range(contexts.shape[1]):
            size = max(size, abs(contexts[row, column]))
        sizes[row] = size
    return sizes
