"""Looks up schemas in a Schema Registry, in the background. Its libraries are imported only when used."""

import importlib.util
import re
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import structlog

from banditstream.errors import BanditStreamError, InputError, SettingsError
from banditstream.formats.mapping.rules import flattened
from banditstream.settings.inputs import Input

FRAME = 5  # a zero and the schema's id
_TIMEOUT_S, _RETRY_S, _WARN_EVERY_S = 5.0, 0.5, 30.0
_UNKNOWN_FOR_S = 10.0
_NO_SUCH_SCHEMA = range(40400, 40500)  # a proxy's 404, or that of a wrong path, has no such code
_SECRET = re.compile(r"password|secret|token$|user\.info|proxy")
_MODULES = ("fastavro", "google.protobuf", "grpc_tools", "authlib")


class Schema(NamedTuple):
    """`decode` turns a framed value into JSON, and raises `InputError`."""

    decode: Callable[[bytes], bytes]
    symbols: str = ""  # holds any text that values may have without spelling it out
    format: str = "json"


class Registry:
    """One thread may use it. Raises `SettingsError`."""

    def __init__(self, settings: Input) -> None:
        if not all(map(_installed, _MODULES)):
            raise SettingsError('Avro and Protobuf need an extra: pip install ".[registry]" in the checkout')
        self.schemas: dict[bytes, Schema] = {}  # by the first bytes of a value
        self.failure = ""  # why the latest look-up got no answer
        self._config, self._secrets = _client_config(settings)
        self.url: str = self._config["url"]
        self._unknown: dict[bytes, float] = {}  # until when each is believed to be so
        self._thread: threading.Thread | None = None
        self._found: dict[bytes, Schema | None] = {}
        self._next_warning_s = 0.0
        try:
            self._client().close()
        except (ValueError, TypeError, OSError) as error:
            raise SettingsError(
                f"input.schema_registry or input.registry_client: {self._redact(error)}"
            ) from None

    def has(self, frames: set[bytes], wait_s: float) -> bool:
        """Whether `schemas` has all of these now. If not, it is asking, and the caller should come again."""
        if self._thread is None:
            for frame in [each for each, until_s in self._unknown.items() if until_s < time.monotonic()]:
                del self._unknown[frame], self.schemas[frame]
        elif (known := self.schemas.keys() >= frames) or not self._take(wait_s):
            return known
        if not (missing := [frame for frame in frames if frame not in self.schemas]):
            return True
        self._thread = threading.Thread(target=self._look_up, args=(missing,), name="registry", daemon=True)
        self._thread.start()
        return self._take(wait_s) and self.schemas.keys() >= frames

    def _take(self, wait_s: float) -> bool:
        assert self._thread is not None
        self._thread.join(wait_s)
        if self._thread.is_alive():
            return False
        found, self._found, self._thread = self._found, {}, None
        for frame, schema in found.items():
            cause = f"the schema registry does not know the value's schema id, {_id_of(frame)}"
            self.schemas[frame] = schema or _refusing(cause)
            if schema is None:
                self._unknown[frame] = time.monotonic() + _UNKNOWN_FOR_S
        return True

    def _look_up(self, frames: list[bytes]) -> None:
        log = structlog.get_logger()
        try:
            with self._client() as client:
                for frame in frames:
                    self._found[frame] = _fetch(client, frame)
                if doubtful := [frame for frame in frames if self._found[frame] is None]:
                    time.sleep(_RETRY_S)  # a new schema may not have reached every node of the registry
                    self._found |= {frame: _fetch(client, frame) for frame in doubtful}
        except Exception as error:  # whatever it is, it is not the record's fault
            self._found = {frame: schema for frame, schema in self._found.items() if schema}
            cause = self._redact(
                error if isinstance(error, BanditStreamError) else f"{type(error).__name__}: {error}"
            )
            self.failure = (
                f"the schema registry at {self.url} gave no schema {_id_of(frames[0])} ({cause[:300]})"
            )
            if time.monotonic() >= self._next_warning_s:
                self._next_warning_s = time.monotonic() + _WARN_EVERY_S
                log.warning("records wait for the schema registry", cause=self.failure)
            time.sleep(_RETRY_S)
        else:
            if self.failure:
                log.info("the schema registry answers again")
            self.failure, self._next_warning_s = "", 0.0

    def _client(self) -> Any:
        from confluent_kafka.schema_registry import SchemaRegistryClient

        return SchemaRegistryClient(self._config)

    def _redact(self, error: object) -> str:
        text = str(error)
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        return text


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _client_config(settings: Input) -> tuple[dict[str, Any], list[str]]:
    """With the secrets in it. A password is taken out of the address, which libraries and messages repeat."""
    config = {"timeout": _TIMEOUT_S, "max.retries": 0, **dict(flattened(settings.registry_client))}
    urls = []
    for address in settings.schema_registry.split(","):
        scheme, _, rest = address.strip().partition("://")
        login, _, rest = rest.rpartition("@")
        try:
            valid = scheme in ("http", "https") and urlsplit(f"//{rest}").port != 0 and rest
        except ValueError:
            valid = False
        if not valid:
            raise SettingsError("setting input.schema_registry: it must be like https://host:8081")
        if login:
            config["basic.auth.user.info"] = unquote(login)
        urls.append(f"{scheme}://{rest}")
    secrets = [str(value) for key, value in config.items() if _SECRET.search(key)]
    secrets += [secret.partition(":")[2] for secret in secrets]
    return config | {"url": ",".join(urls)}, list(filter(None, secrets))


def frame_of(value: bytes | None) -> bytes | None:
    return value[:FRAME] if value and len(value) > FRAME and not value[0] else None


def _id_of(frame: bytes) -> int:
    return int.from_bytes(frame[1:FRAME])


def _refusing(cause: str) -> Schema:
    def decode(value: bytes) -> bytes:
        raise InputError(cause)

    return Schema(decode)


def _fetch(client: Any, frame: bytes) -> Schema | None:
    """None if the registry says that there is no such schema."""
    from confluent_kafka.schema_registry.error import SchemaRegistryError

    from banditstream.kafka import deserializers

    if _id_of(frame) >= 2**31:  # a registry would refuse the question
        return None
    try:
        found = client.get_schema(_id_of(frame), fmt="serialized")
    except SchemaRegistryError as error:
        if error.http_status_code == 404 and error.error_code in _NO_SUCH_SCHEMA:
            return None
        raise
    format, referenced = (found.schema_type or "AVRO").lower(), deserializers.referenced(client, found)
    try:
        if format == "avro":
            return Schema(*deserializers.avro(found, referenced), format)
        if format == "protobuf":
            return Schema(*deserializers.protobuf(found, referenced), format)
    except InputError as error:
        return _refusing(f"schema {_id_of(frame)} cannot be used: {error}")
    return Schema(lambda value: value[FRAME:])
