"""Which shard owns an id.

The hash is one of those that Kafka's producers partition by. A deployment takes the one that fits its first
records, so inputs that are keyed by id are already where they belong. Any other input is passed on.
"""

from typing import Literal, NamedTuple

import numpy as np

from banditstream.arrays import Bytes, Ints, starts_of
from banditstream.formats import text
from banditstream.formats.text import Text
from banditstream.kernel_cache import kernel

Partitioner = Literal["crc32", "murmur2"]  # librdkafka's and Java's


class Layout(NamedTuple):
    """Fixed for a deployment's life. `partitioner` is None until an id comes that the two place apart."""

    shards: int
    partitioner: Partitioner | None = None

    @property
    def may_vote(self) -> bool:
        return self.partitioner is None and self.shards > 1

    def homes(self, ids: Text) -> Ints:
        """The shard of each row of a `json_column` of strings."""
        if self.shards == 1:
            return np.zeros(len(ids.starts) - 1, np.int64)
        homes: Ints = (_murmur2 if self.partitioner == "murmur2" else _crc32)(*_keys(ids)) % self.shards
        return homes

    def vote(self, ids: Text, partitions: Ints) -> Layout | None:
        """If these ids need a partitioner and there is none yet, the layout that moves the fewest of them."""
        if not self.may_vote:
            return None
        options = Layout(self.shards, "crc32"), Layout(self.shards, "murmur2")
        if np.array_equal(options[0].homes(ids), options[1].homes(ids)):
            return None
        return max(options, key=lambda option: np.count_nonzero(option.homes(ids) == partitions))


def _keys(ids: Text) -> tuple[Bytes, Ints, Ints]:
    """The bytes that a producer would hash, with where each id begins and ends in them."""
    if b"\\" not in ids.data.tobytes():
        return ids.data, ids.starts[:-1] + 1, ids.starts[1:] - 2
    keys = text.strings(ids)
    starts = starts_of(list(map(len, keys)))
    return np.frombuffer(bytearray(b"".join(keys)), np.uint8), starts[:-1], starts[1:]


def _crc_table() -> Ints:
    table = np.arange(256)
    for _ in range(8):
        table = np.where(table & 1, table >> 1 ^ 0xEDB88320, table >> 1)
    return table


_CRC_TABLE = _crc_table()
_WORD = 0xFFFFFFFF


@kernel()
def _crc32(data: Bytes, firsts: Ints, lasts: Ints) -> Ints:
    hashes = np.empty(len(firsts), np.int64)
    for row in range(len(hashes)):
        state = _WORD
        for at in range(firsts[row], lasts[row]):
            state = _CRC_TABLE[(state ^ data[np.uint64(at)]) & 0xFF] ^ state >> 8
        hashes[row] = state ^ _WORD
    return hashes


@kernel()
def _murmur2(data: Bytes, firsts: Ints, lasts: Ints) -> Ints:
    """Made non-negative as Java makes it."""
    hashes, factor = np.empty(len(firsts), np.int64), 0x5BD1E995
    for row in range(len(hashes)):
        state = 0x9747B28C ^ lasts[row] - firsts[row]
        for at in range(firsts[row], lasts[row], 4):
            word = 0
            for step in range(min(4, lasts[row] - at)):
                word |= int(data[at + step]) << 8 * step
            if at + 4 <= lasts[row]:
                word = word * factor & _WORD
                state = (state * factor ^ (word ^ word >> 24) * factor) & _WORD
            else:
                state = (state ^ word) * factor & _WORD
        state = (state ^ state >> 13) * factor & _WORD
        hashes[row] = (state ^ state >> 15) & 0x7FFFFFFF
    return hashes
