"""banditstream's own routes. Their bodies are the records of the impressions and clicks topics."""

import asyncio
from typing import Annotated, Any

import msgspec

from banditstream.client import Client, Decision
from banditstream.formats.events import Candidate, Click, Id, Request, decode
from banditstream.serve.routes import MAX_CANDIDATES, Route

_encode = msgspec.json.Encoder().encode
_AT_MOST = msgspec.Meta(max_length=MAX_CANDIDATES)


class _Listed(msgspec.Struct):
    candidates: Annotated[list[msgspec.Raw], _AT_MOST] | None = None


class _Documented(Request):
    context: dict[str, Any] | list[Any] | None = None  # the exact model takes only numbers in a list
    candidates: Annotated[list[Id | Candidate], _AT_MOST] | None = None


async def decide(client: Client, body: bytes, _: str) -> bytes:
    if len(body) > 2 * MAX_CANDIDATES and body.count(b",") >= MAX_CANDIDATES:  # else there cannot be too many
        decode(_Listed, body)
    return _encode(client.decide_json(body))


async def reward(client: Client, body: bytes, _: str) -> bytes:
    await asyncio.wrap_future(client.report_json(body))
    return b""


def _without(name: str, kind: type[msgspec.Struct], *hidden: str) -> Any:
    """For the document: a record without the fields that only banditstream writes."""
    fields = [(f.name, f.type, f.default) for f in msgspec.structs.fields(kind) if f.name not in hidden]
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
