"""The records of the ledger topic: what a shard keeps of its clicked slots. See docs/formats.md."""

import hashlib

import msgspec
from msgspec import Struct

VERSION = 2
# A key is one of these, and then a decision's `seq` or a `shopper_key`.
ACCOUNT, OUTCOME, SHOPPER, SEAL = b"a", b"o", b"s", b"z"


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


class Seal(Struct, array_like=True, tag=f"seal/{VERSION}"):
    """Ends each change of a partition. A shard's checkpoint names the latest."""

    serial: int
    records: int  # the other keys that have a value
    final_ms: int
    tides: list[tuple[int, int]]  # what each shard last announced


encode = msgspec.msgpack.Encoder().encode
decode_account = msgspec.msgpack.Decoder(Account).decode
decode_shopper = msgspec.msgpack.Decoder(Shopper).decode
decode_seal = msgspec.msgpack.Decoder(Seal).decode


def deed_of(event: str, event_id: int | str | None, ts: int, worth: float) -> Deed:
    order = "" if event_id is None else str(event_id)
    return Deed(
        int.from_bytes(_digest(8, event, order)), int.from_bytes(_digest(8, order)) if order else 0, ts, worth
    )


def shopper_key(user: int | str | None, arm: int | str | None) -> bytes:
    return SHOPPER + _digest(16, str(user), str(arm))


def shopper_home(key: bytes, shards: int) -> int:
    return int.from_bytes(key[1:]) % shards


def _digest(size: int, *parts: str) -> bytes:
    return hashlib.blake2b(encode(parts), digest_size=size).digest()
