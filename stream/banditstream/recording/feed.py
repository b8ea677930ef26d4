"""Sends a recording's arms, impressions and clicks to topics, at a chosen pace."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import msgspec
import numpy as np
import structlog

from banditstream.formats.events import MAX_AHEAD_MS, Time, parse_time
from banditstream.recording.folder import Recording
from banditstream.recording.lines import (
    LINE,
    UNDATED,
    UNREADABLE,
    UNUSABLE,
    Lines,
    decode_fields,
    decode_head,
)
from banditstream.recording.timeline import NEVER, Cursor
from banditstream.settings.sections import Join, Role

Record = tuple[bytes, bytes]  # key and value
_BATCH = 2000
_MOST_BYTES = 1_000_000  # a broker takes little more, and neither does a worker
_decode_time = msgspec.json.Decoder(Time | None).decode


class Sender(Protocol):
    def send(self, role: Role, records: list[Record], wait: bool = False) -> int:
        """With `wait`, the cluster has these records, and all earlier ones, when it returns."""


class Feed:
    """`speed` is recorded seconds for each real one; infinity is as fast as the cluster takes them.

    Unless `keep_times`, each event is dated when it is sent, since a worker learns nothing from an old
    one. A click that was late stays late, and an arm's expiry is sent as its retirement.
    """

    def __init__(
        self, recording: Recording, join: Join, sender: Sender, speed: float, keep_times: bool
    ) -> None:
        self.sent = {"arms": 0, "impressions": 0, "clicks": 0}
        self._recording, self._sender, self._speed, self._keep_times = recording, sender, speed, keep_times
        self._arms, self._impressions, self._clicks = map(Cursor, recording[:3])
        self._window_ms = join.window_ms
        self._last_ms = recording.present_ms + MAX_AHEAD_MS
        self._expiries: dict[str, int] = {}

    def run(self, stop: threading.Event, on_progress: Callable[[int], None] = lambda _: None) -> None:
        arms, impressions, clicks = self._arms, self._impressions, self._clicks
        for lines in impressions.before(UNDATED):
            self._send("impressions", lines)
        for lines in clicks.before(UNDATED):
            self._send("clicks", lines)
        began, first_ms = time.monotonic(), impressions.next_ms
        # The first arms go out before anything else, however they are dated.
        self._change_pool(min(arms.next_ms, self._last_ms))
        while not stop.is_set() and min(impressions.next_ms, clicks.next_ms) != NEVER:
            next_ms, due_ms = min(impressions.next_ms, clicks.next_ms, self._next_change_ms()), NEVER
            if math.isfinite(self._speed) and max(next_ms, first_ms) <= self._last_ms:
                due_ms = int(min(first_ms + (time.monotonic() - began) * 1000 * self._speed + 1, NEVER))
                if next_ms >= due_ms:
                    stop.wait(min((next_ms + 1 - due_ms) / 1000 / self._speed, 60))
                    continue
            self._change_pool(next_ms)
            end_ms = min(due_ms, self._next_change_ms())
            if count := min(impressions.count_before(end_ms), _BATCH):
                self._send("impressions", impressions.take(count))
            for lines in clicks.before(min(end_ms, impressions.next_ms)):
                self._send("clicks", lines)
            on_progress(arms.passed + impressions.passed + clicks.passed)
        if not stop.is_set():
            for lines in arms.before(NEVER):
                self._send("arms", lines)

    def _next_change_ms(self) -> int:
        return min([self._arms.next_ms, *self._expiries.values()])

    def _change_pool(self, now_ms: int) -> None:
        for lines in self._arms.before(now_ms + 1):
            self._send("arms", lines)
        retirements: list[Record] = []
        for arm in [arm for arm, expires_ms in self._expiries.items() if expires_ms <= now_ms]:
            del self._expiries[arm]
            retirements.append(
                (arm.encode(), msgspec.json.encode({"id": arm, "ts": _now_ms(), "retired": True}))
            )
        self.sent["arms"] += self._sender.send("arms", retirements, wait=True)

    def _send(self, role: Role, lines: Lines) -> None:
        times = np.full(lines.size, _now_ms())
        if self._keep_times:
            times = np.where(lines.ts == UNDATED, times, lines.ts)
        elif role == "clicks":
            opened = self._recording.impression_times.find(lines)
            times[(opened > UNDATED) & (lines.ts > opened + self._window_ms)] += self._window_ms + 1000
        times[(lines.ts == UNUSABLE) | (lines.ts > self._last_ms)] = UNUSABLE
        records = list(self._records(role, lines, times.tolist()))
        self.sent[role] += self._sender.send(role, records, wait=role == "arms")

    def _records(self, role: Role, lines: Lines, times: list[int]) -> Iterator[Record]:
        """An unusable line goes as it is, and becomes a worker's dead letter."""
        for line, ts, number in zip(lines.values(), times, lines.labels[:, LINE].tolist(), strict=True):
            key, value = b"line %d" % number, line.rstrip(b"\r\n")  # a compacted topic needs some key
            if len(value) > _MOST_BYTES:
                structlog.get_logger().warning(
                    "a line is too large to send", file=f"{role}.jsonl", line=number
                )
                continue
            try:
                name = str(decode_head(value).id)
                key = name.encode() or key
                if ts != UNUSABLE:
                    fields: dict[str, Any] = decode_fields(value) | {"ts": ts}
                    if role == "arms" and not self._keep_times:
                        self._note_expiry(name, fields)
                    value = msgspec.json.encode(fields)
            except UNREADABLE:
                pass
            yield key, value

    def _note_expiry(self, arm: str, fields: dict[str, Any]) -> None:
        self._expiries.pop(arm, None)
        if (expires := _decode_time(fields.pop("expires", b"null"))) is not None:
            self._expiries[arm] = parse_time(expires)


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
