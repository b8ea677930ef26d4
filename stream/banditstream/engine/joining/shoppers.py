"""Sends an event that names only a user and an arm to that user's latest click on it.

Clicks and events may come in any order. So an event goes at once to the best click known, and is taken back
and sent on if a better one turns up.
"""

from msgspec.structs import replace

from banditstream.engine.joining.accounts import size
from banditstream.formats.ledger import Deed, Errand, Shopper, Touch
from banditstream.formats.relay import Credit

MAX_TOUCHES, MAX_ERRANDS = 64, 256  # of one user on one arm

Credits = list[Credit]


def latest_ms(shopper: Shopper) -> int:
    return max([each.decided_ms for each in shopper.touches] + [each.arrived_ms for each in shopper.errands])


def forget(shopper: Shopper, final_ms: int) -> int:
    """Drop what is older than this and concerns nothing newer. Returns how many events found no click."""
    unplaced = sum(each.arrived_ms < final_ms and each.place is None for each in shopper.errands)
    shopper.errands = [each for each in shopper.errands if each.arrived_ms >= final_ms]
    used, recent = {each.place for each in shopper.errands}, shopper.touches[-MAX_TOUCHES:]
    shopper.touches = [
        each
        for each in shopper.touches
        if each.place in used or (each.decided_ms >= final_ms and each in recent)
    ]
    return unplaced


def touch(shopper: Shopper, new: Touch) -> Credits:
    """It replaces what was known of the same slot."""
    others = [each for each in shopper.touches if each.place != new.place]
    shopper.touches = sorted([*others, new], key=lambda each: (each.ts, each.place))
    return _assign(shopper)


def add(shopper: Shopper, deed: Deed, arrived_ms: int) -> tuple[str, Credits]:
    """Also gives the event's fate. Repeats of an `event_id` count once, even with a click between them."""
    for errand in shopper.errands:
        known = errand.deed
        if known.name == deed.name and (deed.order or known.ts == deed.ts):
            merged = replace(max(known, deed, key=size), ts=min(known.ts, deed.ts))
            if merged == known:
                return "repeated", []
            back = [Credit(errand.place, known, taken_back=True)] if errand.place else []
            errand.deed, errand.place = merged, None
            return "repeated", back + _assign(shopper)
    if len(shopper.errands) >= MAX_ERRANDS:
        return "refused", []
    shopper.errands.append(Errand(deed, arrived_ms))
    return "by_user", _assign(shopper)


def _assign(shopper: Shopper) -> Credits:
    """Events that share an `event_id`, as an order and its refund may, all go where the first does."""
    first_ms: dict[int, int] = {}
    for deed in (errand.deed for errand in shopper.errands if errand.deed.order):
        first_ms[deed.order] = min(deed.ts, first_ms.get(deed.order, deed.ts))
    credits = []
    for errand in shopper.errands:
        ts = first_ms.get(errand.deed.order, errand.deed.ts)
        place = next((each.place for each in reversed(shopper.touches) if each.ts <= ts), None)
        if place != errand.place:
            credits += [Credit(errand.place, errand.deed, taken_back=True)] if errand.place else []
            credits += [Credit(place, errand.deed)] if place else []
            errand.place = place
    return credits
