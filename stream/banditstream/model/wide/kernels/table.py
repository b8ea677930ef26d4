"""Reading and writing weights.

One is kept as τ and ν, the precision and the precision × mean that the data alone gave it, so that a prior
which is learned later applies to it as well.
"""

import math

import numpy as np

from banditstream.arrays import Bytes, Floats
from banditstream.model.compiling import inline, int64
from banditstream.model.wide.kernels.layout import (
    BUCKET,
    CLOCK,
    NU,
    OUTCOMES,
    SIGHTING_PLACES,
    SIGHTINGS,
    STAMP,
    TAU,
    WAYS,
    WEIGHTS,
    Table,
)

_U = np.uint64


@inline
def pair_key(left: float, right: float) -> int:
    mixed = (_U(int64(left)) << _U(32) | _U(int64(right))) * _U(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> _U(32))) * _U(0x94D049BB133111EB)
    return max(int64(mixed >> _U(32)), 1)


@inline
def _float(table: Table, at: int) -> float:
    return float(np.uint32(table[_U(at)]).view(np.float32))


@inline
def bucket_of(table: Table, key: int) -> int:
    return (key * BUCKET) & (len(table) - 1)


@inline
def _find(table: Table, key: int) -> tuple[int, bool]:
    """The key's place, or its bucket's first. No branch depends on the table, so that reads overlap."""
    at = bucket_of(table, key)
    second, third, fourth = table[_U(at + 1)] == key, table[_U(at + 2)] == key, table[_U(at + 3)] == key
    return at + ((second + 2 * third + 3 * fourth) & 3), (table[_U(at)] == key) | second | third | fourth


@inline
def posterior(table: Table, key: int, prior: float, clock: float) -> tuple[float, float, float]:
    """The weight's mean and variance, and its τ before any fading."""
    at, found = _find(table, key)
    tau = _float(table, at + TAU) * found
    faded = 1.0 + tau * prior * max(clock - _float(table, at + STAMP), 0.0)
    share = prior / (faded + tau * prior)
    return _float(table, at + NU) * found * share, faded * share, tau


@inline
def write_weight(books: Floats, table: Table, touched: Bytes, key: int, tau: float, nu: float) -> None:
    """A new weight in a full bucket takes the place of the one that knows least."""
    at, found = _find(table, key)
    if not found:
        least, first = math.inf, at
        for way in range(first, first + WAYS):
            known = _float(table, way + TAU)
            known /= 1.0 + known * 0.1 * (books[CLOCK] - _float(table, way + STAMP))
            if known < least:
                least, at = known, way
        books[WEIGHTS] += table[at] == 0
    table[at], table[at + TAU] = key, np.float32(tau).view(np.uint32)
    table[at + NU], table[at + STAMP] = (
        np.float32(nu).view(np.uint32),
        np.float32(books[CLOCK]).view(np.uint32),
    )
    touched[at // BUCKET * WAYS + at % WAYS] = 1


@inline
def recurs(books: Floats, key: int) -> bool:
    """Note a label that has no weight, and say whether it was also seen a good while ago.

    Ids are seen once, and timestamps only in a burst, so neither ever gets a weight.
    """
    at, now = SIGHTINGS + (key & (SIGHTING_PLACES - 1)), int64(books[OUTCOMES]) >> 3
    noted = int64(books[at])
    if noted >> 20 != key:
        books[at] = key << 20 | now & 0xFFFFF
        return False
    return bool((now - noted) & 0xFFFFF > min(now >> 5, 512))
