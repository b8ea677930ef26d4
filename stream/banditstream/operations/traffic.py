"""The events that `bench` sends: a simulated site's, or those of a recording, over and over."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np

from banditstream.arrays import Ints
from banditstream.client.desk import Desk
from banditstream.errors import InputError
from banditstream.files import plain_or_gzip
from banditstream.formats.events import Arm, decode, parse_time
from banditstream.formats.records import unkeyed
from banditstream.recording.lines import UNREADABLE, decode_fields, decode_head, read_lines
from banditstream.settings import Settings
from banditstream.simulate.events import Events, Record

_SAMPLE = 5000  # impressions
_encode = msgspec.json.encode


class Traffic(Protocol):
    def arms(self, ts: int) -> list[Record]: ...

    def visits(self, numbers: Ints, ts: int) -> tuple[list[Record], list[Record]]:
        """An impression for each number, keyed by an id that no other number has, and their clicks."""


class Simulated:
    def __init__(self, events: Events) -> None:
        self._events = events

    def arms(self, ts: int) -> list[Record]:
        return self._events.pool_changes(range(0), range(self._events.source.live), ts)

    def visits(self, numbers: Ints, ts: int) -> tuple[list[Record], list[Record]]:
        events, source, times = self._events, self._events.source, np.full(len(numbers), ts)
        visits = source.visits(numbers)
        clicks = [record for _, record in events.clicks(visits, source.random_arms(visits), times)]
        if source.slots == 1:  # the decision is not known yet, so let the click fall on any arm
            clicks = [(key, value.partition(b',"arm"')[0] + b"}") for key, value in clicks]
        return events.impressions(visits, times), clicks


class Recorded:
    """A recording's last impressions, with their clicks, and its arms as they stood at the end.

    Those that a worker would refuse are left out. Raises `InputError` if that leaves none.
    """

    def __init__(self, folder: Path, settings: Settings) -> None:
        if not plain_or_gzip(folder, "impressions.jsonl"):
            raise InputError(f"{folder} has no impressions.jsonl; `banditstream record` writes one")
        latest = deque(_impressions(folder, settings.placement), _SAMPLE)
        desk, until_ms = Desk(settings), max((ts for ts, _ in latest), default=0)
        arms = list(_arms(folder, until_ms))
        _, rejected = desk.deciders.pools.read(unkeyed("arms", [value for _, value in arms]))
        self._arms = [arms[at] for at in sorted(set(range(len(arms))) - {bad.offset for bad in rejected})]
        self.placements: set[str] = set()
        self._tails: list[bytes] = []
        self.refusals: list[str] = []
        places: dict[str, tuple[int, bool]] = {}  # by id: its place, and whether it has one slot
        for _, line in latest:
            try:
                request = decode(desk.kind, line)
                name, request.id, request.ts, request.chosen = str(request.id), None, None, None
                tail = _tail(decode_fields(_encode(request)))
                desk.decide(request, until_ms)
            except InputError as error:
                self.refusals.append(str(error))
                continue
            places[name] = len(self._tails), (request.slots or 1) == 1
            self._tails.append(tail)
            self.placements.add(request.placement or "")
        if not self._tails:
            why = f", as {self.refusals[0]}" if self.refusals else ""
            raise InputError(f"{folder} has no impression that these settings can decide{why}")
        self.arm_count = desk.deciders.arms
        self._clicks: list[list[bytes]] = [[] for _ in self._tails]
        for _, line in _lines(folder, "clicks"):
            with suppress(*UNREADABLE):
                if found := places.get(str(decode_head(line).id)):
                    place, alone = found  # then the click falls on whichever arm is chosen this time
                    self._clicks[place].append(_tail(decode_fields(line), "chosen_again", *["arm"] * alone))

    def __len__(self) -> int:
        return len(self._tails)

    def arms(self, ts: int) -> list[Record]:
        return self._arms

    def visits(self, numbers: Ints, ts: int) -> tuple[list[Record], list[Record]]:
        impressions, clicks = [], []
        for number in numbers.tolist():
            key, place = b"e%d" % number, number % len(self)
            head = b'{"id":"%b","ts":%d' % (key, ts)
            impressions.append((key, head + self._tails[place]))
            clicks += [(key, head + tail) for tail in self._clicks[place]]
        return impressions, clicks


def _lines(folder: Path, role: str) -> Iterator[tuple[int, bytes]]:
    """Each with its time, which is at most 0 if it has none."""
    path = plain_or_gzip(folder, f"{role}.jsonl")
    for lines in read_lines(path) if path else ():
        yield from zip(lines.ts.tolist(), lines.values(), strict=True)


def _impressions(folder: Path, placement: str) -> Iterator[tuple[int, bytes]]:
    """Of this placement or, if it is "", of all."""
    for ts, line in _lines(folder, "impressions"):
        with suppress(*UNREADABLE):
            if not placement or msgspec.json.decode(decode_fields(line).get("placement", b"0")) == placement:
                yield ts, line


def _arms(folder: Path, until_ms: int) -> Iterator[Record]:
    for _, line in _lines(folder, "arms"):
        with suppress(InputError):
            arm = decode(Arm, line)
            retired = arm.retired or (arm.expires is not None and parse_time(arm.expires) <= until_ms)
            yield str(arm.id).encode(), _encode(Arm(arm.id, None, arm.features, retired, None, arm.placement))


def _tail(fields: dict[str, Any], *dropped: str) -> bytes:
    """What follows an event's `id` and `ts`."""
    kept = {name: value for name, value in fields.items() if name not in ("id", "ts", *dropped)}
    return b"," * bool(kept) + _encode(kept)[1:]
