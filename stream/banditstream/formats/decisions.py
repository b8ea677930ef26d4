"""The one schema of a decision and of its outcome. docs/formats.md explains each field."""

import hashlib
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from banditstream.formats.events import Features, Time

VERSION = 1

HOLDOUT, LEARN, DEPLOY, SHADOW, CONTROL = range(5)
BUCKETS = ("holdout", "learn", "deploy", "shadow", "control")
Bucket = Literal["holdout", "learn", "deploy", "shadow", "control"]

_Ids = tuple[int | str, ...]
_SUMMED = 1 << 48


class Decision(msgspec.Struct, gc=False, kw_only=True):
    """A record of the decisions topic or, with `rewards`, of the outcomes topic.

    Files may be written by hand, so all but `arms` is optional here, and each reader checks what it needs.
    """

    id: int | str | None = None
    user: int | str | None = None
    ts: Time | None = None
    placement: Annotated[str, Meta(max_length=256)] | None = None
    bucket: Bucket | None = None
    arms: _Ids
    propensities: tuple[float | None, ...] | None = None
    context: Features | None = None
    candidates: tuple[int | str | dict[str, Any], ...] | None = None
    arm_features: dict[str, Features | None] | None = None  # the records of the arms shown, by id
    would_choose: _Ids | None = None
    policy: str | None = None
    logged: bool = False
    deferred: bool = False
    slot_ids: _Ids | None = None
    pin: dict[str, int] | None = None
    stale: bool = False
    v: int = VERSION
    split: tuple[float, float, float, float] | None = None  # the shares of holdout, learn, deploy and control
    pool: int | str | None = None
    pool_size: Annotated[int, Meta(ge=0, le=10**9)] | None = None
    model: int = 0
    decided: int = 0
    seq: int = -1
    rewards: tuple[float, ...] | None = None
    not_shown: tuple[int, ...] | None = None  # slots, counted from 0
    excluded: str | None = None


def part_of_decision(*names: str, raw: tuple[str, ...] = (), frozen: bool = False) -> Any:
    """A struct type with only these fields of `Decision`. Decoding it skips the others, which is faster.

    The `raw` fields come last, as undecoded JSON: for values that most records of a batch share.
    """
    fields = {field.name: field for field in msgspec.structs.fields(Decision)}
    wanted = [(name, fields[name].type, fields[name].default) for name in names]
    wanted += [(fields[name].name, msgspec.Raw, msgspec.Raw(b"null")) for name in raw]
    return msgspec.defstruct("Decision", wanted, kw_only=True, frozen=frozen, gc=False)


def candidate_ids(candidates: Iterable[int | str | dict[str, Any]] | None) -> _Ids:
    return tuple([each.get("id", "") if isinstance(each, dict) else each for each in candidates or ()])


def arm_term(arm: str) -> int:
    """What an arm adds to the sum behind `pool_number`."""
    return int.from_bytes(hashlib.blake2b(arm.encode(), digest_size=6).digest())


def pool_number(terms: int) -> int:
    """A decision's `pool`, from the sum of each arm's `arm_term`. A sum follows a change in one step."""
    return _SUMMED + terms % _SUMMED


def is_summed(pool: int) -> bool:
    """Whether a `pool` came from `pool_number`. Records stored by 0.1.0 hold `sorted_pool_number`."""
    return pool >= _SUMMED


def sorted_pool_number(ids: Iterable[str]) -> int:
    return int.from_bytes(hashlib.blake2b("\0".join(sorted(ids)).encode(), digest_size=6).digest())
