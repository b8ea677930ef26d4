"""Proves how much of the input has reached a worker's shards. It never waits: no answer, no progress.

A click may be in any partition, so the proof has three steps: where each input partition ends; that its owner
has committed up to there, and so has passed its records on; and that this worker has since read its relay
partitions to their ends.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import structlog

from banditstream.arrays import Ints
from banditstream.engine.routing.clocks import SKEW_MS, Horizon
from banditstream.formats.relay import Bookmark, InputMark, read_mark
from banditstream.kafka.ports import Answer, Commit, Interrupted, Link
from banditstream.settings.sections import Join, Role
from banditstream.worker.holdings import INPUTS, Holdings
from banditstream.worker.metrics import Status
from banditstream.worker.silence import Silence

_REMEMBERED = 64


class _Ends(NamedTuple):
    asked_ms: int
    clock_ms: int  # the topic's latest event time by then
    offsets: Ints


class _Input:
    """All partitions of an input topic, as their owners have committed them."""

    def __init__(self, positions: Ints, clocks: Ints, disorder_ms: int) -> None:
        self.positions, self.clocks, self._disorder_ms = positions, clocks, disorder_ms
        self.caught_up_ms, self._settled_ms = np.zeros((2, len(positions)), np.int64)
        self.unreached: list[_Ends] = []

    def update(self) -> None:
        unreached = []
        for ends in self.unreached:
            reached = self.positions >= ends.offsets
            self.caught_up_ms[reached], self._settled_ms[reached] = ends.asked_ms, ends.clock_ms
            if not reached.all():
                unreached.append(ends)
        self.unreached = unreached[:: 1 + (len(unreached) > _REMEMBERED)]

    @property
    def event_ms(self) -> Ints:
        return np.maximum(self._settled_ms, self.clocks - self._disorder_ms)

    @property
    def present_ms(self) -> Ints:
        return np.maximum(self.event_ms, self.caught_up_ms - SKEW_MS)

    @property
    def horizon(self) -> Horizon:
        return Horizon(*(int(times.min()) for times in (self.caught_up_ms, self.event_ms, self.present_ms)))


class Watch:
    """Good for one assignment. `crowded` and `needs_ms` are those of the other workers' bookmarks."""

    def __init__(self, join: Join, link: Link, holdings: Holdings, status: Status, silence: Silence) -> None:
        self._link, self._holdings, self._status, self.silence = link, holdings, status, silence
        self.inputs = {
            role: _Input(holdings.committed[role], holdings.clocks[role], join.window_ms) for role in INPUTS
        }
        self.crowded, self.needs_ms = False, 0
        self._others: dict[Role, list[int]] = {
            role: np.setdiff1d(np.arange(count), holdings.partitions[role]).tolist()
            for role, count in (
                *((role, len(holdings.committed[role])) for role in INPUTS),
                ("relay", holdings.engine.layout.shards),
            )
        }
        self._asked: dict[str, tuple[Answer[Any], Callable[[Any], None]]] = {}
        self._proofs: deque[tuple[dict[int, int], Horizon, Horizon]] = deque()
        self._proven = Horizon(), Horizon()
        # A restore reads the decisions from the last mark before the oldest open window.
        self._mark_every_ms, self._next_mark_ms = max(1000, round(10 * join.window_s)), 0

    def proven(self) -> tuple[Horizon, Horizon]:
        """For impressions and for clicks, given all that has been read from the relay."""
        self._collect("relay")
        positions = self._holdings.readers["relay"].positions
        while self._proofs and all(positions[shard] >= end for shard, end in self._proofs[0][0].items()):
            self._proven = self._proofs.popleft()[1:]
        return self._proven

    def saw_ends(self, role: Role, asked_ms: int, clock_ms: int, ends: dict[int, int]) -> None:
        offsets, owned = np.array([end for _, end in sorted(ends.items())]), self._holdings.partitions[role]
        self.inputs[role].unreached.append(_Ends(asked_ms, clock_ms, offsets))
        self._status.lag[role] = int(np.maximum(offsets - self.inputs[role].positions, 0)[owned].sum())
        if role == "impressions":
            self._status.heard_from_kafka()
        elif outage := self.silence.answered(asked_ms):
            self._holdings.engine.note_outage(self._holdings.claims, outage)

    def look(self, now_ms: int) -> None:
        """After a commit: use the answers, and ask again. Raises `Interrupted` if a topic has grown."""
        for name in list(self._asked):
            self._collect(name)
        for role in INPUTS:
            self.inputs[role].update()
            if role not in self._asked:  # a spare worker asks too, so that its readiness depends on an answer
                self._ask_ends(role, now_ms)
        if not (shards := list(self._holdings.claims)):
            return
        if any(self._others.values()) and "others" not in self._asked:
            self._asked["others"] = self._link.ask_committed(self._others), self._saw_others
        if "relay" not in self._asked and len(self._proofs) < _REMEMBERED:
            impressions, clicks = (self.inputs[role].horizon for role in INPUTS)
            answer = self._link.ask_offsets("relay", shards, end=True)
            self._asked["relay"] = answer, lambda ends: self._proofs.append((ends, impressions, clicks))
        if now_ms >= self._next_mark_ms and "decisions" not in self._asked:
            self._next_mark_ms = now_ms + self._mark_every_ms
            self._asked["decisions"] = (
                self._link.ask_offsets("decisions", shards, end=True),
                self._saw_decisions,
            )

    def _collect(self, name: str) -> None:
        if name not in self._asked:
            return
        answer, use = self._asked[name]
        try:
            if (value := answer(0)) is None:
                return
        except Interrupted as error:
            structlog.get_logger().warning("Kafka gave no answer", about=name, cause=str(error))
            if name == "clicks":
                self.silence.failed()
            del self._asked[name]
            return
        del self._asked[name]
        use(value)

    def _ask_ends(self, role: Role, now_ms: int) -> None:
        """They count only if the topic has had no other partitions."""
        count, clock_ms = len(self.inputs[role].clocks), int(self.inputs[role].clocks.max())
        counted, ends = self._link.ask_count(role), self._link.ask_offsets(role, range(count), end=True)

        def answer(wait_s: float) -> dict[int, int] | None:
            return None if (found := counted(wait_s)) is None else ends(wait_s) if found == count else {}

        def use(offsets: dict[int, int]) -> None:
            if not offsets:
                raise Interrupted(f"the number of partitions of the {role} topic has changed")
            self.saw_ends(role, now_ms, clock_ms, offsets)

        self._asked[role] = answer, use

    def _saw_others(self, commits: list[Commit]) -> None:
        bookmarks = [read_mark(commit.metadata, Bookmark) for commit in commits if commit.role == "relay"]
        self.crowded = any(each and each.crowded for each in bookmarks)
        self.needs_ms = max((each.needs_ms for each in bookmarks if each), default=0)
        for role, partition, offset, metadata in commits:
            if role in INPUTS and (mark := read_mark(metadata, InputMark)):
                self.inputs[role].positions[partition], self.inputs[role].clocks[partition] = (
                    offset,
                    mark.clock_ms,
                )

    def _saw_decisions(self, ends: dict[int, int]) -> None:
        tails = self._holdings.engine.joiner.tails
        for shard, claim in self._holdings.claims.items():
            if tails[shard] > claim.marks[-1][0]:
                claim.marks.append((int(tails[shard]), ends[shard]))
