"""Decisions as columns, and their JSON form in the decisions and outcomes topics."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np

from banditstream.arrays import Floats, Ints, Mask
from banditstream.engine import text
from banditstream.engine.events import Features
from banditstream.engine.pool import Arms
from banditstream.engine.text import Text
from banditstream.engine.weave import weave
from banditstream.errors import InputError
from banditstream.features.encoders import Encoder
from banditstream.model import BUCKETS, DEPLOY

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
        return weave(self._columns(table), b"}")

    def outcomes(self, table: Decisions) -> list[bytes]:
        rewards = text.number_column(np.where(np.isnan(table.rewards), 0.0, table.rewards))
        excluded = self._excluded.take(table.numbers[:, FLAGS].copy())
        closing = [(b',"rewards":[', rewards.grouped(table.starts)), (b"]", excluded)]
        return weave(self._columns(table) + closing, b"}")

    def _columns(self, table: Decisions) -> list[tuple[bytes, Text]]:
        numbers = table.numbers.T.copy()
        columns = [
            (b'{"id":', table.ids),
            (b',"user":', table.users),
            (b',"ts":', text.number_column(numbers[TS])),
            (b',"bucket":', self._buckets.take(numbers[BUCKET])),
            (b',"arms":[', self._arms.text.take(table.arms).grouped(table.starts)),
        ]
        if np.isnan(table.propensities).any():
            listed, starts = table.propensities.tolist(), table.starts.tolist()
            rows = map(listed.__getitem__, map(slice, starts, starts[1:]))
            known = text.json_column([row if row[0] > 0 else None for row in rows])
            columns.append((b'],"propensities":', known))
            closing = b""
        else:
            columns.append(
                (b'],"propensities":[', text.number_column(table.propensities).grouped(table.starts))
            )
            closing = b"]"
        if self._encoder.plain:
            every_row = np.arange(table.size + 1) * self._encoder.dim
            columns.append((closing + b',"context":[', text.number_column(table.contexts).grouped(every_row)))
            closing = b"]"
        columns.append((closing, table.notes))
        if (numbers[FLAGS] & STALE).any():
            columns.append((b"", self._stale.take(numbers[FLAGS] & STALE)))
        columns += [(b",", _audit(numbers)), (b',"decided":', text.number_column(numbers[DECIDED]))]
        return [*columns, (b',"seq":', text.number_column(numbers[SEQ]))]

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


def _audit(numbers: Ints) -> Text:
    """The fields that a whole batch of decisions shares, written once for each run of equal rows."""
    shared = numbers[[POOL, POOL_SIZE, MODEL]]
    first = np.ones(shared.shape[1], np.bool_)
    first[1:] = (shared[:, 1:] != shared[:, :-1]).any(axis=0)
    template = b'"v":%d,"pool":%%d,"pool_size":%%d,"model":%%d' % FORMAT
    runs = text.from_rows([template % tuple(run) for run in shared[:, first].T.tolist()])
    return runs.take(first.cumsum() - 1)
