"""The records of the lessons topic: all that changes the model, in one order. See docs/formats.md."""

import msgspec
from msgspec import Struct

from banditstream.arrays import Floats, Ints
from banditstream.formats import text
from banditstream.formats.packing import unpack_floats
from banditstream.formats.records import Outgoing, Records, decode_own
from banditstream.formats.text import Text

VERSION = 2
USER_SEED = 0x5D5

Columns = tuple[bytes, bytes]  # of contexts and of arms: eight bytes a column, the first four for its field


class Encoded(Struct, array_like=True, kw_only=True):
    """Holds contexts or arms' features. Under a schema, it ends with what their columns mean."""

    columns: Columns | None = None


class Opened(Encoded, tag=f"opened/{VERSION}"):
    """Windows that will train the model. Its columns are in the forms of `packing`."""

    cells: list[tuple[str, int]]  # each distinct arm and slot
    places: bytes  # 32 bits for each slot of each window: its cell
    sizes: bytes  # 8 bits a window: its number of slots
    contexts: bytes
    decided: bytes


class Examples(Struct, array_like=True):
    """For the wide model: a row of hashed features for each window's context, then for each slot's arm."""

    places: bytes  # 32 bits a slot: the arm's place among the candidates
    sizes: bytes  # 16 bits a row: its number of features
    keys: bytes
    values: bytes


class Closed(Opened, tag=f"closed/{VERSION}"):
    """The same windows, when they have closed."""

    rewards: bytes  # for each slot, and infinite if that slot alone was not shown
    counts: bytes  # 8 bits a window: 0 if it is excluded
    ts: bytes
    users: bytes  # see `user_keys`
    examples: Examples | None = None


class Corrected(Closed, tag=f"corrected/{VERSION}"):
    """Windows that closed earlier, and whose rewards have since changed. It closes and counts nothing."""

    before: bytes = b""  # the rewards that were last taught, as `rewards` has them


class Progress(Struct, array_like=True, tag=f"progress/{VERSION}"):
    """These shards will open no more windows with the pool as it was before this offset and event time."""

    shards: list[int]
    of: int
    arms_passed: int
    clock_ms: int
    final_ms: int | None = None  # if rewards may be corrected: not those of windows decided before this


class Fold(Encoded, tag=f"fold/{VERSION}"):
    """From the learner itself: retired arms, with their features, that go into the archive."""

    arms: list[str]
    features: bytes


class Recount(Struct, array_like=True, tag=f"recount/{VERSION}"):
    """Decisions were lost, so some windows will never be closed. Those now open are no longer counted."""


class Blob(Struct, frozen=True):
    """Where some statistics stand in the model topic, outside its journal."""

    name: str
    stamp: int
    model_from: int
    parts: int


BLANK = Blob("", 0, 0, 0)  # statistics that have learned nothing, which need no records


class Awaited(Encoded, tag=f"awaited/{VERSION}"):
    """From `model import`: arms, with their features, that may yet be published until this time."""

    arms: list[str]
    features: bytes
    until_ms: int


class Seed(Struct, array_like=True, tag=f"seed/{VERSION}"):
    """From `model import`: statistics to add."""

    blob: Blob


class Forget(Struct, array_like=True, tag=f"forget/{VERSION}", frozen=True):
    """From `model forget`: the impressions of this range of `ts`, or only one user's, must teach nothing."""

    since_ms: int
    until_ms: int
    user: int | None = None


Lesson = Opened | Closed | Corrected | Progress | Fold | Recount | Awaited | Seed | Forget
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Lesson).decode


Addressed = tuple[str, Lesson]  # with its placement, which is its record's key
_FOR_ALL = (Progress, Recount, Forget)  # unless they name a placement


def outgoing(lessons: list[Lesson], placement: str = "") -> Outgoing:
    return addressed([(placement, lesson) for lesson in lessons])


def addressed(lessons: list[Addressed]) -> Outgoing:
    keys, values = [name or None for name, _ in lessons], [_encode(lesson) for _, lesson in lessons]
    return Outgoing("lessons", keys, values, [0] * len(lessons))


def decode_addressed(records: Records) -> list[Addressed]:
    return [((records.key(row) or b"").decode(), lesson) for row, lesson in enumerate(decode(records))]


def is_for_all(placement: str, lesson: Lesson) -> bool:
    return not placement and isinstance(lesson, _FOR_ALL)


def decode(records: Records) -> list[Lesson]:
    return decode_own(records, _decode)


def features_by_arm(lesson: Fold | Awaited) -> dict[str, Floats]:
    flat = unpack_floats(lesson.features)
    return dict(
        zip(lesson.arms, flat.reshape(len(lesson.arms), len(flat) // max(len(lesson.arms), 1)), strict=True)
    )


def user_keys(users: Text) -> Ints:
    """A 64-bit hash of each row of a `json_column` of strings, and 0 for null or an empty one."""
    named = (users.data[users.starts[:-1]] == ord('"')) & (users.starts[1:] - users.starts[:-1] > 3)
    keys: Ints = text.hash_ids(users, USER_SEED).view("<i8") * named
    return keys
