"""Reads topics from their first records up to the ends that they have at one moment."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from banditstream.errors import ClusterError
from banditstream.formats.records import Records
from banditstream.kafka.link import KafkaLink
from banditstream.kafka.ports import Interrupted
from banditstream.settings.sections import Role

_BATCH = 10_000
_PATIENCE_S = 90.0  # longer than Kafka's default timeout of a transaction, which holds up every reader


class Snapshot:
    """The ends are taken in the order of `roles`. Raises `ClusterError`.

    `size` and `passed` count offsets, which are a few more than the committed records.
    """

    def __init__(self, link: KafkaLink, roles: Sequence[Role]) -> None:
        self._link = link
        with _failing():
            self._partitions = link.partition_counts()
            self._ends = {role: self._offsets(role, end=True) for role in roles}
            self.size = sum(
                sum(ends.values()) - sum(self._offsets(role, end=False).values())
                for role, ends in self._ends.items()
            )
        self.passed = 0

    def read(self, role: Role) -> Iterator[Records]:
        """Committed records only. It waits for a transaction that was open at the moment."""
        ends = np.array([end for _, end in sorted(self._ends[role].items())])
        with _failing():
            reader = self._link.reader(role)
            reader.seek(self._offsets(role, end=False))
            left, moved = int(np.maximum(ends - reader.positions, 0).sum()), time.monotonic()
            while left:
                records = reader.read(_BATCH, 0.2)
                if (now_left := int(np.maximum(ends - reader.positions, 0).sum())) < left:
                    self.passed += left - now_left
                    left, moved = now_left, time.monotonic()
                elif time.monotonic() - moved > _PATIENCE_S:
                    raise ClusterError(
                        f"{records.topic} gave nothing for {_PATIENCE_S:.0f} s: a broker is unreachable, or "
                        "a producer has left a transaction open"
                    )
                wanted = records.offsets < ends[records.partitions]
                yield records if wanted.all() else records.take(np.flatnonzero(wanted))
            reader.seek({})

    def _offsets(self, role: Role, end: bool) -> dict[int, int]:
        offsets = self._link.ask_offsets(role, range(self._partitions[role]), end)(_PATIENCE_S)
        if offsets is None:
            raise ClusterError(f"Kafka did not give the offsets of the {role} topic in {_PATIENCE_S:.0f} s")
        return offsets


@contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except Interrupted as error:
        raise ClusterError(str(error)) from None
