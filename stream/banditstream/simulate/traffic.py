"""Run simulated readers against a broker."""

import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator

import orjson
import structlog
from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, Message, TopicPartition

from banditstream.errors import ClusterError
from banditstream.kafka import clients
from banditstream.kafka.sender import Sender
from banditstream.kafka.topics import partitions_of
from banditstream.settings.sections import Kafka, Role
from banditstream.simulate.events import retirement
from banditstream.simulate.readers import Readers

_BATCH = 2000
_WARN_AFTER_S = 10.0
_GIVE_UP_AFTER_S = 120.0


def run_readers(
    kafka: Kafka,
    readers: Readers,
    stop: threading.Event,
    *,
    events: float = math.inf,
    rate: float = math.inf,
    max_unanswered: float = math.inf,
    on_step: Callable[[], None] = lambda: None,
) -> None:
    """Send `events` impressions at `rate` a second, and return when their clicks are out or `stop` is set.

    New readers hold off while `max_unanswered` are waiting for a decision. With no such limit they
    keep coming through an outage, as real ones do. Raises `ClusterError`.
    """
    readers.events.id_prefix = f"{secrets.token_hex(4)}-"  # no run repeats another's ids
    link, counts = _Link(kafka), readers.counts
    try:
        link.send_pool(readers)
        allowance, stepped = 0.0, time.monotonic()
        answered, warned = stepped, False
        while not stop.is_set() and not (counts.impressions >= events and readers.finished):
            now = time.monotonic()
            # Time lost to a stall is made up for at most a second.
            allowance, stepped = min(allowance + rate * max(now - stepped, 1e-9), rate + 1, 1e9), now
            room = max_unanswered - counts.impressions + counts.decisions
            count = int(min(allowance, room, _BATCH, events - counts.impressions))
            if count > 0:
                link.send("arms", readers.pool_changes(_now_ms()), wait=True)
                allowance -= link.send("impressions", readers.arrive(count, _now_ms()))
            before = counts.decisions
            readers.see(link.decisions(0 if count == _BATCH else 0.01), _now_ms())
            link.send("clicks", readers.due_clicks(_now_ms()))
            if counts.decisions > before or counts.decisions >= counts.impressions:
                answered, warned = now, False
            elif (
                now - answered > _GIVE_UP_AFTER_S and math.isfinite(events) and count <= 0 and allowance >= 1
            ):
                raise ClusterError(
                    f"{counts.impressions - counts.decisions:,} impressions got no decision in "
                    f"{_GIVE_UP_AFTER_S:.0f} s: check that a worker runs, "
                    f"and read {kafka.topic('dead_letters')}"
                )
            elif now - answered > _WARN_AFTER_S and not warned:
                structlog.get_logger().warning("no decisions are arriving; is `banditstream worker` running?")
                warned = True
            on_step()
        link.send("clicks", readers.due_clicks(2**62))  # after a stop, no earned click is dropped
        link.flush()
    except KafkaException as error:
        raise ClusterError(f"the simulated readers stopped: {clients.describe(kafka, error)}") from None
    finally:
        link.close()


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


class _Link(Sender):
    def __init__(self, kafka: Kafka) -> None:
        super().__init__(kafka)
        self._consumer = clients.consumer(
            kafka, {"enable.partition.eof": True, "auto.offset.reset": "earliest"}
        )

    def send_pool(self, readers: Readers) -> None:
        """Publish the readers' arms, retire those of earlier runs, and start to follow new decisions."""
        roles: tuple[Role, ...] = ("arms", "impressions", "clicks", "decisions")
        partitions = {role: partitions_of(self._consumer, self._kafka, role) for role in roles}
        simulated = dict(self._arms(partitions["arms"]))
        arrivals = readers.pool_changes(_now_ms())
        ours = set(readers.arm_ids)
        if others := sum(mark is False for mark in simulated.values()):
            structlog.get_logger().warning(
                "the pool has arms that simulated readers never click", arms=others
            )
        leftovers = [
            retirement(arm, _now_ms()) for arm, mark in simulated.items() if mark and arm not in ours
        ]
        self.send("arms", arrivals + leftovers, wait=True)
        for partition in partitions["decisions"]:
            partition.offset = self._consumer.get_watermark_offsets(partition, timeout=30)[1]
        self._consumer.assign(partitions["decisions"])

    def decisions(self, wait_s: float) -> list[bytes]:
        messages = self._consumer.consume(2 * _BATCH, wait_s)
        return [value for message in messages if not _is_notice(message) and (value := message.value())]

    def close(self) -> None:
        self._consumer.close()

    def _arms(self, partitions: list[TopicPartition]) -> Iterator[tuple[str, bool | None]]:
        """Each record's arm, and whether it is simulated; None when it leaves the pool."""
        self._consumer.assign([TopicPartition(p.topic, p.partition, OFFSET_BEGINNING) for p in partitions])
        unfinished = {p.partition for p in partitions}
        while unfinished:
            if (message := self._consumer.poll(30)) is None:
                raise ClusterError(f"could not read {self._kafka.topic('arms')} within 30 s")
            if _is_notice(message):
                unfinished.discard(message.partition() or 0)
                continue
            try:
                arm = orjson.loads(message.value() or b"{}")
                mark = None if not arm or arm.get("retired") else arm.get("simulated") is True
            except (orjson.JSONDecodeError, AttributeError):
                continue  # the worker reports it as a dead letter
            yield (message.key() or b"").decode(errors="replace"), mark


def _is_notice(message: Message) -> bool:
    """True for the end of a partition. Raises for any other error that will not pass."""
    error = message.error()
    if error and error.code() != KafkaError._PARTITION_EOF and not error.retriable():
        raise KafkaException(error)
    return error is not None
