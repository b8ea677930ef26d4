"""Gives a time to the lines of a hand-written recording that have none."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from banditstream.arrays import Ints
from banditstream.errors import InputError
from banditstream.formats.events import Arm, decode
from banditstream.recording.lines import KEY, UNDATED, UNUSABLE, Lines
from banditstream.recording.timeline import Timeline

_FIRST_MS = 1_700_000_000_000  # where a file of impressions without any time starts
_STEP_MS = 1000


def date_arms(blocks: Iterable[Lines]) -> Iterator[Lines]:
    """An arm without a time, or with 0, is there from the start. A retirement follows the lines above it."""
    latest_ms = UNDATED
    for lines in blocks:
        so_far = np.maximum.accumulate(np.append(latest_ms, lines.ts))
        for row in np.flatnonzero(lines.ts <= UNDATED).tolist():
            try:
                arm = decode(Arm, lines.value(row))
            except InputError:
                continue
            if not arm.ts:
                lines.ts[row] = so_far[row] if arm.retired else UNDATED
        latest_ms = int(so_far[-1])
        yield lines


def date_impressions(blocks: Iterable[Lines], latest_ms: int) -> Iterator[Lines]:
    """One without a time takes that of the last line that has one, or else of the first.

    Times after `latest_ms` are not handed on. If there are no times, impressions are a second apart.
    """
    last_ms, made_up = UNDATED, 0
    for lines in blocks:
        undated = np.flatnonzero(lines.ts == UNDATED)
        dated = np.flatnonzero((lines.ts > UNDATED) & (lines.ts <= latest_ms))
        if last_ms or len(dated):
            known = np.append(last_ms or lines.ts[dated[0]], lines.ts[dated])
            lines.ts[undated], last_ms = known[dated.searchsorted(undated)], int(known[-1])
        else:
            lines.ts[undated] = _FIRST_MS + _STEP_MS * (made_up + np.arange(len(undated)))
            made_up += len(undated)
        yield lines


class ImpressionTimes:
    """Finds an impression's time by its id. The first use builds a table of 16 bytes an impression."""

    def __init__(self, impressions: Timeline, wait_ms: int) -> None:
        self._impressions, self._wait_ms = impressions, wait_ms
        self._turns: Counter[int] = Counter()

    @cached_property
    def _table(self) -> tuple[Ints, Ints]:
        parts = [lines.labels[lines.ts > UNDATED, : KEY + 1] for lines in self._impressions]
        times, keys = np.concatenate([np.zeros((0, 2), np.int64), *parts]).T
        order = keys.argsort(kind="stable")
        return keys[order], times[order]

    def find(self, lines: Lines, in_turn: bool = False) -> Ints:
        """When each line's window opened, or `UNDATED` if no impression has its id.

        Of several windows with one id, a dated line belongs to the last that opened by then. An
        undated one belongs to the first or, `in_turn`, to the next that has no such line yet.
        """
        keys, times = self._table
        firsts, lasts = (keys.searchsorted(lines.labels[:, KEY], side) for side in ("left", "right"))
        found = np.full(lines.size, UNDATED)
        known = (firsts < lasts) & (lines.ts != UNUSABLE)
        found[known] = times[firsts[known]]
        for row in np.flatnonzero(known & (lasts - firsts > 1)).tolist():
            openings = [int(found[row])]
            for ts in times[firsts[row] : lasts[row]].tolist():
                if ts > openings[-1] + self._wait_ms:
                    openings.append(ts)
            turn = int(np.searchsorted(openings[1:], lines.ts[row], "right"))
            if in_turn and lines.ts[row] == UNDATED:
                turn = min(self._turns[int(firsts[row])], len(openings) - 1)
                self._turns[int(firsts[row])] += 1
            found[row] = openings[turn]
        return found


def date_clicks(blocks: Iterable[Lines], impressions: ImpressionTimes) -> Iterator[Lines]:
    """One without a time comes at the time of its impression."""
    for lines in blocks:
        if len(undated := np.flatnonzero(lines.ts == UNDATED)):
            found = impressions.find(lines.take(undated))
            lines.ts[undated] = np.where(found == UNDATED, _FIRST_MS, found)
        yield lines


def date_decisions(blocks: Iterable[Lines], impressions: ImpressionTimes) -> Iterator[Lines]:
    """A decision goes where its impression is. Those that a worker wrote have a `seq`, and that very time."""
    for lines in blocks:
        ends = (0, lines.size - 1) if lines.size else ()
        if np.any(lines.ts == UNDATED) or not all(b',"seq":' in lines.value(row) for row in ends):
            lines.ts[:] = np.where(lines.ts == UNUSABLE, UNUSABLE, impressions.find(lines, in_turn=True))
        yield lines
