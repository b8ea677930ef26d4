"""What a worker needs from Kafka. `kafka.link` provides it; so does the fault simulation in the tests."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from banditstream.arrays import Ints
from banditstream.formats.records import Outgoing, Records
from banditstream.settings.sections import Role


class Interrupted(Exception):
    """A call failed in a way that may pass. What is in memory can no longer be trusted."""


class Clock(Protocol):
    """The `time` module, or a simulation of it."""

    def time(self) -> float: ...
    def monotonic(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


class Assignment(NamedTuple):
    """The relay partitions that this member owns. `epoch` differs after every rebalance."""

    epoch: int
    partitions: tuple[int, ...]
    membership: object = None  # what fences a transaction to this generation of the group


class Commit(NamedTuple):
    role: Role
    partition: int
    offset: int
    metadata: str = ""


class Reader(Protocol):
    """Reads committed records. `positions[p]` is the next offset, and moves past markers and gaps too."""

    positions: Ints

    def seek(self, starts: Mapping[int, int]) -> None:
        """From now on read exactly these partitions, from these offsets."""

    def pause(self, partitions: set[int]) -> None:
        """Read all but these, until the next `pause` or `seek`. Each keeps its position."""

    def read(self, limit: int, wait_s: float) -> Records:
        """Raises `Interrupted` when a position is no longer in the log."""


# Gives None while the broker has not answered, and raises `Interrupted` if it will not.
type Answer[T] = Callable[[float], T | None]


class Link(Protocol):
    def partition_counts(self) -> dict[Role, int]:
        """Raises `ClusterError` when a topic does not exist."""

    def ask_count(self, role: Role) -> Answer[int]:
        """Ask how many partitions a topic has. The answer is 0 if it does not exist."""

    def assignment(self, wait_s: float = 0) -> Assignment | None:
        """Take part in the group. None during a rebalance."""

    def committed(self, role: Role, partitions: Sequence[int], stable: bool) -> dict[int, Commit] | None:
        """The group's offsets, where it has any. With `stable`, None until they are known to be final."""

    def ask_committed(self, wanted: Mapping[Role, Sequence[int]]) -> Answer[list[Commit]]:
        """Ask for offsets that the group has committed, without waiting for those still being committed."""

    def ask_offsets(
        self, role: Role, partitions: Sequence[int], end: bool, stable: bool = False
    ) -> Answer[dict[int, int]]:
        """Ask for each partition's first offset or its end: past open transactions, unless `stable`."""

    def reader(self, role: Role, purpose: str = "") -> Reader:
        """The one reader of this topic for this purpose."""

    def settle(self) -> None:
        """End any transaction that this link left open, or an earlier process of the same name did."""

    def commit(self, outgoing: Iterable[Outgoing], offsets: Iterable[Commit], under: Assignment) -> None:
        """One transaction, refused if that assignment has ended.

        Records are sent as `outgoing` yields them, and `offsets` is read after that. If either raises,
        the transaction is aborted. Raises `Interrupted`, after which it may or may not have been committed.
        """
