"""Make librdkafka clients from the settings, and keep their secrets out of logs and errors."""

import logging
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import Any

import structlog
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from banditstream.errors import SettingsError
from banditstream.settings.sections import Kafka

_REPEAT_S = 30.0
_SECRET = re.compile(r"password|secret|passphrase|key\.pem|jaas|oauthbearer\.config")

# The guarantees rest on these, so `[kafka.client]` may not change them.
_RESERVED = {
    "auto.offset.reset": "the worker stops when unread records are gone",
    "bootstrap.servers": "set kafka.bootstrap_servers",
    "delivery.report.only.error": "no delivery may go unreported",
    "enable.auto.commit": "offsets commit in transactions",
    "enable.idempotence": "transactions need it",
    "enable.partition.eof": "the worker needs it to follow progress",
    "group.id": "set kafka.group_id",
    "group.instance.id": "set kafka.instance_id",
    "group.protocol": "fencing relies on the classic protocol",
    "isolation.level": "only committed records may be read",
    "partition.assignment.strategy": "it keeps the workers of different formats apart",
    "transactional.id": "set kafka.instance_id",
}


def redact(kafka: Kafka, text: object) -> str:
    """`text` without any secret from `[kafka.client]`."""
    cleaned = str(text)
    for key, value in kafka.client.items():
        if value and _SECRET.search(key):
            cleaned = cleaned.replace(value, "[redacted]")
    return cleaned


def describe(kafka: Kafka, error: KafkaException | KafkaError) -> str:
    """A Kafka error in words, fit for a log or a message."""
    cause = error.args[0] if isinstance(error, KafkaException) else error
    return redact(kafka, cause.str() if isinstance(cause, KafkaError) else cause)


def unreachable(kafka: Kafka, error: KafkaException) -> str:
    return (
        f"no answer from Kafka at {kafka.bootstrap_servers} ({describe(kafka, error)}): "
        "check kafka.bootstrap_servers, and the TLS and SASL settings in [kafka.client]"
    )


class _Relay(logging.Handler):
    """Passes librdkafka's own log lines to structlog. A failure is not repeated at every retry."""

    def __init__(self, kafka: Kafka) -> None:
        super().__init__()
        self._kafka = kafka
        self._warned: set[str] = set()
        self._until_s = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if "FAIL" in (message := record.getMessage()):
            if record.created >= self._until_s:
                self._warned, self._until_s = set(), record.created + _REPEAT_S
            if (failure := message.partition(" (after ")[0]) in self._warned:
                return
            self._warned.add(failure)
        level = logging.WARNING if record.levelno >= logging.WARNING else logging.DEBUG
        structlog.get_logger().log(level, "librdkafka", detail=redact(self._kafka, message))


def _value(key: str, text: str) -> Any:
    """A callback, such as `oauth_cb`, is given by its name."""
    if not key.endswith("_cb"):
        return text
    try:
        found = pkgutil.resolve_name(text)
    except ImportError, AttributeError, ValueError:
        found = None
    if not callable(found):  # the text is not shown: it may be the token itself
        raise SettingsError(
            f'kafka.client: {key} must name a function that can be imported, as "module:name"'
        )
    return found


def _make[T](
    kind: Callable[[dict[str, Any]], T],
    kafka: Kafka,
    defaults: Mapping[str, Any],
    fixed: Mapping[str, Any] | None,
) -> T:
    if not kafka.bootstrap_servers:
        raise SettingsError(
            "no broker address: set kafka.bootstrap_servers in the --config file, "
            "or BANDITSTREAM_KAFKA_BOOTSTRAP_SERVERS"
        )
    for key in sorted(kafka.client.keys() & _RESERVED.keys()):
        raise SettingsError(f"kafka.client may not set {key}: {_RESERVED[key]}")
    logger = logging.Logger("librdkafka")
    logger.addHandler(_Relay(kafka))
    # One `[kafka.client]` serves consumers and producers, and each warns about the other's keys.
    logger.addFilter(lambda record: "CONFWARN" not in record.getMessage())
    common = {"client.id": "banditstream", "reconnect.backoff.max.ms": 1000, "logger": logger}
    try:
        return kind(
            {
                **common,
                **defaults,
                **{key: _value(key, text) for key, text in kafka.client.items()},
                **(fixed or {}),
                "bootstrap.servers": kafka.bootstrap_servers,
            }
        )
    except KafkaException as error:
        raise SettingsError(f"kafka.client: {describe(kafka, error)}") from None


def consumer(kafka: Kafka, fixed: Mapping[str, Any] | None = None) -> Consumer:
    """A consumer of committed records that commits nothing by itself. `fixed` overrides everything."""
    defaults = {
        "group.id": f"{kafka.group}.reader",
        "group.protocol": "classic",
        "enable.auto.commit": False,
        "enable.auto.offset.store": False,
        "isolation.level": "read_committed",
        "auto.offset.reset": "error",
        "fetch.queue.backoff.ms": 10,
        "fetch.wait.max.ms": 100,
        "fetch.error.backoff.ms": 100,
        "queued.max.messages.kbytes": 16_384,
        "session.timeout.ms": 10_000,
        "heartbeat.interval.ms": 500,
    }
    return _make(Consumer, kafka, defaults, fixed)


def producer(kafka: Kafka, fixed: Mapping[str, Any] | None = None) -> Producer:
    """An idempotent producer; pass `transactional.id` in `fixed` for transactions."""
    defaults: dict[str, Any] = {
        "enable.idempotence": True,
        "retry.backoff.ms": 2,
        "message.max.bytes": 16 << 20,
        "queue.buffering.max.messages": 1_000_000,
    }
    if fixed and "transactional.id" in fixed:
        # A dead producer's open transaction holds up every reader for this long.
        defaults["transaction.timeout.ms"] = 10_000
        defaults["linger.ms"] = 500  # a commit sends at once, so waiting only makes the batches larger
    return _make(Producer, kafka, defaults, fixed)


def admin(kafka: Kafka) -> AdminClient:
    # No error makes it ask again who leads a partition, or in which epoch, so it must forget soon.
    return _make(AdminClient, kafka, {"metadata.max.age.ms": 3000}, None)
