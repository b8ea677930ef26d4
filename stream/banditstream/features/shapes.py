"""Reads a candidate that is spelled like an earlier one, by comparing the text between its values.

A shape is a list of steps. Each is a stretch of fixed text, and then the id, a number, a label or the end.
"""

import math

import numpy as np

from banditstream.arrays import Bytes, Floats, Hashes
from banditstream.features.tokens import (
    COLON,
    FALSE,
    FIELD,
    MINUS,
    NULL,
    QUOTE,
    SPACE,
    TRUE,
    ZERO,
    identify,
    read_label,
    read_number,
    skip,
)
from banditstream.formats.events import MAX_DEPTH
from banditstream.model.compiling import helper, inline, int64, word_at

_U = np.uint64
_MOST_VALUES, _MOST_WORDS = 64, 1024
# A walk's stack goes on with the paths of the latest labels, by their number, and then with the shape.
PATHS = 3 * (MAX_DEPTH + 1)
SHAPE = PATHS + _MOST_VALUES
SHAPE_END = SHAPE + _MOST_WORDS
# A step has its kind, its text's length, a number's key or a label's path, a label's weight, and its text.
_KIND, _LENGTH, _KEY, _WEIGHT, _TEXT = range(5)
_NONE, _ID, _NUMBER, _LABEL, _END = range(5)


@inline
def _starts_number(byte: int) -> bool:
    return bool(ZERO <= byte <= ZERO + 9 or byte == MINUS)


@inline
def _starts_label(byte: int) -> bool:
    return byte in (QUOTE, TRUE, FALSE)


@inline
def follow_shape(
    data: Bytes, at: int, keys: Hashes, values: Floats, count: int, stack: Hashes
) -> tuple[int, int, int, int]:
    """Add the candidate at `at`. Returns the bounds of its id's text, where it ends and the new count.

    The id's text is empty if the candidate has another shape, or any fault.
    """
    step, first, last = int64(SHAPE), 0, 0
    while stack[_U(step + _KIND)] != _U(_NONE):
        kind, end, word = int64(stack[_U(step + _KIND)]), at + int64(stack[_U(step + _LENGTH)]), step + _TEXT
        while end - at > 8:
            if word_at(data, at) != stack[_U(word)]:
                return 0, 0, at, count
            at, word = at + 8, word + 1
        if (word_at(data, at) ^ stack[_U(word)]) << _U(8 * (8 - end + at)):
            break
        if kind == _END:
            return first, last, end, count
        if kind == _ID:
            first, last, at = identify(data, end)
            if first == last:
                break
        elif kind == _NUMBER and _starts_number(data[_U(end)]):
            at, value = read_number(data, end)
            if not math.isfinite(value):
                break
            keys[_U(count)], values[_U(count)] = stack[_U(step + _KEY)], value
            count += 1
        elif kind == _LABEL and _starts_label(data[_U(end)]):
            at, keys[_U(count)] = read_label(data, end, stack[_U(step + _KEY)])
            values[_U(count)] = _U(stack[_U(step + _WEIGHT)]).view(np.float64)
            count += 1
        else:
            break
        step = word + 1
    return 0, 0, at, count


@inline
def _next_value(data: Bytes, at: int, end: int) -> int:
    """Where the next string, number or boolean is that is not a name, or else `end`."""
    while at < end:
        if data[at] == NULL:
            at += 4
        elif _starts_label(data[at]) or _starts_number(data[at]):
            after = skip(data, at)
            while data[after] <= SPACE:
                after += 1
            if data[after] != COLON:
                return at
            at = after
        else:
            at += 1
    return end


@helper
def note_shape(
    data: Bytes, at: int, end: int, name: int, keys: Hashes, values: Floats, first: int, stack: Hashes
) -> None:
    """Of the candidate from `at` to `end`, whose id's text is at `name`. Its features count from `first`.

    It has no shape if it is large, or has a value that is neither its id nor a feature.
    """
    step, feature = int64(SHAPE), 0
    while len(keys) <= _MOST_VALUES:
        value = _next_value(data, at, end)
        if step + 2 * _TEXT + (value - at) // 8 >= SHAPE_END:
            break
        stack[step + _LENGTH], word = value - at, step + _TEXT
        for start in range(at, value, 8):
            stack[word], word = word_at(data, start), word + 1
        if value == end:
            stack[step + _KIND] = _END
            return
        if value + (data[value] == QUOTE) == name:
            stack[step + _KIND] = _ID
        elif feature == len(keys):
            break
        else:
            is_label, path = keys[feature] & ~FIELD != 0, stack[PATHS + (first + feature) % _MOST_VALUES]
            stack[step + _KIND], stack[step + _KEY] = (_LABEL, path) if is_label else (_NUMBER, keys[feature])
            stack[step + _WEIGHT], feature = np.float64(values[feature]).view(np.uint64), feature + 1
        step, at = word, skip(data, value)
    stack[SHAPE + _KIND] = _NONE
