"""A Kafka partition in memory: transactions, markers, a last stable offset, compaction and outages."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from banditstream.formats.records import Records
from banditstream.kafka.ports import Interrupted


class Transaction:
    def __init__(self):
        self.committed = None  # None while it is open
        self.logs, self.offsets = [], []


class Entry(NamedTuple):
    offset: int
    key: bytes | None
    value: bytes | None
    transaction: Transaction | None

    @property
    def visible(self):
        return self.transaction is None or self.transaction.committed


class Log:
    def __init__(self):
        self.entries, self.first, self.end = [], 0, 0
        self.open = {}  # transactions without a marker here, and their first offsets
        self.lags_until = self.down_until = 0.0

    @property
    def stable(self):
        return min(self.open.values(), default=self.end)

    def append(self, key, value, transaction=None):
        if transaction and transaction not in self.open:
            self.open[transaction] = self.end
            transaction.logs.append(self)
        self.entries.append(
            Entry(self.end, key.encode() if isinstance(key, str) else key, value, transaction)
        )
        self.end += 1

    def mark(self, transaction):
        del self.open[transaction]
        self.end += 1

    def compact(self, tombstones=True):
        """Below the last stable offset, keep each key's last committed record."""
        cut = self.index(self.stable)
        last = {entry.key: entry for entry in self.entries[:cut] if entry.visible}
        self.entries[:cut] = sorted(entry for entry in last.values() if tombstones or entry.value is not None)

    def cut(self, offset):
        self.entries, self.first = self.entries[self.index(offset) :], offset

    def index(self, offset):
        return bisect_left(self.entries, (offset,))


class Reader:
    """Gives batches of any size, so a transaction may be seen in part."""

    def __init__(self, link, role):
        self.positions, self.records_read = np.zeros(0, np.int64), 0
        self._link, self._role, self._partitions, self._paused = link, role, [], set()

    def seek(self, starts):
        self._partitions, self._paused = list(starts), set()
        self.positions = np.zeros(max(starts, default=-1) + 1, np.int64)
        self.positions[self._partitions] = list(starts.values())

    def pause(self, partitions):
        self._paused = partitions

    def read(self, limit, wait_s):
        cluster, found = self._link.cluster, []
        self._link.call("read")
        for partition in self._partitions:
            log, position = cluster.logs[self._role][partition], int(self.positions[partition])
            if partition in self._paused or cluster.now < max(log.lags_until, log.down_until):
                continue
            if not log.first <= position <= log.end:
                raise Interrupted("offset out of range")
            entries = [
                each for each in log.entries[log.index(position) : log.index(log.stable)] if each.visible
            ]
            count = min(limit - len(found), cluster.random.randrange(4) if cluster.chance(0.1) else limit)
            found += [(partition, entry) for entry in entries[:count]]
            if entries[:count]:
                self.positions[partition] = entries[:count][-1].offset + 1
            if len(entries) <= count and not cluster.chance(0.1):
                self.positions[partition] = max(position, log.stable)
        if not found and wait_s:
            self._link.sleep(wait_s)
        self.records_read += len(found)
        return Records(
            cluster.settings.kafka.topic(self._role),
            [entry.value for _, entry in found],
            np.array([partition for partition, _ in found], np.int64),
            np.array([entry.offset for _, entry in found], np.int64),
            lambda row: found[row][1].key,
            lambda row: None,
        )
