"""Writes tables of decisions as the JSON of `formats.decisions`, and reads such records back."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter

import msgspec
import numpy as np

from banditstream.arrays import Ints, starts_of
from banditstream.engine.decisions import (
    BUCKET,
    COLUMNS,
    DECIDED,
    DEFERRED,
    EXCLUDING,
    EXCLUSIONS,
    FLAGS,
    HIDDEN,
    LOGGED,
    MODEL,
    POOL,
    POOL_SIZE,
    SEQ,
    SPLIT,
    STALE,
    TS,
    Decisions,
)
from banditstream.engine.names import Names
from banditstream.errors import InputError
from banditstream.features.encoders import Encoder, Named
from banditstream.formats import text
from banditstream.formats.decisions import BUCKETS, VERSION, Decision
from banditstream.formats.text import Text
from banditstream.formats.weave import weave

MARKS = ("logged", "deferred", "slot_ids", "pin")  # fields that follow from the impression alone

_encode = msgspec.json.Encoder().encode
_BUCKET_NUMBERS: dict[str | None, int] = {name: number for number, name in enumerate(BUCKETS)}


def notes_column(notes: Sequence[dict[str, object]]) -> Text:
    """The fields that only some decisions have, each row as the continuation of a JSON object."""
    return text.from_rows([b"," + row[1:-1] if len(row) > 2 else b"" for row in map(_encode, notes)])


class Codec:
    """For the decisions of one placement."""

    def __init__(self, encoder: Encoder, names: Names, placement: str = "") -> None:
        self.names = names
        self._constant = (b',"placement":' + _encode(placement) if placement else b"") + b',"v":%d' % VERSION
        self._encoder = encoder
        self._buckets = text.json_column(BUCKETS)
        self._stale = text.from_rows([b"", b',"stale":true'])
        self._excluded = text.from_rows([_exclusion(flags) for flags in range(EXCLUDING + 1)])
        self._splits: dict[Sequence[float] | None, int] = {None: 0}
        self._split_fields = [b""]

    def split_number(self, split: Sequence[float] | None) -> int:
        """What stands for these shares in the column SPLIT."""
        if split not in self._splits:
            self._splits[split] = len(self._split_fields)
            self._split_fields.append(b',"split":' + _encode(split))
        return self._splits[split]

    def decisions(self, table: Decisions) -> list[bytes]:
        return weave([*self._pieces(table), b"}"])

    def outcomes(self, table: Decisions) -> list[bytes]:
        rewards = text.number_column(np.where(np.isfinite(table.rewards), table.rewards, 0.0))
        ending = _hidden_slots(table), _choose(self._excluded, table.numbers[:, FLAGS] & EXCLUDING), b"}"
        return weave([*self._pieces(table), b',"rewards":[', rewards.grouped(table.starts), b"]", *ending])

    def _pieces(self, table: Decisions) -> Iterator[bytes | Text]:
        numbers = table.numbers.T.copy()
        alike = (numbers.min(axis=1) == numbers.max(axis=1)).tolist()

        def number(field: int) -> bytes | Text:
            return b"%d" % numbers[field, 0] if alike[field] else text.number_column(numbers[field])

        yield from (b'{"id":', table.ids, b',"user":', table.users, b',"ts":', number(TS))
        yield from (b',"bucket":', self._buckets.take(numbers[BUCKET]))
        yield from (
            b',"arms":[',
            self.names.text.take(table.arms).grouped(table.starts),
            b'],"propensities":',
        )
        if np.isnan(table.propensities).any():
            listed, starts = table.propensities.tolist(), table.starts.tolist()
            rows = map(listed.__getitem__, map(slice, starts, starts[1:], strict=False))
            yield text.json_column([row if row[0] > 0 else None for row in rows])
        else:
            yield from (b"[", text.number_column(table.propensities).grouped(table.starts), b"]")
        if self._encoder.plain:
            every_row = np.arange(table.size + 1) * self._encoder.dim
            yield from (b',"context":[', text.number_column(table.contexts).grouped(every_row), b"]")
        yield from (table.notes, _choose(self._stale, numbers[FLAGS] & STALE), self._constant)
        splits = self._split_fields
        yield splits[numbers[SPLIT, 0]] if alike[SPLIT] else text.from_rows(splits).take(numbers[SPLIT])
        yield from (
            b',"pool":',
            number(POOL),
            b',"pool_size":',
            number(POOL_SIZE),
            b',"model":',
            number(MODEL),
        )
        yield from (b',"decided":', number(DECIDED), b',"seq":', number(SEQ))

    def table(self, records: Sequence[Decision], restoring: bool = False) -> Decisions:
        """The table that a worker wrote these records from. Raises `InputError` if they do not fit.

        When `restoring`, a context that a newer schema refuses reads as zeros, so its window still closes.
        """
        contexts, causes = self._encoder.encode([record.context for record in records])
        for row, cause in () if restoring and isinstance(self._encoder, Named) else causes.items():
            raise InputError(f"decision {records[row].id} does not fit these settings: {cause}")
        split = self.split_number
        numbers = chain.from_iterable(
            (
                r.ts,
                r.decided,
                r.seq,
                r.model,
                r.pool,
                r.pool_size,
                _BUCKET_NUMBERS[r.bucket],
                STALE * r.stale | LOGGED * r.logged | DEFERRED * r.deferred,
                split(r.split),
                0,
            )
            for r in records
        )
        noted = ("arm_features", "candidates", "would_choose", "policy", *MARKS)
        if self._encoder.plain and not any(map(any, map(attrgetter(*noted), records))):
            notes = text.blank(len(records))
        else:
            notes = notes_column(
                [
                    ({} if self._encoder.plain else {"context": r.context})
                    | {name: value for name in noted if (value := getattr(r, name))}
                    for r in records
                ]
            )
        arms = self.names.number([str(arm) for r in records for arm in r.arms])
        return Decisions(
            np.fromiter(numbers, np.int64, COLUMNS * len(records)).reshape(-1, COLUMNS),
            contexts,
            text.json_column([r.id for r in records]),
            text.json_column([r.user for r in records]),
            notes,
            starts_of([len(r.arms) for r in records]),
            arms,
            np.array([p for r in records for p in r.propensities or [np.nan] * len(r.arms)], np.float64),
            np.full(len(arms), np.nan),
        )


def _exclusion(flags: int) -> bytes:
    return next((b',"excluded":"%s"' % name.encode() for bit, name in EXCLUSIONS.items() if flags & bit), b"")


def _hidden_slots(table: Decisions) -> bytes | Text:
    if not len(slots := np.flatnonzero(table.rewards == HIDDEN)):
        return b""
    rows, hidden = table.slot_rows[slots], defaultdict(list)
    for row, slot in zip(rows.tolist(), (slots - table.starts[rows]).tolist(), strict=True):
        hidden[row].append(slot)
    return notes_column([{"not_shown": hidden[row]} if row in hidden else {} for row in range(table.size)])


def _choose(options: Text, which: Ints) -> bytes | Text:
    """Each row's option. The first is empty, and usually every row's."""
    return options.take(which) if which.any() else b""
