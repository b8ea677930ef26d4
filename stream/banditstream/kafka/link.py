"""A worker's connection to Kafka. `kafka.ports.Link` states what each method promises."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from typing import Any

import structlog
from confluent_kafka import (
    Consumer,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import OffsetSpec  # type: ignore[attr-defined]

from banditstream.errors import ClusterError, SettingsError
from banditstream.formats.records import Outgoing
from banditstream.kafka import clients
from banditstream.kafka.ports import Answer, Assignment, Commit, Interrupted
from banditstream.kafka.reader import KafkaReader
from banditstream.kafka.topics import ROLES
from banditstream.kafka.transactions import Transactions
from banditstream.settings.sections import Kafka, Role

_TIMEOUT_S = 10.0
_NOT_YET = (KafkaError.UNSTABLE_OFFSET_COMMIT, KafkaError._TIMED_OUT, KafkaError._WAIT_COORD)
_GROUP_REFUSED = (KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.INCONSISTENT_GROUP_PROTOCOL)


class KafkaLink:
    """Raises `ClusterError` at once if the cluster does not answer or lacks a topic.

    Once `stopping` is true, waits for the cluster end early.
    """

    def __init__(self, kafka: Kafka, stopping: Callable[[], bool] = lambda: False) -> None:
        self._kafka, self._stopping = kafka, stopping
        self._admin = clients.admin(kafka)
        self._transactions = Transactions(kafka, stopping)
        self._readers: dict[Role, KafkaReader] = {}
        self._lookups: dict[bool, Consumer] = {}  # read the group's offsets, and never join it
        self._group: Consumer | None = None
        self._assignment: Assignment | None = None
        self._membership: Any = None
        self._epoch = 0
        try:
            self.partition_counts()
        except Interrupted as error:
            if not stopping():
                raise ClusterError(str(error)) from None

    def partition_counts(self) -> dict[Role, int]:
        topics = self._topics()
        names: dict[Role, str] = {role: self._kafka.topic(role) for role in ROLES if role != "sidecar"}
        if missing := [name for name in names.values() if name not in topics]:
            raise ClusterError(f"topics are missing ({', '.join(missing)}): run `banditstream topics create`")
        counts = {role: len(topics[name].partitions) for role, name in names.items()}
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

    def ask_counts(self, roles: Sequence[Role]) -> Answer[list[int]]:
        topics = TopicCollection([self._kafka.topic(role) for role in roles])
        futures = self._admin.describe_topics(topics, request_timeout=_TIMEOUT_S).values()

        def answer(wait_s: float) -> list[int] | None:
            if wait(futures, wait_s).not_done:
                return None
            try:
                return [len(future.result().partitions) for future in futures]
            except KafkaException as error:
                if error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                    return [0]
                raise Interrupted(clients.unreachable(self._kafka, error)) from None

        return answer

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
            if error.args[0].code() in _GROUP_REFUSED:
                raise ClusterError(cause) from None
            structlog.get_logger().warning("Kafka reports an error", cause=cause)
        if self._assignment is not None:
            self._transactions.connect()
        return self._assignment

    def _join(self) -> Consumer:
        """This consumer holds the membership and fetches nothing, so no record outlives a rebalance."""
        self._transactions.connect()
        fixed = {
            "group.id": self._kafka.group,
            "group.protocol": "classic",
            "partition.assignment.strategy": "range",
        }
        if self._kafka.instance_id:
            fixed["group.instance.id"] = self._kafka.instance_id
        self._group = clients.consumer(self._kafka, fixed)
        topics = [self._kafka.topic("impressions")]
        self._group.subscribe(
            topics, on_assign=self._assigned, on_revoke=self._revoked, on_lost=self._revoked
        )
        return self._group

    def _assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.assign([])
        self._epoch += 1
        self._assignment = Assignment(self._epoch, tuple(sorted(each.partition for each in partitions)))
        # Taken now and never refreshed: an evicted member must be refused, not pass as a newer one.
        self._membership = consumer.consumer_group_metadata()

    def _revoked(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._assignment = None

    def committed(self, role: Role, partitions: Sequence[int], stable: bool) -> dict[int, Commit] | None:
        if not partitions:
            return {}
        wanted = [TopicPartition(self._kafka.topic(role), partition) for partition in partitions]
        # Not the admin client's call, which can crash librdkafka when the coordinator dies.
        if stable not in self._lookups:
            level = "read_committed" if stable else "read_uncommitted"
            fixed = {"group.id": self._kafka.group, "isolation.level": level}
            self._lookups[stable] = clients.consumer(self._kafka, fixed)
        try:
            found = self._lookups[stable].committed(wanted, _TIMEOUT_S / 5 if stable else _TIMEOUT_S)
            for each in found:
                if each.error:
                    raise KafkaException(each.error)
        except KafkaException as error:
            if stable and error.args[0].code() in _NOT_YET:
                return None
            raise Interrupted(
                f"reading the group's offsets: {clients.describe(self._kafka, error)}"
            ) from None
        finally:
            self._lookups[stable].poll(0)
        return {
            each.partition: Commit(role, each.partition, each.offset, each.metadata or "")
            for each in found
            if each.offset >= 0
        }

    def ask_offsets(self, role: Role, partitions: Sequence[int], end: bool) -> Answer[dict[int, int]]:
        topic = self._kafka.topic(role)
        spec = OffsetSpec.latest() if end else OffsetSpec.earliest()  # type: ignore[no-untyped-call]
        request = {TopicPartition(topic, partition): spec for partition in partitions}
        futures = self._admin.list_offsets(request, request_timeout=_TIMEOUT_S / 2) if request else {}
        self._admin.poll(0)

        def answer(wait_s: float) -> dict[int, int] | None:
            if wait(futures.values(), wait_s).not_done:
                return None
            try:
                offsets = {each.partition: future.result().offset for each, future in futures.items()}
            except KafkaException as error:
                raise Interrupted(
                    f"asking for {topic}'s offsets: {clients.describe(self._kafka, error)}"
                ) from None
            if min(offsets.values(), default=0) < 0:
                raise Interrupted(f"{topic} has a partition without a leader")
            return offsets

        return answer

    def reader(self, role: Role) -> KafkaReader:
        if role not in self._readers:
            self._readers[role] = KafkaReader(self._kafka, role)
        return self._readers[role]

    def commit(self, outgoing: Iterable[Outgoing], offsets: Iterable[Commit]) -> None:
        self._transactions.commit(outgoing, offsets, self._membership)

    def close(self) -> None:
        if self._group is not None:
            with suppress(KafkaException):  # a fenced member raises its error once more
                self._group.close()
        for reader in self._readers.values():
            reader.close()
        for lookup in self._lookups.values():
            lookup.close()
        self._transactions.close()
