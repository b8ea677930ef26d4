"""Kernels' helpers that read one token of JSON.

The JSON is valid, spelled as `sparse.py` leaves it, and followed by eight spare bytes. Stored models
depend on these hashes: they must never change.
"""

import numpy as np

from banditstream.arrays import Bytes
from banditstream.model.compiling import inline, int64, word_at
from banditstream.model.lanes import lowest_bit

QUOTE, BACKSLASH, COMMA, COLON, MINUS, DOT, SPACE, ZERO = b'"\\,:-. 0'
OBJECT, OBJECT_END, LIST, LIST_END, TRUE, FALSE, NULL, EXPONENT = b"{}[]tfne"

_U = np.uint64
_ONES, _HIGHS = _U(0x0101010101010101), _U(0x8080808080808080)
FIELD = _U(0xFFFFFFFF00000000)  # the part of a feature's key that names its field
_TENS = 10.0 ** np.arange(23)
_LONGEST_ID = 256


@inline
def mix(state: np.uint64, word: np.uint64) -> np.uint64:
    state = (state ^ word) * _U(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> _U(32))) * _U(0x94D049BB133111EB)
    return state ^ (state >> _U(29))


@inline
def hash_text(data: Bytes, at: int, end: int, state: np.uint64) -> np.uint64:
    while end - at >= 8:
        state, at = mix(state, word_at(data, at)), at + 8
    return mix(state, word_at(data, at) & ((_U(1) << _U(8 * (end - at))) - _U(1)))


@inline
def string_end(data: Bytes, at: int) -> int:
    """Where the closing quote is, of a string whose text starts at `at`."""
    while True:
        word = word_at(data, at)
        quotes, slashes = word ^ (_ONES * _U(QUOTE)), word ^ (_ONES * _U(BACKSLASH))
        found = (((quotes - _ONES) & ~quotes) | ((slashes - _ONES) & ~slashes)) & _HIGHS
        if not found:
            at += 8
            continue
        at += int(lowest_bit(int64(found))) >> 3
        if data[_U(at)] == QUOTE:
            return at
        at += 2


@inline
def next_token(data: Bytes, at: int) -> int:
    """Past blanks, commas and colons."""
    while data[_U(at)] <= SPACE or data[_U(at)] == COMMA or data[_U(at)] == COLON:
        at += 1
    return at


@inline
def _digits(data: Bytes, at: int, value: float) -> tuple[int, float]:
    while ZERO <= data[_U(at)] <= ZERO + 9:
        at, value = at + 1, value * 10 + (data[_U(at)] - ZERO)
    return at, value


@inline
def _short_number(word: np.uint64) -> tuple[int, float]:
    """The length and value of the digits and point that a word starts with. The length is 8 if they fill it.

    No branch depends on the number of digits, since it would often be mispredicted.
    """
    digits = word ^ (_ONES * _U(ZERO))
    others = ((digits + _ONES * _U(0x76)) | digits) & _HIGHS
    point = int(lowest_bit(int64(others))) >> 3
    dotted = point < 8 and word >> _U(8 * point) & _U(0xFF) == DOT
    end = int(lowest_bit(int64(others & (others - _U(dotted))))) >> 3
    if not 0 < end < 8:
        return 8, 0.0
    whole = (_U(1) << _U(8 * point)) - _U(1)
    digits = ((digits & whole) | (digits >> _U(8) & ~whole)) << _U(8 * (8 - end + dotted))
    digits = digits * _U(10 << 8 | 1) >> _U(8) & _U(0x00FF00FF00FF00FF)
    digits = digits * _U(100 << 16 | 1) >> _U(16) & _U(0x0000FFFF0000FFFF)
    return end, int64(digits * _U(10_000 << 32 | 1) >> _U(32)) / _TENS[_U(end - point - dotted)]


@inline
def read_number(data: Bytes, at: int) -> tuple[int, float]:
    negative = data[_U(at)] == MINUS
    length, value = _short_number(word_at(data, at + negative))
    if length < 8 and data[_U(at + negative + length)] | 32 != EXPONENT:
        return at + negative + length, -value if negative else value
    at, value = _digits(data, at + negative, 0.0)
    power = 0.0
    if data[_U(at)] == DOT:
        point = at + 1
        at, value = _digits(data, point, value)
        power = float(point - at)
    if data[_U(at)] | 32 == EXPONENT:
        sign = data[_U(at + 1)]
        at, exponent = _digits(data, at + 1 + (sign < ZERO), 0.0)
        power += -exponent if sign == MINUS else exponent
    value = value / _TENS[int(-power)] if -len(_TENS) < power <= 0 else value * 10.0**power if value else 0.0
    return at, -value if negative else value


@inline
def identify(data: Bytes, at: int) -> tuple[int, int, int]:
    """The text of the id at `at`, and where the id ends. The text is empty if it is no id."""
    if data[_U(at)] == QUOTE:
        end = string_end(data, at + 1)
        letters = end - at - 1
        if letters > _LONGEST_ID:
            i, letters = at + 1, 0
            while i < end:
                letters += data[i] & 0xC0 != 0x80
                i += 1 if data[i] != BACKSLASH else 6 if data[i + 1] == ord("u") else 2
        return at + 1, end if letters <= _LONGEST_ID else at + 1, end + 1
    end = _digits(data, at + (data[_U(at)] == MINUS), 0.0)[0]
    whole = data[_U(end)] != DOT and data[_U(end)] | 32 != EXPONENT and end - at <= _LONGEST_ID
    return at, end if whole else at, end


@inline
def skip(data: Bytes, at: int) -> int:
    """Where the value at `at` ends."""
    if data[_U(at)] == QUOTE:
        return string_end(data, at + 1) + 1
    if data[_U(at)] | 32 != OBJECT:  # nor a list
        while data[_U(at)] > SPACE and data[_U(at)] != COMMA and data[_U(at)] | 32 != OBJECT_END:
            at += 1
        return at
    depth = 0
    while True:
        byte, at = data[_U(at)], at + 1
        if byte == QUOTE:
            at = string_end(data, at) + 1
        elif byte | 32 == OBJECT:
            depth += 1
        elif byte | 32 == OBJECT_END:
            depth -= 1
            if not depth:
                return at


@inline
def read_label(data: Bytes, at: int, path: np.uint64) -> tuple[int, np.uint64]:
    """Where the string or boolean at `at` ends, and its key in the field that has this path."""
    quoted = data[_U(at)] == QUOTE
    end = string_end(data, at + 1) if quoted else at + 4 + (data[_U(at)] == FALSE)
    return end + quoted, (path & FIELD) | (hash_text(data, at + quoted, end, path) >> _U(32)) | _U(1)
