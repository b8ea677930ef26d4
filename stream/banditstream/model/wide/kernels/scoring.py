"""The mean and the variance of each offer.

A request's offers share most of their terms, so a term's coefficient is worked out once, for one term that
stands for its like. Each step is a short loop of its own, which lets the reads from memory overlap.
"""

import numpy as np

from banditstream.arrays import Floats, Hashes
from banditstream.model.compiling import entry, inline, int64, prefetch
from banditstream.model.wide.kernels.layout import (
    CLOCK,
    IN_PAIRS,
    INFORMATION,
    KIND,
    MAX_PAIRED,
    OPEN,
    OPEN_PLACES,
    RIGHT_TERMS,
    SCORED_TERMS,
    SHEET_WIDTH,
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
    of_kinds,
    partners,
    visit_terms,
)
from banditstream.model.wide.rows import Offers, Sparse

_U = np.uint64
# The columns of `Work.sheet`, which has a row for each right term. `_PERSONAL` is the visitor's variance.
_MEAN, _VARIANCE, _PERSONAL, _FACTOR = range(4)
# The parts of `Work.marks`: the term that stands for each; lists of the distinct terms, of those paired with
# the visitor and with the context; a list's keys; where each offer's terms end; and the last term by hash.
_LIKE, _DISTINCT, _WITH_VISITOR, _WITH_CONTEXT, _KEYS, _ENDS, _LAST = range(0, 7 * SHEET_WIDTH, SHEET_WIDTH)
_UNPAIRED = 0.5  # added to the key of a term that comes too late among its offer's to be paired


@inline
def _lay_out(books: Floats, offers: Offers, first: int, last: int, work: Work) -> tuple[int, int]:
    """The right terms of as many of these offers as fit. Returns the next offer, and the number of terms."""
    right, features, offer, count = work.right, offers.features, first, 0
    while offer < last and count < SCORED_TERMS:
        count += arm_terms(offers.arms[_U(offer)], offers.places[_U(offer)], right[count:])
        full = count + MAX_PAIRED
        for i in range(features.starts[_U(offer)], features.starts[_U(offer + 1)]):
            count = add_feature(books, features.keys[_U(i)], features.values[_U(i)], right, count)
        for j in range(full, count):
            right[j, TERM_KEY] += _UNPAIRED
        work.marks[_U(_ENDS + offer - first)] = count
        offer += 1
    return offer, count


@inline
def _find_distinct(work: Work, count: int) -> int:
    """Two keys with one hash only make for a longer list."""
    right, marks, distinct = work.right, work.marks, 0
    for j in range(count):
        key = right[_U(j), TERM_KEY]
        at = _U(_LAST + (int64(key) >> 1 & 4095))
        like = marks[at]
        like = like if (like < j) & (right[_U(like), TERM_KEY] == key) else j
        marks[at] = marks[_U(_LIKE + j)] = like
        marks[_U(_DISTINCT + distinct)] = j
        distinct += like == j
    return distinct


@inline
def _fetch(table: Table, work: Work, i: int, terms: int, count: int) -> None:
    """Start reading the weights of a left term with a list of right terms, and keep their keys."""
    marks, own = work.marks, work.left[i, TERM_KEY]
    for at in range(count):
        key = marks[_U(_KEYS + at)] = pair_key(own, work.right[_U(marks[_U(terms + at)]), TERM_KEY])
        prefetch(table, bucket_of(table, key))


@inline
def _weigh_alone(books: Floats, table: Table, work: Work, paired: int, distinct: int) -> tuple[int, int]:
    """Also lists the terms that are paired with the visitor and with the context, and counts them."""
    left, right, sheet, marks, clock = work.left, work.right, work.sheet, work.marks, books[CLOCK]
    with_visitor = with_context = 0
    _fetch(table, work, int64(0), int64(_DISTINCT), distinct)
    for at in range(distinct):
        j = marks[_U(_DISTINCT + at)]
        prior = of_kinds(books, left, 0, right, j) * factor_of(books, right, j, RIGHT_TERMS, False)
        sheet[_U(j), _MEAN], sheet[_U(j), _VARIANCE], tau = posterior(
            table, marks[_U(_KEYS + at)], prior, clock
        )
        sheet[_U(j), _PERSONAL], sheet[_U(j), _FACTOR] = 0.0, factor_of(books, right, j, RIGHT_TERMS, True)
        first, last = partners(left, paired, right[_U(j), KIND], tau)
        early = int64(right[_U(j), TERM_KEY]) == right[_U(j), TERM_KEY]
        marks[_U(_WITH_VISITOR + with_visitor)] = marks[_U(_WITH_CONTEXT + with_context)] = j
        with_visitor += (first == 1) & (last > 1) & early
        with_context += (last > 2) & early
    return with_visitor, with_context


@inline
def _weigh_pairs(books: Floats, table: Table, work: Work, i: int, terms: int, count: int) -> None:
    left, sheet, marks, clock = work.left, work.sheet, work.marks, books[CLOCK]
    x, factor = left[i, VALUE], left[i, IN_PAIRS]
    _fetch(table, work, i, terms, count)
    for at in range(count):
        j = marks[_U(terms + at)]
        prior = of_kinds(books, left, i, work.right, j) * factor * sheet[_U(j), _FACTOR]
        mean, variance, _ = posterior(table, marks[_U(_KEYS + at)], prior, clock)
        sheet[_U(j), _MEAN] += mean * x
        sheet[_U(j), _VARIANCE] += variance * x * x
        if i == 1:
            sheet[_U(j), _PERSONAL] = variance


@inline
def _add_up(
    books: Floats, trust: float, arms: Hashes, first: int, last: int, work: Work, out: Floats
) -> None:
    right, sheet, marks, begin = work.right, work.sheet, work.marks, 0
    for offer in range(first, last):
        arm, place = _U(marks[_U(_LIKE + begin + 1)]), _U(marks[_U(_LIKE + begin + 2)])
        mean = sheet[arm, _MEAN] + (trust + sheet[place, _MEAN]) * right[_U(begin + 2), VALUE]
        variance, end = sheet[arm, _PERSONAL], marks[_U(_ENDS + offer - first)]
        own = sheet[arm, _VARIANCE] - variance
        for j in range(begin + 3, end):
            like, x = _U(marks[_U(_LIKE + j)]), right[_U(j), VALUE]
            mean, variance = mean + sheet[like, _MEAN] * x, variance + sheet[like, _VARIANCE] * x * x
        waiting = max(books[_U(OPEN + int64(arms[_U(offer)] & _U(OPEN_PLACES - 1)))], 0.0)
        out[0, _U(offer)], out[1, _U(offer)] = mean, variance
        out[2, _U(offer)], begin = own / (1.0 + waiting * books[INFORMATION] * own), end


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
    for request in range(len(users)):
        paired, _ = visit_terms(books, table, users[request], contexts, request, work.left)
        first, last = offers.starts[request], offers.starts[request + 1]
        while first < last:
            end, count = _lay_out(books, offers, first, last, work)
            with_visitor, with_context = _weigh_alone(books, table, work, paired, _find_distinct(work, count))
            for i in range(1, paired):
                terms, count = (_WITH_VISITOR, with_visitor) if i == 1 else (_WITH_CONTEXT, with_context)
                _weigh_pairs(books, table, work, i, terms, count)
            _add_up(books, trust, offers.arms, first, end, work, out)
            first = end
