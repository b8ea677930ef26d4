"""What a cluster can do and will allow: transactions, replicas and topic settings."""

from collections.abc import Mapping

import structlog
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    ClusterMetadata,
    ConfigResource,
    ResourceType,
)
from confluent_kafka.cimpl import NewTopic

ANSWER_S = 10.0
_LOG_REPLICAS = "transaction.state.log.replication.factor"
_REFUSALS = KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG
_ESSENTIAL = "cleanup.policy", "retention.ms", "retention.bytes"  # without these, state is lost


def config_of(admin: AdminClient, name: str, kind: ResourceType = ResourceType.TOPIC) -> dict[str, str]:
    (future,) = admin.describe_configs([ConfigResource(kind, name)], request_timeout=ANSWER_S).values()
    return {key: str(entry.value) for key, entry in future.result().items()}


class Brokers:
    def __init__(self, admin: AdminClient, cluster: ClusterMetadata) -> None:
        self._admin, self._has_log = admin, "__transaction_state" in cluster.topics
        # Metadata lists only the live brokers. The others still show as the homes of replicas.
        partitions = (
            partition for topic in cluster.topics.values() for partition in topic.partitions.values()
        )
        self._known = len({*cluster.brokers, *(home for each in partitions for home in each.replicas)})
        try:
            config = config_of(admin, str(min(cluster.brokers)), ResourceType.BROKER)
        except KafkaException:  # ACLs and managed services may hide it
            config = {}
        self._log_replicas = int(config.get(_LOG_REPLICAS, 1))

    def problems(self) -> list[str]:
        """Why no worker could run here."""
        if self._has_log or self._known >= self._log_replicas:
            return []
        return [
            f"Kafka cannot do transactions: it has {_LOG_REPLICAS}={self._log_replicas} and {self._known} "
            f"live brokers. Start the others or, if there are no more, set that and "
            f"transaction.state.log.min.isr to {self._known} in the brokers' settings"
        ]

    def create(self, name: str, partitions: int, config: Mapping[str, str]) -> None:
        """Make a topic as durable as the whole cluster allows, without the tuning that it refuses."""
        replicas = min(max(self._known, self._log_replicas), 3)
        config = {**config, "min.insync.replicas": "2" if replicas == 3 else "1"}

        def refusal(*keys: str, trial: bool = True) -> KafkaException | None:
            topic = NewTopic(name, partitions, replicas, config={key: config[key] for key in keys})
            try:
                self._admin.create_topics([topic], validate_only=trial)[name].result()
            except KafkaException as error:
                if error.args[0].code() not in _REFUSALS:
                    raise
                return error
            return None

        if not refusal(*config, trial=False):
            return
        essential = config.keys() & _ESSENTIAL
        refused = {key: value for key, value in config.items() if refusal(*essential, key)}
        if error := refusal(*essential, *(config.keys() - essential - refused.keys()), trial=False):
            raise error
        structlog.get_logger().warning(
            "the cluster refused some settings: ask an administrator for the nearest that it allows",
            topic=name,
            refused=refused,
        )
