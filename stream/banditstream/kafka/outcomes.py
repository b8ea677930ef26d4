"""The sidecar's reading: every partition of the outcomes, and whole topics.

There is no consumer group. Each sidecar reads everything, so any sidecar's checkpoint is complete.
Kafka's failures leave this module as `Outage`; the caller closes the link and makes a new one.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, Message, TopicPartition

from banditstream.kafka import clients
from banditstream.settings.sections import Kafka, Role, Settings

TIMEOUT_S = 3.0
_PATIENCE_S = 20.0
_BATCH = 4096


class Outage(Exception):
    """Kafka cannot be used just now. The message says why."""


class OutOfRange(Outage):
    """An offset is not in its partition."""


@contextmanager
def as_outage(kafka: Kafka) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise Outage(f"{clients.describe(kafka, error)} (at {kafka.bootstrap_servers})") from None


def read_all(kafka: Kafka, role: Role) -> Iterator[Message]:
    """Every committed record that the topic holds. Raises `Outage`."""
    name = kafka.topic(role)
    options = {
        "enable.partition.eof": True,
        "allow.auto.create.topics": False,
        "auto.offset.reset": "earliest",
    }
    with as_outage(kafka), closing(clients.consumer(kafka, options)) as reader:
        topic = reader.list_topics(name, TIMEOUT_S).topics[name]
        if topic.error:
            raise KafkaException(topic.error)
        unfinished = set(topic.partitions)
        reader.assign([TopicPartition(name, each, OFFSET_BEGINNING) for each in unfinished])
        while unfinished:
            if (message := reader.poll(_PATIENCE_S)) is None:
                raise Outage(f"reading {name} timed out")
            if (error := message.error()) is None:
                yield message
            elif error.code() == KafkaError._PARTITION_EOF:
                unfinished.discard(message.partition())
            else:
                raise KafkaException(error)


class OutcomeLink:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._outcomes = settings.kafka.topic("outcomes")
        self._assigned: dict[int, int] = {}
        self._consumer = clients.consumer(settings.kafka, {"allow.auto.create.topics": False})

    def close(self) -> None:
        """This also logs librdkafka's reason for a failure, such as a refused password."""
        self._consumer.poll(0)
        self._consumer.close()

    def partitions(self) -> list[int]:
        """Asks the cluster, so this also shows that every partition can be read."""
        with as_outage(self._settings.kafka):
            topic = self._consumer.list_topics(self._outcomes, TIMEOUT_S).topics[self._outcomes]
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
        with as_outage(self._settings.kafka):
            return self._consumer.get_watermark_offsets(TopicPartition(self._outcomes, partition), TIMEOUT_S)

    def assign(self, offsets: Mapping[int, int]) -> None:
        self._assigned = dict(offsets)
        self._consumer.assign([TopicPartition(self._outcomes, *place) for place in offsets.items()])

    def read(self, wait_s: float) -> tuple[list[bytes | None], dict[int, int]]:
        """Committed outcomes, and where each partition's next record is once these are counted."""
        with as_outage(self._settings.kafka):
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
        return list(map(Message.value, messages)), self._assigned | moved

    def lag(self, offsets: Mapping[int, int]) -> int:
        """Offsets still to read, as of the latest fetches."""
        ends = {
            each: self._consumer.get_watermark_offsets(TopicPartition(self._outcomes, each), cached=True)[1]
            for each in offsets
        }
        return sum(max(0, ends[each] - offset) for each, offset in offsets.items())
