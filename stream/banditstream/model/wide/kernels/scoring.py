"""The mean and the variance of each offer."""

import numpy as np

from banditstream.arrays import Floats, Hashes
from banditstream.model.compiling import entry, inline, int64, prefetch
from banditstream.model.wide.kernels.layout import (
    CLOCK,
    IN_PAIRS,
    INFORMATION,
    KIND,
    MAX_PAIRED,
    MEMO,
    NO,
    OPEN,
    OPEN_PLACES,
    RIGHT_TERMS,
    TERM_KEY,
    VALUE,
    Table,
    Work,
)
from banditstream.model.wide.kernels.table import bucket_of, pair_key, posterior
from banditstream.model.wide.kernels.terms import (
    add_feature,
    arm_terms,
    factor_of,
    hash_key,
    of_kinds,
    partners,
    visit_terms,
)
from banditstream.model.wide.rows import Offers, Sparse

_U = np.uint64


@inline
def _column(
    books: Floats, table: Table, work: Work, paired: int, j: int, alone: bool
) -> tuple[float, float, float]:
    """A right term's coefficient in this visit, its variance, and the part of that which is the visitor's."""
    left, right, clock = work.left, work.right, books[CLOCK]
    key = right[_U(j), TERM_KEY]
    prior = of_kinds(books, left, 0, right, j) * factor_of(books, right, j, RIGHT_TERMS, False)
    mean, variance, tau = posterior(table, pair_key(0.0, key), prior, clock)
    personal, factor = 0.0, factor_of(books, right, j, RIGHT_TERMS, True)
    first, last = partners(left, paired, right[_U(j), KIND], tau)
    for i in range(first, first if alone else last):
        prior, x = of_kinds(books, left, i, right, j) * left[_U(i), IN_PAIRS] * factor, left[_U(i), VALUE]
        mu, v, _ = posterior(table, pair_key(left[_U(i), TERM_KEY], key), prior, clock)
        mean, variance, personal = mean + mu * x, variance + v * x * x, v if i == 1 else personal
    return mean, variance, personal


@inline
def _remembered(
    books: Floats, table: Table, work: Work, paired: int, j: int, alone: bool
) -> tuple[float, float]:
    """`_column`, worked out once a request for a term that several of its offers have."""
    memo, key = work.memo, work.right[_U(j), TERM_KEY]
    at = _U((int64(key) >> 1) & (MEMO - 1))
    if memo[at, 0] != key + 0.5 * alone or memo[at, 1] != memo[MEMO, 0]:
        memo[at, 2], memo[at, 3], _ = _column(books, table, work, paired, j, alone)
        memo[at, 0], memo[at, 1] = key + 0.5 * alone, memo[MEMO, 0]
    return memo[at, 2], memo[at, 3]


@inline
def _fetch(table: Table, offers: Offers, offer: int, left: Floats, paired: int) -> None:
    """Start reading an offer's own weights from memory, which takes longer than scoring them."""
    arm, features = hash_key(offers.arms[offer]), offers.features
    for i in range(paired):
        prefetch(table, bucket_of(table, pair_key(left[_U(i), TERM_KEY], arm)))
    for i in range(features.starts[offer], features.starts[offer + 1]):
        prefetch(table, bucket_of(table, pair_key(0.0, int64(features.keys[_U(i)] & _U(0xFFFFFFFF)))))


@entry
def score(
    books: Floats,
    table: Table,
    trust: float,
    users: Hashes,
    contexts: Sparse,
    offers: Offers,
    work: Work,
    out: Floats,
) -> None:
    """Rows of `out` get each offer's mean, and its variance in two parts: the second is what open windows
    on its arm narrow. What is the same for all of a request's offers is left out of all three.
    """
    right, memo, features = work.right, work.memo, offers.features
    for request in range(len(users)):
        paired, _ = visit_terms(books, table, users[request], contexts, request, work.left)
        visit = memo[MEMO, 0] = memo[MEMO, 0] + 1
        for offer in range(offers.starts[request], offers.starts[request + 1]):
            _fetch(table, offers, min(offer + 3, offers.starts[request + 1] - 1), work.left, paired)
            arm_terms(offers.arms[offer], offers.places[offer], right)
            mean, own, variance = _column(books, table, work, paired, int64(1), NO)
            own, terms = own - variance, 3
            mean += (trust + _remembered(books, table, work, paired, int64(2), NO)[0]) * right[2, VALUE]
            for i in range(features.starts[offer], features.starts[offer + 1]):
                key, x = features.keys[_U(i)], features.values[_U(i)]
                label = int64(key & _U(0xFFFFFFFF))
                at = _U((label >> 1) & (MEMO - 1))
                if memo[at, 0] == label and memo[at, 1] == visit and terms < 3 + MAX_PAIRED and label:
                    mean, variance, terms = mean + memo[at, 2] * x, variance + memo[at, 3] * x * x, terms + 1
                    continue
                for j in range(3, add_feature(books, key, x, right, int64(3))):
                    mu, v = _remembered(books, table, work, paired, j, terms >= 3 + MAX_PAIRED)
                    x = right[_U(j), VALUE]
                    mean, variance, terms = mean + mu * x, variance + v * x * x, terms + 1
            waiting = max(books[OPEN + int64(offers.arms[offer] & _U(OPEN_PLACES - 1))], 0.0)
            out[0, offer], out[1, offer] = mean, variance
            out[2, offer] = own / (1.0 + waiting * books[INFORMATION] * own)
