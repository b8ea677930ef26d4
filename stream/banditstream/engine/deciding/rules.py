"""A request's own rules: the arms that it excludes, and those that it pins to a slot.

The model chooses the other slots among the other candidates, so their propensities are true as they stand.
"""

from typing import Any

import msgspec

from banditstream.engine.pool import Pool
from banditstream.errors import InputError
from banditstream.formats.events import MAX_CANDIDATES, Id, Impression


class _Listed(msgspec.Struct, gc=False):
    id: Id
    features: msgspec.Raw = msgspec.Raw(b"null")


_decode = msgspec.json.Decoder(list[Id | _Listed] | None).decode


def _check(event: Impression) -> None:
    """Raises `InputError` if its rules contradict each other."""
    pins, slots = event.pin or {}, event.slots or 1
    if max(pins.values(), default=0) >= slots:
        raise InputError(f"pin names slot {max(pins.values())}, but they count from 0 and there are {slots}")
    if len(set(pins.values())) < len(pins):
        raise InputError("pin gives two arms one slot")
    for arm in pins.keys() & map(str, event.exclude or ()):
        raise InputError(f"{arm!r} is both in pin and in exclude")


def narrowed(event: Impression, candidates: Any, pool: Pool) -> Any:
    """What is left of these candidates to choose among, in their form. Raises `InputError`."""
    _check(event)
    try:
        listed = _decode(candidates) if (raw := isinstance(candidates, msgspec.Raw)) else candidates
    except msgspec.DecodeError as error:
        raise InputError(f"candidates: {error}") from None
    if listed is None and pool.size > MAX_CANDIDATES:
        raise InputError(f"exclude and pin need candidates when the pool has over {MAX_CANDIDATES:,} arms")
    barred = {*map(str, event.exclude or ()), *(event.pin or ())}
    offered = pool.ids if listed is None else listed
    left = [each for each in offered if str(getattr(each, "id", each)) not in barred]
    if offered and not left and not event.pin:
        raise InputError("exclude leaves none of the candidates")
    left = left or [each for each in offered if str(getattr(each, "id", each)) in (event.pin or ())]
    return msgspec.Raw(msgspec.json.encode(left)) if raw else left


def slots_to_choose(event: Impression) -> int:
    """A model is always asked for one. `with_pins` drops it if there is no room."""
    return max(1, (event.slots or 1) - len(event.pin or ()))


def with_pins(event: Impression, arms: list[str], odds: list[float]) -> tuple[list[str], list[float]]:
    """The whole slate. A pinned arm moves up when too few others stand before it."""
    if not (pins := event.pin):
        return arms, odds
    free = [(arm, chance) for arm, chance in zip(arms, odds, strict=True) if arm not in pins]
    slate = free[: (event.slots or 1) - len(pins)]
    for arm in sorted(pins, key=pins.__getitem__):
        slate.insert(pins[arm], (arm, 1.0))
    return [arm for arm, _ in slate], [chance for _, chance in slate]
