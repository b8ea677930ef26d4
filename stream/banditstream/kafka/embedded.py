"""librdkafka's mock cluster as a broker for the demo: in this process's memory, on loopback.

It keeps only the last 5 MiB of a partition, and does not enforce transactions. It proves nothing
about durability.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import Producer

from banditstream.kafka.topics import ROLES
from banditstream.settings.sections import Kafka

# The mock answers a fetch only when its whole wait is over. Compression stretches its 5 MiB.
_CLIENT = {"fetch.wait.max.ms": "10", "compression.type": "lz4"}


@contextmanager
def embedded_broker() -> Iterator[Kafka]:
    """The `[kafka]` settings of a new broker that has all the topics, with 4 partitions each."""
    owner = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    try:
        (broker,) = owner.list_topics(timeout=30).brokers.values()
        kafka = Kafka(bootstrap_servers=f"{broker.host}:{broker.port}", client=_CLIENT)
        for role in ROLES:
            owner.list_topics(kafka.topic(role), timeout=30)  # asking for a topic creates it
        yield kafka
    finally:
        owner.close()
