"""The bodies of Azure Personalizer's calls, as Microsoft's SDKs write and read them."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from banditstream.formats.events import MAX_CANDIDATES, MAX_SLOTS, Reward

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Namespaces = list[dict[str, Any] | None] | None


class _Body(Struct, rename="camel", gc=False):
    pass


class Action(_Body):
    id: Name
    features: Namespaces = None


class Event(_Body):
    actions: Annotated[list[Action], Meta(min_length=1, max_length=MAX_CANDIDATES)]
    context_features: Namespaces = None
    event_id: Annotated[str, Meta(max_length=256)] | None = None
    defer_activation: bool | None = None


class RankRequest(Event, kw_only=True):
    excluded_actions: list[str] | None = None


class RankedAction(_Body):
    id: str
    probability: float


class RankResponse(_Body):
    ranking: list[RankedAction]
    event_id: str
    reward_action_id: str


class RewardRequest(_Body):
    value: Reward


class Slot(_Body):
    id: Name
    baseline_action: Name
    excluded_actions: list[str] | None = None


class MultiSlotRankRequest(Event, kw_only=True):
    slots: Annotated[list[Slot], Meta(min_length=1, max_length=MAX_SLOTS)]


class FilledSlot(_Body):
    id: str
    reward_action_id: str


class MultiSlotRankResponse(_Body):
    slots: list[FilledSlot]
    event_id: str


class SlotReward(_Body):
    slot_id: Name
    value: Reward


class MultiSlotRewardRequest(_Body):
    reward: Annotated[list[SlotReward], Meta(max_length=MAX_SLOTS)]
