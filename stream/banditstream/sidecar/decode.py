"""Outcome records to columns.

Workers write outcomes in one compact layout, with the fields needed here at its two ends. A kernel cuts
those out and never reads the context between them. Any other record goes through the JSON decoder.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numba import njit

from banditstream.arrays import Bytes, Floats, Hashes, Ints, Mask
from banditstream.formats.decisions import BUCKETS
from banditstream.formats.text import Text, json_column
from banditstream.sidecar.relative import MAX_REWARD, hash_users

_EXCLUDED = re.compile(b'"excluded"')
_QUOTE, _COMMA, _POINT, _ZERO, _NINE, _BACKSLASH, _NEWLINE, _OPEN, _CLOSE, _END = b'",.09\\\n[]}'
_ID, _USER, _NULL, _TS, _BUCKET, _ARMS, _REWARDS = (
    np.frombuffer(word, np.uint8)
    for word in (b'{"id":', b',"user":', b"null", b',"ts":', b',"bucket":', b',"arms":[', b',"rewards":[')
)
_HOLDOUT, _LEARN, _DEPLOY, _SHADOW = (np.frombuffer(f'"{name}"'.encode(), np.uint8) for name in BUCKETS)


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


class _Outcome(msgspec.Struct, gc=False):
    id: str | int
    ts: int
    bucket: str
    arms: Annotated[list[str | int], msgspec.Meta(min_length=1)]
    rewards: list[Annotated[float, msgspec.Meta(ge=-MAX_REWARD, le=MAX_REWARD)]]
    user: str | int | None = None
    excluded: str | None = None

    def __post_init__(self) -> None:
        if self.bucket not in BUCKETS:
            raise ValueError(f"`bucket` must be one of {', '.join(BUCKETS)}")
        if len(self.arms) != len(self.rewards):
            raise ValueError("`arms` and `rewards` differ in length")


_DECODER = msgspec.json.Decoder(_Outcome)


def decode(values: Sequence[bytes | None], earliest_ms: int, latest_ms: int) -> Decoded:
    """Never raises. A record whose `ts` is outside the two times is unreadable."""
    records = [value or b"" for value in values]
    joined = b"".join(records)
    ends = np.fromiter(map(len, records), np.int64, len(records)).cumsum()
    unusual = np.zeros(len(records), np.bool_)
    if _EXCLUDED.pattern in joined:
        unusual[ends.searchsorted([found.start() for found in _EXCLUDED.finditer(joined)], "right")] = True
    users, arms, ts, buckets, slots, rewards, slot_rewards = _cut(
        np.frombuffer(joined, np.uint8), ends, unusual, earliest_ms, latest_ms
    )
    decoded = Decoded([], Counter(), [])
    if len(ts):
        decoded.parts.append(
            Columns(hash_users(Text(*users)), ts, buckets, slots, rewards, Text(*arms), slot_rewards)
        )
    outcomes = []
    for row in np.flatnonzero(unusual).tolist():
        try:
            outcome = _DECODER.decode(records[row])
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            decoded.unreadable.append(str(error))
            continue
        if outcome.excluded:
            decoded.excluded[outcome.excluded] += 1
        elif earliest_ms <= outcome.ts <= latest_ms:
            outcomes.append(outcome)
        else:
            decoded.unreadable.append("`ts` is in the future, or is not in epoch milliseconds")
    if outcomes:
        decoded.parts.append(_columns(outcomes))
    return decoded


def _columns(outcomes: list[_Outcome]) -> Columns:
    return Columns(
        hash_users(json_column([each.id if each.user is None else each.user for each in outcomes])),
        np.array([each.ts for each in outcomes], np.int64),
        np.array([BUCKETS.index(each.bucket) for each in outcomes], np.int64),
        np.array([len(each.arms) for each in outcomes], np.int64),
        np.array([sum(each.rewards) for each in outcomes], np.float64),
        json_column([str(arm) for each in outcomes for arm in each.arms]),
        np.array([reward for each in outcomes for reward in each.rewards], np.float64),
    )


# Each reader below returns the position after what it read. It returns -1 if that is not there, or if
# it was given -1, so that a chain of them needs one check at its end.


@njit(cache=True)
def _word(data: Bytes, at: int, end: int, word: Bytes) -> int:
    if at < 0 or at + len(word) > end:
        return -1
    for step in range(len(word)):
        if data[at + step] != word[step]:
            return -1
    return at + len(word)


@njit(cache=True)
def _string(data: Bytes, at: int, end: int) -> int:
    """A string with no escapes."""
    if at < 0 or at >= end or data[at] != _QUOTE:
        return -1
    for step in range(at + 1, end):
        if data[step] == _QUOTE:
            return step + 1
        if data[step] == _BACKSLASH or data[step] < 32:
            break
    return -1


@njit(cache=True)
def _number(data: Bytes, at: int, end: int) -> tuple[int, float]:
    """A plain decimal of up to 15 digits, for which one division rounds correctly."""
    if at < 0:
        return -1, 0.0
    value, digits, point = 0, 0, -1
    while at < end and digits <= 15:
        if _ZERO <= data[at] <= _NINE:
            value = value * 10 + (data[at] - _ZERO)
            digits += 1
        elif data[at] == _POINT and point < 0 < digits:
            point = digits
        else:
            break
        at += 1
    if digits == 0 or digits > 15 or point == digits:
        return -1, 0.0
    return at, value / 10 ** (digits - point if point > 0 else 0)


@njit(cache=True)
def _append(text: Bytes, starts: Ints, row: np.int64, data: Bytes, first: int, last: int) -> None:
    start = starts[row]
    for step in range(last - first):
        text[start + step] = data[first + step]
    text[start + last - first] = _NEWLINE
    starts[row + 1] = start + last - first + 1


@njit(cache=True)
def _cut(
    data: Bytes, ends: Ints, unusual: Mask, earliest_ms: int, latest_ms: int
) -> tuple[tuple[Bytes, Ints], tuple[Bytes, Ints], Ints, Ints, Ints, Floats, Floats]:
    """Columns of the records in the workers' layout. Skips those marked `unusual`, and marks the others."""
    size, most_slots = len(ends), len(data) // 3 + 1
    users, user_starts = np.empty(len(data), np.uint8), np.empty(size + 1, np.int64)
    arms, arm_starts = np.empty(len(data), np.uint8), np.empty(most_slots + 1, np.int64)
    ts, buckets, slots = np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size, np.int64)
    rewards, slot_rewards = np.empty(size, np.float64), np.empty(most_slots, np.float64)
    user_starts[0] = arm_starts[0] = 0
    row = slot_row = np.int64(0)
    for record in range(size):
        if unusual[record]:
            continue
        unusual[record] = True
        start, end = ends[record - 1] if record else 0, ends[record]
        first = _word(data, start, end, _ID)
        last = _string(data, first, end)
        user = _word(data, last, end, _USER)
        at = _word(data, user, end, _NULL)
        if at < 0:
            first = user
            at = last = _string(data, user, end)
        digits = _word(data, at, end, _TS)
        at, time = _number(data, digits, end)
        name = _word(data, at, end, _BUCKET)
        bucket = 0
        for known in (_HOLDOUT, _LEARN, _DEPLOY, _SHADOW):
            at = _word(data, name, end, known)
            if at >= 0:
                break
            bucket += 1
        arm = _word(data, at, end, _ARMS)
        if arm < 0 or not earliest_ms <= time <= latest_ms or data[end - 1] != _END:
            continue
        reward = end - 1
        while data[reward - 1] != _OPEN:  # stops at the latest at the bracket that opens the arms
            reward -= 1
        reward = _word(data, reward - len(_REWARDS), end, _REWARDS)
        count, total = 0, 0.0
        while True:
            after_arm = _string(data, arm, end - 1)
            after_reward, value = _number(data, reward, end - 1)
            if after_arm < 0 or after_reward < 0 or data[after_arm] != data[after_reward]:
                break
            _append(arms, arm_starts, slot_row + count, data, arm, after_arm)
            slot_rewards[slot_row + count] = value
            count, total = count + 1, total + value
            if data[after_arm] != _COMMA:
                unusual[record] = data[after_arm] != _CLOSE or after_reward != end - 2
                break
            arm, reward = after_arm + 1, after_reward + 1
        if not unusual[record]:
            _append(users, user_starts, row, data, first, last)
            ts[row], buckets[row], slots[row], rewards[row] = time, bucket, count, total
            row, slot_row = row + 1, slot_row + count
    return (
        (users, user_starts[: row + 1]),
        (arms, arm_starts[: slot_row + 1]),
        ts[:row],
        buckets[:row],
        slots[:row],
        rewards[:row],
        slot_rewards[:slot_row],
    )
