"""Reads the arms and model topics into an engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from banditstream.engine.pipeline import Engine
from banditstream.engine.stored import read_bookmark
from banditstream.formats.records import Records
from banditstream.kafka.ports import Link, Reader
from banditstream.settings.sections import Role

BATCH = 10_000


class Follower:
    """`breathe` is called during every wait, and may raise to give the wait up."""

    def __init__(self, link: Link, engine: Engine, arm_partitions: int, breathe: Callable[[], None]) -> None:
        self.link, self.engine, self.breathe = link, engine, breathe
        self._arm_partitions = range(arm_partitions)
        self._arms, self._model = link.reader("arms"), link.reader("model")
        self._arms.seek(self.offsets("arms", self._arm_partitions, end=False))
        engine.sharing.position = self._model_start()
        self._model.seek({0: engine.sharing.position})

    def offsets(self, role: Role, partitions: Sequence[int], end: bool) -> dict[int, int]:
        answer = self.link.ask_offsets(role, partitions, end)
        while (offsets := answer(0.1)) is None:
            self.breathe()
        return offsets

    def read_until(self, reader: Reader, ends: Mapping[int, int]) -> Iterator[Records]:
        while any(reader.positions[partition] < end for partition, end in ends.items()):
            self.breathe()
            yield reader.read(BATCH, 0.1)

    def poll_arms(self) -> None:
        self.engine.pool.read(self._arms.read(BATCH, 0))

    def poll_model(self) -> None:
        self.engine.sharing.read(self._model.read(10 * BATCH, 0))

    def sync_arms(self) -> None:
        for records in self.read_until(self._arms, self.offsets("arms", self._arm_partitions, end=True)):
            self.engine.pool.read(records)

    def sync(self) -> None:
        """Read both topics up to their present ends, waiting for any open transaction before that."""
        self.sync_arms()
        for records in self.read_until(self._model, self.offsets("model", [0], end=True)):
            self.engine.sharing.read(records)

    def _model_start(self) -> int:
        """Skip the history: each partition's bookmark says where its live records begin."""
        committed = self.link.committed("impressions", range(self.engine.partitions), stable=False) or {}
        bookmarks = [read_bookmark(commit.metadata) for commit in committed.values()]
        starts = [bookmark.model_from for bookmark in bookmarks if bookmark]
        first, end = (self.offsets("model", [0], end)[0] for end in (False, True))
        return (
            max(first, min(starts)) if len(starts) == self.engine.partitions and min(starts) <= end else first
        )
