"""Questions to Kafka that a caller waits for, while it goes on breathing."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import structlog

from banditstream.formats.records import Records
from banditstream.kafka.ports import Commit, Link, Reader
from banditstream.settings.sections import Role

BATCH = 10_000
_PATIENCE = 30  # questions, each of which waits up to 2 s


class Waiter:
    """`breathe` is called during every wait, and may raise to give the wait up."""

    def __init__(self, link: Link, breathe: Callable[[], None], sleep: Callable[[float], None]) -> None:
        self.link, self.breathe, self._sleep = link, breathe, sleep
        self.records_read = 0

    def offsets(
        self, role: Role, partitions: Sequence[int], end: bool, stable: bool = False
    ) -> dict[int, int]:
        answer = self.link.ask_offsets(role, partitions, end, stable)
        while (offsets := answer(0.1)) is None:
            self.breathe()
        return offsets

    def ranges(self, role: Role, partitions: Sequence[int]) -> dict[int, range]:
        """The offsets at which a reader of each partition may stand."""
        firsts, ends = (self.offsets(role, partitions, end) for end in (False, True))
        return {each: range(firsts[each], ends[each] + 1) for each in partitions}

    def final_offsets(self, role: Role, partitions: Sequence[int]) -> dict[int, Commit]:
        """The group's offsets, once any transaction that holds some of them has ended."""
        asked = itertools.count(1)
        while (committed := self.link.committed(role, partitions, stable=True)) is None:
            if next(asked) % _PATIENCE == 0:
                structlog.get_logger().warning(
                    "a transaction still holds the group's offsets: if that outlasts transaction.timeout.ms, "
                    "find and abort it with Kafka's kafka-transactions.sh",
                    topic=role,
                )
            self.breathe()
            self._sleep(0.05)
        return committed

    def read_until(self, reader: Reader, ends: Mapping[int, int], batch: int = BATCH) -> Iterator[Records]:
        """It may read further. The caller may take partitions out of `ends` meanwhile."""
        while any(reader.positions[partition] < end for partition, end in ends.items()):
            self.breathe()
            records = reader.read(batch, 0.1)
            self.records_read += len(records.values)
            yield records

    def scan(
        self, role: Role, starts: Mapping[int, int], ends: Mapping[int, int], batch: int = BATCH
    ) -> Iterator[Records]:
        """As `read_until`, with a reader of its own that then stands idle."""
        if any(starts[partition] < end for partition, end in ends.items()):
            reader = self.link.reader(role, "scan")
            reader.seek(starts)
            try:
                yield from self.read_until(reader, ends, batch)
            finally:
                reader.seek({})


def gone(topic: str, offset: int, kept: range) -> str:
    return (
        f"{topic} was to be read from offset {offset}, but it now holds offsets {kept[0]} to {kept[-1]}: "
        "retention has removed records that were still needed, or the topic was created again"
    )
