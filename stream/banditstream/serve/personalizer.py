"""Azure Personalizer's rank, reward and activate, as decisions and clicks. See docs/personalizer.md."""

import asyncio
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from banditstream.client import Client, Decision
from banditstream.errors import InputError
from banditstream.features.namespaces import from_namespaces, merged
from banditstream.formats.events import MAX_DEPTH, decode
from banditstream.serve import personalizer_bodies as bodies
from banditstream.serve.routes import PARAMETER, Route

_encode = msgspec.json.Encoder().encode
_THEIR_NAMES = {
    "context": "contextFeatures",
    "candidates": "actions",
    "id": "eventId",
    "exclude": "excludedActions",
}
_OUR_NAME = re.compile(rf"^({'|'.join(_THEIR_NAMES)})\b")


async def rank(client: Client, body: bytes, _: str) -> bytes:
    request = decode(bodies.RankRequest, body)
    actions = _by_id(request.actions, "actions")
    excluded = actions.keys() & (request.excluded_actions or ())
    decision = _decide(client, request, request.actions, excluded)
    offered = [name for name in actions if name not in excluded]
    assert decision.propensities
    chosen, chance = decision.arms[0], decision.propensities[0]
    share = max(0.0, 1 - chance) / max(1, len(offered) - 1)  # only the chosen action's is worked out
    ranking = [
        bodies.RankedAction(chosen, chance),
        *(bodies.RankedAction(name, share) for name in offered if name != chosen),
        *(bodies.RankedAction(name, 0.0) for name in actions if name in excluded),
    ]
    return _encode(bodies.RankResponse(ranking, decision.id, chosen))


async def rank_slots(client: Client, body: bytes, _: str) -> bytes:
    request = decode(bodies.MultiSlotRankRequest, body)
    actions, slots = _by_id(request.actions, "actions"), _by_id(request.slots, "slots")
    barred = _barred(request.slots, actions)
    everywhere = set.intersection(*barred)
    # The control bucket shows the first candidates, so the baselines lead.
    order = dict.fromkeys([*(slot.baseline_action for slot in request.slots), *actions])
    own = [list(names - everywhere) for names in barred]
    slate = {"slots": len(slots), "slot_ids": list(slots), "excluded_by_slot": own if any(own) else None}
    decision = _decide(client, request, map(actions.__getitem__, order), everywhere, **slate)
    filled = [bodies.FilledSlot(slot, arm) for slot, arm in zip(slots, decision.arms, strict=False)]
    return _encode(bodies.MultiSlotRankResponse(filled, decision.id))


async def reward_event(client: Client, body: bytes, event: str) -> bytes:
    return await _report(client, event, [{"reward": decode(bodies.RewardRequest, body).value}])


async def reward_slots(client: Client, body: bytes, event: str) -> bytes:
    rewards = decode(bodies.MultiSlotRewardRequest, body).reward
    return await _report(client, event, [{"slot": each.slot_id, "reward": each.value} for each in rewards])


async def activate_event(client: Client, _: bytes, event: str) -> bytes:
    return await _report(client, event, [{"activate": True}])


async def activate_slots(client: Client, body: bytes, event: str) -> bytes:
    return await activate_event(client, body, event)


def _by_id(items: Iterable[Any], field: str) -> dict[str, Any]:
    known: dict[str, Any] = {}
    for at, item in enumerate(items):
        if known.setdefault(item.id, item) is not item:
            raise InputError(f"{field}[{at}].id: {item.id!r} stands twice")
    return known


def _barred(slots: Sequence[bodies.Slot], actions: dict[str, Any]) -> list[set[str]]:
    """What each slot may not show: its exclusions, and any baseline that a later slot cannot do without."""
    barred: list[set[str]] = []
    baselines: set[str] = set()
    reserved: set[str] = set()
    for at, slot in reversed(list(enumerate(slots))):
        baseline, excluded = slot.baseline_action, actions.keys() & (slot.excluded_actions or ())
        for wrong, cause in (
            (baseline not in actions, "is not among the actions"),
            (baseline in excluded, "is among the slot's excludedActions"),
            (baseline in baselines, "is another slot's too"),
        ):
            if wrong:
                raise InputError(f"slots[{at}].baselineAction: {baseline!r} {cause}")
        baselines.add(baseline)
        barred.append(excluded | reserved)
        if len(actions) - len(barred[-1]) <= at:  # the slots above could take all that it may show
            reserved.add(baseline)
    return barred[::-1]


def _decide(
    client: Client, event: bodies.Event, actions: Iterable[bodies.Action], excluded: set[str], **slate: Any
) -> Decision:
    try:
        impression = {
            "id": event.event_id or None,
            "context": _features(event.context_features),
            "candidates": [{"id": action.id, "features": _features(action.features)} for action in actions],
            "deferred": event.defer_activation,
            "exclude": sorted(excluded) or None,
        }
        return client.decide_json(_encode(impression | slate))
    except RecursionError:
        raise InputError(f"features are nested too deeply: the limit is {MAX_DEPTH} levels") from None
    except InputError as error:
        raise _in_their_words(error) from None


def _features(namespaces: bodies.Namespaces) -> dict[str, Any]:
    return from_namespaces(merged(namespaces or []))


async def _report(client: Client, event: str, clicks: Iterable[dict[str, Any]]) -> bytes:
    try:
        stored = [client.report_json(_encode({"id": event, **click})) for click in clicks]
    except InputError as error:
        raise _in_their_words(error) from None
    await asyncio.gather(*map(asyncio.wrap_future, stored))
    return b""


def _in_their_words(error: InputError) -> InputError:
    return InputError(_OUR_NAME.sub(lambda found: _THEIR_NAMES[found[0]], str(error)))


_ONE, _MANY, _EVENT = "/personalizer", "/personalizer/multislot", f"/events/{PARAMETER}"
ROUTES = (
    Route(f"{_ONE}/rank", "Choose an action", rank, bodies.RankRequest, bodies.RankResponse, 201),
    Route(f"{_ONE}{_EVENT}/reward", "Reward it", reward_event, bodies.RewardRequest, None, 204),
    Route(f"{_ONE}{_EVENT}/activate", "Say that a deferred event was shown", activate_event, None, None, 204),
    Route(
        f"{_MANY}/rank",
        "Fill slots",
        rank_slots,
        bodies.MultiSlotRankRequest,
        bodies.MultiSlotRankResponse,
        201,
    ),
    Route(f"{_MANY}{_EVENT}/reward", "Reward slots", reward_slots, bodies.MultiSlotRewardRequest, None, 204),
    Route(f"{_MANY}{_EVENT}/activate", "Say that deferred slots were shown", activate_slots, None, None, 204),
)
