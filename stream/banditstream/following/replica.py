"""Reads the stored model. Starting, and starting again after a failure, are the same."""

from collections.abc import Callable

from banditstream.engine.learning.journal import BlobSearch, Journal
from banditstream.engine.pool import Pool
from banditstream.errors import ClusterError
from banditstream.formats.journal import Statistics
from banditstream.formats.lessons import Blob
from banditstream.formats.records import Records
from banditstream.formats.relay import ModelMark, read_mark
from banditstream.kafka.ports import Commit, Interrupted
from banditstream.kafka.waiting import BATCH, Waiter
from banditstream.settings import Settings

LARGE = 64  # records read at a time from a topic whose records may have a megabyte each

Lost = Callable[[str], None]  # reports what is gone, and raises unless an operator has accepted that


def refuse(what: str) -> None:
    raise ClusterError(
        f"{what}. To go on with what is left, start the workers once with --accept-loss "
        "(see docs/operations.md)"
    )


class Replica:
    def __init__(self, settings: Settings, waiter: Waiter, lost: Lost = refuse) -> None:
        """Reads to the learner's last commit. Raises `SettingsError`, `ClusterError` or `Interrupted`."""
        self.settings, self.waiter, self._report = settings, waiter, lost
        self.journal = Journal(settings)
        self._reader = waiter.link.reader("model")
        mark = self.mark = mark_of(waiter.link.committed("lessons", [0], stable=False) or {})
        kept = waiter.ranges("model", [0])[0]
        self._reader.seek({0: mark.model_from if mark and mark.model_from in kept else kept[0]})
        self.reach(mark)

    @property
    def position(self) -> int:
        return int(self._reader.positions[0])

    def reach(self, mark: ModelMark | None) -> None:
        """Read up to a commit of the learner or, without one, to the topic's end. Reports what is missing."""
        journal, wanted = self.journal, mark.serial if mark else 0
        if 0 < wanted <= journal.serial:
            return
        for records in self.waiter.read_until(
            self._reader, self.waiter.offsets("model", [0], end=True), LARGE
        ):
            journal.read(records)
            if 0 < wanted <= journal.serial:
                return  # a dead learner's open transaction may follow: do not wait for it
        if not journal.upgrade() or journal.serial < wanted:
            topic = self.settings.kafka.topic("model")
            self.lost(f"the state is missing from {topic}, which was emptied or cut", mark)

    def lost(self, what: str, mark: ModelMark | None) -> None:
        """Report a loss, unless the learner has moved on from `mark`, which may only look like one."""
        committed = self.waiter.link.committed("lessons", [0], stable=True)
        if committed is None or mark_of(committed) != mark:
            raise Interrupted("the model has moved on while it was being read")
        self._report(what)

    def poll(self, wait_s: float = 0) -> None:
        while (records := self._reader.read(LARGE, wait_s)).values:
            self.journal.read(records)
            wait_s = 0

    def statistics(self, blob: Blob) -> Statistics | None:
        """None if they are no longer in the topic."""
        search, kept = BlobSearch(blob), self.waiter.ranges("model", [0])[0]
        start = blob.model_from if blob.model_from in kept else kept[0]
        for records in self.waiter.scan("model", {0: start}, {0: kept[-1]}, LARGE):
            if (found := search.read(records)) is not None:
                return found
        return None


class ArmsFeed:
    """The arms topic, from where a pool has got to. What the topic has lost meanwhile stays in the pool."""

    def __init__(self, waiter: Waiter, pool: Pool, take: Callable[[Records], object]) -> None:
        self._waiter, self._take = waiter, take
        self._partitions = range(waiter.link.partition_counts()["arms"])
        self._reader = waiter.link.reader("arms")
        self._reader.seek(
            {
                partition: offset if (offset := pool.offsets.get(partition, -1)) in kept else kept[0]
                for partition, kept in waiter.ranges("arms", self._partitions).items()
            }
        )

    def poll(self, limit: int = BATCH) -> None:
        if (records := self._reader.read(limit, 0)).values:
            self._take(records)

    def close(self) -> None:
        self._reader.seek({})

    def sync(self) -> None:
        """Read to the present end, waiting for any open transaction before that."""
        for records in self._waiter.read_until(
            self._reader, self._waiter.offsets("arms", self._partitions, True)
        ):
            self._take(records)


def mark_of(committed: dict[int, Commit]) -> ModelMark | None:
    return read_mark(committed[0].metadata, ModelMark) if committed else None
