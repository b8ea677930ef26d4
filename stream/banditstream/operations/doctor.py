"""Check a deployment from its settings to its lag. Nothing is written to Kafka."""

import time
from collections.abc import Iterator, Mapping, Sequence

from banditstream.engine.deciders import Deciders
from banditstream.engine.pipeline import Engine
from banditstream.errors import BanditStreamError, ClusterError
from banditstream.features.choice import chosen_encoders, chosen_spec
from banditstream.features.encoders import Encoder
from banditstream.following.replica import refuse
from banditstream.formats.mapping.mapper import Mapper
from banditstream.formats.records import Records, joined
from banditstream.inference.deployed import PolicyFile
from banditstream.kafka import clients, topics
from banditstream.kafka.groups import describe_group
from banditstream.kafka.places import check_names
from banditstream.kafka.ports import Link
from banditstream.kafka.waiting import BATCH
from banditstream.operations.findings import Finding
from banditstream.operations.live import connected, follow, patient
from banditstream.operations.mappings import Mappings
from banditstream.operations.samples import Samples, check_decisions
from banditstream.settings import Settings
from banditstream.settings.inputs import INPUT_ROLES
from banditstream.settings.sections import Role
from banditstream.worker.agreement import find_layout
from banditstream.worker.restore import Restore

_SAMPLE = 2000  # offsets of each topic, over all its partitions
_WAIT_S = 30.0
_RESTORED_AT_ONCE = 4


class Doctor:
    """Iterate over `findings()`. After that, `proposal` and `mapping` may hold settings text."""

    def __init__(self, settings: Settings) -> None:
        self.proposal: str | None = None  # for the features
        self.mapping: str | None = None
        self._settings, self._kafka = settings, settings.kafka
        self._encoders: tuple[Encoder, Encoder] | None = None
        self._check = "settings"  # the one that a failure belongs to

    def findings(self) -> Iterator[Finding]:
        for step in (self._check_settings, self._check_cluster):
            try:
                for finding in step():
                    yield finding._replace(message=clients.redact(self._kafka, finding.message))
            except (BanditStreamError, OSError) as error:
                yield Finding(self._check, "fault", clients.redact(self._kafka, error))

    def _check_settings(self) -> Iterator[Finding]:
        spec, buckets = chosen_spec(self._settings), self._settings.buckets
        self._encoders = chosen_encoders(self._settings)
        shape = f"{spec.policy} on {spec.context_dim} context and {spec.arm_dim} arm features"
        wide = f"{spec.policy} on the wide model, which takes JSON as it comes"
        yield Finding("settings", "ok", shape if spec.context_dim else wide)
        if not buckets.holdout:
            yield Finding("settings", "warning", "buckets.holdout is 0, so the sidecar can measure no lift")
        if buckets.deploy_policy and PolicyFile(self._settings)() is None:
            yield Finding("settings", "warning", f"the policy file {buckets.deploy_policy} does not exist")

    def _check_cluster(self) -> Iterator[Finding]:
        self._check = "connection"
        found, problems = topics.inspect_cluster(self._settings)
        yield Finding("connection", "ok", f"Kafka answers at {self._kafka.bootstrap_servers}")
        yield from (Finding("connection", "fault", each) for each in problems)
        yield from self._check_topics(found)
        self._check = "mapping"
        yield from self._check_mappings({topic.name for topic in found if topic.partitions})
        if not all(topic.partitions for topic in found if topic.role != "sidecar"):
            return
        with connected(self._settings) as link:
            self._check, counts = "events", link.partition_counts()
            roles: tuple[Role, ...] = ("impressions", "clicks", "decisions")
            impressions, clicks, decisions = (
                latest_records(link, role, counts[role], _SAMPLE) for role in roles
            )
            arms = latest_records(
                link, "arms", counts["arms"], None
            )  # last, so no impression is newer than the pool
            samples = Samples(self._settings, self._encoders, arms, impressions, clicks, _now_ms())
            self.proposal = samples.proposal()
            yield from samples.findings(min(counts["relay"], counts["decisions"]))
            yield from check_decisions(decisions)
            self._check = "group"
            group = describe_group(self._kafka)
            yield self._check_group(link, counts["impressions"], counts["relay"], *group)
            if self._encoders:
                self._check = "model"
                yield self._check_model(link, rehearse=not group.members)

    def _check_mappings(self, existing: set[str]) -> Iterator[Finding]:
        """It needs only the team's topics, so it can come before `topics create`."""
        for role in self._settings.input.mapped:
            Mapper(self._settings, role)
        roles = [role for role in INPUT_ROLES if self._kafka.topic(role) in existing]
        with connected(self._kafka, needed=roles) as link:
            counts = link.partition_counts()
            raw = {str(role): latest_records(link, role, counts[role], _SAMPLE) for role in roles}
        mappings = Mappings(self._settings, raw)
        self.mapping = mappings.proposal
        yield from mappings.findings()
        check_names(self._settings)

    def _check_topics(self, found: Sequence[topics.Topic]) -> Iterator[Finding]:
        problems = topics.problems(self._settings, found)
        yield from (Finding("topics", "fault", problem) for problem in problems)
        if not problems:
            yield Finding("topics", "ok", f"all {len(found)} exist, with fitting settings")
        if fragile := sum(topic.replicas == 1 for topic in found):
            message = f"{fragile} topics have one replica, so a lost disk loses them: use three brokers"
            yield Finding("topics", "warning", message)
        if hasty := sum(
            topic.replicas > 2 and topic.config.get("min.insync.replicas") == "1" for topic in found
        ):
            message = f"{hasty} topics accept a write that one replica holds: set min.insync.replicas=2"
            yield Finding("topics", "warning", message)

    def _check_group(self, link: Link, partitions: int, shards: int, members: int, stable: bool) -> Finding:
        everywhere = range(partitions)
        committed = link.committed("impressions", everywhere, stable=False) or {}
        firsts, ends = (_offsets(link, "impressions", partitions, end) for end in (False, True))
        starts = firsts if self._kafka.start_at == "earliest" else ends
        starts = starts | {partition: commit.offset for partition, commit in committed.items()}
        lag = sum(max(0, ends[each] - starts[each]) for each in everywhere)
        state = f"{self._kafka.group} has {members} workers, and {lag:,} impressions are unread"
        for wrong, fix in (
            (not members, "start `banditstream worker`"),
            (not stable, "it is rebalancing; if that lasts, look for a worker that keeps restarting"),
            (members > shards, f"only {shards} can have a shard, and the rest stand by"),
        ):
            if wrong:
                return Finding("group", "warning", f"{state}: {fix}")
        return Finding("group", "ok", state)

    def _check_model(self, link: Link, rehearse: bool) -> Finding:
        """With `rehearse`, also restore every shard in memory. Running workers would move the state."""
        waiter, counts = patient(link), link.partition_counts()
        learned = follow(self._settings, waiter).knowledge.cells.standing.learned
        state = f"fits the settings; {learned:,} outcomes learned here"
        if not rehearse:
            return Finding("model", "ok", state)
        deciders, layout = Deciders(self._settings), find_layout(self._kafka, waiter, counts)
        for first in range(0, layout.shards, _RESTORED_AT_ONCE):
            some = range(first, min(first + _RESTORED_AT_ONCE, layout.shards))
            if link.committed("relay", some, stable=True) is None:
                return Finding("model", "warning", f"{state}; a worker's last transaction is still open")
            Restore(Engine(self._settings, deciders, layout), waiter, counts, some, refuse).run(
                some, _now_ms(), None
            )
        return Finding("model", "ok", f"{state}; a worker can restore it")


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


def _offsets(link: Link, role: Role, partitions: int, end: bool) -> dict[int, int]:
    if (offsets := link.ask_offsets(role, range(partitions), end)(_WAIT_S)) is None:
        raise ClusterError(f"Kafka did not give the offsets of the {role} topic")
    return offsets


def latest_records(link: Link, role: Role, partitions: int, limit: int | None) -> Records:
    """The committed records among about `limit` offsets at the topic's end. None reads all of it."""
    firsts, ends = (_offsets(link, role, partitions, end) for end in (False, True))
    if limit:
        firsts = {each: max(first, ends[each] - limit // partitions - 1) for each, first in firsts.items()}
    return joined(_read(link, role, firsts, ends))


def _read(link: Link, role: Role, starts: Mapping[int, int], ends: Mapping[int, int]) -> list[Records]:
    reader, deadline = link.reader(role), time.monotonic() + _WAIT_S
    reader.seek(starts)
    batches = [reader.read(BATCH, 0)]
    while any(reader.positions[partition] < end for partition, end in ends.items()):
        batches.append(reader.read(BATCH, 0.1))
        if batches[-1].values:
            deadline = time.monotonic() + _WAIT_S
        elif time.monotonic() > deadline:
            raise ClusterError(
                f"{batches[0].topic} could not be read to its end: a broker is down, "
                "or a producer has left a transaction open"
            )
    reader.seek({})
    return batches
