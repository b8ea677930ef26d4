"""Each arm's lifted CTR (where the model chose it) against its base CTR (in the holdout)."""

from typing import Any

import numpy as np
import orjson
from numba import njit

from banditstream.arrays import Floats, Hashes, Ints
from banditstream.formats.decisions import DEPLOY, HOLDOUT
from banditstream.formats.text import hash_ids
from banditstream.sidecar.decode import Columns
from banditstream.sidecar.interval import REWARD, SHOWN, counts, ratio

MAX_ARMS = 512
OTHER = MAX_ARMS  # the row of every arm that has none of its own
_GROUPS = 16
_MAX_LABEL = 80
_BASE, _LIFTED = 0, 1


class ArmTable:
    """Rows for the `MAX_ARMS` arms shown most of late. The rest are summed in the row `OTHER`."""

    def __init__(self) -> None:
        self.labels: list[str | None] = [None] * MAX_ARMS  # None marks a free row
        self.keys = np.zeros(MAX_ARMS, np.uint64)
        self.heat = np.zeros(MAX_ARMS + 1)  # times shown, fading whenever room is made
        self.sums = np.zeros((MAX_ARMS + 1, 2, _GROUPS, 2))

    def add(self, columns: Columns) -> tuple[Ints, Ints]:
        """Count the arms shown. Returns the row of each slot, and the rows that were emptied to make room."""
        keys = hash_ids(columns.arms, 0) | np.uint64(1)  # 0 marks a free row
        rows = _find(self.keys, keys)
        self.heat += np.bincount(rows, minlength=MAX_ARMS + 1)
        emptied = np.zeros(0, np.int64)
        missing = np.flatnonzero(rows == OTHER)
        if len(missing):
            new, first, shown = np.unique(keys[missing], return_index=True, return_counts=True)
            if len(new) > self.labels.count(None):
                emptied = self._make_room()
            data, starts = columns.arms
            free = np.flatnonzero(self.keys == 0)
            for row, arm in zip(free.tolist(), np.argsort(-shown, kind="stable").tolist(), strict=False):
                slot = missing[first[arm]]
                label = orjson.loads(data[starts[slot] : starts[slot + 1]].tobytes().decode(errors="replace"))
                self.labels[row] = label if len(label) <= _MAX_LABEL else f"{label[:60]}…{label[-19:]}"
                self.keys[row], self.heat[row] = new[arm], shown[arm]
            rows = _find(self.keys, keys)
        _add(self.sums, rows, columns.users, columns.buckets, columns.slots, columns.slot_rewards)
        return rows, emptied

    def _make_room(self) -> Ints:
        used = np.flatnonzero(self.keys)
        coldest: Ints = used[np.argsort(-self.heat[used], kind="stable")][MAX_ARMS * 7 // 8 :]
        self.sums[OTHER] += self.sums[coldest].sum(0)
        self.sums[coldest] = self.keys[coldest] = 0
        for row in coldest.tolist():
            self.labels[row] = None
        self.heat *= 0.9
        return coldest

    def report(self) -> dict[str, Any]:
        """`arms`, the most shown first, and `other_arms`."""
        totals = self.sums.sum(2)
        ratios = ratio(self.sums[:, _LIFTED], self.sums[:, _BASE]).fields()

        def sides(row: int) -> dict[str, Any]:
            return {"base": counts(*totals[row, _BASE]), "lifted": counts(*totals[row, _LIFTED])}

        shown = totals[..., SHOWN].sum(1)
        rows = sorted(np.flatnonzero(shown[:OTHER]).tolist(), key=lambda row: (-shown[row], self.labels[row]))
        arms = [
            {"id": self.labels[row], **sides(row), **{name: part[row] for name, part in ratios.items()}}
            for row in rows
        ]
        return {"arms": arms, "other_arms": sides(OTHER)}


@njit(cache=True)
def _find(known: Hashes, keys: Hashes) -> Ints:
    """The row of each key, by way of an open-addressed index that is at most a quarter full."""
    size = 4 * MAX_ARMS
    index = np.empty(size, np.int64)
    index[:] = OTHER
    for row in range(MAX_ARMS):
        if known[row]:
            at = np.int64(known[row] >> np.uint64(32)) % size
            while index[at] != OTHER:
                at = (at + 1) % size
            index[at] = row
    rows = np.empty(len(keys), np.int64)
    for slot in range(len(keys)):
        at = np.int64(keys[slot] >> np.uint64(32)) % size
        while index[at] != OTHER and known[index[at]] != keys[slot]:
            at = (at + 1) % size
        rows[slot] = index[at]
    return rows


@njit(cache=True)
def _add(sums: Floats, rows: Ints, users: Hashes, buckets: Ints, slots: Ints, rewards: Floats) -> None:
    first = 0
    for outcome in range(len(users)):
        if buckets[outcome] <= DEPLOY:
            side = _BASE if buckets[outcome] == HOLDOUT else _LIFTED
            group = users[outcome] % np.uint64(_GROUPS)
            for slot in range(first, first + slots[outcome]):
                sums[rows[slot], side, group, SHOWN] += 1
                sums[rows[slot], side, group, REWARD] += rewards[slot]
        first += slots[outcome]
