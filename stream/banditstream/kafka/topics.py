"""Create, inspect and delete the topics of one deployment."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, get_args

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, ClusterMetadata  # type: ignore[attr-defined]

from banditstream.errors import ClusterError
from banditstream.formats.records import LARGE_BYTES, STOCK_BYTES
from banditstream.kafka import clients
from banditstream.kafka.brokers import ANSWER_S, Brokers, config_of
from banditstream.kafka.places import check_names, own_topics
from banditstream.settings.inputs import INPUT_ROLES
from banditstream.settings.sections import Kafka, Role, Settings

DEFAULT_PARTITIONS = 12
ROLES: tuple[Role, ...] = get_args(Role)
PARTITIONED: tuple[Role, ...] = ("impressions", "clicks", "decisions", "outcomes", "relay", "ledger")
_STATE: tuple[Role, ...] = (
    "arms",
    "model",
    "decisions",
    "relay",
    "lessons",
    "ledger",
)  # a restore reads these
_OUTPUTS: tuple[Role, ...] = (
    "decisions",
    "outcomes",
    "dead_letters",
    "relay",
    "ledger",
)  # hold users' events

_TIMEOUT_S = 30.0
_UNCLEAN = "unclean.leader.election.enable"
_DAY_MS = 86_400_000


class Topic(NamedTuple):
    """A topic as the cluster has it. `partitions` is 0 when it does not exist."""

    role: Role
    name: str
    partitions: int
    replicas: int
    config: dict[str, str]
    theirs: bool = False  # a team's own, which is read through a mapping


def wanted_config(settings: Settings, role: Role) -> dict[str, str]:
    """The topic settings that `create_topics` gives to `role`, replication aside."""
    stream = {"cleanup.policy": "delete", "retention.ms": 7 * _DAY_MS + 2 * settings.join.open_ms}
    # Retention by size would drop open windows just when traffic is heaviest.
    output = {**stream, "retention.bytes": -1, "max.message.bytes": LARGE_BYTES}
    # Only closed segments are compacted, and a restore reads all the rest.
    state = {
        "cleanup.policy": "compact",
        "segment.bytes": 64 << 20,
        "segment.ms": 60_000,
        "min.cleanable.dirty.ratio": 0.1,
        "min.compaction.lag.ms": 0,
        "delete.retention.ms": 3_600_000,
        "max.message.bytes": LARGE_BYTES,
    }
    configs: dict[Role, dict[str, object]] = {
        # The lag keeps the pool's history for recordings.
        "arms": {"cleanup.policy": "compact", "min.compaction.lag.ms": 7 * _DAY_MS},
        "impressions": stream,
        "clicks": stream,
        "decisions": output,
        "outcomes": output,
        "relay": output,
        # `model forget` starts from statistics that are up to a day older than the oldest outcome.
        "lessons": {**output, "retention.ms": 9 * _DAY_MS + 2 * settings.join.open_ms},
        "model": state,
        "sidecar": state,
        "ledger": state,
        "dead_letters": {"cleanup.policy": "delete", "max.message.bytes": LARGE_BYTES},
    }
    return {key: str(value) for key, value in configs[role].items()} | {_UNCLEAN: "false"}


def create_topics(settings: Settings, partitions: int | None = None) -> list[str]:
    """Create the topics that are missing, wait until they serve, and return their names.

    Existing topics are never changed. New partitioned topics take the count of the decisions if they exist,
    else `partitions`, else that of an existing input.
    """
    check_names(settings)
    wanted = _wanted(settings)
    with _admin(settings.kafka, "create the topics") as (admin, cluster):
        counts = {
            topic.role: len(cluster.topics[topic.name].partitions)
            for topic in wanted
            if topic.name in cluster.topics
        }
        existing = [counts[role] for role in PARTITIONED if role in counts]
        count = counts.get("decisions") or partitions or (existing[0] if existing else DEFAULT_PARTITIONS)
        brokers, created = Brokers(admin, cluster), []
        missing = {topic.name: topic.role for topic in wanted if topic.name not in cluster.topics}
        _refuse(brokers.problems())
        for name, role in missing.items():
            with _ignoring(KafkaError.TOPIC_ALREADY_EXISTS):
                brokers.create(name, count if role in PARTITIONED else 1, wanted_config(settings, role))
                created.append(name)
        _wait_for_leaders(admin, missing)
    return created


def _wanted(settings: Settings | Kafka) -> list[Topic]:
    """A topic for each role, and then the team's. One that several roles read has the first of them."""
    whole = settings if isinstance(settings, Settings) else Settings(settings)
    own = own_topics(whole).kafka
    theirs = {whole.kafka.topic(role): role for role in INPUT_ROLES[::-1] if role in whole.input.mapped}
    return [
        *(Topic(role, own.topic(role), 0, 0, {}) for role in ROLES),
        *(Topic(role, name, 0, 0, {}, theirs=True) for name, role in theirs.items()),
    ]


def inspect_topics(settings: Settings | Kafka) -> list[Topic]:
    """Raises `ClusterError` when the cluster does not answer."""
    return inspect_cluster(settings)[0]


def inspect_cluster(settings: Settings | Kafka) -> tuple[list[Topic], list[str]]:
    """The topics, and why the brokers could run no worker. A team's topic may hide its settings."""
    topics, kafka = [], settings.kafka if isinstance(settings, Settings) else settings
    with _admin(kafka, "read the topics' settings") as (admin, cluster):
        for topic in _wanted(settings):
            if topic.name in cluster.topics:
                partitions = cluster.topics[topic.name].partitions.values()
                replicas = min((len(partition.replicas) for partition in partitions), default=0)
                found = topic._replace(partitions=len(partitions), replicas=replicas)
                topic = found if topic.theirs else topic
                hidden = [KafkaError.TOPIC_AUTHORIZATION_FAILED] * topic.theirs
                with _ignoring(KafkaError.UNKNOWN_TOPIC_OR_PART, *hidden):  # it is just being deleted
                    topic = found._replace(config=config_of(admin, topic.name))
            topics.append(topic)
        return topics, Brokers(admin, cluster).problems()


def problems(settings: Settings, topics: Iterable[Topic], partitions: int | None = None) -> list[str]:
    """What would break this deployment, each with its fix. Settings that merely differ are left alone."""
    found = []
    for topic in topics:
        if not topic.partitions:
            found.append(f"{topic.name} does not exist: run `banditstream topics create`")
            continue
        if not topic.theirs and topic.role not in (*PARTITIONED, "dead_letters") and topic.partitions != 1:
            found.append(f"{topic.name} has {topic.partitions} partitions: create it again with 1")
        if topic.role == "relay" and partitions not in (None, topic.partitions):
            found.append(
                f"the deployment has {topic.partitions} shards, not the {partitions} partitions asked "
                "for, and that number is fixed: use a new kafka.topic_prefix, or drop --partitions"
            )
        found += _harms(settings, topic)
    return found


def check_for_worker(settings: Settings) -> int:
    """The most bytes that a worker may put in a record. Raises `ClusterError` if a topic would lose state.

    Where the worker may not read the topics' settings, it goes on and assumes a stock broker's limit.
    """
    check_names(settings)
    kafka = own_topics(settings).kafka
    configs: dict[Role, dict[str, str]] = {}
    admin = clients.admin(kafka)
    with suppress(KafkaException):
        cluster = admin.list_topics(timeout=ANSWER_S)
        if cluster.controller_id in cluster.brokers:  # the embedded broker has none
            _refuse(Brokers(admin, cluster).problems())
            for role in dict.fromkeys([*_STATE, *_OUTPUTS]):
                with _ignoring(KafkaError.TOPIC_AUTHORIZATION_FAILED):
                    configs[role] = config_of(admin, kafka.topic(role))
    checked = [Topic(role, kafka.topic(role), 1, 1, configs[role]) for role in _STATE if role in configs]
    _refuse([harm for topic in checked for harm in _harms(settings, topic)])
    limits = [int(configs.get(role, {}).get("max.message.bytes", STOCK_BYTES)) for role in _OUTPUTS]
    limits.append(int(kafka.client.get("message.max.bytes", LARGE_BYTES)))
    return max(min(limits), STOCK_BYTES)


def _refuse(found: list[str]) -> None:
    if found:
        raise ClusterError("; ".join(found))


def delete_topics(settings: Settings | Kafka) -> None:
    """Delete the topics that these settings name, and no others, with everything in them."""
    with _admin(settings.kafka if isinstance(settings, Settings) else settings, "delete the topics") as (
        admin,
        _,
    ):
        for future in admin.delete_topics(list({topic.name for topic in _wanted(settings)})).values():
            with _ignoring(KafkaError.UNKNOWN_TOPIC_OR_PART):
                future.result()


def partitions_of(consumer: Consumer, kafka: Kafka, role: Role) -> list[TopicPartition]:
    """All partitions of one topic. Raises `ClusterError` if it is missing or the cluster does not answer."""
    name = kafka.topic(role)
    try:
        topic = consumer.list_topics(name, timeout=ANSWER_S).topics[name]
    except KafkaException as error:
        consumer.poll(0)
        raise ClusterError(clients.unreachable(kafka, error)) from None
    if topic.error is not None:
        raise ClusterError(
            f"{name}: {clients.describe(kafka, topic.error)}. Run `banditstream topics create`"
        )
    return [TopicPartition(name, number) for number in sorted(topic.partitions)]


def _harms(settings: Settings, topic: Topic) -> list[str]:
    wanted, policy, harms = wanted_config(settings, topic.role), topic.config.get("cleanup.policy", ""), []
    # The model keeps the pool, so a team's own catalogue may be kept in any way.
    if wanted["cleanup.policy"] == "compact" and policy != "compact" and not topic.theirs:
        harms.append(("cleanup.policy", "retention will delete live state"))
    if topic.role in (*PARTITIONED, "lessons") and topic.role != "ledger" and "compact" in policy:
        harms.append(("cleanup.policy", "compaction may remove records that are still needed"))
    if (
        topic.role in ("decisions", "relay")
        and 0 <= int(topic.config["retention.ms"]) < 2 * settings.join.open_ms
    ):
        harms.append(("retention.ms", "open windows may be gone before a worker restores them"))
    if "max.message.bytes" in wanted and int(topic.config["max.message.bytes"]) < STOCK_BYTES:
        harms.append(("max.message.bytes", "a large record would stop its writer"))
    if topic.config.get(_UNCLEAN) == "true":
        harms.append((_UNCLEAN, "a broker's failure may lose committed records"))
    return [
        f"{topic.name} has {key}={topic.config[key]}, so {harm}: set {key}={wanted[key]}"
        for key, harm in harms
    ]


@contextmanager
def _admin(kafka: Kafka, purpose: str) -> Iterator[tuple[AdminClient, ClusterMetadata]]:
    admin = clients.admin(kafka)
    try:
        # Ctrl-C ends the wait for a future, but not `list_topics`, so a future finds out who answers.
        admin.describe_cluster(request_timeout=ANSWER_S).result()
        cluster = admin.list_topics(timeout=ANSWER_S)
    except KafkaException as error:
        admin.poll(0)  # logs librdkafka's reason, such as a refused password
        raise ClusterError(clients.unreachable(kafka, error)) from None
    try:
        yield admin, cluster
    except KafkaException as error:
        raise ClusterError(f"could not {purpose}: {clients.describe(kafka, error)}") from None


@contextmanager
def _ignoring(*codes: int) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        if error.args[0].code() not in codes:
            raise


def _wait_for_leaders(admin: AdminClient, names: Iterable[str]) -> None:
    deadline = time.monotonic() + _TIMEOUT_S
    for name in names:
        while True:
            partitions = admin.list_topics(name, timeout=_TIMEOUT_S).topics[name].partitions.values()
            if partitions and all(partition.leader >= 0 for partition in partitions):
                break
            if time.monotonic() > deadline:
                raise ClusterError(f"{name} was created, but has partitions without a leader")
            time.sleep(0.05)
