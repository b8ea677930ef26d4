"""Joins one shard's clicks to its open windows."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np

from banditstream.arrays import Ints
from banditstream.engine.decisions import (
    CONFLICT,
    DEFERRED,
    FLAGS,
    HIDDEN,
    NOT_SHOWN,
    TS,
    UNRECORDED,
    Decisions,
)
from banditstream.engine.joining.attribution import Attribution
from banditstream.engine.joining.index import Index
from banditstream.engine.joining.outages import Span
from banditstream.engine.joining.windows import Windows
from banditstream.engine.names import Names
from banditstream.engine.routing.clocks import backlog_ms
from banditstream.formats.decisions import part_of_decision
from banditstream.formats.events import Click
from banditstream.formats.ledger import Deed
from banditstream.formats.relay import Parcel, in_runs
from banditstream.formats.text import json_column
from banditstream.settings import sections

_CHANGING = ("joined", "not_shown", "activated", "conflict")  # the fates of clicks that a restore must repeat
_decode_notes = msgspec.json.Decoder(part_of_decision("slot_ids")).decode


class Waiting(NamedTuple):
    """A click that has not met its window yet. `offset` is its parcel's, in the relay."""

    id: str
    ts: int
    offset: int
    click: Click
    parcel: Parcel
    deed: Deed | None  # if it is a reward, and the settings have [rewards]


class Join:
    def __init__(
        self, shard: int, settings: sections.Join, index: Index, names: Names, attribution: Attribution
    ) -> None:
        self.shard, self.attribution = shard, attribution
        self.windows = Windows(backlog_ms(settings))
        self.held: list[Waiting] = []
        self.outages: list[Span] = []
        self.taught_ms = 0  # the latest `ts` of a logged decision that has closed and was not excluded
        self.changes = 0  # grows whenever a checkpoint would differ
        self._window_ms, self._index, self._names = settings.window_ms, index, names
        self._unseen = False  # whether windows have opened since the held clicks were last tried
        self._late: set[int] = set()  # held clicks already counted as late
        self._used: Ints = np.zeros((2, 0), np.int64)  # offsets of clicks that changed a window, over its seq

    def open(self, table: Decisions) -> None:
        self.windows.append(table)
        self._unseen = True
        self.changes += 1

    def match(self, clicks: list[Waiting], counts: Counter[str]) -> list[Waiting]:
        """Credit these clicks, and those held before, to open windows, and hold the rest.

        Returns the clicks on a slate that name no arm.
        """
        unseen, self._unseen = self._unseen, False
        if not clicks and not (unseen and self.held):
            return []
        self.changes += 1
        untried = self.held if not unseen else []
        waiting = clicks if not unseen else self.held + clicks
        seqs = self._index.find(
            json_column([each.id for each in waiting]), self.shard, self.windows.head or 0
        )
        used, armless, unmatched, first_new = [], [], seqs < 0, len(waiting) - len(clicks)
        due = ~unmatched
        due[first_new:] |= np.array([each.deed is not None for each in clicks], np.bool_)  # it may be late
        for at, seq in zip(np.flatnonzero(due).tolist(), seqs[due].tolist(), strict=True):
            if (each := waiting[at]).deed is None:
                fate: str | None = self._credit(each.click, each.ts, *self.windows.locate(seq))
            elif fate := self._attribute(each, each.deed, seq):
                unmatched[at] = False
            else:
                continue
            counts[f"clicks_{fate}"] += 1
            self._late.discard(each.offset)
            if fate in _CHANGING and not each.deed:
                used.append((each.offset, seq))
            elif fate == "without_arm":
                armless.append(each)
        if used:
            self._used = np.concatenate([self._used, np.array(used, np.int64).T], axis=1)
        if strays := list(compress(clicks, unmatched[first_new:].tolist())):
            late = list(compress(strays, self._index.was_open(json_column([each.id for each in strays]))))
            self._late.update(each.offset for each in late)
            counts["clicks_late"] += len(late)
        self.held = untried + list(compress(waiting, unmatched.tolist()))
        return armless

    def anticipate(self, click: Click, ts: int) -> None:
        """Credit a click that is still on its way through the relay, and whose repeat changes nothing."""
        (seq,) = self._index.find(json_column([click.id]), self.shard, self.windows.head or 0).tolist()
        if seq >= 0:
            self._credit(click, ts, *self.windows.locate(seq))

    def _credit(self, click: Click, ts: int, table: Decisions, row: int) -> str:
        if table.numbers.item(row, FLAGS) & UNRECORDED:  # a replay that does not know what was shown
            return "unrecorded"
        if ts > table.numbers.item(row, TS) + self._window_ms:
            return "late"
        if click.activate:
            table.numbers[row, FLAGS] &= ~DEFERRED
            return "activated"
        first, end = table.starts.item(row), table.starts.item(row + 1)
        if click.chosen_again is not None:
            if click.chosen_again == [self._names.ids[arm] for arm in table.arms[first:end].tolist()]:
                return "repeated"
            table.numbers[row, FLAGS] |= CONFLICT
            return "conflict"
        slot = self._slot(click, table, row)
        if click.shown is False:
            if one_of_several := isinstance(slot, int) and end - first > 1:
                table.rewards[slot] = HIDDEN
            if not one_of_several or (table.rewards[first:end] == HIDDEN).all():
                table.numbers[row, FLAGS] |= NOT_SHOWN
            return "not_shown"
        if isinstance(slot, str):
            return slot
        reward = 1.0 if click.reward is None else click.reward
        if reward <= table.rewards.item(slot):  # false against NaN; keeping the largest ignores order
            return "repeated"
        table.rewards[slot] = reward
        return "joined"

    def _attribute(self, waiting: Waiting, deed: Deed, seq: int) -> str | None:
        """The fate of an event under [rewards], or None if it has no window."""
        name, click = waiting.id, waiting.click
        found = self.windows.locate(seq) if seq >= 0 else None
        if found is None or self.attribution.prefers_closed(name, deed, *found):
            return self.attribution.credit_closed(
                name, deed, lambda outcome: _slot_among(click, outcome.arms, lambda: outcome.slot_ids)
            )
        table, row = found
        if table.numbers.item(row, FLAGS) & UNRECORDED:
            return "unrecorded"
        if isinstance(place := self._slot(click, table, row), str):
            return place
        arm = self._names.ids[table.arms.item(place)]
        return self.attribution.credit_open(name, deed, table, row, place - table.starts.item(row), arm)

    def _slot(self, click: Click, table: Decisions, row: int) -> int | str:
        """The place in the table of the slot that a click is about, or else the click's fate."""
        first, end = table.starts.item(row), table.starts.item(row + 1)
        if click.arm is None and click.slot is None and end - first == 1:
            return first
        slot = _slot_among(
            click,
            [self._names.ids[arm] for arm in table.arms[first:end].tolist()],
            lambda: _decode_notes(b"{%b}" % table.notes.between(row, row + 1).data.tobytes()[1:]).slot_ids,
        )
        return slot if isinstance(slot, str) else first + slot

    def drop_orphans(self, ts_ms: int, arrived_ms: int, counts: Counter[str]) -> None:
        """Forget the held clicks that are dated before the first time, or came before the second."""
        kept = [each for each in self.held if each.ts >= ts_ms and each.parcel.arrived_ms >= arrived_ms]
        if len(kept) < len(self.held):
            late = self._late.intersection(each.offset for each in kept)
            counts["clicks_orphan"] += len(self.held) - len(kept) - (len(self._late) - len(late))
            self.held, self._late = kept, late
            self.changes += 1

    def forget_closed(self) -> None:
        """Call it after taking windows out."""
        self._used = self._used[:, in_runs(self.windows.runs(), self._used[1])]
        self.changes += 1

    def live_clicks(self) -> Ints:
        """Offsets to read again on a restore: held clicks, and those that changed an open window."""
        return np.concatenate([self._used[0], np.array([each.offset for each in self.held], np.int64)])


def _slot_among(
    click: Click, arms: Sequence[int | str], slot_ids: Callable[[], Sequence[int | str] | None]
) -> int | str:
    """The number of the slot that a click is about, or else the click's fate."""
    if click.arm is not None:
        return arms.index(str(click.arm)) if str(click.arm) in arms else "wrong_arm"
    if click.slot is not None and (named := list(map(str, slot_ids() or ()))[: len(arms)]):
        return named.index(str(click.slot)) if str(click.slot) in named else "wrong_arm"
    return 0 if len(arms) == 1 else "without_arm"
