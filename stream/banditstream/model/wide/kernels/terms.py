"""Turning features into terms, and which of them are paired.

A showing has terms on two sides: the visit's on the left and the arm's on the right, each led by a
constant. There is a weight for each pair of a left and a right term.
"""

import math

import numpy as np

from banditstream.arrays import Floats
from banditstream.model.compiling import helper, inline, int64
from banditstream.model.wide.kernels.fields import find_field, logarithm, standard
from banditstream.model.wide.kernels.layout import (
    ARM,
    BIN,
    CENTER,
    CONSTANT,
    FACTORS,
    FIRST_NUMBERS,
    FRACTIONAL,
    IN_PAIRS,
    KIND,
    KINDS,
    LABEL,
    LEFT_TERMS,
    LOG_CENTER,
    MAX_PAIRED,
    MEASURED,
    NO_FIELD,
    NUMBER,
    NUMBERS,
    OWN_TAU,
    PLACE,
    PRIORS,
    SKEWED,
    TERM_FACTOR,
    TERM_KEY,
    VALUE,
    VISITOR,
    Table,
)
from banditstream.model.wide.kernels.table import pair_key, posterior
from banditstream.model.wide.rows import Sparse

_U = np.uint64
_LOGS = np.log1p(np.arange(1024.0))


@inline
def put_term(terms: Floats, at: int, key: float, value: float, kind: int, factor: int) -> int:
    terms[_U(at), TERM_KEY], terms[_U(at), VALUE] = key, value
    terms[_U(at), KIND], terms[_U(at), TERM_FACTOR] = kind, factor
    return at + 1


@inline
def add_feature(books: Floats, key: np.uint64, value: float, terms: Floats, count: int) -> int:
    """A label is one term. A number is two: its standard value, and itself as a label or else its bin."""
    row, label = find_field(books, key), int64(key & _U(0xFFFFFFFF))
    if label:
        return put_term(terms, count, label, value, LABEL, row + FACTORS + 4)
    if books[_U(row + NUMBERS)] < FIRST_NUMBERS:
        return count
    name = int64(key >> _U(32))
    if books[_U(row + SKEWED)]:
        z = standard(books, row + LOG_CENTER, logarithm(books, row, value))
    else:
        z = standard(books, row + CENTER, value)
    count = put_term(terms, count, name, z, NUMBER, row + FACTORS)
    if books[_U(row + FRACTIONAL)] < 0.01 and abs(value) < 1e18:
        whole = int64(value)
        return put_term(
            terms,
            count,
            pair_key(name ^ whole >> 32 & 0xFFFFFFFF, whole & 0xFFFFFFFF),
            1.0,
            LABEL,
            row + FACTORS + 4,
        )
    return put_term(terms, count, pair_key(name + 1, int64(z + 16.5)), 1.0, BIN, row + FACTORS + 4)


@inline
def of_kinds(books: Floats, left: Floats, i: int, right: Floats, j: int) -> float:
    """A weight's prior variance is this, times a factor for each of its two terms."""
    return float(books[_U(PRIORS + 2 * int64(left[_U(i), KIND] * KINDS + right[_U(j), KIND]))])


@inline
def factor_of(books: Floats, terms: Floats, i: int, crowd: int, in_pair: bool) -> float:
    """That of the term's field, shared out among the usual number of terms, which is at `crowd`."""
    factor: float = books[_U(int64(terms[_U(i), TERM_FACTOR]) + 2 * in_pair)]
    return factor / books[crowd] if terms[_U(i), KIND] >= LABEL else factor


@inline
def _is_paired(kind: float, tau: float) -> bool:
    """A label is paired with the other side's terms once its own weight has been measured a little."""
    return kind in (NUMBER, PLACE) or (kind <= LABEL and tau >= MEASURED)


@inline
def hash_key(hashed: np.uint64) -> int:
    return int64(hashed >> _U(32)) | 1


@helper
def visit_terms(
    books: Floats, table: Table, user: np.uint64, contexts: Sparse, row: int, left: Floats
) -> tuple[int, int]:
    """Lay out the left terms: the constant, the visitor, those that are paired and the rest.

    Returns where the paired ones end, and where all do. With no user, visits that have the same known
    labels count as one visitor.
    """
    put_term(left, 0, 0.0, 1.0, CONSTANT, NO_FIELD + FACTORS)
    count = paired = 2
    for i in range(contexts.starts[row], contexts.starts[row + 1]):
        count = add_feature(books, contexts.keys[i], contexts.values[i], left, count)
    segment = _U(0)
    for i in range(2, count):
        tau = posterior(table, pair_key(left[i, TERM_KEY], 0.0), 1.0, 0.0)[2]
        if paired < 2 + MAX_PAIRED and _is_paired(left[i, KIND], tau):
            segment += _U(pair_key(left[i, TERM_KEY], 1.0) * (left[i, KIND] == LABEL)) << _U(32)
            for column in range(OWN_TAU):
                left[i, column], left[paired, column] = left[paired, column], left[i, column]
            paired += 1
    put_term(left, 1, hash_key(user or segment), 1.0, VISITOR, NO_FIELD + FACTORS)
    left[1, OWN_TAU] = posterior(table, pair_key(left[1, TERM_KEY], 0.0), 1.0, 0.0)[2]
    for i in range(count):
        left[i, IN_PAIRS] = factor_of(books, left, i, LEFT_TERMS, True)
    return paired, count


@inline
def partners(left: Floats, paired: int, kind: float, tau: float) -> tuple[int, int]:
    """The range of left terms, besides the constant, that a right term has weights with."""
    if _is_paired(kind, tau):
        return 1 if left[1, OWN_TAU] >= MEASURED or (kind == ARM and left[1, OWN_TAU]) else 2, paired
    return 1, 2 if kind == ARM and left[1, OWN_TAU] else 1


@inline
def arm_terms(arm: np.uint64, place: int, right: Floats) -> int:
    put_term(right, 0, 0.0, 1.0, CONSTANT, NO_FIELD + FACTORS)
    put_term(right, 1, hash_key(arm), 1.0, ARM, NO_FIELD + FACTORS)
    return put_term(
        right, 2, 2.0, -_LOGS[place] if place < len(_LOGS) else -math.log1p(place), PLACE, NO_FIELD + FACTORS
    )
