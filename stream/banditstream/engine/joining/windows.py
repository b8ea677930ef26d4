"""One shard's open windows, in the order of their decisions. Any of them may close before the others."""

from bisect import bisect_right
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Ints, Mask
from banditstream.engine.decisions import DECIDED, SEQ, TS, Decisions, concat

_CHUNK_ROWS = 2048


class _Chunk(NamedTuple):
    table: Decisions
    first: int  # sequence number
    runs: list[int]  # as in `Windows.runs`
    oldest_ts: int
    oldest_decided: int
    nbytes: int
    prompt: int


class Windows:
    """`prompt` counts those that were decided within `backlog_ms` of their `ts`. The others are a backlog."""

    def __init__(self, backlog_ms: int) -> None:
        self.size = self.nbytes = self.prompt = 0
        self._backlog_ms = backlog_ms
        self._chunks: list[_Chunk] = []

    @property
    def head(self) -> int | None:
        """The lowest sequence number."""
        return self._chunks[0].first if self._chunks else None

    @property
    def tables(self) -> list[Decisions]:
        return [chunk.table for chunk in self._chunks]

    @property
    def oldest_ts(self) -> int | None:
        return min((chunk.oldest_ts for chunk in self._chunks), default=None)

    def runs(self) -> Ints:
        """The sequence numbers at which runs of open windows begin and end, in turn."""
        bounds: list[int] = []
        for chunk in self._chunks:
            if bounds and bounds[-1] == chunk.first:
                bounds[-1:] = chunk.runs[1:]
            else:
                bounds += chunk.runs
        return np.array(bounds, np.int64)

    def append(self, table: Decisions) -> None:
        # Small chunks merge with their like, so a trickle costs neither many objects nor much copying.
        while self._chunks and self._chunks[-1].table.size < min(2 * table.size + 64, _CHUNK_ROWS):
            table = concat([self._remove(-1), table])
        self._insert(len(self._chunks), table)

    def locate(self, seq: int) -> tuple[Decisions, int]:
        """The table and row of an open window."""
        chunk = self._chunks[bisect_right(self._chunks, seq, key=attrgetter("first")) - 1]
        if len(chunk.runs) == 2:
            return chunk.table, seq - chunk.first
        return chunk.table, int(chunk.table.numbers[:, SEQ].searchsorted(seq))

    def pop_older(self, ts_ms: int, decided_ms: int, limit: int) -> list[Decisions]:
        """Take up to `limit` of the windows that are older than either time, the first decided first."""
        closed: list[Decisions] = []
        gone = 0
        for at in [
            at for at, c in enumerate(self._chunks) if c.oldest_ts < ts_ms or c.oldest_decided < decided_ms
        ]:
            if limit <= 0:
                break
            numbers = self._chunks[at - gone].table.numbers
            due = (numbers[:, TS] < ts_ms) | (numbers[:, DECIDED] < decided_ms)
            due[np.flatnonzero(due)[limit:]] = False
            closed.append(self._take(at - gone, due))
            gone += closed[-1].size == len(numbers)
            limit -= closed[-1].size
        return closed

    def pop_newest(self, count: int) -> list[Decisions]:
        """Take up to `count` of the latest prompt windows."""
        closed: list[Decisions] = []
        for at in reversed(range(len(self._chunks))):
            if count <= 0:
                break
            prompt = self._are_prompt(self._chunks[at].table)
            prompt[np.flatnonzero(prompt)[:-count]] = False
            if prompt.any():
                closed.insert(0, self._take(at, prompt))
                count -= closed[0].size
        return closed

    def _are_prompt(self, table: Decisions) -> Mask:
        prompt: Mask = table.numbers[:, DECIDED] - table.numbers[:, TS] <= self._backlog_ms
        return prompt

    def _take(self, at: int, wanted: Mask) -> Decisions:
        table, rows = self._remove(at), np.flatnonzero(wanted)
        if len(rows) == table.size:
            return table
        if rows[-1] == len(rows) - 1:  # the usual case needs no copy
            self._insert(at, table.between(len(rows), table.size))
            return table.between(0, len(rows))
        self._insert(at, table.take(np.flatnonzero(~wanted)))
        return table.take(rows)

    def _insert(self, at: int, table: Decisions) -> None:
        seqs = table.numbers[:, SEQ]
        first, last = seqs.item(0), seqs.item(-1)
        runs = [first, last + 1]
        if last - first >= table.size:
            gaps = np.flatnonzero(np.diff(seqs) > 1)
            runs[1:1] = np.column_stack([seqs[gaps] + 1, seqs[gaps + 1]]).ravel().tolist()
        oldest = int(table.numbers[:, TS].min()), int(table.numbers[:, DECIDED].min())
        prompt = int(np.count_nonzero(self._are_prompt(table)))
        self._chunks.insert(at, chunk := _Chunk(table, first, runs, *oldest, table.nbytes, prompt))
        self.prompt += prompt
        self.size += table.size
        self.nbytes += chunk.nbytes

    def _remove(self, at: int) -> Decisions:
        chunk = self._chunks.pop(at)
        self.prompt -= chunk.prompt
        self.size -= chunk.table.size
        self.nbytes -= chunk.nbytes
        return chunk.table
