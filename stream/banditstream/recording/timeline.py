"""Puts a file's lines in order of time, in bounded memory: an external merge sort.

Sorted runs go to a temporary file, in pages. The merge loads pages in the order of their first lines, so
it holds about one page of each run that overlaps the present. Lines of one time keep the file's order.
"""

from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np

from banditstream.formats.text import Text
from banditstream.recording.lines import LINE, NO_LINES, Lines, concat

NEVER = 2**61
_RUN_BYTES = 32 << 20
_PAGE_BYTES = 256 << 10
_MERGE_BYTES = 8 << 20


class _Page(NamedTuple):
    ts: int  # of its first line, like `line`
    line: int
    middle_ts: int
    size: int
    data_bytes: int
    position: int


class Timeline:
    """Reads all of `blocks` at once into `spill`, an empty file that the caller closes."""

    def __init__(self, blocks: Iterable[Lines], spill: IO[bytes]) -> None:
        self._spill = spill
        self._pages: list[_Page] = []
        run: list[Lines] = []
        for block in blocks:
            run.append(block)
            if sum(map(_weight, run)) >= _RUN_BYTES:
                self._store(run)
                run = []
        self._store(run)
        self._pages.sort()
        self.size = sum(page.size for page in self._pages)

    def middle_ms(self) -> int:
        """About the median of the usable times, or 0."""
        times = sorted(page.middle_ts for page in self._pages if page.middle_ts > 0)
        return times[(len(times) - 1) // 2] if times else 0

    def __iter__(self) -> Iterator[Lines]:
        """All lines in order, in pieces that are not empty."""
        waiting, loaded, loaded_bytes = NO_LINES, [], 0
        for page, following in zip(self._pages, [*self._pages[1:], None], strict=False):
            loaded.append(self._load(page))
            loaded_bytes += _weight(loaded[-1])
            if following and loaded_bytes < max(_MERGE_BYTES, _weight(waiting)):
                continue
            lines = _in_order(concat([waiting, *loaded]))
            ready = lines.size
            if following:
                ties = lines.ts.searchsorted([following.ts, following.ts + 1])
                ready = int(ties[0] + lines.labels[ties[0] : ties[1], LINE].searchsorted(following.line))
            if ready:
                yield lines.between(0, ready)
            waiting, loaded, loaded_bytes = lines.between(ready, lines.size), [], 0

    def _store(self, run: list[Lines]) -> None:
        lines = _in_order(concat(run))
        firsts = np.flatnonzero(np.diff(lines.text.starts[:-1] // _PAGE_BYTES, prepend=-1)).tolist()
        for first, last in zip(firsts, [*firsts[1:], lines.size], strict=False):
            page = lines.between(first, last)
            (data, starts), usable = page.text, page.ts[page.ts > 0]
            middle_ts = int(usable[(len(usable) - 1) // 2]) if len(usable) else 0
            ts, _, line = page.labels[0].tolist()
            self._pages.append(_Page(ts, line, middle_ts, page.size, len(data), self._spill.tell()))
            self._spill.writelines([page.labels.data, starts.data, data.data])

    def _load(self, page: _Page) -> Lines:
        numbers = 4 * page.size + 1
        self._spill.seek(page.position)
        stored = np.empty(8 * numbers + page.data_bytes, np.uint8)
        self._spill.readinto(stored.data)  # type: ignore[attr-defined]
        labels, starts = np.split(stored[: 8 * numbers].view(np.int64), [3 * page.size])
        return Lines(Text(stored[8 * numbers :], starts), labels.reshape(-1, 3))


class Cursor:
    """A position in a timeline."""

    def __init__(self, timeline: Timeline) -> None:
        self.passed = 0
        self._pieces = iter(timeline)
        self._lines = next(self._pieces, NO_LINES)
        self._times = self._lines.ts.copy()
        self._at = 0

    @property
    def next_ms(self) -> int:
        """The time of the next line, or `NEVER`."""
        return self._times.item(self._at) if self._lines.size else NEVER

    def count_before(self, ts_ms: int) -> int:
        """How many lines before this time `peek` can give at once. Not 0 while any is left."""
        return max(0, int(self._times.searchsorted(ts_ms)) - self._at)

    def peek(self, count: int) -> Lines:
        return self._lines.between(self._at, self._at + count)

    def take(self, count: int) -> Lines:
        lines = self.peek(count)
        self._at += count
        self.passed += count
        if self._at == self._lines.size:
            self._lines = next(self._pieces, NO_LINES)
            self._times, self._at = self._lines.ts.copy(), 0
        return lines

    def before(self, ts_ms: int) -> Iterator[Lines]:
        """Take every line before this time."""
        while self.next_ms < ts_ms:
            yield self.take(self.count_before(ts_ms))


def _weight(lines: Lines) -> int:
    return len(lines.text.data) + 32 * lines.size


def _in_order(lines: Lines) -> Lines:
    numbers = lines.labels[:, LINE]
    steps = np.diff(lines.ts)
    if np.all((steps > 0) | (steps == 0) & (np.diff(numbers) > 0)):
        return lines
    return lines.take(np.lexsort((numbers, lines.ts)))
