"""The kernel that turns the bytes of Yahoo R6 lines into columns.

    R6A: 1241000000 100002 0 |user 2:0.10 ... 1:1.0 |100001 2:0.3 ... 1:1.0 |100002 ...
    R6B: 1317000000 id-500002 1 |user 1 9 23 11 |id-500001 |id-500002

Nine tenths of a line is its pool, which seldom changes, so a pool is parsed only where its bytes differ
from the line before. `data` always ends with a newline, which stops every scan.
"""

from typing import NamedTuple

import numpy as np

from banditstream.arrays import Bytes, Floats, Ints
from banditstream.kernel_cache import kernel

CAUSES = (
    "",
    "expected a time in whole seconds",
    "expected an article id such as 109513 or id-560620",
    "expected a click, 0 or 1",
    "expected '|user'",
    "expected a feature such as 2:0.31",
    "a user feature's id is out of range",
    "the line has no pool of articles",
    "the article shown is not in the line's pool",
    "an article is in the pool twice",
)
_TIME, _ARTICLE, _CLICK, _USER, _FEATURE, _RANGE, _NO_POOL, _NOT_IN_POOL, _TWICE = range(1, 10)
_NEWLINE, _BAR, _ZERO = 10, 124, 48
_POWERS = np.array([float(f"1e{power}") for power in range(309)])


class Columns(NamedTuple):
    """Room for the output. Parsing stops early when it runs out."""

    seconds: Ints
    shown: Ints  # a place in `articles`
    clicks: Floats
    contexts: Floats  # zeros at first
    pool_of: Ints
    lines: Ints
    pool_starts: Ints
    articles: Ints  # the ids in each pool
    features: Floats  # one row for each of `articles`; zeros at first
    odd: Ints  # for each of `articles`: its features with an id out of range


@kernel(inline="always")
def _is_space(byte: int) -> bool:
    return byte == 32 or byte == 9 or byte == 13


@kernel(inline="always")
def _ends_word(byte: int) -> bool:
    return _is_space(byte) or byte in (_NEWLINE, _BAR)


@kernel()
def _skip(data: Bytes, at: int) -> int:
    while _is_space(data[at]):
        at += 1
    return at


@kernel()
def _whole(data: Bytes, at: int) -> tuple[int, int]:
    """A whole number and the place after it; -1 if there is none."""
    value, first = 0, at
    while _ZERO <= data[at] <= _ZERO + 9:
        value = value * 10 + (data[at] - _ZERO)
        at += 1
    return (value if 0 < at - first <= 18 else -1), at


@kernel()
def _decimal(data: Bytes, at: int) -> tuple[float, int]:
    """A decimal number and the place after it; NaN if there is none."""
    sign = -1.0 if data[at] == 45 else 1.0
    at += data[at] == 45 or data[at] == 43
    value, digits, power, point = 0, 0, 0, False
    while True:
        if _ZERO <= data[at] <= _ZERO + 9:
            digits += 1
            if value < 10**17:
                value = value * 10 + (data[at] - _ZERO)
                power -= point
            else:
                power += not point
        elif data[at] == 46 and not point:
            point = True
        else:
            break
        at += 1
    if data[at] | 32 == 101:  # e or E
        negative = data[at + 1] == 45
        exponent, at = _whole(data, at + 1 + (negative or data[at + 1] == 43))
        digits *= exponent >= 0
        power += -exponent if negative else exponent
    if digits == 0 or power > 290:
        return np.nan, at
    return sign * (value * _POWERS[power] if power >= 0 else value / _POWERS[min(-power, 308)]), at


@kernel()
def _article(data: Bytes, at: int) -> tuple[int, int]:
    if data[at] | 32 == 105 and data[at + 1] | 32 == 100 and data[at + 2] == 45:  # id-
        at += 3
    article, at = _whole(data, at)
    return (article if _ends_word(data[at]) else -1), at


@kernel()
def _features(data: Bytes, at: int, out: Floats, row: int) -> tuple[int, int]:
    """Read up to the next bar. Gives the count of ids out of range (-1 if malformed), and the place."""
    odd = 0
    at = _skip(data, at)
    while data[at] != _BAR and data[at] != _NEWLINE:
        value, first = 1.0, at
        feature, at = _whole(data, at)
        if data[at] == 58:  # :
            value, at = _decimal(data, at + 1)
        if feature < 0 or value != value or not _ends_word(data[at]):
            return -1, first
        if 1 <= feature <= out.shape[1]:
            out[row, feature - 1] = value
        else:
            odd += 1
        at = _skip(data, at)
    return odd, at


@kernel()
def _same(left: Bytes, right: Bytes) -> bool:
    if len(left) != len(right):
        return False
    difference = np.uint8(0)
    for at in range(len(left)):  # no early exit, so that this vectorises
        difference = np.uint8(difference | (left[at] ^ right[at]))
    return bool(difference == 0)


@kernel()
def parse(data: Bytes, at: int, line: int, out: Columns) -> tuple[int, int, int, int, int]:
    """Parse from `data[at]`, which starts line number `line`.

    Gives the rows and pools written, the place and line reached, and a number in `CAUSES`. After an
    error, the place is that of the offending word.
    """
    seconds, shown, clicks, contexts, pool_of, lines, pool_starts, articles, features, odd = out
    rows = pools = used = 0
    pool_first = pool_last = 0
    while at < len(data) and rows < len(seconds):
        line_start = at
        word = _skip(data, at)
        if data[word] == _NEWLINE:
            at, line = word + 1, line + 1
            continue
        seconds[rows], at = _whole(data, word)
        if not (0 <= seconds[rows] < 10**15 and _is_space(data[at])):
            return rows, pools, word, line, _TIME
        word = _skip(data, at)
        article, at = _article(data, word)
        if article < 0:
            return rows, pools, word, line, _ARTICLE
        word = _skip(data, at)
        click, at = _decimal(data, word)
        if not ((click == 0 or click == 1) and _ends_word(data[at])):
            return rows, pools, word, line, _CLICK
        word = _skip(data, at)
        if data[word] != _BAR:
            return rows, pools, word, line, _USER
        at = _skip(data, word + 1)
        for letter in (117, 115, 101, 114):  # user
            if data[at] | 32 != letter:
                return rows, pools, word, line, _USER
            at += 1
        word = at
        unknown, at = _features(data, at, contexts, rows)
        if unknown:
            return (rows, pools, at, line, _FEATURE) if unknown < 0 else (rows, pools, word, line, _RANGE)

        length = pool_last - pool_first
        if pools and _same(data[pool_first:pool_last], data[at : at + length]):
            at += length
        else:
            pool_first, first = at, used
            while data[at] == _BAR:
                if used == len(articles):
                    return rows, pools, line_start, line, 0
                word = _skip(data, at + 1)
                articles[used], at = _article(data, word)
                if articles[used] < 0:
                    return rows, pools, word, line, _ARTICLE
                for earlier in range(first, used):
                    if articles[earlier] == articles[used]:
                        return rows, pools, word, line, _TWICE
                odd[used], at = _features(data, at, features, used)
                if odd[used] < 0:
                    return rows, pools, at, line, _FEATURE
                used += 1
            if used == first:
                return rows, pools, at, line, _NO_POOL
            at += 1
            pool_last = at
            pools += 1
            pool_starts[pools] = used

        place = pool_starts[pools - 1]
        while place < used and articles[place] != article:
            place += 1
        if place == used:
            return rows, pools, line_start, line, _NOT_IN_POOL
        shown[rows], clicks[rows], pool_of[rows], lines[rows] = place, click, pools - 1, line
        rows, line = rows + 1, line + 1
    return rows, pools, at, line, 0
