"""The group's offsets and the topics' partition counts, at once or in the background."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from banditstream.kafka import clients
from banditstream.kafka.places import Places
from banditstream.kafka.ports import Answer, Commit, Interrupted
from banditstream.kafka.retrying import retrying
from banditstream.settings.sections import Kafka, Role

_TIMEOUT_S, _BRIEFLY_S = 10.0, 2.0
_NOT_YET = (KafkaError.UNSTABLE_OFFSET_COMMIT, KafkaError._TIMED_OUT, KafkaError._WAIT_COORD)
_MOVING = (  # a new cluster, or one whose coordinator has just changed
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
)


class Lookups:
    """Through consumers that never join, since the admin client's call can crash if the coordinator dies."""

    def __init__(self, kafka: Kafka, places: Places) -> None:
        self._kafka, self._places = kafka, places
        self._lookups: dict[str, Consumer] = {}
        self._threads = ThreadPoolExecutor(2, "lookups")

    def committed(self, wanted: Mapping[Role, Sequence[int]], stable: bool) -> list[Commit] | None:
        """As `ports.Link.committed`."""
        try:
            return self._fetch(
                self._consumer("stable" if stable else "latest"), wanted, _BRIEFLY_S if stable else _TIMEOUT_S
            )
        except KafkaException as error:
            if stable and error.args[0].code() in _NOT_YET:
                return None
            raise self._failure(error) from None

    def ask_committed(self, wanted: Mapping[Role, Sequence[int]]) -> Answer[list[Commit]]:
        return self._ask(partial(self._fetch, self._consumer("background"), wanted, _BRIEFLY_S))

    def ask_count(self, role: Role) -> Answer[int]:
        topics, consumer = self._places.topics(role), self._consumer("background")

        def count() -> int:
            found = {topic: consumer.list_topics(topic, _BRIEFLY_S).topics[topic] for topic in topics}
            for error in (each.error for each in found.values()):
                if error and error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise KafkaException(error)
            return sum(len(each.partitions) for each in found.values())

        return self._ask(count)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for lookup in self._lookups.values():
            lookup.close()

    def _consumer(self, kind: str) -> Consumer:
        if kind not in self._lookups:
            level = "read_committed" if kind == "stable" else "read_uncommitted"
            self._lookups[kind] = clients.consumer(
                self._kafka, {"group.id": self._kafka.group, "isolation.level": level}
            )
        return self._lookups[kind]

    def _ask[T](self, look_up: Callable[[], T]) -> Answer[T]:
        future = self._threads.submit(look_up)

        def answer(wait_s: float) -> T | None:
            try:
                return None if wait([future], wait_s).not_done else future.result()
            except KafkaException as error:
                raise self._failure(error) from None

        return answer

    def _fetch(
        self, consumer: Consumer, wanted: Mapping[Role, Sequence[int]], timeout_s: float
    ) -> list[Commit]:
        places = {(role, each): self._places.locate(role, each) for role in wanted for each in wanted[role]}
        if not (asked := [TopicPartition(*place) for place in set(places.values())]):
            return []
        try:
            answers = retrying(
                partial(consumer.committed, asked, timeout_s), lambda e: e.code() in _MOVING, _TIMEOUT_S
            )
        finally:
            consumer.poll(0)
        for each in answers:
            if each.error:
                raise KafkaException(each.error)
        found = {(each.topic, each.partition): each for each in answers}
        return list(filter(None, (Places.commit(*name, found[place]) for name, place in places.items())))

    def _failure(self, error: KafkaException) -> Interrupted:
        return Interrupted(f"asking for offsets or partitions: {clients.describe(self._kafka, error)}")
