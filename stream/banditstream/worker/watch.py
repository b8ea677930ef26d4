"""Asks the brokers where the topics end, without waiting for them. No answer means no progress."""

from collections.abc import Mapping

import structlog

from banditstream.engine.pipeline import Engine
from banditstream.errors import ClusterError
from banditstream.kafka.ports import Answer, Interrupted, Link
from banditstream.settings.sections import Kafka, Role, Settings
from banditstream.worker.metrics import Status
from banditstream.worker.restore import Claim

INPUTS: tuple[Role, Role] = ("impressions", "clicks")
_COUNT_EVERY_MS = 1000  # within the default grace, so no window closes on a click in a new partition


def checked_counts(kafka: Kafka, counts: dict[Role, int]) -> dict[Role, int]:
    """Raises `ClusterError` unless the partitions of the topics pair up."""
    roles: tuple[Role, ...] = (*INPUTS, "decisions", "outcomes")
    if counts["clicks"] != counts["impressions"] or min(counts[role] for role in roles) < counts["clicks"]:
        listed = ", ".join(f"{kafka.topic(role)} has {counts[role]}" for role in roles)
        raise ClusterError(
            f"the partition counts differ ({listed}), so clicks would miss their impressions: "
            "give these topics the same number of partitions"
        )
    return counts


class Watch:
    """Good for one assignment."""

    def __init__(self, settings: Settings, link: Link, status: Status) -> None:
        self._link, self._status = link, status
        self._ends: dict[Role, tuple[int, Answer[dict[int, int]]]] = {}
        self._counts: Answer[list[int]] | None = None
        # A restore reads the decisions from the last mark before the oldest open window.
        self._mark_every_ms = max(1000, round(10 * settings.join.window_s))
        self._next_mark_ms = self._next_count_ms = 0

    def look(self, engine: Engine, claims: Mapping[int, Claim], now_ms: int) -> None:
        """Use the answers to earlier questions, and ask again. Raises `Interrupted` if a topic has grown."""
        self._look_at_counts(engine.partitions, now_ms)
        for role, (asked_ms, answer) in list(self._ends.items()):
            try:
                if (ends := answer(0)) is None:
                    continue
                self._use(engine, claims, role, ends, asked_ms)
            except Interrupted as error:
                structlog.get_logger().warning("a topic is unreachable", topic=role, cause=str(error))
            del self._ends[role]
        roles: list[Role] = list(INPUTS)
        if now_ms >= self._next_mark_ms:
            self._next_mark_ms = now_ms + self._mark_every_ms
            roles.append("decisions")
        for role in roles:
            if role not in self._ends:
                # A spare worker asks too, so that its readiness also depends on an answer.
                self._ends[role] = now_ms, self._link.ask_offsets(role, list(claims) or [0], end=True)

    def _look_at_counts(self, partitions: int, now_ms: int) -> None:
        """The group rebalances only when the impressions topic grows, and minutes later."""
        if self._counts is None:
            if now_ms >= self._next_count_ms:
                self._counts = self._link.ask_counts(INPUTS)
                self._next_count_ms = now_ms + _COUNT_EVERY_MS
            return
        try:
            counts = self._counts(0)
        except Interrupted:
            self._counts = None
            return
        if counts is not None:
            self._counts = None
            if set(counts) != {partitions}:
                raise Interrupted("the number of partitions has changed")

    def _use(
        self, engine: Engine, claims: Mapping[int, Claim], role: Role, ends: dict[int, int], asked_ms: int
    ) -> None:
        if role == "decisions":
            for partition, claim in claims.items():
                if engine.tails[partition] > claim.marks[-1][0]:
                    claim.marks.append((int(engine.tails[partition]), ends[partition]))
            return
        positions = self._link.reader(role).positions
        self._status.lag[role] = sum(max(0, ends[each] - int(positions[each])) for each in claims)
        if role == "impressions":
            self._status.heard_from_kafka()
        for partition, join in engine.joins.items():
            if positions[partition] >= ends[partition]:
                (join.clicks if role == "clicks" else join.impressions).caught_up(asked_ms)
