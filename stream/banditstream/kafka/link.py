"""A worker's connection to Kafka. `kafka.ports.Link` states what each method promises."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from typing import Any

import structlog
from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicPartition,
)
from confluent_kafka.admin import OffsetSpec  # type: ignore[attr-defined]

from banditstream.errors import ClusterError, SettingsError
from banditstream.formats.records import Outgoing
from banditstream.kafka import clients
from banditstream.kafka.lookups import Lookups
from banditstream.kafka.mapped import MappedReader, translators
from banditstream.kafka.places import Places
from banditstream.kafka.ports import Answer, Assignment, Commit, Interrupted, Reader
from banditstream.kafka.reader import KafkaReader
from banditstream.kafka.topics import ROLES
from banditstream.kafka.transactions import Transactions
from banditstream.settings.sections import Kafka, Role, Settings

_TIMEOUT_S, _LEAVE_S = 10.0, 1.0
_COMMITTED: tuple[Role, ...] = ("relay", "impressions", "clicks", "lessons")


class KafkaLink:
    """Raises `ClusterError` at once if the cluster does not answer or lacks a topic that is `needed`.

    Once `stopping` is true, waits for the cluster end early. Each thread needs its own link, and those of
    one process differ in `name`. Given whole settings, it reads the inputs through their mappings, and
    `waits` says whether to outwait a schema registry that is down. Given `[kafka]`, it maps nothing.
    """

    def __init__(
        self,
        settings: Settings | Kafka,
        stopping: Callable[[], bool] = lambda: False,
        name: str = "",
        needed: Sequence[Role] = ROLES,
        waits: bool = False,
    ) -> None:
        kafka, whole = (settings.kafka, settings) if isinstance(settings, Settings) else (settings, None)
        self._places, self._waits = Places(kafka, whole), waits
        self._translators = translators(whole, self._places) if whole else {}
        self._kafka, self._stopping, self._needed = kafka, stopping, needed
        self._admin = clients.admin(kafka)
        self._transactions = Transactions(kafka, stopping, name)
        self._readers: dict[tuple[Role, str], KafkaReader] = {}
        self._mapped: dict[KafkaReader, MappedReader] = {}
        self._lookups = Lookups(kafka, self._places)
        self._group: Consumer | None = None
        self._assignment: Assignment | None = None
        self._epoch = 0
        try:
            self.partition_counts()
        except Interrupted as error:
            if not stopping():
                raise ClusterError(str(error)) from None

    def partition_counts(self) -> dict[Role, int]:
        sizes = {name: len(topic.partitions) for name, topic in self._topics().items()}
        absent: dict[Role, set[str]] = {
            role: set(self._places.topics(role)) - sizes.keys() for role in ROLES if role != "sidecar"
        }
        if missing := sorted({name for role in self._needed for name in absent.get(role, ())}):
            raise ClusterError(f"topics are missing ({', '.join(missing)}): run `banditstream topics create`")
        counts: dict[Role, int] = {
            role: self._places.count(role, sizes) for role in absent if not absent[role]
        }
        if not all(counts.values()):
            raise Interrupted("the cluster does not know its topics' partitions yet")
        return counts

    def _topics(self) -> dict[str, Any]:
        for timeout_s in (1, 2, 3, 4):  # in pieces, so that a stop need not wait for all of it
            if self._stopping():
                raise Interrupted("stopping before Kafka has answered")
            try:
                return dict(self._admin.list_topics(timeout=timeout_s).topics)
            except KafkaException as error:
                cause = clients.unreachable(self._kafka, error)
            finally:
                self._admin.poll(0)  # logs librdkafka's reason, such as a refused password
        raise Interrupted(cause)

    def ask_count(self, role: Role) -> Answer[int]:
        return self._lookups.ask_count(role)

    def assignment(self, wait_s: float = 0) -> Assignment | None:
        try:
            if (event := (self._group or self._join()).poll(wait_s)) is not None:
                raise KafkaException(event.error())
        except KafkaException as error:
            cause = f"consumer group {self._kafka.group}: {clients.describe(self._kafka, error)}"
            if error.args[0].fatal() or error.args[0].code() == KafkaError._FATAL:
                raise SettingsError(
                    f"{cause}; does another worker have the same kafka.instance_id?"
                ) from None
            if error.args[0].code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
                raise ClusterError(cause) from None
            if error.args[0].code() == KafkaError.INCONSISTENT_GROUP_PROTOCOL:
                cause += "; waiting until the workers of 0.1.0, or other consumers, have left the group"
            structlog.get_logger().warning("Kafka reports an error", cause=cause)
        if self._assignment is not None:
            self._transactions.connect()
        return self._assignment

    def _join(self) -> Consumer:
        """This consumer holds the membership and fetches nothing, so no record outlives a rebalance."""
        self._transactions.connect()
        fixed = {
            "group.id": self._kafka.group,
            # Workers of 0.1.0 ask for "range", so the broker never lets the two kinds work at once.
            "partition.assignment.strategy": "roundrobin",
        }
        if self._kafka.instance_id:
            fixed["group.instance.id"] = self._kafka.instance_id
        self._group = clients.consumer(self._kafka, fixed)
        # Only the relay's assignment counts. Offsets of a topic that nobody subscribes to would expire.
        topics = sorted({topic for role in _COMMITTED for topic in self._places.topics(role)})
        self._group.subscribe(
            topics, on_assign=self._assigned, on_revoke=self._revoked, on_lost=self._revoked
        )
        return self._group

    def _assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.assign([])
        self._epoch += 1
        shards = sorted(each.partition for each in partitions if each.topic == self._kafka.topic("relay"))
        # Taken now and never refreshed: an evicted member must be refused, not pass as a newer one.
        self._assignment = Assignment(self._epoch, tuple(shards), consumer.consumer_group_metadata())

    def _revoked(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._assignment = None

    def committed(self, role: Role, partitions: Sequence[int], stable: bool) -> dict[int, Commit] | None:
        found = self._lookups.committed({role: partitions}, stable)
        return None if found is None else {each.partition: each for each in found}

    def ask_committed(self, wanted: Mapping[Role, Sequence[int]]) -> Answer[list[Commit]]:
        return self._lookups.ask_committed(wanted)

    def ask_offsets(
        self, role: Role, partitions: Sequence[int], end: bool, stable: bool = False
    ) -> Answer[dict[int, int]]:
        topic = self._kafka.topic(role)
        spec = OffsetSpec.latest() if end else OffsetSpec.earliest()  # type: ignore[no-untyped-call]
        numbers = {self._places.locate(role, partition): partition for partition in partitions}
        request = {TopicPartition(*place): spec for place in numbers}
        level = IsolationLevel.READ_COMMITTED if stable else IsolationLevel.READ_UNCOMMITTED
        options = {"isolation_level": level, "request_timeout": _TIMEOUT_S / 2}
        futures = self._admin.list_offsets(request, **options) if request else {}
        self._admin.poll(0)

        def answer(wait_s: float) -> dict[int, int] | None:
            if wait(futures.values(), wait_s).not_done:
                return None
            try:
                offsets = {
                    numbers[at.topic, at.partition]: each.result().offset for at, each in futures.items()
                }
            except KafkaException as error:
                raise Interrupted(
                    f"asking for {topic}'s offsets: {clients.describe(self._kafka, error)}"
                ) from None
            if min(offsets.values(), default=0) < 0:
                raise Interrupted(f"{topic} has a partition without a leader")
            return offsets

        return answer

    def reader(self, role: Role, purpose: str = "") -> Reader:
        if (reader := self._readers.get((role, purpose))) is None:
            reader = self._readers[role, purpose] = KafkaReader(self._kafka, role, self._places)
            if role in self._translators:
                self._mapped[reader] = MappedReader(reader, self._translators[role], self._waits)
        return self._mapped.get(reader, reader)

    def settle(self) -> None:
        self._transactions.connect()

    def commit(self, outgoing: Iterable[Outgoing], offsets: Iterable[Commit], under: Assignment) -> None:
        self._transactions.commit(outgoing, self._places.offsets(offsets), under.membership)

    def close(self) -> None:
        if self._group is not None:
            with suppress(KafkaException):  # a fenced member raises its error once more
                self._leave(self._group)
            with suppress(KafkaException):
                self._group.close()
        for reader in self._readers.values():
            reader.close()
        self._lookups.close()
        self._transactions.close()

    def _leave(self, group: Consumer) -> None:
        """A member with an instance id that merely closes keeps its partitions until its session ends."""
        if self._kafka.instance_id:
            group.unsubscribe()
            deadline = time.monotonic() + _LEAVE_S
            while group.memberid() and time.monotonic() < deadline:
                group.poll(0.02)
