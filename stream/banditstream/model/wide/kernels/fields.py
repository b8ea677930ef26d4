"""What is known of each field: how much it is used, and the center and scale of its numbers."""

import math

import numpy as np

from banditstream.arrays import Floats
from banditstream.model.compiling import helper, inline, int64
from banditstream.model.wide.kernels.layout import (
    CENTER,
    FACTORS,
    FIELD_ROWS,
    FIELD_WAYS,
    FIELD_WIDTH,
    FIELDS,
    FIRST_NUMBERS,
    FRACTIONAL,
    KEY,
    LAST,
    LOG_CENTER,
    NEGATIVE,
    NO_FIELD,
    NUMBERS,
    OUTCOMES,
    SAMPLES,
    SCALE,
    SEEN,
    SKEWED,
)
from banditstream.model.wide.rows import Sparse

_U = np.uint64
_REACH = 6.0  # standard deviations at which a number is cut off


@inline
def find_field(books: Floats, key: np.uint64) -> int:
    """Where the field's row is, or `NO_FIELD`."""
    name = int64(key >> _U(32))
    first = FIELDS + (name * FIELD_WAYS & (FIELD_ROWS - 1)) * FIELD_WIDTH
    for row in range(first, first + FIELD_WAYS * FIELD_WIDTH, FIELD_WIDTH):
        if books[_U(row + KEY)] == name + 1:
            return row
    return NO_FIELD


@helper
def _new_field(books: Floats, key: np.uint64) -> int:
    """Take the row of the field that has been of least use lately."""
    name = int64(key >> _U(32))
    first = FIELDS + (name * FIELD_WAYS & (FIELD_ROWS - 1)) * FIELD_WIDTH
    least, row = math.inf, first
    for way in range(first, first + FIELD_WAYS * FIELD_WIDTH, FIELD_WIDTH):
        use = min(books[way + SEEN], 1e5) / (1000.0 + books[OUTCOMES] - books[way + LAST])
        if use < least:
            least, row = use, way
    for column in range(FIELD_WIDTH):
        books[row + column] = FACTORS <= column < SAMPLES
    books[row + KEY] = name + 1
    return row


@inline
def logarithm(books: Floats, row: int, value: float) -> float:
    return math.log(max(value, 0.0) + 0.02 * abs(books[row + CENTER]) + 1e-300)


@inline
def standard(books: Floats, at: int, value: float) -> float:
    """In standard deviations from the center at `at`."""
    return min(max((value - books[_U(at)]) / (books[_U(at + 1)] + 1e-300), -_REACH), _REACH)


@inline
def _follow(books: Floats, at: int, value: float, rate: float) -> None:
    """Move a center and its scale towards a value, by a step that an outlier cannot enlarge."""
    if books[at + 1] <= 1e-14 * abs(books[at]) and value != books[at]:  # it has been constant so far
        books[at + 1] = min(abs(value - books[at]), abs(books[at]) or math.inf) / _REACH
    z = standard(books, at, value)
    books[at] += rate * z * books[at + 1]
    books[at + 1] *= math.sqrt(1.0 + rate * (z * z - 1.0))


@helper
def _start_scale(books: Floats, row: int, at: int) -> None:
    """A center and a scale from the field's first numbers, without their two lowest and two highest."""
    first = row + SAMPLES
    low, middle, high = books[first + 2], books[first + 4], books[first + 6]
    if at == LOG_CENTER:
        low, middle = logarithm(books, row, low), logarithm(books, row, middle)
        high = logarithm(books, row, high)
    books[row + at], books[row + at + 1] = middle, high - low


@helper
def observe(books: Floats, features: Sparse, showing: int) -> None:
    """Bring the fields' rows up to date with one showing's values."""
    for i in range(features.starts[showing], features.starts[showing + 1]):
        key, value = features.keys[i], min(max(features.values[i], -1e150), 1e150)
        row = find_field(books, key)
        if row == NO_FIELD:
            row = _new_field(books, key)
        books[row + SEEN] += 1
        books[row + LAST] = books[OUTCOMES]
        if key << _U(32):
            continue
        count = books[row + NUMBERS] = books[row + NUMBERS] + 1
        rate = max(1.0 / count, 2e-4)
        books[row + NEGATIVE] += rate * ((value < 0) - books[row + NEGATIVE])
        books[row + FRACTIONAL] += rate * ((value != np.floor(value)) - books[row + FRACTIONAL])
        if count <= FIRST_NUMBERS:
            at = row + SAMPLES + int(count) - 1
            while at > row + SAMPLES and books[at - 1] > value:
                books[at], at = books[at - 1], at - 1
            books[at] = value
            if count == FIRST_NUMBERS:
                _start_scale(books, row, int64(CENTER))
                _start_scale(books, row, int64(LOG_CENTER))
            continue
        _follow(books, row + CENTER, value, rate)
        _follow(books, row + LOG_CENTER, logarithm(books, row, value), rate)
        spread = 0.5 if books[row + SKEWED] else 0.8
        books[row + SKEWED] = (
            books[row + NEGATIVE] < 1e-3 and books[row + SCALE] > spread * books[row + CENTER]
        )
