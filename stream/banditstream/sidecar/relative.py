"""`RelativeCtr`: each bucket's CTR relative to the holdout and to the control, safe to watch."""

import zlib
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from banditstream.arrays import Floats, Hashes, Ints
from banditstream.errors import InputError
from banditstream.formats.decisions import BUCKETS
from banditstream.formats.text import json_column
from banditstream.sidecar import caps
from banditstream.sidecar.figures import alarm, compare
from banditstream.sidecar.stored import Stored
from banditstream.sidecar.users import REGISTERS, SplitCheck, distinct, note_users
from banditstream.sidecar.visits import (
    MAX_REWARD,
    POOLED,
    SHOWN,
    SIDES,
    Entries,
    Split,
    Visits,
    add,
    checked_split,
    entries,
    hash_users,
    nameless,
)

GROUPS = 256


class RelativeCtr(Stored):
    """Counts impressions and clicks by bucket, in memory that does not grow with the number of users.

    `shares`, the intended shares of holdout, learn, deploy and control, turns on the sample-ratio alarm.
    """

    STORED = ("totals", "cells", "uncapped", "sketches", "split_check", "largest", "only_clicks")

    def __init__(self, shares: Sequence[float] | None = None) -> None:
        self.shares = checked_split(shares)
        self.totals = np.zeros((len(BUCKETS), 5))
        self.cells = np.zeros((caps.CELLS, SIDES, 2))
        self.uncapped = np.zeros((GROUPS, SIDES, 2))  # what was stored before there were cells
        self.sketches = np.zeros((len(BUCKETS), REGISTERS), np.uint8)
        self.split_check = SplitCheck()
        self.largest = caps.LargestRewards()
        self.only_clicks = True

    def add(
        self,
        users: Sequence[object] | ArrayLike,
        buckets: Sequence[str] | ArrayLike,
        rewards: ArrayLike,
        shares: Sequence[float] | None = None,
    ) -> None:
        """Count one impression a row. A user is a string or an integer; each `None` or `""` is a new one.

        `shares` are those under which these rows were assigned, if they have changed.
        Raises `InputError`, and then counts nothing.
        """
        ids, codes, values = _ids(users), _codes(buckets), _rewards(rewards)
        if not len(ids) == len(codes) == len(values):
            raise InputError(
                f"users, buckets and rewards differ in length: {len(ids)}, {len(codes)} and {len(values)}"
            )
        column = json_column(ids)
        hashes = hash_users(column)
        if len(rows := nameless(column)):
            # Seeded by the data: repeatable, yet different in accumulators that will be merged.
            seed = int(self.totals[:, SHOWN].sum()), zlib.crc32(codes.data), zlib.crc32(values.data)
            hashes[rows] = np.random.default_rng(seed).integers(2**64, size=len(rows), dtype=np.uint64)
        self.add_hashed(hashes, codes, values, ids, checked_split(shares))

    def add_hashed(
        self,
        users: Hashes,
        buckets: Ints,
        rewards: Floats,
        names: Sequence[object],
        split: Split | None = None,
    ) -> None:
        """`add` for columns that are already checked: `hash_users` values and bucket numbers."""
        zeros = np.zeros(len(users), np.int64)
        visits = Visits(users, buckets, rewards, zeros + 1, names, [split or self.shares], zeros)
        self.count(visits, entries(visits), rewards)

    def count(self, visits: Visits, added: Entries, slot_rewards: Floats, times: Ints | None = None) -> None:
        size = len(visits.users)
        add(self.totals[None], self.cells[None], np.zeros(size, np.int64), visits, added, np.ones(size))
        if visits.before is None:
            note_users(self.sketches, visits.buckets, visits.users)
            self.split_check.add(visits, times)
        self.largest.add(visits)
        self.only_clicks = self.only_clicks and bool(((slot_rewards == 0) | (slot_rewards == 1)).all())

    def merge(self, other: RelativeCtr) -> None:
        """Take in everything that `other` has counted. The two may have seen the same users."""
        self.totals += other.totals
        self.cells += other.cells
        self.uncapped += other.uncapped
        np.maximum(self.sketches, other.sketches, out=self.sketches)
        self.split_check.merge(other.split_check)
        self.largest.keep(other.largest.found)
        self.only_clicks &= other.only_clicks

    @property
    def unit(self) -> str:
        return "clicks" if self.only_clicks else "reward"

    def report(self) -> dict[str, Any]:
        """`{"buckets", "verdict", "alarms", "unit", "capped"}`, with `None` for what cannot be known yet."""
        sums = caps.capped(self.cells).reshape(-1, *self.uncapped.shape).sum(0) + self.uncapped
        report = compare(self.totals, sums, self.split_check.newest, self.unit)
        for name, figures in report["buckets"].items():
            figures["users"] = distinct(self.sketches[BUCKETS.index(name)])
        alarms = self.split_check.alarms()
        if report["verdict"]["state"] == "loss":
            alarms.append(alarm("loss", report["verdict"]["text"]))
        capped = caps.describe(self.cells[:, POOLED], self.largest)
        return report | {"alarms": alarms, "unit": self.unit, "capped": capped}


def _listed(column: Any) -> Any:
    """Arrays and data-frame columns as lists of plain values."""
    return np.asarray(column).tolist() if hasattr(column, "__array__") else column


def _ids(users: Any) -> list[str | int | None]:
    users = _listed(users)
    try:
        return msgspec.convert(users, list[str | int | None])
    except msgspec.ValidationError:
        pass
    try:
        return msgspec.convert([_plain_id(user) for user in users], list[str | int | None])
    except (msgspec.ValidationError, TypeError) as error:
        raise InputError(f"users must be a sequence of strings, integers or None: {error}") from None


def _plain_id(user: object) -> object:
    """NumPy scalars, and the floats that a column of integers with missing values turns into."""
    user = user.item() if isinstance(user, np.generic) else user
    if isinstance(user, float) and (user != user or user.is_integer()):
        return int(user) if user == user else None
    return user


def _codes(buckets: Any) -> Ints:
    codes = {name: code for code, name in enumerate(BUCKETS)}
    try:
        return np.fromiter(map(codes.__getitem__, _listed(buckets)), np.int64)
    except (KeyError, TypeError) as error:
        raise InputError(f"buckets must be a sequence of {', '.join(BUCKETS)}: got {error}") from None


def _rewards(rewards: ArrayLike) -> Floats:
    try:
        values = np.ascontiguousarray(rewards, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"rewards must be numbers: {error}") from None
    if values.ndim != 1:
        raise InputError(f"rewards must be one number an impression, not of shape {values.shape}")
    for row in np.flatnonzero(~(np.abs(values) <= MAX_REWARD))[:1]:
        raise InputError(f"rewards[{row}] is {values[row]}: it must be finite and within ±{MAX_REWARD:g}")
    return values
