"""The records of the ledger topic: what a shard keeps of its clicked slots. See docs/formats.md."""

import hashlib
from compression import zstd
from functools import lru_cache

import msgspec
from msgspec import Struct

VERSION = 2
# A key is one of these, and then a decision's `seq`, a `shopper_key`, or a `user_digest`.
ACCOUNT, OUTCOME, SHOPPER, ERASURE, SEAL = b"a", b"o", b"s", b"e", b"z"
_PLAIN_BYTES = 512  # a shorter outcome gains too little from compression


class Deed(Struct, array_like=True, frozen=True, gc=False):
    """An event that has a worth. Those with the same `name` are repeats of each other."""

    name: int  # a hash of its `event` and `event_id`
    order: int  # a hash of its `event_id`, or 0
    ts: int
    worth: float


class Place(Struct, array_like=True, frozen=True, order=True, gc=False):
    """One slot of one decision."""

    shard: int
    seq: int
    slot: int


class Entry(Struct, array_like=True, frozen=True, gc=False):
    slot: int
    deed: Deed
    by_user: bool  # or else it named the impression


class Account(Struct, array_like=True, tag=f"account/{VERSION}", gc=False):
    """The events of one decision."""

    decided_ms: int
    id: str
    user: bytes  # a `user_digest`, or empty
    ts: int
    entries: list[Entry]
    rewards: list[float] | None = None  # as last written to the outcomes, once the window has closed
    revision: int = 0


class Touch(Struct, array_like=True, frozen=True, gc=False):
    """When a slot was first clicked."""

    place: Place
    ts: int
    decided_ms: int


class Errand(Struct, array_like=True, gc=False):
    """An event that named a user and an arm, and the slot that has it."""

    deed: Deed
    arrived_ms: int
    place: Place | None = None


class Shopper(Struct, array_like=True, tag=f"shopper/{VERSION}", gc=False):
    """What one user did about one arm."""

    touches: list[Touch]
    errands: list[Errand]


class Erasure(Struct, array_like=True, tag=f"erasure/{VERSION}", gc=False):
    """Nothing is to be kept of this user's impressions from before this time. The relay carries it too."""

    user: bytes
    until_ms: int


class Seal(Struct, array_like=True, tag=f"seal/{VERSION}"):
    """Ends each change of a partition. A shard's checkpoint names the latest."""

    serial: int
    records: int  # the other keys that have a value
    final_ms: int
    tides: list[tuple[int, int]]  # what each shard last announced


encode = msgspec.msgpack.Encoder().encode
decode_account = msgspec.msgpack.Decoder(Account).decode
decode_shopper = msgspec.msgpack.Decoder(Shopper).decode
decode_erasure = msgspec.msgpack.Decoder(Erasure).decode
decode_seal = msgspec.msgpack.Decoder(Seal).decode


def pack_outcome(outcome: bytes) -> bytes:
    return outcome if len(outcome) <= _PLAIN_BYTES else zstd.compress(outcome, 1)


def unpack_outcome(value: bytes) -> bytes:
    return value if value[:1] == b"{" else zstd.decompress(value)


def deed_of(event: str, event_id: int | str | None, ts: int, worth: float) -> Deed:
    return Deed(*_names(event, "" if event_id is None else str(event_id)), ts, worth)


@lru_cache(256)
def _names(event: str, order: str) -> tuple[int, int]:
    return int.from_bytes(_digest(event, order)), int.from_bytes(_digest(order)) if order else 0


def user_digest(user: int | str) -> bytes:
    return _digest(str(user))


def shopper_key(user: bytes, arm: int | str | None) -> bytes:
    return SHOPPER + user + _digest(user, str(arm))


def shopper_home(key: bytes, shards: int) -> int:
    return int.from_bytes(key[-8:]) % shards


def _digest(*parts: str | bytes) -> bytes:
    return hashlib.blake2b(encode(parts), digest_size=8).digest()
