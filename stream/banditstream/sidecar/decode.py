"""Outcome records to columns. Only a batch that holds a bad record is gone through one by one."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import msgspec
import numpy as np

from banditstream.arrays import Floats, Hashes, Ints
from banditstream.errors import InputError
from banditstream.formats.decisions import BUCKETS, part_of_decision
from banditstream.formats.events import parse_time
from banditstream.formats.text import Text, json_column
from banditstream.sidecar.relative import MAX_REWARD, hash_users

_FIELDS = ("id", "user", "ts", "bucket", "arms", "rewards", "excluded")
_decode = msgspec.json.Decoder(part_of_decision(*_FIELDS)).decode
_CODES = {name: code for code, name in enumerate(BUCKETS)}
_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError, InputError)


class Columns(NamedTuple):
    """Outcomes that count. The first five have a row an outcome, the last two a row a slot."""

    users: Hashes  # of the impression's id where there is no user, as for buckets
    ts: Ints
    buckets: Ints
    slots: Ints
    rewards: Floats
    arms: Text
    slot_rewards: Floats


class Decoded(NamedTuple):
    parts: list[Columns]  # none of them empty
    excluded: Counter[str]
    unreadable: list[str]  # a cause for each


def decode(values: Sequence[bytes | None], earliest_ms: int, latest_ms: int) -> Decoded:
    """Never raises. A record whose `ts` is outside the two times is unreadable."""
    try:
        return _decoded(values, earliest_ms, latest_ms)
    except _UNREADABLE:
        pass
    good, causes = [], []
    for value in values:
        try:
            _decoded([value], earliest_ms, latest_ms)
            good.append(value)
        except _UNREADABLE as error:
            causes.append(str(error))
    return _decoded(good, earliest_ms, latest_ms)._replace(unreadable=causes)


def _decoded(values: Sequence[Any], earliest_ms: int, latest_ms: int) -> Decoded:
    if not all(values):
        raise InputError("the value is null or empty")
    cells = list(chain.from_iterable(map(msgspec.structs.astuple, map(_decode, values))))
    *fields, causes = (cells[first :: len(_FIELDS)] for first in range(len(_FIELDS)))
    excluded = Counter(filter(None, causes))
    if excluded:
        counted = [not cause for cause in causes]
        fields = [list(compress(field, counted)) for field in fields]
    ids, users, times, buckets, arms, rewards = fields
    if not ids:
        return Decoded([], excluded, [])
    if not (all(buckets) and all(arms) and all(rewards)):
        raise InputError("an outcome needs `bucket`, `arms` and `rewards`")
    lengths = list(map(len, arms))
    if lengths != list(map(len, rewards)):
        raise InputError("`arms` and `rewards` differ in length")
    slots = np.fromiter(lengths, np.int64, len(lengths))
    slot_rewards = np.fromiter(chain.from_iterable(rewards), np.float64, slots.sum())
    if np.abs(slot_rewards).max() > MAX_REWARD:
        raise InputError(f"a reward is beyond ±{MAX_REWARD:g}")
    ts = _times(times)
    if ts.min() < earliest_ms or ts.max() > latest_ms:
        raise InputError("`ts` is in the future, or is not in epoch milliseconds")
    columns = Columns(
        _users(users, ids),
        ts,
        np.fromiter(map(_CODES.__getitem__, buckets), np.int64, len(buckets)),
        slots,
        np.add.reduceat(slot_rewards, slots.cumsum() - slots),
        json_column(list(map(str, chain.from_iterable(arms)))),
        slot_rewards,
    )
    return Decoded([columns], excluded, [])


def _times(times: list[Any]) -> Ints:
    try:
        return np.fromiter(times, np.int64, len(times))
    except (TypeError, ValueError, OverflowError):
        if None in times:
            raise InputError("an outcome needs `ts`") from None
        return np.fromiter(map(parse_time, times), np.int64, len(times))


def _users(users: list[Any], ids: list[Any]) -> Hashes:
    column = json_column(users)
    hashes = hash_users(column)
    nameless = column.data[column.starts[:-1]] == ord("n")
    if nameless.any():
        hashes[nameless] = hash_users(json_column(ids))[nameless]
    return hashes
