"""Writes input events as an application would: keyed, idempotently, outside any transaction."""

from collections.abc import Iterable

from confluent_kafka import KafkaError, KafkaException

from banditstream.errors import ClusterError
from banditstream.kafka import clients
from banditstream.settings.sections import Kafka, Role

_FLUSH_S = 120.0


class Sender:
    """Raises `ClusterError` once any record has been refused."""

    def __init__(self, kafka: Kafka) -> None:
        self._kafka = kafka
        self._failures: list[KafkaError] = []
        reports = {"delivery.report.only.error": True, "on_delivery": lambda e, _: self._failures.append(e)}
        self._producer = clients.producer(kafka, {"queue.buffering.max.kbytes": 65_536, **reports})

    def send(self, role: Role, records: Iterable[tuple[bytes, bytes]], wait: bool = False) -> int:
        """Send (key, value) pairs and count them. With `wait`, the cluster has them when it returns."""
        topic, produce, count = self._kafka.topic(role), self._producer.produce, 0
        try:
            for key, value in records:
                try:
                    produce(topic, value, key)
                except BufferError:
                    self.flush()
                    produce(topic, value, key)
                count += 1
        except KafkaException as error:
            self._failures.append(error.args[0])
        if wait and count:
            self.flush()
        self._producer.poll(0)
        self._check()
        return count

    def flush(self) -> None:
        if left := self._producer.flush(_FLUSH_S):
            raise ClusterError(f"Kafka did not take {left:,} records in {_FLUSH_S:.0f} s")
        self._check()

    def _check(self) -> None:
        if self._failures:
            raise ClusterError(f"Kafka refused a record: {clients.describe(self._kafka, self._failures[0])}")
