"""Load for measuring whatever reads a deployment's impressions and writes its decisions."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import batched

import numpy as np
from confluent_kafka import KafkaException

from banditstream.arrays import Floats
from banditstream.errors import ClusterError
from banditstream.formats import version1
from banditstream.formats.relay import Bookmark, read_mark
from banditstream.kafka import clients
from banditstream.kafka.link import KafkaLink
from banditstream.kafka.ports import Interrupted
from banditstream.kafka.reader import KafkaReader
from banditstream.operations.traffic import Traffic
from banditstream.settings.sections import Kafka, Role
from banditstream.simulate.caller import Connection, Endpoint
from banditstream.simulate.events import Record

_PIECE = 20_000
_CONNECTIONS = 32
_PATIENCE_S = 600.0


class Load:
    """`check` is called while waiting, and should raise if the process being measured has died."""

    def __init__(self, kafka: Kafka, traffic: Traffic, check: Callable[[], None]) -> None:
        self._kafka, self._traffic, self._check = kafka, traffic, check
        self._link = KafkaLink(kafka)
        self._partitions = range(self._link.partition_counts()["impressions"])
        self._sent = 0
        transactional = {"transactional.id": f"{kafka.group}.load", "transaction.timeout.ms": 600_000}
        self._producer = clients.producer(kafka, transactional)
        self._producer.init_transactions(30)
        self._producer.begin_transaction()
        self._write("arms", traffic.arms(_now_ms()))
        self._producer.commit_transaction(30)

    def visits(self, count: int) -> tuple[list[Record], list[Record]]:
        """Impressions under new ids, and their clicks."""
        self._sent += count
        return self._traffic.visits(np.arange(self._sent - count, self._sent), _now_ms())

    def stage(self, count: int) -> None:
        """Write impressions and their clicks in an open transaction, so that nobody starts on them yet."""
        self._producer.begin_transaction()
        for first in range(0, count, _PIECE):
            impressions, clicks = self.visits(min(_PIECE, count - first))
            self._write("impressions", impressions)
            self._write("clicks", clicks)

    def release(self) -> None:
        self._producer.commit_transaction(_PATIENCE_S)

    def wait(self, outcomes: bool) -> None:
        """Until the group has committed every impression and, if asked, closed every window."""
        deadline = time.monotonic() + _PATIENCE_S
        while not self._worked_off(outcomes):
            self._keep_waiting(deadline)
            time.sleep(0.05)

    def latencies_ms(self, rate: float, seconds: float) -> Floats:
        """From when each impression was due to be sent to when its committed decision was read."""
        records, _ = self.visits(round(rate * seconds))
        places = {key: place for place, (key, _) in enumerate(records)}
        producer = clients.producer(self._kafka, {"linger.ms": 0})
        topic, arrived, sent = self._kafka.topic("impressions"), np.zeros(len(records)), 0
        producer.list_topics(topic, timeout=30)
        with closing(KafkaReader(self._kafka, "decisions")) as reader:
            reader.seek(self._ends("decisions"))
            time.sleep(0.5)  # for both clients to connect
            began = time.monotonic()
            while places:
                due = min(int((time.monotonic() - began) * rate) + 1, len(records))
                for key, value in records[sent:due]:
                    producer.produce(topic, value, key)
                sent = due
                producer.poll(0)
                decisions = reader.read(_PIECE, 0.001)
                seen = [places.pop(decisions.key(row) or b"") for row in range(len(decisions.values))]
                arrived[seen] = time.monotonic() - began
                self._keep_waiting(began + seconds + _PATIENCE_S)
        return 1000 * (arrived - np.arange(len(records)) / rate)

    def close(self) -> None:
        with suppress(KafkaException):  # there is seldom a transaction to abort
            self._producer.abort_transaction(10)
        self._link.close()

    def _worked_off(self, outcomes: bool) -> bool:
        if not self._has_read("impressions"):
            return False
        if not outcomes:
            return True
        # Version 1 keeps its bookmarks with the impressions, and what is measured beside a worker has none.
        shards = self._link.committed("relay", self._partitions, stable=False)
        commits = (
            shards or self._link.committed("impressions", self._partitions, stable=False) or {}
        ).values()
        bookmarks = [
            read_mark(commit.metadata, Bookmark)
            if shards
            else read_mark(commit.metadata, version1.Bookmark, 1)
            for commit in commits
        ]
        closed = all(each.head == each.tail for each in bookmarks if each)
        return closed and (not shards or self._has_read("lessons"))

    def _has_read(self, role: Role) -> bool:
        ends = self._ends(role)
        commits = self._link.committed(role, list(ends), stable=False) or {}
        # The last offset of a partition may be a transaction's marker, which nobody reads.
        return all((commits[each].offset if each in commits else 0) >= end - 1 for each, end in ends.items())

    def _write(self, role: Role, records: Iterable[Record]) -> None:
        topic = self._kafka.topic(role)
        for piece in batched(records, _PIECE, strict=False):
            for key, value in piece:
                self._producer.produce(topic, value, key)
            self._producer.flush(_PATIENCE_S)

    def _ends(self, role: Role) -> dict[int, int]:
        ends = self._link.ask_offsets(role, [0] if role == "lessons" else self._partitions, end=True)(30)
        if ends is None:
            raise ClusterError(f"Kafka did not say where {self._kafka.topic(role)} ends")
        return ends

    def _keep_waiting(self, deadline: float) -> None:
        self._check()
        if time.monotonic() > deadline:
            raise ClusterError(f"the load was not worked off in {_PATIENCE_S:.0f} s: use fewer events")


@contextmanager
def loading(kafka: Kafka, traffic: Traffic, check: Callable[[], None]) -> Iterator[Load]:
    """A `Load` whose failures are `ClusterError`s."""
    try:
        with closing(Load(kafka, traffic, check)) as load:
            yield load
    except KafkaException as error:
        raise ClusterError(f"Kafka failed under the load: {clients.describe(kafka, error)}") from None
    except Interrupted as error:
        raise ClusterError(f"Kafka failed under the load: {error}") from None


def answer_times_ms(endpoint: Endpoint, bodies: list[bytes], rate: float) -> Floats:
    """How long `serve` takes to decide each, when asked at this rate. Raises `ClusterError`.

    A request that finds every connection busy is timed from when it was due.
    """
    requests, times = [endpoint.request(b"/v1/decide", body) for body in bodies], np.empty(len(bodies))

    async def take_turns(connection: Connection, places: Iterator[int], began: float) -> None:
        for at in places:
            if (due := began + at / rate) > time.monotonic():
                await asyncio.sleep(due - time.monotonic())
                due = time.monotonic()
            status, answer = await connection.ask(requests[at])
            if status != 200:
                raise ClusterError(f"`serve` answered {status}: {answer[:500].decode(errors='replace')}")
            times[at] = 1000 * (time.monotonic() - due)

    async def ask_all() -> None:
        with ExitStack() as stack:
            connections = [
                stack.enter_context(closing(await endpoint.connect())) for _ in range(_CONNECTIONS)
            ]
            places, began = iter(range(len(bodies))), time.monotonic()
            await asyncio.gather(*(take_turns(each, places, began) for each in connections))

    try:
        asyncio.run(asyncio.wait_for(ask_all(), _PATIENCE_S))
    except OSError as error:
        raise ClusterError(f"`serve` did not answer: {error!r}") from None
    return times


def delete_group(kafka: Kafka) -> None:
    """Remove the workers' group and its offsets. Kafka does so by itself if this is refused."""
    admin = clients.admin(kafka)
    with suppress(KafkaException):
        admin.delete_consumer_groups([kafka.group], request_timeout=10)[kafka.group].result()


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
