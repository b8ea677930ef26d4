"""One partition's open windows, oldest first."""

from bisect import bisect_right

import numpy as np

from banditstream.engine.decisions import DECIDED, SEQ, TS, Decisions, concat

_CHUNK_ROWS = 2048


class Windows:
    """A queue of tables. The open windows have the sequence numbers from `head` on."""

    def __init__(self, head: int) -> None:
        self.head = head
        self.size = 0
        self.nbytes = 0
        self.chunks: list[Decisions] = []
        self._firsts: list[int] = []

    def append(self, table: Decisions) -> None:
        self.size += table.size
        # Small chunks merge with their like, so a trickle costs neither many objects nor much copying.
        while self.chunks and self.chunks[-1].size < min(2 * table.size + 64, _CHUNK_ROWS):
            table = concat([self._remove(-1), table])
        self._insert(len(self.chunks), table)

    def locate(self, seq: int) -> tuple[Decisions, int]:
        """The table and row of an open window."""
        at = bisect_right(self._firsts, seq) - 1
        return self.chunks[at], seq - self._firsts[at]

    def has_older(self, ts_ms: int, decided_ms: int) -> bool:
        """Whether the oldest window is older than either time."""
        return self.size > 0 and (
            self.chunks[0].numbers.item(0, TS) < ts_ms or self.chunks[0].numbers.item(0, DECIDED) < decided_ms
        )

    def pop(self, ts_ms: int, decided_ms: int, limit: int) -> list[Decisions]:
        """Take up to `limit` of the oldest windows, while they are older than either time."""
        closed = []
        while limit > 0 and self.has_older(ts_ms, decided_ms):
            numbers = self.chunks[0].numbers
            young = np.flatnonzero((numbers[:, TS] >= ts_ms) & (numbers[:, DECIDED] >= decided_ms))
            count = min(int(young[0]) if len(young) else len(numbers), limit)
            table = self._remove(0)
            if count < table.size:
                self._insert(0, table.between(count, table.size))
                table = table.between(0, count)
            closed.append(table)
            self.head += count
            self.size -= count
            limit -= count
        return closed

    def _insert(self, at: int, table: Decisions) -> None:
        self.chunks.insert(at, table)
        self._firsts.insert(at, int(table.numbers[0, SEQ]))
        self.nbytes += table.nbytes

    def _remove(self, at: int) -> Decisions:
        del self._firsts[at]
        self.nbytes -= self.chunks[at].nbytes
        return self.chunks.pop(at)
