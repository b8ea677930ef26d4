"""Each arm's lifted figures (where the model chose it) and its base figures (in the holdout)."""

from collections.abc import Mapping
from itertools import repeat

import msgspec
import numpy as np

from banditstream.arrays import Floats, Hashes, Ints
from banditstream.formats.decisions import DEPLOY, HOLDOUT, LEARN
from banditstream.formats.text import hash_ids
from banditstream.kernel_cache import kernel
from banditstream.sidecar.decode import Columns
from banditstream.sidecar.stored import Stored
from banditstream.sidecar.visits import REWARD, SHOWN, Split, Visits, share_against

KEPT_ARMS = 100_000
CROWDED_ARMS = 120_000  # time to ask which arms are retired, and to make room
MAX_ARMS = 150_000  # past this, room is made without asking
BASE, LIFTED = 0, 1
_GROUPS = 16
_BY_ROW = ("keys", "named", "last_ms", "heat", "column", "totals", "sums")
_decode_ids = msgspec.json.Decoder(int | str).decode_lines


def arm_weights(split: Split | None) -> tuple[float, float]:
    """Of the base side and of the lifted side."""
    return share_against(split, [HOLDOUT], [LEARN, DEPLOY]), share_against(split, [LEARN, DEPLOY], [HOLDOUT])


class ArmTable(Stored):
    """A row for each arm. The arrays have room for more rows than there are `ids`."""

    STORED = ("ids", "dropped", *_BY_ROW)

    def __init__(self) -> None:
        self.ids: list[str] = []
        self.dropped = np.zeros((2, 2))  # the totals of arms that made room
        self.keys = np.zeros(0, np.uint64)
        self.named = np.zeros(0, np.bool_)  # False until the row has its whole id
        self.last_ms = np.zeros(0, np.int64)
        self.heat = np.zeros(0)  # times chosen of late
        self.column = np.zeros(0, np.int64)  # in the charts; 0 for none
        self.totals = np.zeros((0, 2, 2))
        self.sums = np.zeros((0, 2, _GROUPS, 2))  # weighted like any comparison
        self._index: Ints | None = None

    def add(self, columns: Columns, trust: Floats) -> Ints:
        """Count the arms shown. Returns the row of each slot."""
        visits, keys = columns.visits, _keys(columns)
        rows = self._rows(keys)
        if (rows < 0).any():
            self.append(np.unique(keys[rows < 0]))
            rows = self._rows(keys)
        if len(slots := np.flatnonzero(~self.named[rows])):
            unnamed, first = np.unique(rows[slots], return_index=True)
            ids = _decode_ids(columns.arms.take(slots[first]).data.tobytes())
            for row, arm in zip(unnamed.tolist(), ids, strict=True):
                self.ids[row] = str(arm)
            self.named[unnamed] = True
        sides, trust = _sides(visits, trust)
        _add(self.totals, self.sums, rows, visits.users, sides, trust, visits.slots, columns.slot_rewards)
        self.last_ms[rows] = columns.ts.max()
        return rows

    def correct(self, gains: Columns, trust: Floats) -> None:
        """Add to the rewards of slots that have been counted."""
        visits, rows = gains.visits, self._rows(_keys(gains))
        (sides, trust), of = _sides(visits, trust), np.repeat(np.arange(len(trust)), visits.slots)
        for slot in np.flatnonzero((sides[of] >= 0) & (gains.slot_rewards != 0)).tolist():
            row, visit, gain = rows[slot], of[slot], gains.slot_rewards[slot]
            (self.dropped if row < 0 else self.totals[row])[sides[visit], REWARD] += gain
            if row >= 0:
                self.sums[row, sides[visit], visits.users.item(visit) % _GROUPS, REWARD] += (
                    trust[visit] * gain
                )

    def append(self, keys: Hashes) -> None:
        first, last = len(self.ids), len(self.ids) + len(keys)
        if last > len(self.keys):
            self._lay_out(np.arange(first), last + last // 4)
        self.keys[first:last] = keys
        self.ids += [""] * len(keys)
        if self._index is not None:
            _insert(self._index, self.keys, first, last)

    def make_room(self, pool: Mapping[str, bool]) -> None:
        """Go down to `KEPT_ARMS`. `pool` says of each arm that it knows whether it is live.

        Retired arms go first and live ones last; among equals, those not shown for longest.
        """
        size = len(self.ids)
        if size > KEPT_ARMS:
            standing = np.fromiter(map(pool.get, self.ids, repeat(0.5)), np.float64, size)
            order = np.lexsort((self.last_ms[:size], standing))
            self.dropped += self.totals[order[:-KEPT_ARMS]].sum(0)
            kept = np.sort(order[-KEPT_ARMS:])
            self.ids = list(map(self.ids.__getitem__, kept.tolist()))
            self._lay_out(kept, CROWDED_ARMS)

    def _lay_out(self, rows: Ints, room: int) -> None:
        for name in _BY_ROW:
            old = getattr(self, name)
            new = np.zeros((room, *old.shape[1:]), old.dtype)
            np.take(old, rows, 0, new[: len(rows)], "clip")
            setattr(self, name, new)
        self._index = None

    def _rows(self, keys: Hashes) -> Ints:
        if self._index is None:
            self._index = np.full(4 << len(self.keys).bit_length(), -1)
            _insert(self._index, self.keys, 0, len(self.ids))
        return _find(self._index, self.keys, keys)


def _keys(columns: Columns) -> Hashes:
    return hash_ids(columns.arms, 0) | np.uint64(1)


def _sides(visits: Visits, trust: Floats) -> tuple[Ints, Floats]:
    """Each visit's side, or -1, and its weight there."""
    weights = np.array([arm_weights(split) for split in visits.splits])
    sides = np.where(visits.buckets == HOLDOUT, BASE, np.where(visits.buckets <= DEPLOY, LIFTED, -1))
    return sides, trust * weights[visits.split_of, sides]


@kernel()
def _place(index: Ints, known: Hashes, key: np.uint64) -> int:
    """Where the open-addressed index has this key's row, or would have."""
    last = len(index) - 1
    at = np.int64(key >> np.uint64(32)) & last
    while index[at] >= 0 and known[index[at]] != key:
        at = (at + 1) & last
    return int(at)


@kernel()
def _insert(index: Ints, known: Hashes, first: int, last: int) -> None:
    for row in range(first, last):
        index[_place(index, known, known[row])] = row


@kernel()
def _find(index: Ints, known: Hashes, keys: Hashes) -> Ints:
    rows = np.empty(len(keys), np.int64)
    for slot in range(len(keys)):
        rows[slot] = index[_place(index, known, keys[slot])]
    return rows


@kernel()
def _add(
    totals: Floats,
    sums: Floats,
    rows: Ints,
    users: Hashes,
    sides: Ints,
    weights: Floats,
    slots: Ints,
    rewards: Floats,
) -> None:
    first = 0
    for visit in range(len(users)):
        side, group = sides[visit], users[visit] % np.uint64(_GROUPS)
        if side >= 0:
            for slot in range(first, first + slots[visit]):
                totals[rows[slot], side, SHOWN] += 1
                totals[rows[slot], side, REWARD] += rewards[slot]
                sums[rows[slot], side, group, SHOWN] += weights[visit]
                sums[rows[slot], side, group, REWARD] += weights[visit] * rewards[slot]
        first += slots[visit]
