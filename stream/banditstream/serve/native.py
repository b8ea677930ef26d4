"""banditstream's own routes. Their bodies are the records of the impressions and clicks topics."""

import asyncio
from typing import Annotated, Any

import msgspec

from banditstream.client import Client, Decision
from banditstream.formats.events import Click, Request, decode
from banditstream.serve.routes import Route

_encode = msgspec.json.Encoder().encode
_MEANINGS = {
    "placement": "Where on the site. Each placement has a model of its own",
    "exclude": "Arms that must not be shown",
    "pin": "Arms that must be shown, each with its slot, counted from 0",
    "event": "One of the events under [rewards] in the settings. A click if there is none",
    "event_id": "Repeats of it count once",
    "amount": "What the event earned. It may also stand in the field that [rewards] names",
    "user": "The visitor. With `arm`, it stands in for a reward's `id` under [rewards]",
}


class _Documented(Request):
    context: dict[str, Any] | list[Any] | None = None  # the exact model takes only numbers in a list


async def decide(client: Client, body: bytes, _: str) -> bytes:
    return _encode(client.decide_json(body))


async def reward(client: Client, body: bytes, _: str) -> bytes:
    decode(Click, body)  # the document holds whatever the settings, though only [rewards] reads some fields
    await asyncio.wrap_future(client.report_json(body))
    return b""


def _without(name: str, kind: type[msgspec.Struct], *hidden: str) -> Any:
    """For the document: a record without the fields that only banditstream writes."""
    fields: list[Any] = [
        (f.name, Annotated[f.type, msgspec.Meta(description=_MEANINGS.get(f.name))], f.default)
        for f in msgspec.structs.fields(kind)
        if f.name not in hidden
    ]
    return msgspec.defstruct(name, fields, kw_only=True)


ROUTES = (
    Route(
        "/v1/decide",
        "Choose what to show",
        decide,
        _without("Impression", _Documented, "chosen"),
        Decision,
        200,
    ),
    Route(
        "/v1/reward",
        "Report a click, or that a decision was or was not shown. It answers once Kafka has the report",
        reward,
        _without("Click", Click, "chosen_again", "outage"),
        None,
        204,
    ),
)
