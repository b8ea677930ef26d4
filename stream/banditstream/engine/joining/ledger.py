"""One shard's part of the ledger topic, in memory: packed values by key, and what has changed."""

import heapq
from collections.abc import Iterator

_OVERHEAD = 260  # bytes that Python takes for a record, beyond its value


class Ledger:
    def __init__(self, values: dict[bytes, bytes]) -> None:
        self.values = values
        self.nbytes = sum(map(len, values.values())) + _OVERHEAD * len(values)
        self._changed: dict[bytes, None] = {}
        self._ages: list[bytes] = []  # a heap of times, each with a key after it

    def put(self, key: bytes, value: bytes) -> None:
        known = self.values.get(key)
        self.values[key], self._changed[key] = value, None
        self.nbytes += len(value) + (_OVERHEAD if known is None else -len(known))

    def delete(self, key: bytes) -> None:
        if (value := self.values.pop(key, None)) is not None:
            self._changed[key] = None
            self.nbytes -= len(value) + _OVERHEAD

    def changes(self) -> dict[bytes, bytes | None]:
        """Since the last call. None is a tombstone."""
        changed, self._changed = self._changed, {}
        return {key: self.values.get(key) for key in changed}

    def date(self, key: bytes, time_ms: int) -> None:
        """Have `oldest` give this key once, unless it has been deleted."""
        heapq.heappush(self._ages, time_ms.to_bytes(8) + key)

    def oldest(self, before_ms: int, most_bytes: float) -> Iterator[tuple[int, bytes]]:
        """The keys dated before this time, and then others for as long as the ledger is too large."""
        while self._ages and (int.from_bytes(self._ages[0][:8]) < before_ms or self.nbytes > most_bytes):
            dated = heapq.heappop(self._ages)
            if dated[8:] in self.values:
                yield int.from_bytes(dated[:8]), dated[8:]
