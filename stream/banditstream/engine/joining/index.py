"""Finds an open window by its shard and impression id."""

import numpy as np

from banditstream.arrays import Hashes, Ints
from banditstream.formats.text import Text, hash_ids
from banditstream.kernel_cache import kernel

_LOW = np.uint64(0xFFFFFFFF)
_HIGH = ~_LOW
_SHIFT = np.uint64(32)
_CLOSED_SLOTS = 1 << 22


class Index:
    """An open-addressing table, 16 bytes a slot, from a 95-bit hash to a window's sequence number.

    A slot is (first hash, top half of the second | low half of the sequence number), or zeros.
    Two ids are confused with a chance near 1e-22 an event at a million open windows.
    """

    def __init__(self) -> None:
        self._table: Hashes = np.zeros((1024, 2), np.uint64)
        self._count = 0
        # Fingerprints of the last few million closed ids. They only tell late clicks from orphans.
        self._closed = np.zeros(_CLOSED_SLOTS, np.uint16)

    def claim(self, ids: Text, shards: Ints, tails: Ints) -> Ints:
        """Give each new id its shard's next number, advancing `tails`; an id already open gets -1."""
        return self._claim(_keys(ids, shards), shards, tails)

    def insert(self, ids: Text, shard: int, seqs: Ints) -> None:
        """Give new ids these very numbers."""
        self._claim(_keys(ids, shard), np.arange(len(seqs)), seqs.copy())

    def find(self, ids: Text, shard: int, head: int) -> Ints:
        """The sequence number of each id's open window, or -1. `head` is the oldest open number."""
        return _find(self._table, *_keys(ids, shard), head)

    def release(self, ids: Text, shards: Ints | int) -> None:
        first, second = _keys(ids, shards)
        self._count -= _release(self._table, first, second)
        self._closed[(first >> _SHIFT) % _CLOSED_SLOTS] = first.astype(np.uint16)

    def was_open(self, ids: Text) -> list[bool]:
        first, _ = _keys(ids, 0)
        seen: list[bool] = (
            self._closed[(first >> _SHIFT) % _CLOSED_SLOTS] == first.astype(np.uint16)
        ).tolist()
        return seen

    def _claim(self, keys: tuple[Hashes, Hashes], counter_of: Ints, counters: Ints) -> Ints:
        while (self._count + len(counter_of)) * 10 > len(self._table) * 7:
            self._table = _doubled(self._table)
        seqs = _claim(self._table, *keys, counter_of, counters)
        self._count += int(np.count_nonzero(seqs >= 0))
        return seqs


def _keys(ids: Text, shards: Ints | int) -> tuple[Hashes, Hashes]:
    shifted = np.asarray(shards).astype(np.uint64) << _SHIFT
    return hash_ids(ids, 0x1D5) | np.uint64(1), (hash_ids(ids, 0x2D5) ^ shifted) & _HIGH


@kernel(inline="always")
def _home(table: Hashes, second: np.uint64) -> int:
    return int(np.int64(second >> _SHIFT)) & (len(table) - 1)


@kernel(inline="always")
def _slot(table: Hashes, first: np.uint64, second: np.uint64) -> int:
    """Where this key is, or the empty slot where it would go."""
    at = _home(table, second)
    while table[at, 0] != 0 and (table[at, 0] != first or table[at, 1] & _HIGH != second):
        at = (at + 1) & (len(table) - 1)
    return at


@kernel()
def _claim(table: Hashes, first: Hashes, second: Hashes, shards: Ints, tails: Ints) -> Ints:
    seqs = np.empty(len(first), np.int64)
    for row in range(len(first)):
        at = _slot(table, first[row], second[row])
        seqs[row] = -1
        if table[at, 0] == 0:
            seqs[row] = tails[shards[row]]
            tails[shards[row]] += 1
            table[at, 0] = first[row]
            table[at, 1] = second[row] | (np.uint64(seqs[row]) & _LOW)
    return seqs


@kernel()
def _find(table: Hashes, first: Hashes, second: Hashes, head: int) -> Ints:
    seqs = np.empty(len(first), np.int64)
    for row in range(len(first)):
        at = _slot(table, first[row], second[row])
        seqs[row] = head + np.int64((table[at, 1] - np.uint64(head)) & _LOW) if table[at, 0] else -1
    return seqs


@kernel()
def _release(table: Hashes, first: Hashes, second: Hashes) -> int:
    mask, released = len(table) - 1, 0
    for row in range(len(first)):
        hole = _slot(table, first[row], second[row])
        if table[hole, 0] == 0:
            continue
        released += 1
        at = (hole + 1) & mask
        while table[at, 0] != 0:  # pull later entries back, so that no search stops at the hole
            if (at - _home(table, table[at, 1])) & mask >= (at - hole) & mask:
                table[hole, 0], table[hole, 1] = table[at, 0], table[at, 1]
                hole = at
            at = (at + 1) & mask
        table[hole, 0] = 0
    return released


def _doubled(table: Hashes) -> Hashes:
    larger = np.zeros((2 * len(table), 2), np.uint64)
    _move(table, larger)
    return larger


@kernel()
def _move(table: Hashes, larger: Hashes) -> None:
    for old in range(len(table)):
        if table[old, 0] != 0:
            at = _slot(larger, table[old, 0], table[old, 1] & _HIGH)
            larger[at, 0], larger[at, 1] = table[old, 0], table[old, 1]
