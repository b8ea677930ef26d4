"""Which topics and partitions stand behind a role, and how the group's offsets are kept in them.

A mapped role reads two topics: the team's, which banditstream never writes to, and one of its own for native
records, such as a `Client`'s. To the rest they are one topic, in which the own partitions come first.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

import msgspec
from confluent_kafka import TopicPartition
from msgspec.structs import replace

from banditstream.errors import ClusterError, SettingsError
from banditstream.kafka.ports import Commit
from banditstream.settings.inputs import INPUT_ROLES, Source
from banditstream.settings.sections import Kafka, Role, Settings

_SHARED = '{"roles":'
_READ_TOGETHER: tuple[Role, ...] = ("impressions", "clicks")  # one worker commits both for a partition


class _Offsets(msgspec.Struct):
    """Beside the offset of a partition that two roles read, which is the lesser of theirs."""

    roles: dict[str, tuple[int, str]]


def own_topics(settings: Settings, roles: Iterable[str] = INPUT_ROLES) -> Settings:
    """The settings of a writer of native records: these roles, where mapped, are just their own topics."""
    kafka, mapped = settings.kafka, [role for role in roles if role in settings.input.mapped]
    topics = replace(kafka.topics, **{role: f"{kafka.topics.model}-{role}" for role in mapped})
    unmapped = replace(settings.input, **dict.fromkeys(mapped, Source()))
    return replace(settings, kafka=replace(kafka, topics=topics), input=unmapped)


def check_names(settings: Settings) -> None:
    """Only mapped roles may share a topic. Raises `SettingsError`."""
    own = own_topics(settings).kafka
    roles: dict[str, str] = {settings.kafka.topic(r): r for r in INPUT_ROLES if r in settings.input.mapped}
    for role in get_args(Role):
        if (other := roles.get(name := own.topic(role))) is not None:
            inputs = role in INPUT_ROLES and other in INPUT_ROLES
            fix = f": give each a `where`, as in [input.{role}]. `banditstream doctor` proposes them" * inputs
            raise SettingsError(f"kafka.topics gives {other} and {role} the same name, {name}{fix}")
        roles[name] = role


class Places:
    """Without `settings`, each role is one topic. With them, `count` must see a role before its first use."""

    def __init__(self, kafka: Kafka, settings: Settings | None = None) -> None:
        self._kafka = kafka
        self._own = own_topics(settings).kafka if settings else kafka
        self._first: dict[Role, int] = {}  # the number of the team's partition 0
        self._shared = kafka.topic("impressions") == kafka.topic("clicks")
        self._latest: dict[tuple[str, int], dict[str, tuple[int, str]]] = {}

    def topics(self, role: Role) -> list[str]:
        return list(dict.fromkeys([self._own.topic(role), self._kafka.topic(role)]))

    def count(self, role: Role, partitions: Mapping[str, int]) -> int:
        """From each topic's count. It is 0 if any of theirs is."""
        counts = [partitions.get(topic, 0) for topic in self.topics(role)]
        if len(counts) > 1 and counts[0] and self._first.setdefault(role, counts[0]) != counts[0]:
            raise ClusterError(f"{self._own.topic(role)} no longer has {self._first[role]} partitions")
        if self._shared and len({self._first.get(each) for each in _READ_TOGETHER} - {None}) > 1:
            names = " and ".join(map(self._own.topic, _READ_TOGETHER))
            raise ClusterError(f"{names} must have equally many partitions, since their roles share a topic")
        return sum(counts) if all(counts) else 0

    def firsts(self, role: Role) -> dict[str, int]:
        """The number that each topic's partition 0 has in the role."""
        return {self._kafka.topic(role): self._first.get(role, 0), self._own.topic(role): 0}

    def locate(self, role: Role, partition: int) -> tuple[str, int]:
        first = self._first.get(role, 0)
        return (
            (self._own.topic(role), partition)
            if partition < first
            else (self._kafka.topic(role), partition - first)
        )

    def offsets(self, commits: Iterable[Commit]) -> Iterator[TopicPartition]:
        """What to send to the group. An owner's first commit must hold both roles of a shared partition."""
        found = {}
        for role, partition, offset, metadata in commits:
            place = self.locate(role, partition)
            if self._shared and place[0] == self._kafka.topic("clicks"):
                roles = self._latest.setdefault(place, {})
                roles[role] = offset, metadata
                offset, metadata = min(roles.values())[0], msgspec.json.encode(_Offsets(roles)).decode()
            found[place] = TopicPartition(*place, offset, metadata)
        yield from found.values()

    @staticmethod
    def commit(role: Role, partition: int, found: TopicPartition) -> Commit | None:
        """A role's part of what the group holds. An offset that is not split by role counts for each."""
        offset, metadata = found.offset, found.metadata or ""
        if metadata.startswith(_SHARED):
            offset, metadata = msgspec.json.decode(metadata, type=_Offsets).roles.get(role, (offset, ""))
        return Commit(role, partition, offset, metadata) if offset >= 0 else None
