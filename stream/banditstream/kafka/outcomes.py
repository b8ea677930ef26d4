"""The sidecar's Kafka I/O: read every partition of the outcomes, and keep checkpoints in a compacted topic.

There is no consumer group. Each sidecar reads everything, so any sidecar's checkpoint is complete.
Kafka's failures leave this module as `Outage`; the caller closes the link and makes a new one.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition
from confluent_kafka.cimpl import NewTopic

from banditstream.errors import ClusterError
from banditstream.kafka import clients
from banditstream.kafka.topics import wanted_config
from banditstream.settings import Settings

_KEY = b"checkpoint"
_TIMEOUT_S = 3.0
_RESTORE_TIMEOUT_S = 20.0
_LAST_RECORDS = 8  # the checkpoint is the last record, unless something else wrote to the topic
_BATCH = 4096


class Outage(Exception):
    """Kafka cannot be used just now. The message says why."""


class OutOfRange(Outage):
    """An offset is not in its partition."""


class Stored(NamedTuple):
    checkpoint: bytes | None
    ever_written: bool


class OutcomeLink:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._outcomes = settings.kafka.topic("outcomes")
        self._state = settings.kafka.topic("sidecar")
        self._assigned: dict[int, int] = {}
        self.save_error: str | None = None  # why the latest checkpoint was not stored
        self._consumer = clients.consumer(settings.kafka, {"allow.auto.create.topics": False})
        self._producer = clients.producer(
            settings.kafka, {"allow.auto.create.topics": False, "message.timeout.ms": 10_000, "linger.ms": 0}
        )

    def close(self) -> None:
        self._producer.purge()
        self._producer.poll(0)
        self._consumer.close()

    def partitions(self) -> list[int]:
        """Asks the cluster, so this also shows that every partition can be read."""
        with self._guard():
            topic = self._consumer.list_topics(self._outcomes, _TIMEOUT_S).topics[self._outcomes]
        if topic.error and topic.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise Outage(f"the topic {self._outcomes} does not exist; run `banditstream topics create`")
        if topic.error:
            raise Outage(f"{self._outcomes}: {clients.describe(self._settings.kafka, topic.error)}")
        for number, partition in topic.partitions.items():
            if partition.leader < 0:
                raise Outage(f"partition {number} of {self._outcomes} has no leader")
        return sorted(topic.partitions)

    def bounds(self, partition: int) -> tuple[int, int]:
        """The first offset that the partition still holds, and its end."""
        with self._guard():
            return self._consumer.get_watermark_offsets(TopicPartition(self._outcomes, partition), _TIMEOUT_S)

    def load(self) -> Stored:
        """The newest checkpoint. Creates the topic if it is missing. Call this before `assign`."""
        with self._guard():
            topic = self._consumer.list_topics(self._state, _TIMEOUT_S).topics[self._state]
            if topic.error and topic.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                self._create_state_topic()
                return Stored(None, ever_written=False)
            if topic.error:
                raise KafkaException(topic.error)
            low, high = self._consumer.get_watermark_offsets(TopicPartition(self._state, 0), _TIMEOUT_S)
            checkpoint = self._read_last(max(low, high - _LAST_RECORDS)) if low < high else None
            return Stored(checkpoint, ever_written=high > 0)

    def assign(self, offsets: Mapping[int, int]) -> None:
        self._assigned = dict(offsets)
        self._consumer.assign([TopicPartition(self._outcomes, *place) for place in offsets.items()])

    def read(self, wait_s: float) -> tuple[list[bytes | None], dict[int, int]]:
        """Committed outcomes, and where each partition's next record is once these are counted."""
        with self._guard():
            messages = self._consumer.consume(_BATCH, wait_s)
            # An error also moves the consumer's position, so the whole batch is given up and read again.
            for error in filter(None, map(Message.error, messages)):
                if error.code() in (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE):
                    raise OutOfRange(f"an offset is no longer in {self._outcomes}")
                raise KafkaException(error)
            places = self._consumer.position(
                [TopicPartition(self._outcomes, each) for each in self._assigned]
            )
        moved = {place.partition: place.offset for place in places if place.offset >= 0}
        self._producer.poll(0)
        return list(map(Message.value, messages)), self._assigned | moved

    def lag(self, offsets: Mapping[int, int]) -> int:
        """Offsets still to read, as of the latest fetches."""
        ends = {
            each: self._consumer.get_watermark_offsets(TopicPartition(self._outcomes, each), cached=True)[1]
            for each in offsets
        }
        return sum(max(0, ends[each] - offset) for each, offset in offsets.items())

    def save(self, checkpoint: bytes, wait_s: float = 0) -> None:
        """Send a checkpoint. A failure, now or later, shows in `save_error`."""
        try:
            self._producer.produce(self._state, checkpoint, _KEY, partition=0, on_delivery=self._delivered)
        except KafkaException as error:
            self.save_error = clients.describe(self._settings.kafka, error)
        if wait_s and self._producer.flush(wait_s):
            self.save_error = "the broker did not answer"

    def _delivered(self, error: KafkaError | None, _: Message) -> None:
        self.save_error = clients.describe(self._settings.kafka, error) if error else None

    def _read_last(self, offset: int) -> bytes | None:
        reader = clients.consumer(self._settings.kafka, {"enable.partition.eof": True})
        try:
            reader.assign([TopicPartition(self._state, 0, offset)])
            checkpoint = None
            deadline = time.monotonic() + _RESTORE_TIMEOUT_S
            while (message := reader.poll(max(0.0, deadline - time.monotonic()))) is not None:
                if (error := message.error()) is None:
                    checkpoint = message.value() if message.key() == _KEY else checkpoint
                elif error.code() == KafkaError._PARTITION_EOF:
                    return checkpoint
                else:
                    raise KafkaException(error)
            raise Outage(f"reading {self._state} timed out")
        finally:
            reader.close()

    def _create_state_topic(self) -> None:
        admin = clients.admin(self._settings.kafka)
        replicas = min(3, len(admin.list_topics(self._outcomes, _TIMEOUT_S).brokers))
        topic = NewTopic(self._state, 1, replicas, config=wanted_config(self._settings, "sidecar"))
        try:
            admin.create_topics([topic], request_timeout=_RESTORE_TIMEOUT_S)[self._state].result()
        except KafkaException as error:
            refusals = KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.CLUSTER_AUTHORIZATION_FAILED
            if error.args[0].code() not in (*refusals, KafkaError.POLICY_VIOLATION):
                raise
            raise ClusterError(
                f"the topic {self._state} does not exist, and the sidecar may not create it "
                f"({clients.describe(self._settings.kafka, error)}): run `banditstream topics create`"
            ) from None

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            self._producer.poll(0)  # logs librdkafka's reason, such as a refused password
            kafka = self._settings.kafka
            raise Outage(f"{clients.describe(kafka, error)} (at {kafka.bootstrap_servers})") from None
