"""Vowpal Wabbit's dsjson, which the Decision Service and Azure Personalizer logged."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Raw, Struct, field

from banditstream.errors import InputError
from banditstream.features.namespaces import from_namespaces
from banditstream.features.values import label
from banditstream.formats.events import Time, parse_time
from banditstream.offline.logs.actions import Action, ActionsLog, Event
from banditstream.offline.logs.files import json_lines

_OBJECT = msgspec.json.Decoder(dict[str, Any]).decode
_LIST = msgspec.json.Decoder(list[Raw]).decode


class _Slot(Struct, gc=False):
    cost: float | None = field(name="_label_cost", default=None)
    ranking: list[int] | int = field(name="_a", default_factory=list)  # from 0
    chances: list[float] | float = field(name="_p", default_factory=list)


class _Line(Struct, gc=False):
    cost: float | None = field(name="_label_cost", default=None)
    original_cost: float | None = field(name="_original_label_cost", default=None)
    propensity: float | None = field(name="_label_probability", default=None)
    number: int | None = field(name="_label_Action", default=None)  # from 1
    index: int | None = field(name="_labelIndex", default=None)  # from 0
    ranking: list[int] | int = field(name="a", default_factory=list)  # from 1
    chances: list[float] | float = field(name="p", default_factory=list)
    context: dict[str, Raw] | None = field(name="c", default=None)
    slots: list[_Slot] = field(name="_outcomes", default_factory=list)
    time: Time | None = field(name="Timestamp", default=None)
    skipped: bool = field(name="_skipLearn", default=False)
    deferred: bool = field(name="_deferred", default=False)
    continuous: dict[str, Any] | None = field(name="_label_ca", default=None)
    pdrop: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0


class DsjsonLog(ActionsLog):
    contexts_come_first = True

    def _events(self, path: Path, oddities: Counter[str]) -> Iterator[Event]:
        for numbers, lines in json_lines(path, _Line):
            for number, line in zip(numbers, lines, strict=True):
                try:
                    if event := _event(number, line, oddities):
                        yield event
                except (InputError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                    raise InputError(f"{path}, line {number}: {error}") from None


def _event(number: int, line: _Line, oddities: Counter[str]) -> Event | None:
    if line.continuous:
        raise InputError("the action is continuous (_label_ca), and banditstream chooses among arms")
    cost, ranking, chances = line.cost, _listed(line.ranking), _listed(line.chances)
    if line.slots:
        first = line.slots[0]
        cost, ranking, chances = first.cost, [at + 1 for at in _listed(first.ranking)], _listed(first.chances)
    if line.skipped or line.deferred:
        oddities["events left out as never activated (_skipLearn)"] += 1
        return None
    if cost is None:
        oddities["lines left out as they have no _label_cost, such as rewards that came late"] += 1
        return None
    oddities["slots after the first left out, as their propensities depend on those above"] += len(
        line.slots[1:]
    )
    oddities["events whose _label_cost, which is used, is not the reward that came (apprentice mode)"] += (
        line.original_cost not in (None, cost)
    )
    shown = line.index + 1 if line.index is not None else line.number or next(iter(ranking), None)
    if shown is None:
        raise InputError("it does not say which action was shown: it has no _labelIndex, _label_Action or a")
    context = line.context or {}
    listed = _LIST(context["_multi"]) if "_multi" in context else []
    places = list(dict.fromkeys(ranking)) or list(range(1, len(listed) + 1)) or [shown]
    if listed and not 1 <= min(places) <= max(places) <= len(listed):
        raise InputError(f"it ranks actions {min(places)} to {max(places)}, but _multi has {len(listed)}")
    if shown not in places:
        raise InputError(f"the action shown, {shown}, is not among its actions")
    propensity = line.propensity
    if propensity is None:
        propensity = dict(zip(ranking, chances, strict=False)).get(shown, math.nan)
    time_ms = 0
    with suppress(InputError):  # only a model that forgets needs it, and says so
        time_ms = 0 if line.time is None else parse_time(line.time)
    shared = {
        key: msgspec.json.decode(raw) for key, raw in context.items() if key not in ("_multi", "_slots")
    }
    return Event(
        line=number,
        context=from_namespaces(shared),
        actions=[_action(bytes(listed[at - 1])) if listed else Action(str(at), "", {}) for at in places],
        shown=places.index(shown),
        reward=0 - cost,
        propensity=propensity,
        places=places,
        offers_all=not (listed or ranking),
        time_ms=time_ms,
        kept=1 - line.pdrop,
    )


@lru_cache(maxsize=4096)
def _action(text: bytes) -> Action:
    """The same actions come again and again. The result is shared, and must not be changed."""
    fields = _OBJECT(text)
    if "_slot_id" in fields:
        raise InputError(
            "it is a slate with one cost for all its slots (_slot_id), which cannot be shared out"
        )
    own = fields.pop("i") if isinstance(fields.get("i"), dict) and "id" in fields["i"] else {}
    names = (fields.get("_tag"), own.get("id"), fields.get("_id"), fields.get("id"))
    name = next((label(each) for each in names if isinstance(each, str | int) and each != ""), None)
    features = from_namespaces(fields | {"i": {k: v for k, v in own.items() if k not in ("id", "constant")}})
    return Action(name, " ".join(sorted(_labels(features))), features)


def _labels(features: dict[str, Any]) -> Iterator[str]:
    for key, value in features.items():
        if isinstance(value, dict):
            yield from _labels(value)
        elif isinstance(value, str):
            yield f"{key}={value}"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
