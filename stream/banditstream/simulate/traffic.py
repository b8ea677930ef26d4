"""Run simulated readers against a broker, or against `serve`."""

import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator

import orjson
import structlog
from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, Message, TopicPartition

from banditstream.errors import ClusterError
from banditstream.kafka import clients
from banditstream.kafka.sender import Sender
from banditstream.kafka.topics import partitions_of
from banditstream.settings.sections import Kafka, Role
from banditstream.simulate.caller import Caller, Endpoint
from banditstream.simulate.events import Record
from banditstream.simulate.readers import Readers

_WARN_AFTER_S = 10.0
_GIVE_UP_AFTER_S = 120.0
_POOL_ARRIVES_S = 10.0  # how long a server may take to hear of the readers' arms


def run_readers(
    kafka: Kafka,
    readers: Readers,
    stop: threading.Event,
    *,
    events: float = math.inf,
    rate: float = math.inf,
    max_unanswered: float = math.inf,
    endpoint: Endpoint | None = None,
    on_step: Callable[[], None] = lambda: None,
) -> None:
    """Send `events` impressions at `rate` a second, and return when their clicks are out or `stop` is set.

    New readers hold off while `max_unanswered` are waiting for a decision. With no such limit they
    keep coming through an outage, as real ones do. With an `endpoint`, visits and clicks go there, and
    only the arms go to Kafka. Raises `ClusterError`.
    """
    readers.events.id_prefix = f"{secrets.token_hex(4)}-"  # no run repeats another's ids
    link, counts = _ServedLink(kafka, Caller(endpoint, stop)) if endpoint else _Link(kafka), readers.counts
    try:
        link.send_pool(readers)
        allowance, stepped = 0.0, time.monotonic()
        answered, warned = stepped, False
        while not stop.is_set() and not (counts.impressions >= events and readers.finished):
            now = time.monotonic()
            # Time lost to a stall is made up for at most a second.
            allowance, stepped = min(allowance + rate * max(now - stepped, 1e-9), rate + 1, 1e9), now
            room = max_unanswered - counts.impressions + counts.decisions
            count = int(min(allowance, room, link.batch, events - counts.impressions))
            if count > 0:
                link.send("arms", readers.pool_changes(_now_ms()), wait=True)
                allowance -= link.send("impressions", readers.arrive(count, _now_ms()))
            before = counts.decisions
            readers.see(link.decisions(0 if count == link.batch else 0.01), _now_ms())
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
    batch = 2000  # the most visits in one step

    def __init__(self, kafka: Kafka) -> None:
        super().__init__(kafka)
        self._consumer = clients.consumer(
            kafka, {"enable.partition.eof": True, "auto.offset.reset": "earliest"}
        )

    def send_pool(self, readers: Readers) -> None:
        """Publish the readers' arms, retire those of earlier runs, and start to follow new decisions."""
        events = readers.events
        simulated = dict(self._arms(partitions_of(self._consumer, self._kafka, "arms"), events.placement))
        arrivals = readers.pool_changes(_now_ms())
        ours = set(readers.arm_ids)
        if others := sum(mark is False for mark in simulated.values()):
            structlog.get_logger().warning(
                "the pool has arms that simulated readers never click", arms=others
            )
        leftovers = [
            events.retirement(arm, _now_ms()) for arm, mark in simulated.items() if mark and arm not in ours
        ]
        self.send("arms", arrivals + leftovers, wait=True)
        self._follow_decisions()

    def decisions(self, wait_s: float) -> list[bytes]:
        messages = self._consumer.consume(2 * self.batch, wait_s)
        return [value for message in messages if not _is_notice(message) and (value := message.value())]

    def close(self) -> None:
        self._consumer.close()

    def _follow_decisions(self) -> None:
        roles: tuple[Role, ...] = ("impressions", "clicks", "decisions")
        *_, partitions = (partitions_of(self._consumer, self._kafka, role) for role in roles)
        for partition in partitions:
            partition.offset = self._consumer.get_watermark_offsets(partition, timeout=30)[1]
        self._consumer.assign(partitions)

    def _arms(self, partitions: list[TopicPartition], placement: str) -> Iterator[tuple[str, bool | None]]:
        """Each record of this placement: its arm, and whether that is simulated, or None if it leaves."""
        self._consumer.assign([TopicPartition(p.topic, p.partition, OFFSET_BEGINNING) for p in partitions])
        unfinished = {p.partition for p in partitions}
        while unfinished:
            if (message := self._consumer.poll(30)) is None:
                raise ClusterError(f"could not read {self._kafka.topic('arms')} within 30 s")
            if _is_notice(message):
                unfinished.discard(message.partition() or 0)
                continue
            try:
                arm = orjson.loads(message.value() or b'{"retired": true}')
                mark = None if arm.get("retired") else arm.get("simulated") is True
            except orjson.JSONDecodeError, AttributeError:
                continue  # the worker reports it as a dead letter
            if (arm.get("placement") or "") == placement:
                yield str(arm.get("id", (message.key() or b"").decode(errors="replace"))), mark


class _ServedLink(_Link):
    batch = 128  # they share one time, so the last must not wait long for a connection

    def __init__(self, kafka: Kafka, caller: Caller) -> None:
        super().__init__(kafka)
        self._caller = caller
        self._decisions: list[bytes] = []

    def send(self, role: Role, records: Iterable[Record], wait: bool = False) -> int:
        if role == "arms":
            return super().send(role, records, wait)
        bodies = [value for _, value in records]
        if role == "clicks":
            self._caller.post(b"/v1/reward", bodies)
        else:
            start = b'{"ts":%d,' % _now_ms()  # an answer is a decision without its time
            answers = self._caller.post(b"/v1/decide", bodies, _POOL_ARRIVES_S)
            self._decisions += [start + answer[1:] for answer in answers if answer]
        return len(bodies)

    def decisions(self, wait_s: float) -> list[bytes]:
        decisions, self._decisions = self._decisions, []
        time.sleep(wait_s)
        return decisions

    def close(self) -> None:
        self._caller.close()
        super().close()

    def _follow_decisions(self) -> None:
        self._consumer.unassign()


def _is_notice(message: Message) -> bool:
    """True for the end of a partition. Raises for any other error that will not pass."""
    error = message.error()
    if error and error.code() != KafkaError._PARTITION_EOF and not error.retriable():
        raise KafkaException(error)
    return error is not None
