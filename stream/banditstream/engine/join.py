"""Joins one partition's clicks to its open windows, and says when a window may close."""

from collections import Counter
from itertools import compress
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Ints
from banditstream.engine.decisions import FLAGS, NOT_SHOWN, TS, UNRECORDED, Decisions
from banditstream.engine.index import Index
from banditstream.engine.pool import Arms
from banditstream.engine.windows import Windows
from banditstream.formats.events import Click
from banditstream.formats.records import Rejected
from banditstream.formats.text import json_column
from banditstream.settings import sections


class Waiting(NamedTuple):
    """A click that has not met its window yet."""

    id: str
    ts: int
    read_ms: int
    offset: int
    click: Click
    value: bytes | None


class Progress:
    """How far one input topic has been read.

    `clock_ms` is the latest event time seen. `settled_ms` is an event time, and `caught_up_ms` a wall
    time, up to which nothing is left unread.
    """

    def __init__(self) -> None:
        self.clock_ms = self.settled_ms = self.caught_up_ms = 0

    def saw(self, ts_ms: int, now_ms: int) -> None:
        # A producer with a fast clock must not close other people's windows.
        self.clock_ms = max(self.clock_ms, min(ts_ms, now_ms))

    def caught_up(self, asked_ms: int) -> None:
        """Everything that the topic held at wall time `asked_ms` has been read."""
        self.caught_up_ms = max(self.caught_up_ms, asked_ms)
        self.settled_ms = max(self.settled_ms, self.clock_ms)

    def horizon_ms(self, disorder_ms: int) -> int:
        """While records are unread, they are assumed to be out of order by at most `disorder_ms`."""
        return max(self.settled_ms, self.clock_ms - disorder_ms)


class Join:
    def __init__(self, partition: int, head: int, settings: sections.Join, index: Index, arms: Arms) -> None:
        self.partition = partition
        self.windows = Windows(head)
        self.impressions, self.clicks = Progress(), Progress()
        self.held: list[Waiting] = []
        self.abandoned = False  # its windows' clicks are gone, so they all close at once
        self._window_ms, self._open_ms = settings.window_ms, settings.open_ms
        self._index, self._arms = index, arms
        self._tail = -1  # as of the last match: held clicks need another look only after new windows
        self._late: set[int] = set()  # held clicks already counted as late
        self._used: Ints = np.zeros((2, 0), np.int64)  # offsets of clicks that changed a window, over its seq

    def match(self, clicks: list[Waiting], topic: str, counts: Counter[str]) -> list[Rejected]:
        """Credit these clicks, and those held before, to open windows. The rest are held."""
        tail, looked_at = self.windows.head + self.windows.size, self._tail
        self._tail = tail
        if not clicks and (tail == looked_at or not self.held):
            return []
        waiting = self.held + clicks
        seqs = self._index.find(json_column([each.id for each in waiting]), self.partition, self.windows.head)
        used, rejected = [], []
        for each, seq in zip(compress(waiting, seqs >= 0), seqs[seqs >= 0].tolist(), strict=True):
            fate = self._credit(each, *self.windows.locate(seq))
            counts[f"clicks_{fate}"] += 1
            self._late.discard(each.offset)
            if fate in ("joined", "not_shown"):
                used.append((each.offset, seq))
            elif fate == "without_arm":
                cause = "the decision has several slots, so the click must name its arm"
                rejected.append(
                    Rejected(topic, self.partition, each.offset, each.id.encode(), each.value, cause)
                )
        if used:
            self._used = np.concatenate([self._used, np.array(used, np.int64).T], axis=1)
        if strays := list(compress(clicks, seqs[len(self.held) :] < 0)):
            late = list(compress(strays, self._index.was_open(json_column([each.id for each in strays]))))
            self._late.update(each.offset for each in late)
            counts["clicks_late"] += len(late)
        self.held = list(compress(waiting, (seqs < 0).tolist()))
        return rejected

    def _credit(self, waiting: Waiting, table: Decisions, row: int) -> str:
        click = waiting.click
        if table.numbers.item(row, FLAGS) & UNRECORDED:  # a replay that does not know what was shown
            return "unrecorded"
        if waiting.ts > table.numbers.item(row, TS) + self._window_ms:
            return "late"
        if click.shown is False:
            table.numbers[row, FLAGS] |= NOT_SHOWN
            return "not_shown"
        slot, end = table.starts.item(row), table.starts.item(row + 1)
        if click.arm is not None:
            shown = table.arms[slot:end].tolist()
            arm = self._arms.numbers.get(str(click.arm))
            if arm not in shown:
                return "wrong_arm"
            slot += shown.index(arm)
        elif end - slot > 1:
            return "without_arm"
        reward = 1.0 if click.reward is None else click.reward
        if reward <= table.rewards.item(slot):  # false against NaN; keeping the largest ignores order
            return "repeated"
        table.rewards[slot] = reward
        return "joined"

    def drop_orphans(self, crowded: bool, counts: Counter[str]) -> None:
        """Forget held clicks whose impressions can no longer come. When `crowded`, wait only the grace."""
        wait_ms = self._open_ms - (self._window_ms if crowded else 0)
        ts_ms = self.impressions.horizon_ms(self._window_ms) - wait_ms
        read_ms = self.impressions.caught_up_ms - wait_ms
        kept = [each for each in self.held if each.ts >= ts_ms and each.read_ms >= read_ms]
        if len(kept) < len(self.held):
            late = self._late.intersection(each.offset for each in kept)
            counts["clicks_orphan"] += len(self.held) - len(kept) - (len(self._late) - len(late))
            self.held, self._late = kept, late

    def close(self, full: bool, limit: int) -> list[Decisions]:
        """Take the windows that no unread click can belong to.

        Either both topics have passed a window's end in event time, or the clicks topic was read to
        its end a whole window after the decision. When memory is `full`, impressions are not being
        read, so the clicks topic decides alone.
        """
        if self.abandoned:
            self.abandoned = False
            return self.windows.pop(2**62, 2**62, self.windows.size)
        return self.windows.pop(*self._due_before(full), limit)

    @property
    def awaits_clicks(self) -> bool:
        """Whether, with memory full, its oldest window cannot close until more clicks are read."""
        return self.windows.size > 0 and not self.windows.has_older(*self._due_before(full=True))

    def _due_before(self, full: bool) -> tuple[int, int]:
        """The impression time and the decision time before either of which a window is complete."""
        if full:
            event_ms = max(self.clicks.horizon_ms(0), self.clicks.caught_up_ms)
        else:
            event_ms = min(topic.horizon_ms(self._window_ms) for topic in (self.impressions, self.clicks))
        return event_ms - self._open_ms, self.clicks.caught_up_ms - self._open_ms

    def live_clicks(self) -> Ints:
        """Offsets to read again on a restore: held clicks, and those that changed an open window."""
        self._used = self._used[:, self._used[1] >= self.windows.head]
        return np.concatenate([self._used[0], np.array([each.offset for each in self.held], np.int64)])
