"""Decisions as columns, and their JSON form in the decisions and outcomes topics."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np

from banditstream.arrays import Floats, Ints, Mask
from banditstream.engine.pool import Arms
from banditstream.errors import InputError
from banditstream.features.encoders import Encoder
from banditstream.formats import text
from banditstream.formats.decisions import BUCKETS, DEPLOY
from banditstream.formats.events import Features
from banditstream.formats.text import Text
from banditstream.formats.weave import weave

FORMAT = 1
TS, DECIDED, SEQ, MODEL, POOL, POOL_SIZE, BUCKET, FLAGS = range(8)
STALE, NOT_SHOWN, LOST, UNRECORDED = 1, 2, 4, 8  # bits of FLAGS


class Decision(msgspec.Struct, gc=False):
    """A record of the decisions topic."""

    id: str
    user: str | None
    ts: int
    bucket: str
    arms: list[str]
    propensities: list[float] | None
    context: Features | None
    pool: int
    pool_size: int
    model: int
    decided: int
    seq: int
    v: int
    stale: bool = False
    candidates: list[str] | None = None
    would_choose: list[str] | None = None
    policy: str | None = None


class Notes(msgspec.Struct, omit_defaults=True, gc=False):
    """The fields that only some decisions have. `context` is here when it is not the vector itself."""

    context: Features | msgspec.UnsetType | None = msgspec.UNSET
    candidates: list[str] | None = None
    would_choose: list[str] | None = None
    policy: str | None = None


def notes_column(notes: Sequence[Notes]) -> Text:
    """Each row's fields as the continuation of a JSON object."""
    return text.from_rows([b"," + row[1:-1] if len(row) > 2 else b"" for row in map(_encode, notes)])


_encode = msgspec.json.Encoder().encode


class Decisions(NamedTuple):
    """A row a decision. Its slots are `starts[i]:starts[i + 1]` of the last three arrays."""

    numbers: Ints  # (rows, 8): TS to FLAGS
    contexts: Floats
    ids: Text
    users: Text
    notes: Text
    starts: Ints
    arms: Ints  # numbers from `Arms`
    propensities: Floats  # NaN where another system gave none
    rewards: Floats  # NaN until a click comes

    @property
    def size(self) -> int:
        return len(self.numbers)

    @property
    def nbytes(self) -> int:
        arrays = (self.numbers, self.contexts, *self.ids, *self.users, *self.notes, self.starts)
        return sum(array.nbytes for array in arrays) + 24 * len(self.arms)

    @property
    def slot_rows(self) -> Ints:
        """The row that each slot belongs to."""
        return np.repeat(np.arange(self.size), self.starts[1:] - self.starts[:-1])

    def trains(self) -> Mask:
        """The rows that counted as open windows for the model when they were decided."""
        trains: Mask = (self.numbers[:, BUCKET] != DEPLOY) & (self.numbers[:, FLAGS] & STALE == 0)
        return trains

    def between(self, first: int, last: int) -> "Decisions":
        """Rows `first` to `last`, sharing this table's memory."""
        slots = slice(self.starts[first], self.starts[last])
        return Decisions(
            self.numbers[first:last],
            self.contexts[first:last],
            self.ids.between(first, last),
            self.users.between(first, last),
            self.notes.between(first, last),
            self.starts[first : last + 1] - slots.start,
            self.arms[slots],
            self.propensities[slots],
            self.rewards[slots],
        )

    def take(self, rows: Ints) -> "Decisions":
        counts = self.starts[rows + 1] - self.starts[rows]
        starts = starts_of(counts)
        slots = np.repeat(self.starts[rows] - starts[:-1], counts) + np.arange(starts[-1])
        return Decisions(
            self.numbers.take(rows, axis=0),
            self.contexts.take(rows, axis=0),
            self.ids.take(rows),
            self.users.take(rows),
            self.notes.take(rows),
            starts,
            self.arms[slots],
            self.propensities[slots],
            self.rewards[slots],
        )


def starts_of(counts: Ints | Sequence[int]) -> Ints:
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def concat(tables: Sequence[Decisions]) -> Decisions:
    if len(tables) == 1:
        return tables[0]
    numbers, contexts, ids, users, notes, starts, *slots = zip(*tables, strict=True)
    texts = map(text.concat, (ids, users, notes))
    columns: list[Any] = [*map(np.concatenate, (numbers, contexts)), *texts, text.join_starts(starts)]
    return Decisions(*columns, *map(np.concatenate, slots))


class Codec:
    """Writes tables as JSON records, and reads decision records back into tables."""

    def __init__(self, arms: Arms, encoder: Encoder) -> None:
        self._arms, self._encoder = arms, encoder
        self._buckets = text.json_column(BUCKETS)
        self._stale = text.from_rows([b"", b',"stale":true'])
        reasons = [b"", b"stale", b"not_shown", b"stale", *[b"lost"] * 4, *[b"unrecorded"] * 8]  # by FLAGS
        self._excluded = text.from_rows([reason and b',"excluded":"%s"' % reason for reason in reasons])

    def decisions(self, table: Decisions) -> list[bytes]:
        return weave([*self._pieces(table), b"}"])

    def outcomes(self, table: Decisions) -> list[bytes]:
        rewards = text.number_column(np.where(np.isnan(table.rewards), 0.0, table.rewards))
        excluded = _choose(self._excluded, table.numbers[:, FLAGS].copy())
        return weave(
            [*self._pieces(table), b',"rewards":[', rewards.grouped(table.starts), b"]", excluded, b"}"]
        )

    def _pieces(self, table: Decisions) -> Iterator[bytes | Text]:
        numbers = table.numbers.T.copy()
        alike = (numbers.min(axis=1) == numbers.max(axis=1)).tolist()

        def number(field: int) -> bytes | Text:
            return b"%d" % numbers[field, 0] if alike[field] else text.number_column(numbers[field])

        yield from (b'{"id":', table.ids, b',"user":', table.users, b',"ts":', number(TS))
        yield from (b',"bucket":', self._buckets.take(numbers[BUCKET]))
        yield from (
            b',"arms":[',
            self._arms.text.take(table.arms).grouped(table.starts),
            b'],"propensities":',
        )
        if np.isnan(table.propensities).any():
            listed, starts = table.propensities.tolist(), table.starts.tolist()
            rows = map(listed.__getitem__, map(slice, starts, starts[1:]))
            yield text.json_column([row if row[0] > 0 else None for row in rows])
        else:
            yield from (b"[", text.number_column(table.propensities).grouped(table.starts), b"]")
        if self._encoder.plain:
            every_row = np.arange(table.size + 1) * self._encoder.dim
            yield from (b',"context":[', text.number_column(table.contexts).grouped(every_row), b"]")
        yield from (table.notes, _choose(self._stale, numbers[FLAGS] & STALE), b',"v":%d' % FORMAT)
        yield from (
            b',"pool":',
            number(POOL),
            b',"pool_size":',
            number(POOL_SIZE),
            b',"model":',
            number(MODEL),
        )
        yield from (b',"decided":', number(DECIDED), b',"seq":', number(SEQ))

    def table(self, records: Sequence[Decision]) -> Decisions:
        """The table that these records were written from. Raises `InputError` if they do not fit."""
        contexts, causes = self._encoder.encode([record.context for record in records])
        for row, cause in causes.items():
            raise InputError(f"decision {records[row].id} does not fit these settings: {cause}")
        buckets = {name: number for number, name in enumerate(BUCKETS)}
        numbers = chain.from_iterable(
            (r.ts, r.decided, r.seq, r.model, r.pool, r.pool_size, buckets[r.bucket], r.stale)
            for r in records
        )
        plain = self._encoder.plain
        if plain and not any(r.candidates or r.would_choose or r.policy for r in records):
            notes = text.blank(len(records))
        else:
            notes = notes_column(
                [
                    Notes(msgspec.UNSET if plain else r.context, r.candidates, r.would_choose, r.policy)
                    for r in records
                ]
            )
        arms = np.array([self._arms.number(arm) for r in records for arm in r.arms], np.int64)
        return Decisions(
            np.fromiter(numbers, np.int64, 8 * len(records)).reshape(-1, 8),
            contexts,
            text.json_column([r.id for r in records]),
            text.json_column([r.user for r in records]),
            notes,
            starts_of([len(r.arms) for r in records]),
            arms,
            np.array([p for r in records for p in r.propensities or [np.nan] * len(r.arms)]),
            np.full(len(arms), np.nan),
        )


def _choose(options: Text, which: Ints) -> bytes | Text:
    """Each row's option. The first is empty, and usually every row's."""
    return options.take(which) if which.any() else b""
