"""Kernels that walk JSON bytes and emit hashed features, so that no Python runs for a field or a candidate.

The JSON is valid, spelled as `sparse.py` leaves it, and followed by eight spare bytes. Stored models
depend on these hashes: they must never change.
"""

import math

import numpy as np

from banditstream.arrays import Bytes, Floats, Hashes, Ints
from banditstream.formats.events import MAX_DEPTH
from banditstream.model.compiling import entry, helper, inline, int64, word_at
from banditstream.model.lanes import lowest_bit
from banditstream.model.wide.rows import MAX_VALUES

FINE, MISSHAPEN, TOO_DEEP, TOO_MANY, NOT_FINITE = range(5)
CONTEXT, ITEM = np.uint64(1), np.uint64(2)  # the paths' roots: a name means one thing in each
STACK = 3 * (MAX_DEPTH + 1)

_U = np.uint64
_QUOTE, _BACKSLASH, _COMMA, _COLON, _MINUS, _DOT, _SPACE, _ZERO = b'"\\,:-. 0'
_OBJECT, _OBJECT_END, _LIST, _LIST_END, _TRUE, _FALSE, _NULL, _EXPONENT = b"{}[]tfne"
_ONES, _HIGHS, _FIELD = _U(0x0101010101010101), _U(0x8080808080808080), _U(0xFFFFFFFF00000000)
_ID, _FEATURES, _CONTEXT, _CANDIDATES, _RECORDS = (
    _U(int.from_bytes(start, "little"))
    for start in (b'"id"', b"features", b'context"', b"candidat", b"arm_feat")
)
_TENS = 10.0 ** np.arange(23)
_LONGEST_ID = 256


@inline
def _mix(state: np.uint64, word: np.uint64) -> np.uint64:
    state = (state ^ word) * _U(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> _U(32))) * _U(0x94D049BB133111EB)
    return state ^ (state >> _U(29))


@inline
def _hash(data: Bytes, at: int, end: int, state: np.uint64) -> np.uint64:
    while end - at >= 8:
        state, at = _mix(state, word_at(data, at)), at + 8
    return _mix(state, word_at(data, at) & ((_U(1) << _U(8 * (end - at))) - _U(1)))


@inline
def _string_end(data: Bytes, at: int) -> int:
    """Where the closing quote is, of a string whose text starts at `at`."""
    while True:
        word = word_at(data, at)
        quotes, slashes = word ^ (_ONES * _U(_QUOTE)), word ^ (_ONES * _U(_BACKSLASH))
        found = (((quotes - _ONES) & ~quotes) | ((slashes - _ONES) & ~slashes)) & _HIGHS
        if not found:
            at += 8
            continue
        at += int(lowest_bit(int64(found))) >> 3
        if data[_U(at)] == _QUOTE:
            return at
        at += 2


@inline
def _next(data: Bytes, at: int) -> int:
    """Past blanks, commas and colons."""
    while data[_U(at)] <= _SPACE or data[_U(at)] == _COMMA or data[_U(at)] == _COLON:
        at += 1
    return at


@inline
def _digits(data: Bytes, at: int, value: float) -> tuple[int, float]:
    while _ZERO <= data[_U(at)] <= _ZERO + 9:
        at, value = at + 1, value * 10 + (data[_U(at)] - _ZERO)
    return at, value


@inline
def _number(data: Bytes, at: int) -> tuple[int, float]:
    negative = data[_U(at)] == _MINUS
    at, value = _digits(data, at + negative, 0.0)
    power = 0.0
    if data[_U(at)] == _DOT:
        point = at + 1
        at, value = _digits(data, point, value)
        power = float(point - at)
    if data[_U(at)] | 32 == _EXPONENT:
        sign = data[_U(at + 1)]
        at, exponent = _digits(data, at + 1 + (sign < _ZERO), 0.0)
        power += -exponent if sign == _MINUS else exponent
    value = value / _TENS[int(-power)] if -len(_TENS) < power <= 0 else value * 10.0**power if value else 0.0
    return at, -value if negative else value


@inline
def _label(path: np.uint64, label: np.uint64) -> np.uint64:
    return (path & _FIELD) | (label >> _U(32)) | _U(1)


@inline
def _walk(
    data: Bytes, at: int, path: np.uint64, keys: Hashes, values: Floats, count: int, stack: Hashes
) -> tuple[int, int, int]:
    """Add the features of the object or list at `at`. Returns where it ends, the new count and a fault."""
    first, depth, fault = count, 0, FINE
    parent, index, opened = path, 0, count  # of the innermost container; `index` is -1 in an object
    while True:
        byte = data[_U(at)]
        if byte in (_OBJECT_END, _LIST_END):
            if index > 1:  # a list of labels weighs as much as one label
                for i in range(opened, count):
                    if keys[i] & ~_FIELD and keys[i] & _FIELD == parent & _FIELD:
                        values[i] = 1 / math.sqrt(index)
            at, depth = at + 1, depth - 1
            if not depth:
                return at, count, TOO_MANY if count - first > MAX_VALUES else fault
            parent, index, opened = (
                stack[3 * depth],
                int64(stack[3 * depth + 1]) - 1,
                int64(stack[3 * depth + 2]),
            )
            at = _next(data, at)
            continue
        if depth and index < 0:
            end = _string_end(data, at + 1)
            path, at = _hash(data, at + 1, end, parent), _next(data, end + 1)
            byte = data[_U(at)]
        elif depth:
            path, index = parent, index + 1
        if byte in (_OBJECT, _LIST):
            if depth == MAX_DEPTH:
                return at, first, TOO_DEEP
            stack[3 * depth], stack[3 * depth + 1], stack[3 * depth + 2] = parent, index + 1, opened
            parent, index, opened = path, -1 if byte == _OBJECT else 0, count
            at, depth = at + 1, depth + 1
        elif byte == _NULL:
            at += 4
        elif byte == _QUOTE or byte >= _FALSE:
            quoted = byte == _QUOTE
            end = _string_end(data, at + 1) if quoted else at + 4 + (byte == _FALSE)
            keys[_U(count)], values[_U(count)] = _label(path, _hash(data, at + quoted, end, path)), 1.0
            at, count = end + quoted, count + 1
        else:
            at, value = _number(data, at)
            keys[_U(count)] = (_mix(path, _U(index)) if index > 0 else path) & _FIELD
            values[_U(count)], count = value, count + 1
            if not math.isfinite(value):
                fault = NOT_FINITE
        at = _next(data, at)


@helper
def _walk_value(
    data: Bytes, at: int, path: np.uint64, keys: Hashes, values: Floats, count: int, stack: Hashes
) -> tuple[int, int, int]:
    """As `_walk`, for any value. A null has no features, and any other scalar is passed over as a fault."""
    byte = data[_U(at)]
    if byte in (_OBJECT, _LIST):
        return _walk(data, at, path, keys, values, count, stack)
    if byte == _QUOTE:
        return _string_end(data, at + 1) + 1, count, MISSHAPEN
    end = at + 4 + (byte == _FALSE) if byte >= _FALSE else _number(data, at)[0]
    return end, count, FINE if byte == _NULL else MISSHAPEN


@entry
def walk_rows(
    data: Bytes,
    rows: Ints,
    root: np.uint64,
    starts: Ints,
    keys: Hashes,
    values: Floats,
    faults: Bytes,
    stack: Hashes,
) -> None:
    """The features of the value at each of `rows`. A row with a fault has none."""
    starts[0] = 0
    for row in range(len(faults)):
        _, count, faults[row] = _walk_value(data, rows[row], root, keys, values, starts[row], stack)
        starts[row + 1] = starts[row] if faults[row] else count


@inline
def _is_id(data: Bytes, at: int) -> bool:
    """Of the name whose opening quote is at `at`."""
    return bool(word_at(data, at) & ~_FIELD == _ID)


@inline
def _is_features(data: Bytes, at: int, end: int) -> bool:
    return bool(end - at == 9 and word_at(data, at + 1) == _FEATURES)


@inline
def _identify(data: Bytes, at: int) -> tuple[int, int, int]:
    """The text of the id at `at`, and where the id ends. The text is empty if it is no id."""
    if data[_U(at)] == _QUOTE:
        end = _string_end(data, at + 1)
        letters = end - at - 1
        if letters > _LONGEST_ID:
            i, letters = at + 1, 0
            while i < end:
                letters += data[i] & 0xC0 != 0x80
                i += 1 if data[i] != _BACKSLASH else 6 if data[i + 1] == ord("u") else 2
        return at + 1, end if letters <= _LONGEST_ID else at + 1, end + 1
    end = _digits(data, at + (data[_U(at)] == _MINUS), 0.0)[0]
    whole = data[_U(end)] != _DOT and data[_U(end)] | 32 != _EXPONENT and end - at <= _LONGEST_ID
    return at, end if whole else at, end


@entry
def hash_arms(data: Bytes, rows: Ints, arms: Hashes) -> None:
    """The hash of the id at each of `rows`. `7` and `"7"` hash alike."""
    for row in range(len(arms)):
        first, last, _ = _identify(data, rows[row])
        arms[row] = _hash(data, first, last, ITEM)


@helper
def _walk_list(
    data: Bytes, at: int, found: Ints, line: int, keys: Hashes, values: Floats, count: int, stack: Hashes
) -> tuple[int, int, int]:
    """Add the candidates of the list or null at `at`. Returns the next line, the new count and a fault."""
    if data[at] != _LIST:
        return line, count, FINE if data[at] == _NULL else MISSHAPEN
    at, fault = _next(data, at + 1), FINE
    while data[_U(at)] != _LIST_END:
        begin, before, first, last = at, count, 0, 0
        if data[_U(at)] != _OBJECT:
            first, last, at = _identify(data, at)
        else:
            at = _next(data, at + 1)
            while data[_U(at)] != _OBJECT_END:
                end = _string_end(data, at + 1)
                is_id, is_features = _is_id(data, at), _is_features(data, at, end)
                at = _next(data, end + 1)
                if is_id:
                    first, last, at = _identify(data, at)
                    fault = MISSHAPEN if first == last else FINE
                elif is_features:
                    at, count, fault = _walk_value(data, at, ITEM, keys, values, before, stack)
                else:
                    at, _, fault = _walk_value(data, at, ITEM, keys, values, count, stack)
                    fault = FINE if fault == MISSHAPEN else fault
                if fault:
                    return line, count, fault
                at = _next(data, at)
            at += 1
        if first == last:
            return line, count, MISSHAPEN
        own = found[_U(line)]
        own[0], own[1], own[2] = int64(_hash(data, first, last, ITEM)), first, last
        own[3], own[4], own[5], own[6] = begin, at, before, count
        line, at = line + 1, _next(data, at)
    return line, count, FINE


@entry
def walk_candidates(
    data: Bytes,
    rows: Ints,
    starts: Ints,
    found: Ints,
    keys: Hashes,
    values: Floats,
    faults: Bytes,
    stack: Hashes,
) -> None:
    """The list of candidates at each of `rows`. A row with a fault has none.

    `found` gets a line for each candidate, with the columns named in `sparse.py`.
    """
    count = starts[0] = int64(0)
    for row in range(len(faults)):
        line, more, faults[row] = _walk_list(data, rows[row], found, starts[row], keys, values, count, stack)
        starts[row + 1], count = (starts[row], count) if faults[row] else (line, more)


@entry
def walk_request(
    data: Bytes, starts: Ints, found: Ints, keys: Hashes, values: Floats, stack: Hashes, second: int
) -> int:
    """One context, and its candidates at `second`. Returns their number, which is 0 after any fault.

    The context's features come first in `keys` and `values`, and `starts` gets their bounds.
    """
    _, count, fault = _walk_value(data, int64(0), CONTEXT, keys, values, int64(0), stack)
    if fault:
        return 0
    starts[1] = count
    lines, _, fault = _walk_list(data, second, found, int64(0), keys, values, count, stack)
    return 0 if fault else lines


@inline
def _skip(data: Bytes, at: int) -> int:
    """Where the value at `at` ends."""
    if data[_U(at)] == _QUOTE:
        return _string_end(data, at + 1) + 1
    if data[_U(at)] | 32 != _OBJECT:  # nor a list
        while data[_U(at)] > _SPACE and data[_U(at)] != _COMMA and data[_U(at)] | 32 != _OBJECT_END:
            at += 1
        return at
    depth = 0
    while True:
        byte, at = data[_U(at)], at + 1
        if byte == _QUOTE:
            at = _string_end(data, at) + 1
        elif byte | 32 == _OBJECT:
            depth += 1
        elif byte | 32 == _OBJECT_END:
            depth -= 1
            if not depth:
                return at


@helper
def _candidate(data: Bytes, at: int) -> tuple[np.uint64, int, int]:
    """The hash of the candidate at `at`, where its features are or else -1, and where it ends."""
    first, last, features = 0, 0, -1
    if data[_U(at)] != _OBJECT:
        first, last, _ = _identify(data, at)
        return _hash(data, first, last, ITEM), features, _skip(data, at)
    at = _next(data, at + 1)
    while data[_U(at)] != _OBJECT_END:
        end = _string_end(data, at + 1)
        value = _next(data, end + 1)
        if _is_id(data, at):
            first, last, _ = _identify(data, value)
        elif _is_features(data, at, end):
            features = value
        at = _next(data, _skip(data, value))
    return _hash(data, first, last, ITEM), features, at + 1


@helper
def _find_listed(data: Bytes, at: int, arms: Hashes, places: Ints, features: Ints, whole: bool) -> int:
    """Find the arms in the list at `at`. Returns where it ends or, unless it is read `whole`, maybe -1."""
    at, place, wanted = _next(data, at + 1), 0, len(arms)
    while data[_U(at)] != _LIST_END:
        arm, own, at = _candidate(data, at)
        for slot in range(len(arms)):
            if arms[slot] == arm and places[slot] < 0:
                places[slot], features[slot], wanted = place, own, wanted - 1
                break
        if not (wanted or whole):
            return -1
        at, place = _next(data, at), place + 1
    return at + 1


@helper
def _find_records(data: Bytes, at: int, arms: Hashes, records: Ints) -> int:
    """Find the arms' values in the object at `at`. Returns where it ends."""
    at = _next(data, at + 1)
    while data[_U(at)] != _OBJECT_END:
        end = _string_end(data, at + 1)
        arm, at = _hash(data, at + 1, end, ITEM), _next(data, end + 1)
        for slot in range(len(arms)):
            if arms[slot] == arm:
                records[slot] = at
                break
        at = _next(data, _skip(data, at))
    return at + 1


@entry
def find_shown(data: Bytes, rows: Ints, slots: Ints, arms: Hashes, contexts: Ints, out: Ints) -> None:
    """Find what teaches in decisions' fields, which are laid out as `Decisions.notes`, and read no further.

    Row i showed `arms[slots[i]:slots[i + 1]]`. `contexts` gets where each row's is. The rows of `out` get
    each arm's place among the candidates, where its own features are, and where its record is. What is not
    found stays -1.
    """
    for row in range(len(contexts)):
        at, own, described = _next(data, rows[row]), slice(slots[row], slots[row + 1]), False
        while at < rows[row + 1]:
            end = _string_end(data, at + 1)
            name, letters, at = word_at(data, at + 1), end - at - 1, _next(data, end + 1)
            if name == _CANDIDATES and letters == 10 and data[at] == _LIST:
                whole = contexts[row] < 0 or not described
                at = _find_listed(data, at, arms[own], out[0, own], out[1, own], whole)
                if at < 0:
                    break
            elif name == _RECORDS and letters == 12 and data[at] == _OBJECT:
                at, described = _find_records(data, at, arms[own], out[2, own]), True
            else:
                if name == _CONTEXT:
                    contexts[row] = at
                at = _skip(data, at)
            at = _next(data, at)
