"""Look at the workers' consumer group from outside."""

from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException

from banditstream.errors import ClusterError
from banditstream.kafka import clients
from banditstream.settings.sections import Kafka


class Group(NamedTuple):
    members: int
    stable: bool


def describe_group(kafka: Kafka) -> Group:
    """A group that was never used has no members. Raises `ClusterError`."""
    admin = clients.admin(kafka)
    try:
        group = admin.describe_consumer_groups([kafka.group], request_timeout=10)[kafka.group].result()
    except KafkaException as error:
        if error.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND:
            return Group(0, True)
        raise ClusterError(f"describing group {kafka.group}: {clients.describe(kafka, error)}") from None
    return Group(len(group.members), group.state.name == "STABLE")
