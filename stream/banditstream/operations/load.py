"""Simulated load for measuring whatever reads a deployment's impressions and writes its decisions."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress

import numpy as np
from confluent_kafka import KafkaException

from banditstream.arrays import Floats, Ints
from banditstream.errors import ClusterError
from banditstream.formats import version1
from banditstream.formats.relay import Bookmark, read_mark
from banditstream.kafka import clients
from banditstream.kafka.link import KafkaLink
from banditstream.kafka.ports import Interrupted
from banditstream.kafka.reader import KafkaReader
from banditstream.settings.sections import Kafka, Role
from banditstream.simulate.events import Events, Record

_PIECE = 20_000
_PATIENCE_S = 600.0


class Load:
    """`check` is called while waiting, and should raise if the process being measured has died."""

    def __init__(self, kafka: Kafka, events: Events, check: Callable[[], None]) -> None:
        self._kafka, self._events, self._check = kafka, events, check
        self._link = KafkaLink(kafka)
        self._partitions = range(self._link.partition_counts()["impressions"])
        self._sent = 0
        transactional = {"transactional.id": f"{kafka.group}.load", "transaction.timeout.ms": 600_000}
        self._producer = clients.producer(kafka, transactional)
        self._producer.init_transactions(30)
        self._producer.begin_transaction()
        self._write("arms", events.pool_changes(range(0), range(events.source.live), _now_ms()))
        self._producer.commit_transaction(30)

    def stage(self, count: int) -> None:
        """Write impressions and their clicks in an open transaction, so that nobody starts on them yet."""
        source = self._events.source
        self._producer.begin_transaction()
        for first in range(0, count, _PIECE):
            visits = source.visits(self._numbers(min(_PIECE, count - first)))
            ts = np.full(len(visits.numbers), _now_ms())
            self._write("impressions", self._events.impressions(visits, ts))
            clicks = [record for _, record in self._events.clicks(visits, source.random_arms(visits), ts)]
            if source.slots == 1:  # the decision is not known yet, so let the click fall on any arm
                clicks = [(key, value.partition(b',"arm"')[0] + b"}") for key, value in clicks]
            self._write("clicks", clicks)
            self._producer.flush(_PATIENCE_S)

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
        visits = self._events.source.visits(self._numbers(round(rate * seconds)))
        records = self._events.impressions(visits, np.full(len(visits.numbers), _now_ms()))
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

    def _numbers(self, count: int) -> Ints:
        self._sent += count
        return np.arange(self._sent - count, self._sent)

    def _write(self, role: Role, records: Iterable[Record]) -> None:
        topic = self._kafka.topic(role)
        for key, value in records:
            self._producer.produce(topic, value, key)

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
def loading(kafka: Kafka, events: Events, check: Callable[[], None]) -> Iterator[Load]:
    """A `Load` whose failures are `ClusterError`s."""
    try:
        with closing(Load(kafka, events, check)) as load:
            yield load
    except KafkaException as error:
        raise ClusterError(f"Kafka failed under the load: {clients.describe(kafka, error)}") from None
    except Interrupted as error:
        raise ClusterError(f"Kafka failed under the load: {error}") from None


def delete_group(kafka: Kafka) -> None:
    """Remove the workers' group and its offsets. Kafka does so by itself if this is refused."""
    admin = clients.admin(kafka)
    with suppress(KafkaException):
        admin.delete_consumer_groups([kafka.group], request_timeout=10)[kafka.group].result()


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
