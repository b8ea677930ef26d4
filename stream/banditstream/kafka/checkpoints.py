"""The sidecar's checkpoints, in a compacted topic. The last record with the key `checkpoint` is the one.

A checkpoint too large for one record is cut into pieces. All but the first go ahead under keys of their own,
and the first then names them in a header. So a checkpoint appears whole or not at all, whichever sidecars
write at once, and pieces are deleted only once a later checkpoint stands.
"""

import time
import uuid
from collections.abc import Iterable
from contextlib import closing
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

from banditstream.errors import ClusterError
from banditstream.kafka import clients
from banditstream.kafka.brokers import Brokers
from banditstream.kafka.outcomes import TIMEOUT_S, as_outage, read_all
from banditstream.kafka.topics import wanted_config
from banditstream.settings import Settings

_KEY, _PIECE, _HEADER = b"checkpoint", b"piece/", "pieces"
_PIECE_BYTES = 900_000
_WAIT_S = 10
_ABANDONED_AFTER_MS = 3_600_000  # younger pieces may belong to a checkpoint that is still being written


class Loaded(NamedTuple):
    checkpoint: bytes | None
    ever_written: bool


class Checkpoints:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._kafka = settings, settings.kafka
        self._topic = settings.kafka.topic("sidecar")
        self._producer: Producer | None = None
        self._superseded: set[bytes] = set()  # by the next checkpoint

    def load(self) -> Loaded:
        """The newest checkpoint. Creates the topic if it is missing. Raises `Outage`."""
        with as_outage(self._kafka):
            if not self._has_records():
                return Loaded(None, ever_written=False)
            latest: dict[Any, Any] = {}
            for message in read_all(self._kafka, "sidecar"):
                latest[message.key()] = message
        abandoned_ms = time.time() * 1000 - _ABANDONED_AFTER_MS
        records = {key: message for key, message in latest.items() if key and message.value() is not None}
        self._superseded = {
            key
            for key, message in records.items()
            if key.startswith(_PIECE) and message.timestamp()[1] < abandoned_ms
        }
        if _KEY not in records:
            # Pieces alone are what a first checkpoint left, if it was cut short.
            return Loaded(None, ever_written=_KEY in latest or not records)
        keys = dict(records[_KEY].headers() or []).get(_HEADER, b"").split()
        self._superseded.update(keys)
        return Loaded(b"".join(records[key].value() for key in (_KEY, *keys) if key in records), True)

    def save(self, checkpoint: bytes) -> str | None:
        """Waits for the brokers. Returns why the checkpoint was not stored, if it was not."""
        first, *rest = (checkpoint[at : at + _PIECE_BYTES] for at in range(0, len(checkpoint), _PIECE_BYTES))
        name = uuid.uuid4().hex
        pieces = {_PIECE + f"{name}/{number}".encode(): piece for number, piece in enumerate(rest)}
        try:
            self._write(pieces.items())
            self._write([(_KEY, first)], {_HEADER: b" ".join(pieces)})
            self._write((key, None) for key in self._superseded)
            self._superseded.clear()
        except KafkaException as error:
            self._producer = None  # some failures leave an idempotent producer unusable
            return clients.describe(self._kafka, error)
        finally:
            self._superseded.update(pieces)
        return None

    def _write(self, records: Iterable[tuple[bytes, bytes | None]], headers: Any = None) -> None:
        if self._producer is None:
            options = {
                "allow.auto.create.topics": False,
                "message.timeout.ms": _WAIT_S * 1000,
                "linger.ms": 0,
            }
            self._producer = clients.producer(self._kafka, options)
        errors: list[KafkaError | None] = []
        for key, value in records:
            self._producer.produce(
                self._topic,
                value,
                key,
                0,
                on_delivery=lambda error, _: errors.append(error),
                headers=headers or [],
            )
        if self._producer.flush(_WAIT_S):
            self._producer.purge()
            raise KafkaException("the broker did not answer")
        for error in filter(None, errors):
            raise KafkaException(error)

    def _has_records(self) -> bool:
        """Whether the topic ever had any."""
        with closing(clients.consumer(self._kafka, {"allow.auto.create.topics": False})) as consumer:
            cluster = consumer.list_topics(self._topic, TIMEOUT_S)
            error = cluster.topics[self._topic].error
            if error and error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                self._create_topic()
                return False
            if error:
                raise KafkaException(error)
            return consumer.get_watermark_offsets(TopicPartition(self._topic, 0), TIMEOUT_S)[1] > 0

    def _create_topic(self) -> None:
        admin = clients.admin(self._kafka)
        try:
            brokers = Brokers(admin, admin.list_topics(timeout=_WAIT_S))
            brokers.create(self._topic, 1, wanted_config(self._settings, "sidecar"))
        except KafkaException as error:
            refusals = KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.CLUSTER_AUTHORIZATION_FAILED
            if error.args[0].code() not in (*refusals, KafkaError.POLICY_VIOLATION):
                raise
            raise ClusterError(
                f"the topic {self._topic} does not exist, and the sidecar may not create it "
                f"({clients.describe(self._kafka, error)}): run `banditstream topics create`"
            ) from None
