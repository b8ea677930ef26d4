"""Guesses a mapping from a sample of a team's events, by their fields' names and their shared values."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from banditstream.settings.rewards import Rewards

Event = Mapping[str, Any]
Table = dict[str, Any]

# The likeliest first, in lower case and without punctuation. "userid" is also found as user.id.
_KINDS = ["event", "eventname", "eventtype", "type", "action", "kind"]
_IDS = [
    "requestid",
    "impressionid",
    "recommendationid",
    "decisionid",
    "viewid",
    "id",
    "messageid",
    "eventid",
    "uuid",
]
_USERS = ["userid", "user", "customerid", "visitorid", "domainuserid", "anonymousid", "deviceid"]
_TIMES = [
    "ts",
    "timestamp",
    "derivedtstamp",
    "eventtime",
    "occurredat",
    "sentat",
    "updatedat",
    "createdat",
    "time",
    "at",
]
_ARMS = ["arm", "productid", "sku", "itemid", "articleid"]
_PLACEMENTS = ["placement", "listid", "listname", "widget", "surface"]
_LISTS = ["candidates", "products", "items", "recommendations"]
_AMOUNTS = ["amount", "revenue", "total", "value", "price"]
_SHOWN = r"impress", r"list.?view", r"request|recommend", r"shown|display", r"view"
_CLICKED = re.compile(r"click|\btap|select", re.IGNORECASE)
_DEPTH, _FEATURES = 6, 30
_SCALARS = (str, int, float)


class _Sample:
    """The values at each path of some events."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.values: dict[str, list[Any]] = defaultdict(list)
        for event in events:
            for path, value in _leaves(event):
                self.values[path].append(value)

    def named(self, names: Sequence[str], kinds: type | tuple[type, ...] = _SCALARS) -> list[str]:
        """The paths that end in these names, in their order, and of equal ones the shortest first."""
        ranked = []
        for path, values in self.values.items():
            steps = [re.sub(r"[\W_]", "", step).lower() for step in path.split(".")]
            ending = next((end for end in ("".join(steps[-2:]), steps[-1]) if end in names), None)
            if ending and isinstance(values[0], kinds):
                ranked.append((names.index(ending), len(steps), path))
        return [path for *_, path in sorted(ranked)]

    def first(self, names: Sequence[str], kinds: type | tuple[type, ...] = _SCALARS) -> str | None:
        return next(iter(self.named(names, kinds)), None)

    def texts(self, path: str) -> list[str]:
        return [str(value) for value in self.values[path] if isinstance(value, str | int)]


def guess(events: Mapping[str, Sequence[Event]], rewards: Rewards) -> dict[str, Table]:
    """`where` and `fields` for each role that has events. What cannot be told is left out."""
    wheres = {role: _where(role, each, rewards) for role, each in events.items() if each}
    samples = {role: _Sample(_matching(events[role], where)) for role, where in wheres.items()}
    shown, clicked = (samples.get(role, _Sample([])) for role in ("impressions", "clicks"))
    ids = _shared_ids(shown, clicked) or (shown.first(_IDS), clicked.first(_IDS[:-3]))
    fields = {
        "impressions": {"id": ids[0], **_impression(shown)},
        "clicks": {"id": ids[1], **_click(clicked, rewards)},
        "arms": _arm(samples.get("arms", _Sample([]))),
    }
    return {
        role: _present({"where": where, "fields": _present(fields[role])}) for role, where in wheres.items()
    }


def _leaves(value: Event, prefix: str = "", levels: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """Objects are among them. A list of just one object counts as that, since Snowplow's entities are so."""
    for key, item in value.items():
        if item is None or item == "" or not key or '"' in key:
            continue
        path = prefix + (key if re.fullmatch(r"[\w-]+", key) else f'"{key}"')
        yield path, item
        if levels and isinstance(item, dict):
            yield from _leaves(item, f"{path}.", levels - 1)
        elif levels and isinstance(item, list) and len(item) == 1 and isinstance(item[0], dict):
            yield from _leaves(item[0], f"{path}[0].", levels - 1)


def _where(role: str, events: Sequence[Event], rewards: Rewards) -> Table:
    sample = _Sample(events)
    for path in sample.named(_KINDS, str) if role != "arms" else ():
        seen = [kind for kind, _ in Counter(sample.texts(path)).most_common()]
        if role == "clicks":
            kinds = [kind for kind in seen if _CLICKED.search(kind) or kind in rewards.events]
            kinds += [kind for kind in rewards.events if kinds and kind not in kinds]
        else:
            kinds = [kind for form in _SHOWN for kind in seen if re.search(form, kind, re.IGNORECASE)]
            kinds = [kind for kind in kinds if not _CLICKED.search(kind)][:1]
        if kinds:
            return {path: kinds[0] if len(kinds) == 1 else kinds}
    return {}


def _matching(events: Sequence[Event], where: Table) -> Iterator[Event]:
    for event in events:
        found = dict(_leaves(event))
        if all(found.get(path) in (x if isinstance(x, list) else [x]) for path, x in where.items()):
            yield event


def _shared_ids(shown: _Sample, clicked: _Sample) -> tuple[str, str] | None:
    """A field that differs in nearly every impression, and the field of the clicks that repeats it most."""
    others = {*shown.named(_USERS), *shown.named(_TIMES), *shown.named(_ARMS)}
    named, theirs, best = shown.named(_IDS), {path: set(clicked.texts(path)) for path in clicked.values}, []
    for path in sorted(shown.values.keys() - others):
        if len(own := set(texts := shown.texts(path))) > 0.9 * len(texts):
            best += [
                (path in named, count, path, other) for other in theirs if (count := len(own & theirs[other]))
            ]
    return max(best)[2:] if best else None


def _impression(sample: _Sample) -> Table:
    listed = candidates = sample.first(_LISTS, list)
    items = _Sample(each for some in sample.values[listed or ""] for each in some if isinstance(each, dict))
    fields = {"user": _user(sample), "ts": sample.first(_TIMES), "placement": sample.first(_PLACEMENTS)}
    fields["context"] = sample.first(["context", "features"], (dict, list))
    if not items.values:
        return fields | {"candidates": candidates}
    if not (name := items.first([*_ARMS, "id"])):
        return fields
    features = {key: f"{listed}[].{key}" for key in _features(items, {name}, (int, float))}
    return fields | {"candidates": _present({"id": f"{listed}[].{name}", "features": features})}


def _click(sample: _Sample, rewards: Rewards) -> Table:
    fields: Table = {"ts": sample.first(_TIMES), "arm": sample.first(_ARMS)}
    if not rewards.events:
        return fields
    kinds = [path for path in sample.named(_KINDS, str) if rewards.events.keys() & sample.texts(path)]
    fields |= {"user": _user(sample), "event": kinds and kinds[0]}
    fields["event_id"] = sample.first(["eventid", "messageid"])
    return fields | {name: sample.first([name.replace("_", ""), *_AMOUNTS]) for name in rewards.amount_fields}


def _arm(sample: _Sample) -> Table:
    name, time = sample.first([*_ARMS, "id"]), sample.first(_TIMES)
    features = sample.first(["features", "attributes"], (dict, list))
    return {
        "id": name,
        "features": features or {key: key for key in _features(sample, {name, time}, _SCALARS)},
    }


def _user(sample: _Sample) -> str | list[str]:
    paths = sample.named(_USERS)[:2]
    return paths[0] if len(paths) == 1 else paths


def _features(sample: _Sample, taken: set[str | None], kinds: tuple[type, ...]) -> list[str]:
    """Numbers and labels at the top level. Text that never repeats is a name or an address."""
    return [
        path
        for path, values in sample.values.items()
        if re.fullmatch(r"[\w-]+", path) and path not in taken and isinstance(values[0], kinds)
        if not isinstance(values[0], str) or len(set(sample.texts(path))) < len(values)
    ][:_FEATURES]


def _present(table: Table) -> Table:
    return {key: value for key, value in table.items() if value}
