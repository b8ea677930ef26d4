"""The arms that may be shown. A change costs one arm's work, whatever the pool's size."""

import heapq
import threading
from typing import NamedTuple

import msgspec
import numpy as np

from banditstream.arrays import Floats, Ints, with_room
from banditstream.engine.descriptions import Descriptions
from banditstream.errors import InputError
from banditstream.features.choice import AsItComes
from banditstream.features.encoders import Encoder
from banditstream.features.listing import listings_of
from banditstream.formats.decisions import arm_term, pool_number
from banditstream.formats.events import Arm, decode
from banditstream.formats.records import Records, Rejected

NEVER_MS = 2**62

# The arms that a call listed, changed or took out, each with its latest features.
Edits = dict[str, Floats]


class Lineup(NamedTuple):
    """A copy of the pool at one moment. A position's stamp differs whenever what stands there does."""

    ids: list[str]
    features: Floats
    stamps: Ints


class Pool:
    """Follows the arms topic. Arms stand at the positions 0 to `size`; the last fills any gap.

    One thread changes it, and any other may take a `lineup`.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.ids: list[str] = []
        self.positions: dict[str | int, int] = {}  # an id such as "7" is also found as 7
        self.offsets: dict[int, int] = {}  # by partition of the arms topic: the next to read
        self.edits = 0
        self.descriptions = Descriptions() if isinstance(encoder, AsItComes) else None
        self.encoder = encoder
        self._features: Floats = np.zeros((0, encoder.dim))
        self._stamps: Ints = np.zeros(0, np.int64)
        self._expiries: dict[str, int] = {}
        self._due: list[tuple[int, str]] = []  # a heap, which may also hold expiries that were replaced
        self._terms = 0
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return len(self.ids)

    @property
    def form(self) -> tuple[int, str]:
        """Pools of one form make the same of any record."""
        return self.encoder.dim, self.encoder.fingerprint

    @property
    def features(self) -> Floats:
        return self._features[: self.size]

    @property
    def stamps(self) -> Ints:
        return self._stamps[: self.size]

    @property
    def number(self) -> int:
        """Depends only on the set of ids."""
        return pool_number(self._terms)

    @property
    def passed(self) -> int:
        """How far the arms topic has been read."""
        return sum(self.offsets.values())

    @property
    def next_expiry_ms(self) -> int:
        """No arm expires before this."""
        return self._due[0][0] if self._due else NEVER_MS

    def expiry_ms(self, arm: str) -> int | None:
        return self._expiries.get(arm)

    def renew_lock(self) -> None:
        """In the child of a fork, where a thread that was taking a `lineup` no longer exists."""
        self._lock = threading.Lock()

    def lineup(self) -> Lineup:
        with self._lock:
            return Lineup(self.ids[:], self.features.copy(), self.stamps.copy())

    def start_from(self, other: Pool) -> None:
        """Take over the arms of another pool, and its place in the topic."""
        with self._lock:
            for arm, features in zip(other.ids, other.features, strict=True):
                self.put(arm, features, other.expiry_ms(arm))
            self.offsets = dict(other.offsets)
            if self.descriptions and other.descriptions:
                self.descriptions.update(other.descriptions.changes(whole=True))

    def read(self, records: Records) -> tuple[Edits, list[Rejected]]:
        """Apply arm records in order. One that is unusable leaves its arm as it was."""
        arms, causes = {}, {}
        for row, value in enumerate(records.values):
            try:
                arms[row] = decode(Arm, value) if value is not None else _tombstone(records.key(row))
            except InputError as error:
                causes[row] = str(error)
        edits: Edits = {}
        listings = listings_of(list(arms.values()), self.encoder) if arms else []
        with self._lock:
            for (row, arm), listing in zip(arms.items(), listings, strict=True):
                name = str(arm.id)
                if isinstance(listing, InputError):
                    causes[row] = str(listing)
                elif listing is not None:
                    self.put(name, *listing)
                    self._describe(name, msgspec.json.encode(arm.features))
                    edits[name] = listing.features
                elif name in self.positions:
                    edits[name] = self.remove(name)
                else:
                    self._describe(name, None)
            self.offsets.update(zip(records.partitions.tolist(), (records.offsets + 1).tolist(), strict=True))
        return edits, [Rejected.at(records, row, causes[row]) for row in sorted(causes)]

    def expire(self, clock_ms: int) -> Edits:
        edits: Edits = {}
        while self.next_expiry_ms <= clock_ms:
            expires_ms, arm = heapq.heappop(self._due)
            if self._expiries.get(arm) == expires_ms:
                with self._lock:
                    edits[arm] = self.remove(arm)
        return edits

    def put(self, arm: str, features: Floats, expires_ms: int | None) -> None:
        if (position := self.positions.get(arm)) is None:
            position = self.size
            self._features = with_room(self._features, position + 1)
            self._stamps = with_room(self._stamps, position + 1)
            self.ids.append(arm)
            self._terms += arm_term(arm)
        self._place(arm, position, features)
        if expires_ms is None:
            self._expiries.pop(arm, None)
        elif expires_ms != self._expiries.get(arm):
            self._expiries[arm] = expires_ms
            heapq.heappush(self._due, (expires_ms, arm))
            if len(self._due) > 2 * len(self._expiries) + 64:
                self._due = sorted((ms, each) for each, ms in self._expiries.items())

    def remove(self, arm: str) -> Floats:
        """Returns the features that it had."""
        position, last = self.positions[arm], self.ids.pop()
        features: Floats = self._features[position].copy()
        for spelling in _spellings(arm):
            del self.positions[spelling]
        self._expiries.pop(arm, None)
        self._terms -= arm_term(arm)
        self._describe(arm, None)
        self.edits += 1
        if last != arm:
            self.ids[position] = last
            self._place(last, position, self._features[self.size])
        return features

    def _describe(self, arm: str, features: bytes | None) -> None:
        if self.descriptions:
            self.descriptions.note(arm, features)
            self.edits += 1

    def _place(self, arm: str, position: int, features: Floats) -> None:
        self.edits += 1
        self._features[position], self._stamps[position] = features, self.edits
        for spelling in _spellings(arm):
            self.positions[spelling] = position


def _spellings(arm: str) -> tuple[str | int, ...]:
    return (arm, int(arm)) if arm.removeprefix("-").isdecimal() and str(int(arm)) == arm else (arm,)


def _tombstone(key: bytes | None) -> Arm:
    if not key:
        raise InputError("a tombstone needs the arm's id as its key")
    return Arm(key.decode(errors="replace"), retired=True)
