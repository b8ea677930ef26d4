"""Writes records and consumer offsets in one transaction."""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

from banditstream.errors import ClusterError
from banditstream.formats.records import Outgoing
from banditstream.kafka import clients
from banditstream.kafka.ports import Interrupted
from banditstream.kafka.retrying import retrying
from banditstream.settings.sections import Kafka

_CALL_S = 5.0  # offsets are sent again from the start after each wait, so it must suit a slow broker
_ABORT_S = 1.0  # the next producer, or the broker, finishes an abort that takes longer
_RETRY_S = 20.0
_QUEUED, _QUEUED_BYTES = 200_000, 64 << 20  # a larger transaction waits for the broker as it goes
_NEEDS_AN_OPERATOR = {
    KafkaError.MSG_SIZE_TOO_LARGE: "raise the topic's max.message.bytes to 16777216",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "grant write access to the output topics",
    KafkaError.GROUP_AUTHORIZATION_FAILED: "grant read access to the consumer group",
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: "grant write access to transactional ids that start "
    "with the group id",
}


class Transactions:
    """Once `stopping` is true, a call that gets no answer is given up."""

    def __init__(self, kafka: Kafka, stopping: Callable[[], bool] = lambda: False, name: str = "") -> None:
        self._kafka, self._stopping = kafka, stopping
        # A stable id lets a restarted worker end its predecessor's open transaction at once.
        self._id = f"{kafka.group}.{kafka.instance_id or uuid.uuid4().hex}{name and '.'}{name}"
        self._producer: Producer | None = None

    def connect(self) -> Producer:
        """Also settles whatever an earlier producer with this id left open. Raises `Interrupted`."""
        if self._producer is None:
            producer = clients.producer(self._kafka, {"transactional.id": self._id})
            try:
                self._retrying(producer.init_transactions)
            except KafkaException as error:
                raise self._failure(error) from None
            finally:
                _log(producer)
            self._producer = producer
        return self._producer

    def commit(
        self, outgoing: Iterable[Outgoing], offsets: Iterable[TopicPartition], membership: Any
    ) -> None:
        """`membership` fences a transaction that has offsets to one generation of the group."""
        producer, kafka = self.connect(), self._kafka
        try:
            producer.begin_transaction()
            queued_bytes = 0  # an estimate
            for role, keys, values, partitions in outgoing:
                if len(producer) > _QUEUED or queued_bytes > _QUEUED_BYTES:
                    producer.flush(_RETRY_S)
                    queued_bytes = 0
                queued_bytes += len(values) * len(values[0] or b"") if values else 0
                deque(map(producer.produce, repeat(kafka.topic(role)), values, keys, partitions), maxlen=0)
            if positions := list(offsets):
                send = partial(producer.send_offsets_to_transaction, positions, membership)
                self._retrying(partial(_or_give_up, send))
            self._retrying(producer.commit_transaction)
        except Exception as error:
            with suppress(KafkaException):
                producer.abort_transaction(_ABORT_S)
            _log(producer)
            self._producer = None
            if isinstance(error, BufferError):
                raise ClusterError(
                    "a transaction overflows queue.buffering.max.* in [kafka.client]"
                ) from None
            if isinstance(error, KafkaException):
                raise self._failure(error) from None
            raise
        _log(producer)

    def close(self) -> None:
        self._producer = None

    def _failure(self, error: KafkaException) -> Exception:
        cause = f"a transaction failed: {clients.describe(self._kafka, error)}"
        fix = _NEEDS_AN_OPERATOR.get(error.args[0].code())
        return ClusterError(f"{cause}; {fix}") if fix else Interrupted(cause)

    def _retrying(self, call: Callable[[float], None]) -> None:
        """A call that timed out may still succeed, so it is repeated rather than aborted."""
        retrying(partial(call, _CALL_S), lambda error: error.retriable() and not self._stopping(), _RETRY_S)


def _or_give_up(call: Callable[[float], None], wait_s: float) -> None:
    """When a coordinator dies, librdkafka may wait for ever, whatever the timeout."""
    errors: list[Exception] = []

    def run() -> None:
        try:
            call(wait_s)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="offsets", daemon=True)
    thread.start()
    thread.join(2 * wait_s)
    if thread.is_alive():
        raise Interrupted("a transaction failed: its offsets got no answer")
    if errors:
        raise errors[0]


def _log(producer: Producer) -> None:
    """Pass on librdkafka's log lines. A fatal error is raised here too, but the next call reports it."""
    with suppress(KafkaException):
        producer.poll(0)
