"""Where everything is in the kernels' arrays. Stored models depend on that of the books and the table."""

from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from banditstream.arrays import Floats, Ints
from banditstream.model.wide.rows import MAX_VALUES

Table = NDArray[np.uint32]
# For a plain literal, numba would compile a helper once more.
YES, NO = cast(bool, np.True_), cast(bool, np.False_)

# The kinds of term. A visitor is only on the left; an arm, its place and a number's bin only on the right.
CONSTANT, VISITOR, ARM, PLACE, LABEL, NUMBER, BIN, SLOT = range(8)
KINDS = 8

# `books` is one array of all that is not a weight. Its header:
(
    OUTCOMES, WEIGHTS, CLOCK, LATEST_MS, FLOOR, CEILING, COUNT, SUM, DISPERSION, SILENCE, SILENT_SINCE_MS,
    UNLEARNED, THINNED, TRUST, DOUBT, TYPICAL, LEFT_TERMS, RIGHT_TERMS, INFORMATION, CHANGES, USUAL,
    AMENDED,
) = range(22)  # fmt: skip
# Then a prior for each pair of kinds, the rewards by size, the users who are rewarded most, the fields,
# open windows, and sightings of labels that have no weight.
PRIORS = 32
SIZES = PRIORS + 2 * KINDS * KINDS
SIZE_BINS = 160  # for each sign, half an octave wide, with a count, a sum, a sum of squares and a largest
KEEN, KEEN_PLACES = SIZES + 2 * 4 * SIZE_BINS, 1 << 10
FIELDS = KEEN + 3 * KEEN_PLACES
FIELD_ROWS, FIELD_WIDTH, FIELD_WAYS = 2048, 32, 8
NO_FIELD = FIELDS + FIELD_ROWS * FIELD_WIDTH  # a row for terms that have none, which is never learned
OPEN = NO_FIELD + FIELD_WIDTH
OPEN_PLACES = 1 << 15
SIGHTINGS = OPEN + OPEN_PLACES
SIGHTING_PLACES = 1 << 17
BOOKS = SIGHTINGS + SIGHTING_PLACES

# A field's row. `FACTORS` are four priors: for the value and for its label or bin, alone and in pairs.
KEY, SEEN, LAST, NUMBERS, CENTER, SCALE, LOG_CENTER, LOG_SCALE, NEGATIVE, FRACTIONAL, SKEWED = range(11)
FACTORS, SAMPLES, FIRST_NUMBERS = 12, 20, 9

# The table of weights is in buckets of one cache line: four keys, then their τ, their ν and their clock.
WAYS, BUCKET = 4, 16
TAU, NU, STAMP = WAYS, 2 * WAYS, 3 * WAYS

MAX_PAIRED = 32  # terms on each side that are paired with more than the other side's constant
MEASURED = 1.0  # the τ from which a label is paired: about 20 showings at a CTR of 5%

# A term in the working memory. `FACTOR` is where its field's two priors are in the books.
TERM_KEY, VALUE, KIND, TERM_FACTOR, OWN_TAU, IN_PAIRS = range(6)
_TERMS = 2 * MAX_VALUES * 2 + 8
_PAIRS = 2 * _TERMS + (MAX_PAIRED + 2) ** 2
SCORED_TERMS = 2048  # once so many are laid out, their offers are scored
SHEET_WIDTH = SCORED_TERMS + _TERMS  # the most right terms at a time


class Work(NamedTuple):
    """Working memory, for one thread. Only the pages in use take any room."""

    left: Floats
    right: Floats
    pairs: Floats
    sheet: Floats
    marks: Ints
    slopes: Floats

    @classmethod
    def new(cls) -> Work:
        terms, sheet = np.empty((2, SHEET_WIDTH, 6)), np.empty((SHEET_WIDTH, 4))
        marks = np.zeros(7 * SHEET_WIDTH, np.int64)
        return cls(terms[0], terms[1], np.empty((_PAIRS, 8)), sheet, marks, np.zeros(OPEN))


class Rule(NamedTuple):
    trust: float  # the prior mean of the weight on the site's own order
    fading: float  # what a millisecond adds to the clock
    most_buckets: int
