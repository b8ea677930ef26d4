"""Writes to one topic without ever waiting, from a bounded buffer, and reports each record that fails."""

from collections.abc import Callable
from typing import Any

from confluent_kafka import KafkaError, KafkaException

from banditstream.kafka import clients
from banditstream.settings.sections import Kafka, Role

BUFFER_MB, BUFFER_RECORDS = 64, 200_000

Report = Callable[[str | None], None]  # gets the cause of a failure, or None once Kafka has the record


class Outbox:
    """Any thread may `send`. One must `pump`, and reports come on it unless a record is refused at once."""

    def __init__(self, kafka: Kafka, role: Role, patience_ms: int, failed: Report | None = None) -> None:
        """With `failed`, records wait for company and only failures are reported, which costs far less."""
        self._kafka, self._topic, self._failed = kafka, kafka.topic(role), failed
        self._fixed: dict[str, Any] = {
            "message.timeout.ms": patience_ms,
            "request.timeout.ms": patience_ms,
            "socket.timeout.ms": max(patience_ms, 2000),
            "linger.ms": 50 if failed else 2,
            "retry.backoff.ms": 50,
            "queue.buffering.max.kbytes": BUFFER_MB * 1024,
            "queue.buffering.max.messages": BUFFER_RECORDS,
            "error_cb": self._troubled,
        }
        if failed:
            self._fixed |= {"delivery.report.only.error": True, "on_delivery": self._reporting(failed)}
        self._broken = False
        self._producer = clients.producer(kafka, self._fixed)

    def __len__(self) -> int:
        return len(self._producer)

    def send(self, key: str, value: bytes, report: Report | None = None) -> None:
        try:
            if report:
                self._producer.produce(self._topic, value, key, on_delivery=self._reporting(report))
            else:
                self._producer.produce(self._topic, value, key)
            return
        except BufferError:
            cause = "the buffer is full"
        except KafkaException as error:
            cause = clients.describe(self._kafka, error)
        if report := report or self._failed:
            report(cause)

    def pump(self, wait_s: float) -> None:
        try:
            self._producer.poll(wait_s)
        except KafkaException as error:
            self._troubled(error.args[0])
        if self._broken:
            self._broken, old, self._producer = (
                False,
                self._producer,
                clients.producer(self._kafka, self._fixed),
            )
            _give_up(old)

    def close(self, wait_s: float) -> None:
        """Every record has had its report when this returns."""
        try:
            self._producer.flush(wait_s)
        except KafkaException as error:
            self._troubled(error.args[0])
        _give_up(self._producer)

    def _troubled(self, error: KafkaError) -> None:
        self._broken |= error.fatal()

    def _reporting(self, report: Report) -> Callable[[Any, Any], None]:
        return lambda error, _: report(clients.describe(self._kafka, error) if error else None)


def _give_up(producer: Any) -> None:
    producer.purge()
    while len(producer):
        try:
            producer.poll(0.01)
        except KafkaException:  # a fatal error is raised once, ahead of the reports
            continue
