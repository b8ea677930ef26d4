"""Look at the workers' consumer group from outside."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from banditstream.errors import ClusterError
from banditstream.kafka import clients
from banditstream.kafka.ports import Answer, Commit, Interrupted
from banditstream.settings.sections import Kafka, Role

_TIMEOUT_S, _BRIEFLY_S = 10.0, 2.0
_NOT_YET = (KafkaError.UNSTABLE_OFFSET_COMMIT, KafkaError._TIMED_OUT, KafkaError._WAIT_COORD)


class Group(NamedTuple):
    members: int
    stable: bool


def describe_group(kafka: Kafka) -> Group:
    """A group that was never used has no members. Raises `ClusterError`."""
    admin = clients.admin(kafka)
    try:
        group = admin.describe_consumer_groups([kafka.group], request_timeout=10)[kafka.group].result()
    except KafkaException as error:
        if error.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND:
            return Group(0, True)
        raise ClusterError(f"describing group {kafka.group}: {clients.describe(kafka, error)}") from None
    return Group(len(group.members), group.state.name == "STABLE")


class GroupOffsets:
    """Through consumers that never join, since the admin client's call can crash if the coordinator dies."""

    def __init__(self, kafka: Kafka) -> None:
        self._kafka = kafka
        self._lookups: dict[str, Consumer] = {}
        self._thread = ThreadPoolExecutor(1, "offsets")

    def read(self, wanted: Mapping[Role, Sequence[int]], stable: bool) -> list[Commit] | None:
        """As `ports.Link.committed`."""
        try:
            return self._fetch("stable" if stable else "latest", wanted, _BRIEFLY_S if stable else _TIMEOUT_S)
        except KafkaException as error:
            if stable and error.args[0].code() in _NOT_YET:
                return None
            raise self._failure(error) from None

    def ask(self, wanted: Mapping[Role, Sequence[int]]) -> Answer[list[Commit]]:
        future = self._thread.submit(self._fetch, "background", wanted, _BRIEFLY_S)

        def answer(wait_s: float) -> list[Commit] | None:
            try:
                return None if wait([future], wait_s).not_done else future.result()
            except KafkaException as error:
                raise self._failure(error) from None

        return answer

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        for lookup in self._lookups.values():
            lookup.close()

    def _fetch(self, kind: str, wanted: Mapping[Role, Sequence[int]], timeout_s: float) -> list[Commit]:
        roles = {self._kafka.topic(role): role for role in wanted}
        places = [TopicPartition(topic, each) for topic, role in roles.items() for each in wanted[role]]
        if not places:
            return []
        if kind not in self._lookups:
            level = "read_committed" if kind == "stable" else "read_uncommitted"
            fixed = {"group.id": self._kafka.group, "isolation.level": level}
            self._lookups[kind] = clients.consumer(self._kafka, fixed)
        try:
            found = self._lookups[kind].committed(places, timeout_s)
        finally:
            self._lookups[kind].poll(0)
        for each in found:
            if each.error:
                raise KafkaException(each.error)
        return [
            Commit(roles[each.topic], each.partition, each.offset, each.metadata or "")
            for each in found
            if each.offset >= 0
        ]

    def _failure(self, error: KafkaException) -> Interrupted:
        return Interrupted(f"reading the group's offsets: {clients.describe(self._kafka, error)}")
