"""Reads committed records from chosen partitions, as columns."""

from collections.abc import Mapping
from itertools import filterfalse
from typing import Any

import numpy as np
import structlog
from confluent_kafka import KafkaError, Message, TopicPartition

from banditstream.arrays import Ints
from banditstream.errors import ClusterError
from banditstream.formats.records import Records, unkeyed
from banditstream.kafka import clients
from banditstream.kafka.places import Places
from banditstream.kafka.ports import Interrupted
from banditstream.settings.sections import Kafka, Role

_REFUSED = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.GROUP_AUTHORIZATION_FAILED)
_UNREADABLE = (KafkaError._BAD_COMPRESSION, KafkaError._BAD_MSG, KafkaError._NOT_IMPLEMENTED)


class KafkaReader:
    """Outside any group, so it may be left unread for any time. See `kafka.ports.Reader`."""

    def __init__(self, kafka: Kafka, role: Role, places: Places | None = None) -> None:
        self.positions: Ints = np.zeros(0, np.int64)
        self._kafka, self._topic = kafka, kafka.topic(role)
        self._role, self._places = role, places or Places(kafka)
        self._consumer = clients.consumer(kafka, {"enable.partition.eof": True})
        self._nothing = unkeyed(self._topic, [])
        self._partitions: list[int] = []
        self._paused: set[int] = set()

    def seek(self, starts: Mapping[int, int]) -> None:
        self.positions = np.zeros(max(starts, default=-1) + 1, np.int64)
        self.positions[list(starts)] = list(starts.values())
        self._partitions, self._paused = list(starts), set()
        self._assign()

    def pause(self, partitions: set[int]) -> None:
        if partitions != self._paused:
            self._paused = partitions
            self._assign()

    def read(self, limit: int, wait_s: float) -> Records:
        # `consume` with a timeout would wait for a full batch.
        first = self._consumer.poll(wait_s)
        if first is None:
            return self._nothing
        messages: list[Any] = [first, *self._consumer.consume(limit - 1, 0)] if limit > 1 else [first]
        events = list(filter(Message.error, messages))
        if events:
            messages = list(filterfalse(Message.error, messages))
        partitions = np.fromiter(map(Message.partition, messages), np.int64, len(messages))
        if len(firsts := self._places.firsts(self._role)) > 1:
            topics: Any = map(Message.topic, messages)
            partitions += np.fromiter(map(firsts.__getitem__, topics), np.int64, len(messages))
        offsets = np.fromiter(map(Message.offset, messages), np.int64, len(messages))
        self.positions[partitions] = offsets + 1
        for event in events:
            self._handle(event)
        return Records(
            self._topic,
            list(map(Message.value, messages)),
            partitions,
            offsets,
            lambda row: messages[row].key(),
            lambda row: timestamp if (timestamp := messages[row].timestamp()[1]) >= 0 else None,
        )

    def close(self) -> None:
        self._consumer.close()

    def _assign(self) -> None:
        """This drops what was fetched but not read, so reading goes on from `positions` exactly."""
        wanted = [partition for partition in self._partitions if partition not in self._paused]
        self._consumer.assign(
            [
                TopicPartition(*self._places.locate(self._role, each), int(self.positions[each]))
                for each in wanted
            ]
        )

    def _handle(self, event: Any) -> None:
        if (code := event.error().code()) == KafkaError._PARTITION_EOF:
            partition = self._places.firsts(self._role)[event.topic()] + event.partition()
            self.positions[partition] = max(self.positions[partition], event.offset())
            return
        cause = f"reading {event.topic() or self._topic}: {clients.describe(self._kafka, event.error())}"
        if code in _REFUSED or code in _UNREADABLE:
            raise ClusterError(cause)
        if code == KafkaError._AUTO_OFFSET_RESET or event.error().fatal():
            raise Interrupted(cause)
        structlog.get_logger().warning("Kafka reports an error", cause=cause)
