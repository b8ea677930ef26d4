"""Published arms' features, kept where a kernel can join them with a request's candidates."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from banditstream.arrays import Bytes, Floats, Hashes, Ints
from banditstream.features.sparse import (
    ARM,
    FEATURES,
    FEATURES_END,
    ID,
    ID_END,
    WHOLE,
    WHOLE_END,
    Listed,
    hash_arms,
)
from banditstream.formats.text import Text, from_rows
from banditstream.model.compiling import entry, inline, prefetch
from banditstream.model.wide.rows import Offers, Sparse

_HASH, _START, _COUNT = range(3)  # the columns of the index
_RETIRED = -1  # in place of a count
_OBJECT = ord("{")
_U = np.uint64


class Joined(NamedTuple):
    """What each request can be shown: its candidates without repeats, retired arms and unknown ids."""

    offers: Offers
    lines: Ints  # each offer's line in `listed.found`, or -1 - its place in `pool`
    listed: Listed
    pool: list[str]
    unknown: int  # ids with no record and no features of their own, and retired arms

    def ids(self, offers: Ints) -> list[str]:
        text, found, lines = self.listed.source.text, self.listed.found.data, self.lines[offers].tolist()
        return [self.pool[-1 - line] if line < 0 else listed_id(text, found, line) for line in lines]

    def written(self) -> Text:
        """Each request's candidates as JSON: as they were sent, less those that were skipped."""
        source, found, starts = self.listed.source, self.listed.found, self.offers.starts
        if not (shortened := np.flatnonzero(np.diff(starts) < np.diff(self.listed.starts)).tolist()):
            return source.column
        rows = source.rows()
        for at in shortened:
            bounds = found[self.lines[starts[at] : starts[at + 1]], WHOLE : WHOLE_END + 1].tolist()
            rows[at] = b"[%b]" % b",".join([source.text[first:end] for first, end in bounds])
        return from_rows(rows)


def listed_id(text: bytes, found: Any, line: int) -> str:
    """`found` is a memoryview of `Listed.found`."""
    name = text[found[line, ID] : found[line, ID_END]].decode()
    return msgspec.json.decode(f'"{name}"', type=str) if "\\" in name else name


class Catalogue:
    """Changes one arm at a time, at a cost that does not grow with the pool."""

    def __init__(self) -> None:
        self._live: dict[str, int] = {}  # each arm's hash
        self._index = np.zeros((64, 3), np.int64)  # open addressing, at most half full
        self._entries = self._filled = 0
        self._keys, self._values = np.empty(256, np.uint64), np.empty(256)
        self._pool: tuple[list[str], Ints] | None = None

    def __len__(self) -> int:
        return len(self._live)

    def publish(self, ids: Sequence[str], features: Sparse) -> None:
        """Add arms or give them new features. Of two rows for one arm, the later stands."""
        arms, size = hash_arms(ids).view(np.int64), len(features.keys)
        if self._filled + size > len(self._keys):
            self._compact(size)
        room = slice(self._filled, self._filled + size)
        self._keys[room], self._values[room] = features.keys, features.values
        self._enter(np.column_stack([arms, features.starts[:-1] + self._filled, np.diff(features.starts)]))
        self._filled += size
        known = len(self._live)
        self._live.update(zip(ids, arms.tolist(), strict=True))
        if len(self._live) != known:
            self._pool = None

    def retire(self, ids: Iterable[str]) -> None:
        """They are skipped from now on, also where a request brings features for them."""
        ids = list(ids)
        lines = np.full((len(ids), 3), _RETIRED)
        lines[:, _HASH] = hash_arms(ids).view(np.int64)
        self._enter(lines)
        for arm in ids:
            if self._live.pop(arm, None) is not None:
                self._pool = None

    def rows(self) -> tuple[list[str], Sparse, Hashes]:
        """The live arms with their features, and the hashes of the retired ones."""
        ids, arms = self._sorted()
        lines = np.empty(len(arms), np.int64)
        _find_all(self._index, arms, lines)
        retired = self._index[self._index[:, _COUNT] == _RETIRED, _HASH]
        return ids, self._features(lines), retired.view(np.uint64)

    def restore_retired(self, arms: Hashes) -> None:
        self._enter(np.column_stack([arms.view(np.int64), np.full((len(arms), 2), _RETIRED)]))

    def join(self, listed: Listed, fill: bool = True) -> Joined:
        """With `fill`, a request that has null in place of its candidates is offered every live arm."""
        whole_pool = listed.unlisted() if fill else []
        ids, pool = self._sorted() if len(whole_pool) else ([], listed.starts[:0])
        everything = np.zeros(len(listed.starts) - 1, np.int64)
        everything[whole_pool] = 1
        most = len(listed.found) + len(whole_pool) * len(pool)
        starts, table = np.empty_like(listed.starts), np.empty((5, most + 1), np.int64)
        seen = np.zeros(2 << int(np.diff(listed.starts).max(initial=0)).bit_length(), np.int64)
        size, unknown = _select(
            self._index,
            listed.source.data,
            listed.starts,
            listed.found,
            everything,
            pool,
            seen,
            starts,
            table,
        )
        count = starts[-1]
        features = _merged(self._index, self._keys, self._values, *listed[2:], table, count, size)
        offers = Offers(starts, table[0, :count].view(np.uint64), table[1, :count], features)
        return Joined(offers, table[2, :count], listed, ids, unknown)

    def joining(self) -> tuple[Any, ...]:
        """A kernel that does `join` for one request, and its first arguments until an arm changes."""
        return _join_whole, self._index, self._keys, self._values

    def shown(self, joined: Joined, arms: Hashes) -> tuple[Ints, Sparse]:
        """The places and features of arms that a single request showed, with their present records.

        An arm that it does not list has place 0, and only the features of its record.
        """
        lines, table = np.empty(len(arms), np.int64), np.empty((5, len(arms) + 1), np.int64)
        _find_all(self._index, arms.view(np.int64), lines)
        listed = joined.listed._replace(found=joined.listed.found[joined.lines[joined.lines >= 0]])
        size = _locate(listed.found, arms.view(np.int64), self._index, lines, table)
        return table[1, :-1], _merged(
            self._index, self._keys, self._values, *listed[2:], table, len(arms), size
        )

    def _sorted(self) -> tuple[list[str], Ints]:
        if self._pool is None:
            ids = sorted(self._live)
            self._pool = ids, np.array([self._live[arm] for arm in ids], np.int64)
        return self._pool

    def _enter(self, lines: Ints) -> None:
        if 2 * (self._entries + len(lines)) > len(self._index):
            index = np.zeros((2 << (self._entries + len(lines)).bit_length(), 3), np.int64)
            _enter_all(index, self._index[self._index[:, _HASH] != 0])
            self._index = index
        self._entries += _enter_all(self._index, lines)

    def _features(self, lines: Ints) -> Sparse:
        counts = np.maximum(self._index[lines, _COUNT], 0)
        starts = np.concatenate([[0], counts.cumsum()])
        places = np.repeat(self._index[lines, _START] - starts[:-1], counts) + np.arange(starts[-1])
        return Sparse(starts, self._keys[places], self._values[places])

    def _compact(self, more: int) -> None:
        """Drop the features that were replaced, and leave as much room again."""
        lines = np.flatnonzero(self._index[:, _COUNT] > 0)
        starts, keys, values = self._features(lines)
        self._index[lines, _START], self._filled = starts[:-1], len(keys)
        size = 2 * (len(keys) + more) + len(self._index)
        self._keys, self._values = np.empty(size, np.uint64), np.empty(size)
        self._keys[: len(keys)], self._values[: len(keys)] = keys, values


def merged(own: Sparse, records: Sparse) -> Sparse:
    """Row by row, a candidate's own features with those of its arm's record, as in an offer."""
    count = len(own.starts) - 1
    found, index = np.empty((count, FEATURES_END + 1), np.int64), np.empty((count, 3), np.int64)
    found[:, FEATURES], found[:, FEATURES_END] = own.starts[:-1], own.starts[1:]
    index[:, _START], index[:, _COUNT] = records.starts[:-1], np.diff(records.starts)
    table, size = np.tile(np.arange(count + 1), (5, 1)), len(own.keys) + len(records.keys)
    return _merged(index, *records[1:], found, *own[1:], table, count, size)


def _merged(
    index: Ints,
    arm_keys: Hashes,
    arm_values: Floats,
    found: Ints,
    own_keys: Hashes,
    own_values: Floats,
    table: Ints,
    count: int,
    size: int,
) -> Sparse:
    starts, keys, values = table[4, : count + 1], np.empty(size, np.uint64), np.empty(size)
    _merge(index, arm_keys, arm_values, found, own_keys, own_values, table, starts, keys, values)
    return Sparse(starts, keys[: starts[-1]], values[: starts[-1]])


@entry
def _locate(found: Ints, arms: Ints, index: Ints, lines: Ints, out: Ints) -> int:
    """As `_select`, for given arms of one request, which have these lines in the index."""
    size = 0
    for i in range(len(arms)):
        out[1, i], out[2, i], out[3, i], size = 0, -1, lines[i], size + max(index[lines[i], _COUNT], 0)
        for line in range(len(found)):
            if found[line, ARM] == arms[i]:
                out[1, i], out[2, i] = line, line
                size += found[line, FEATURES_END] - found[line, FEATURES]
                break
    return size


@inline
def _find(index: Ints, arm: int) -> int:
    """The arm's line, or the empty one where it would go."""
    line = arm & (len(index) - 1)
    while index[_U(line), _HASH] != arm and index[_U(line), _HASH]:
        line = (line + 1) & (len(index) - 1)
    return line


@entry
def _find_all(index: Ints, arms: Ints, lines: Ints) -> None:
    for i in range(len(arms)):
        lines[i] = _find(index, arms[i])


@entry
def _enter_all(index: Ints, lines: Ints) -> int:
    new = 0
    for i in range(len(lines)):
        line = _find(index, lines[i, _HASH])
        new += index[line, _HASH] == 0
        for column in range(3):
            index[line, column] = lines[i, column]
    return new


@entry
def _select(
    index: Ints,
    data: Bytes,
    bounds: Ints,
    found: Ints,
    everything: Ints,
    pool: Ints,
    seen: Ints,
    starts: Ints,
    out: Ints,
) -> tuple[int, int]:
    """Fill rows of `out` with each offer's arm, place, line in `found` and line in the index.

    Returns the most features that the offers can have, and the number of unknown candidates.
    """
    count = size = unknown = starts[0] = 0
    for request in range(len(everything)):
        first = count
        for i in range(len(pool) if everything[request] else 0):
            line = _find(index, pool[i])
            out[0, count], out[1, count], out[2, count], out[3, count] = pool[i], 0, -1 - i, line
            count, size = count + 1, size + index[line, _COUNT]
        for i in range(bounds[request], bounds[request + 1]):
            prefetch(index, 3 * (found[i, ARM] & (len(index) - 1)) + 1)
        for i in range(bounds[request], bounds[request + 1]):
            arm = found[i, ARM]
            line = _find(index, arm)
            if index[line, _COUNT] == _RETIRED or not (
                index[line, _HASH] or data[found[i, WHOLE]] == _OBJECT
            ):
                unknown += 1
                continue
            at = arm & (len(seen) - 1)  # `seen` holds 1 + an offer's number, so earlier requests' look empty
            while seen[at] > first and out[0, seen[at] - 1] != arm:
                at = (at + 1) & (len(seen) - 1)
            if seen[at] <= first:
                seen[at] = count + 1
                out[0, count], out[1, count], out[2, count], out[3, count] = arm, count - first, i, line
                count, size = (
                    count + 1,
                    size + index[line, _COUNT] + found[i, FEATURES_END] - found[i, FEATURES],
                )
        starts[request + 1] = count
    return size, unknown


@entry
def _merge(
    index: Ints,
    arm_keys: Hashes,
    arm_values: Floats,
    found: Ints,
    own_keys: Hashes,
    own_values: Floats,
    chosen: Ints,
    starts: Ints,
    keys: Hashes,
    values: Floats,
) -> None:
    """Each offer's own features, and then those of its arm's record in the fields that it lacks."""
    count = starts[0] = 0
    for offer in range(len(starts) - 1):
        prefetch(index, 3 * chosen[3, min(offer + 16, len(starts) - 2)] + 1)
        ahead = index[chosen[3, min(offer + 8, len(starts) - 2)], _START]
        prefetch(arm_keys, ahead)
        prefetch(arm_values, ahead)
        first, line, record = count, chosen[2, offer], chosen[3, offer]
        fields = _U(0)  # a bit for each of its own fields, which spares most of the search
        if line >= 0:
            for i in range(found[line, FEATURES], found[line, FEATURES_END]):
                keys[_U(count)], values[_U(count)], count = own_keys[_U(i)], own_values[_U(i)], count + 1
                fields |= _U(1) << (own_keys[_U(i)] >> _U(58))
        own = count
        for i in range(index[record, _START], index[record, _START] + index[record, _COUNT]):
            key, lacking = arm_keys[_U(i)], True
            if fields >> (key >> _U(58)) & _U(1):
                for j in range(first, own):
                    lacking &= (keys[j] ^ key) >> _U(32) != 0
            keys[_U(count)], values[_U(count)], count = key, arm_values[_U(i)], count + lacking
        starts[offer + 1] = count


@entry
def _join_whole(
    index: Ints,
    arm_keys: Hashes,
    arm_values: Floats,
    data: Bytes,
    found: Ints,
    own_keys: Hashes,
    own_values: Floats,
    table: Ints,
    keys: Hashes,
    values: Floats,
    count: int,
) -> bool:
    """`_select` and `_merge` for one request. False unless all of its candidates are offered, and fit.

    `table` has their five rows, a row whose first two places get the offers' bounds, and one to work in.
    """
    size = 2
    while size <= 2 * count:
        size *= 2
    starts, bounds, seen = table[5, :2], table[5, 2:4], table[6, :size]
    bounds[0], bounds[1] = 0, count
    for at in range(size):
        seen[at] = 0
    size, _ = _select(index, data, bounds, found, table[5, 4:5], bounds, seen, starts, table)
    if starts[1] < count or size >= len(keys):
        return False
    _merge(
        index, arm_keys, arm_values, found, own_keys, own_values, table, table[4, : count + 1], keys, values
    )
    return True
