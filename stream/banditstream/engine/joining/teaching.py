"""Tells the learner what has opened and closed, as columns, so that it parses no JSON."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import asdict

from banditstream.arrays import Floats, distinct
from banditstream.engine.decisions import DECIDED, EXCLUDING, FLAGS, TS, Decisions
from banditstream.engine.joining.examples import Examiner
from banditstream.engine.names import Names
from banditstream.formats.lessons import Closed, Corrected, Opened, user_keys
from banditstream.formats.packing import pack_floats, pack_ints
from banditstream.formats.records import STOCK_BYTES

_ID_BYTES = 1030  # the most that an arm takes among a lesson's cells
_WIDE_ROWS = 400  # windows whose examples usually fit in a record


def opened(table: Decisions, names: Names) -> list[Opened]:
    return [Opened(*columns) for _, columns in _pieces(table, names, table.size)]


def closed(table: Decisions, names: Names, examiner: Examiner | None) -> list[Closed]:
    """The wide model needs an `examiner`."""
    lessons = []
    for piece, columns in _pieces(table, names, _WIDE_ROWS if examiner else table.size):
        examples = examiner.examples(piece, names) if examiner else None
        if examples and 2 * len(examples.keys) + 8 * len(piece.arms) > STOCK_BYTES // 3:
            if piece.size > 1:
                for first, last in ((0, piece.size // 2), (piece.size // 2, piece.size)):
                    lessons += closed(piece.between(first, last), names, examiner)
                continue
            examples = None  # a slate with tens of thousands of values teaches only about its arms
        rewards = pack_floats(np.where(np.isnan(piece.rewards), 0.0, piece.rewards))
        counts, ts = pack_ints(piece.numbers[:, FLAGS] & EXCLUDING == 0, 1), pack_ints(piece.numbers[:, TS])
        lessons.append(Closed(*columns, rewards, counts, ts, pack_ints(user_keys(piece.users)), examples))
    return lessons


def corrected(table: Decisions, before: Floats, names: Names, examiner: Examiner | None) -> list[Corrected]:
    """For closed windows whose slots had the rewards `before`."""
    lessons, before = [], before[table.trains()[table.slot_rows]]
    for lesson in closed(table, names, examiner):
        own, before = np.split(before, [len(lesson.places) // 4])
        lessons.append(Corrected(**asdict(lesson), before=pack_floats(own)))
    return lessons


def _pieces(
    table: Decisions, names: Names, most: int
) -> Iterator[tuple[Decisions, tuple[list[tuple[str, int]], bytes, bytes, bytes, bytes]]]:
    """The windows that train the model, in pieces that each fit in a record."""
    if not (trains := table.trains()).all():
        table = table.take(np.flatnonzero(trains))
    first, step = 0, min(most, STOCK_BYTES // 2 // (8 * table.contexts.shape[1] + 26 + 12))
    while first < table.size:
        piece = table.between(first, min(first + step, table.size))
        sizes = np.diff(piece.starts)
        slots = np.arange(len(piece.arms)) - np.repeat(piece.starts[:-1], sizes)
        codes, places = distinct(piece.arms << 8 | slots)
        cells = [(names.ids[code >> 8], code & 0xFF) for code in codes.tolist()]
        room = STOCK_BYTES // 2 - 1000 - 12 * (len(places) - piece.size)
        if _ID_BYTES * len(cells) > room and sum(len(arm.encode()) + 6 for arm, _ in cells) > room:
            step = max(1, piece.size // 2)
            continue
        decided = pack_ints(piece.numbers[:, DECIDED])
        yield piece, (cells, pack_ints(places, 4), pack_ints(sizes, 1), pack_floats(piece.contexts), decided)
        first += piece.size
