"""Which arms exist, and which of them may be shown."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.errors import InputError
from banditstream.features.encoders import Encoder
from banditstream.features.listing import listing_of
from banditstream.formats.decisions import arm_term, pool_number
from banditstream.formats.events import Arm, decode
from banditstream.formats.records import Records, Rejected
from banditstream.formats.text import Text, json_column

_NEVER = 2**62


class Arms:
    """Small numbers for the arms that anything still refers to, with their latest features.

    `versions` orders features: it is the offset in the arms topic that they came from.
    """

    def __init__(self, arm_dim: int) -> None:
        self.numbers: dict[str, int] = {}
        self.ids: list[str] = []
        self.features: Floats = np.zeros((0, arm_dim))
        self.versions: list[int] = []
        self._free: list[int] = []
        self._text: Text | None = None

    def number(self, arm: str) -> int:
        if arm not in self.numbers:
            if not self._free:
                self._grow()
            number = self.numbers[arm] = self._free.pop()
            self.ids[number], self.features[number], self.versions[number] = arm, 0.0, -1
            self._text = None
        return self.numbers[arm]

    def describe(self, number: int, features: Floats, version: int) -> None:
        self.features[number], self.versions[number] = features, version

    @property
    def text(self) -> Text:
        """Each number's id as JSON."""
        if self._text is None:
            self._text = json_column(self.ids).with_commas()
        return self._text

    def keep_only(self, used: Iterable[Ints]) -> None:
        """Free every number that is in none of these arrays."""
        wanted = np.zeros(len(self.ids), np.bool_)
        for numbers in used:
            wanted[numbers] = True
        self.numbers = {arm: number for arm, number in self.numbers.items() if wanted[number]}
        self._free = np.flatnonzero(~wanted)[::-1].tolist()

    def _grow(self) -> None:
        more = max(len(self.ids), 32)
        self._free = list(range(len(self.ids), len(self.ids) + more))[::-1]
        self.ids += [""] * more
        self.versions += [-1] * more
        self.features = np.concatenate([self.features, np.zeros((more, self.features.shape[1]))])


class Lineup:
    """The pool at one moment, sorted by id so that every worker has the same order."""

    def __init__(self, ids: Iterable[str], arms: Arms) -> None:
        self.ids = sorted(ids)
        self.numbers: Ints = np.array([arms.numbers[arm] for arm in self.ids], np.int64)
        self.version = pool_number(sum(map(arm_term, self.ids)))

    @cached_property
    def positions(self) -> dict[str | int, int]:
        """Where each id stands. An id such as "7" is also found as 7."""
        found: dict[str | int, int] = {arm: at for at, arm in enumerate(self.ids)}
        for at, arm in enumerate(self.ids):
            if arm.removeprefix("-").isdecimal() and str(int(arm)) == arm:
                found[int(arm)] = at
        return found


class Pool:
    """Follows the arms topic.

    `progress` (records passed, latest expiry applied) only grows; workers compare it to learn
    whether all of them have seen an arm leave.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.arms = Arms(encoder.dim)
        self.rejected: list[Rejected] = []
        self.changes = 0
        self.next_expiry_ms = _NEVER
        self._encoder = encoder
        self._expiries: dict[str, int] = {}
        self._positions: dict[int, int] = {}
        self._expired_ms = 0
        self._lineup: Lineup | None = None

    @property
    def lineup(self) -> Lineup:
        if self._lineup is None:
            self._lineup = Lineup(self._expiries, self.arms)
        return self._lineup

    @property
    def progress(self) -> tuple[int, int]:
        return sum(self._positions.values()), self._expired_ms

    def read(self, records: Records) -> None:
        """Apply arm records in order. One that is unusable leaves its arm as it was."""
        for row, value in enumerate(records.values):
            offset = int(records.offsets[row])
            self._positions[int(records.partitions[row])] = offset + 1
            try:
                self._apply(decode(Arm, value) if value is not None else _tombstone(records.key(row)), offset)
            except InputError as error:
                self.rejected.append(Rejected.at(records, row, str(error)))
            self._changed()

    def expire(self, clock_ms: int) -> None:
        if clock_ms < self.next_expiry_ms:
            return
        self._expired_ms = max([self._expired_ms, *(ms for ms in self._expiries.values() if ms <= clock_ms)])
        self._expiries = {arm: ms for arm, ms in self._expiries.items() if ms > clock_ms}
        self.next_expiry_ms = min(self._expiries.values(), default=_NEVER)
        self._changed()

    def _changed(self) -> None:
        self._lineup = None
        self.changes += 1

    def _apply(self, arm: Arm, offset: int) -> None:
        listing = listing_of(arm, self._encoder)
        if listing is None:
            self._expiries.pop(str(arm.id), None)
            return
        expires = listing.expires_ms or _NEVER
        self.arms.describe(self.arms.number(str(arm.id)), listing.features, offset)
        self._expiries[str(arm.id)] = expires
        self.next_expiry_ms = min(self.next_expiry_ms, expires)


def _tombstone(key: bytes | None) -> Arm:
    if not key:
        raise InputError("a tombstone needs the arm's id as its key")
    return Arm(key.decode(errors="replace"), retired=True)
