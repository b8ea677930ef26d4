"""Kernels that walk JSON bytes and emit hashed features, so that no Python runs for a field or a candidate.

The JSON is as `tokens.py` needs it.
"""

import math

import numpy as np

from banditstream.arrays import Bytes, Floats, Hashes, Ints
from banditstream.features.shapes import PATHS, SHAPE, SHAPE_END, follow_shape, note_shape
from banditstream.features.tokens import (
    COMMA,
    FALSE,
    FIELD,
    LIST,
    LIST_END,
    NULL,
    OBJECT,
    OBJECT_END,
    QUOTE,
    hash_text,
    identify,
    mix,
    next_token,
    read_label,
    read_number,
    skip,
    string_end,
)
from banditstream.formats.events import MAX_DEPTH
from banditstream.model.compiling import entry, helper, inline, int64, word_at
from banditstream.model.wide.rows import MAX_VALUES

FINE, MISSHAPEN, TOO_DEEP, TOO_MANY, NOT_FINITE = range(5)
CONTEXT, ITEM = np.uint64(1), np.uint64(2)  # the paths' roots: a name means one thing in each

_U = np.uint64
_ID, _FEATURES, _CONTEXT, _CANDIDATES, _RECORDS = (
    _U(int.from_bytes(start, "little"))
    for start in (b'"id"', b"features", b'context"', b"candidat", b"arm_feat")
)


def new_stack() -> Hashes:
    """What the kernels work in. It also keeps the shape of a candidate, so it is for one thread."""
    return np.zeros(SHAPE_END, np.uint64)


@inline
def _walk(
    data: Bytes, at: int, path: np.uint64, keys: Hashes, values: Floats, count: int, stack: Hashes
) -> tuple[int, int, int]:
    """Add the features of the object or list at `at`. Returns where it ends, the new count and a fault."""
    first, depth, fault = count, 0, FINE
    parent, index, opened = path, 0, count  # of the innermost container; `index` is -1 in an object
    while True:
        byte = data[_U(at)]
        if byte in (OBJECT_END, LIST_END):
            if index > 1:  # a list of labels weighs as much as one label
                for i in range(opened, count):
                    if keys[i] & ~FIELD and keys[i] & FIELD == parent & FIELD:
                        values[i] = 1 / math.sqrt(index)
            at, depth = at + 1, depth - 1
            if not depth:
                return at, count, TOO_MANY if count - first > MAX_VALUES else fault
            parent, index, opened = (
                stack[3 * depth],
                int64(stack[3 * depth + 1]) - 1,
                int64(stack[3 * depth + 2]),
            )
            at = next_token(data, at)
            continue
        if depth and index < 0:
            end = string_end(data, at + 1)
            path, at = hash_text(data, at + 1, end, parent), next_token(data, end + 1)
            byte = data[_U(at)]
        elif depth:
            path, index = parent, index + 1
        if byte in (OBJECT, LIST):
            if depth == MAX_DEPTH:
                return at, first, TOO_DEEP
            stack[3 * depth], stack[3 * depth + 1], stack[3 * depth + 2] = parent, index + 1, opened
            parent, index, opened = path, -1 if byte == OBJECT else 0, count
            at, depth = at + 1, depth + 1
        elif byte == NULL:
            at += 4
        elif byte == QUOTE or byte >= FALSE:
            at, keys[_U(count)] = read_label(data, at, path)
            values[_U(count)], stack[_U(PATHS + count % (SHAPE - PATHS))] = 1.0, path
            count += 1
        else:
            at, value = read_number(data, at)
            keys[_U(count)] = (mix(path, _U(index)) if index > 0 else path) & FIELD
            values[_U(count)], count = value, count + 1
            if not math.isfinite(value):
                fault = NOT_FINITE
        at = next_token(data, at)


@helper
def _walk_value(
    data: Bytes, at: int, path: np.uint64, keys: Hashes, values: Floats, count: int, stack: Hashes
) -> tuple[int, int, int]:
    """As `_walk`, for any value. A null has no features, and any other scalar is passed over as a fault."""
    byte = data[_U(at)]
    if byte in (OBJECT, LIST):
        return _walk(data, at, path, keys, values, count, stack)
    if byte == QUOTE:
        return string_end(data, at + 1) + 1, count, MISSHAPEN
    end = at + 4 + (byte == FALSE) if byte >= FALSE else read_number(data, at)[0]
    return end, count, FINE if byte == NULL else MISSHAPEN


@entry
def count_commas(data: Bytes) -> int:
    """In runs whose count fits a byte, so that it compiles to wide vectors."""
    count = 0
    for first in range(0, len(data) - 127, 128):
        some = np.uint8(0)
        for at in range(128):
            some = np.uint8(some + (data[_U(first + at)] == COMMA))
        count += int(some)
    for at in range(len(data) & ~127, len(data)):
        count += data[at] == COMMA
    return count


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
    return bool(word_at(data, at) & ~FIELD == _ID)


@inline
def _is_features(data: Bytes, at: int, end: int) -> bool:
    return bool(end - at == 9 and word_at(data, at + 1) == _FEATURES)


@entry
def hash_arms(data: Bytes, rows: Ints, arms: Hashes) -> None:
    """The hash of the id at each of `rows`. `7` and `"7"` hash alike."""
    for row in range(len(arms)):
        first, last, _ = identify(data, rows[row])
        arms[row] = hash_text(data, first, last, ITEM)


@helper
def _walk_candidate(
    data: Bytes, at: int, keys: Hashes, values: Floats, count: int, stack: Hashes
) -> tuple[int, int, int, int, int]:
    """Add the object at `at`. Returns its id's bounds, where it ends, the new count and a fault."""
    at, before, first, last, fault = next_token(data, at + 1), count, 0, 0, FINE
    while data[_U(at)] != OBJECT_END:
        end = string_end(data, at + 1)
        is_id, is_features = _is_id(data, at), _is_features(data, at, end)
        at = next_token(data, end + 1)
        if is_id:
            first, last, at = identify(data, at)
            fault = MISSHAPEN if first == last else FINE
        elif is_features:
            at, count, fault = _walk_value(data, at, ITEM, keys, values, before, stack)
        else:
            at, _, fault = _walk_value(data, at, ITEM, keys, values, count, stack)
            fault = FINE if fault == MISSHAPEN else fault
        if fault:
            break
        at = next_token(data, at)
    return first, last, at + 1, count, fault


@helper
def _walk_list(
    data: Bytes, at: int, found: Ints, line: int, keys: Hashes, values: Floats, count: int, stack: Hashes
) -> tuple[int, int, int]:
    """Add the candidates of the list or null at `at`. Returns the next line, the new count and a fault."""
    if data[at] != LIST:
        return line, count, FINE if data[at] == NULL else MISSHAPEN
    at, fault, noted = next_token(data, at + 1), FINE, False
    while data[_U(at)] != LIST_END:
        begin, before = at, count
        if data[_U(at)] != OBJECT:
            first, last, at = identify(data, at)
        else:
            first, last, at, count = follow_shape(data, begin, keys, values, before, stack)
            if first == last:
                first, last, at, count, fault = _walk_candidate(data, begin, keys, values, before, stack)
                if not (fault or noted or first == last):  # once a list, in case no two are alike
                    note_shape(data, begin, at, first, keys[before:count], values[before:], before, stack)
                    noted = True
        if fault or first == last:
            return line, count, fault or MISSHAPEN
        own = found[_U(line)]
        own[0], own[1], own[2] = int64(hash_text(data, first, last, ITEM)), first, last
        own[3], own[4], own[5], own[6] = begin, at, before, count
        line, at = line + 1, next_token(data, at)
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


@helper
def _candidate(data: Bytes, at: int) -> tuple[np.uint64, int, int]:
    """The hash of the candidate at `at`, where its features are or else -1, and where it ends."""
    first, last, features = 0, 0, -1
    if data[_U(at)] != OBJECT:
        first, last, _ = identify(data, at)
        return hash_text(data, first, last, ITEM), features, skip(data, at)
    at = next_token(data, at + 1)
    while data[_U(at)] != OBJECT_END:
        end = string_end(data, at + 1)
        value = next_token(data, end + 1)
        if _is_id(data, at):
            first, last, _ = identify(data, value)
        elif _is_features(data, at, end):
            features = value
        at = next_token(data, skip(data, value))
    return hash_text(data, first, last, ITEM), features, at + 1


@helper
def _find_listed(data: Bytes, at: int, arms: Hashes, places: Ints, features: Ints, whole: bool) -> int:
    """Find the arms in the list at `at`. Returns where it ends or, unless it is read `whole`, maybe -1."""
    at, place, wanted = next_token(data, at + 1), 0, len(arms)
    while data[_U(at)] != LIST_END:
        arm, own, at = _candidate(data, at)
        for slot in range(len(arms)):
            if arms[slot] == arm and places[slot] < 0:
                places[slot], features[slot], wanted = place, own, wanted - 1
                break
        if not (wanted or whole):
            return -1
        at, place = next_token(data, at), place + 1
    return at + 1


@helper
def _find_records(data: Bytes, at: int, arms: Hashes, records: Ints) -> int:
    """Find the arms' values in the object at `at`. Returns where it ends."""
    at = next_token(data, at + 1)
    while data[_U(at)] != OBJECT_END:
        end = string_end(data, at + 1)
        arm, at = hash_text(data, at + 1, end, ITEM), next_token(data, end + 1)
        for slot in range(len(arms)):
            if arms[slot] == arm:
                records[slot] = at
                break
        at = next_token(data, skip(data, at))
    return at + 1


@entry
def find_shown(data: Bytes, rows: Ints, slots: Ints, arms: Hashes, contexts: Ints, out: Ints) -> None:
    """Find what teaches in decisions' fields, which are laid out as `Decisions.notes`, and read no further.

    Row i showed `arms[slots[i]:slots[i + 1]]`. `contexts` gets where each row's is. The rows of `out` get
    each arm's place among the candidates, where its own features are, and where its record is. What is not
    found stays -1.
    """
    for row in range(len(contexts)):
        at, own, described = next_token(data, rows[row]), slice(slots[row], slots[row + 1]), False
        while at < rows[row + 1]:
            end = string_end(data, at + 1)
            name, letters, at = word_at(data, at + 1), end - at - 1, next_token(data, end + 1)
            if name == _CANDIDATES and letters == 10 and data[at] == LIST:
                whole = contexts[row] < 0 or not described
                at = _find_listed(data, at, arms[own], out[0, own], out[1, own], whole)
                if at < 0:
                    break
            elif name == _RECORDS and letters == 12 and data[at] == OBJECT:
                at, described = _find_records(data, at, arms[own], out[2, own]), True
            else:
                if name == _CONTEXT:
                    contexts[row] = at
                at = skip(data, at)
            at = next_token(data, at)
