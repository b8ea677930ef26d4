"""The ASGI application: one request, from its headers to its answer."""

import codecs
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import msgspec
import structlog
from prometheus_client import generate_latest
from prometheus_client.exposition import CONTENT_TYPE_LATEST

from banditstream.client import Client
from banditstream.errors import ClusterError, InputError
from banditstream.formats.events import MAX_EVENT_BYTES
from banditstream.serve import openapi
from banditstream.serve.access import admit
from banditstream.serve.metrics import Metrics
from banditstream.serve.routes import CODES, Error, Headers, Problem, Refusal, Route, Router

Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
_Reply = tuple[int, Headers, bytes]

_JSON: Headers = ((b"content-type", b"application/json"),)
_TEXT: Headers = ((b"content-type", b"text/plain; charset=utf-8"),)
_RETRY: Headers = ((b"retry-after", b"1"),)
_TOO_LARGE = f"the body is too large: the limit is {MAX_EVENT_BYTES:,} bytes"


class App:
    """Answers 503 until it is given a `client` that is ready. Deciding runs on the event loop itself."""

    def __init__(self, routes: Sequence[Route], key: str, metrics: Metrics) -> None:
        self.client: Client | None = None
        self.draining = False
        self._routes, self._router, self._metrics = routes, Router(routes), metrics
        self._key = key.strip().encode()
        document = msgspec.json.encode(openapi.document(routes))
        self._pages: dict[bytes, Callable[[], _Reply]] = {
            b"/healthz": lambda: (200, _TEXT, b"ok\n"),
            b"/readyz": self._readiness,
            b"/metrics": self._exposition,
            b"/openapi.json": lambda: (200, _JSON, document),
        }

    def share_counts(self) -> None:
        if self.client:
            self._metrics.share(self.client.ready, self.client.counts)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        began, number = time.perf_counter(), len(self._routes)
        page = self._pages.get(scope["raw_path"])
        try:
            if page:
                if scope["method"] not in ("GET", "HEAD"):
                    raise Refusal(405, "this route takes GET", ((b"allow", b"GET, HEAD"),))
                status, headers, body = page()
            else:
                number, event_id = self._router.find(scope["raw_path"])
                if scope["method"] != "POST":
                    raise Refusal(405, "this route takes POST", ((b"allow", b"POST"),))
                admit(self._key, scope["headers"])
                route, request = self._routes[number], await _read(scope, receive)
                if not (self.client and self.client.ready):
                    raise Refusal(503, "the model is still loading", _RETRY)
                status, headers = route.status, _JSON
                body = await route.answer(self.client, request, event_id)
        except Exception as error:
            status, headers, body = _refuse(error)
        if not page:
            self._metrics.observe(number, status, time.perf_counter() - began)
        headers = (*headers, (b"content-length", b"%d" % len(body))) if body else ()
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _readiness(self) -> _Reply:
        self.share_counts()
        if self.draining:
            return 503, _TEXT, b"stopping\n"
        if self.client and self.client.ready and self._metrics.started:
            return 200, _TEXT, b"ok\n"
        return 503, _TEXT, b"loading the model\n"

    def _exposition(self) -> _Reply:
        self.share_counts()
        return 200, ((b"content-type", CONTENT_TYPE_LATEST.encode()),), generate_latest(self._metrics)


async def _read(scope: Message, receive: Receive) -> bytes:
    """The body. One that is too large is refused by its stated length, or as soon as it passes the limit."""
    for name, value in scope["headers"]:
        if name == b"content-length" and int(value) > MAX_EVENT_BYTES:
            raise Refusal(413, _TOO_LARGE)
        if name == b"content-encoding" and value.lower() != b"identity":
            raise Refusal(400, "the body is compressed: send it without Content-Encoding")
    parts, size, more = [], 0, True
    while more:
        message = await receive()
        if message["type"] != "http.request":
            raise Refusal(400, "the connection closed before the body ended")
        parts.append(message["body"])
        size, more = size + len(parts[-1]), message["more_body"]
        if size > MAX_EVENT_BYTES:
            raise Refusal(413, _TOO_LARGE)
    return b"".join(parts).removeprefix(codecs.BOM_UTF8)


def _refuse(error: Exception) -> _Reply:
    if isinstance(error, InputError):
        error = Refusal(400, str(error))
    elif isinstance(error, ClusterError):
        error = Refusal(503, str(error), _RETRY)
    elif not isinstance(error, Refusal):
        structlog.get_logger().exception("request failed")
        error = Refusal(500, "the request failed; the server's log has the cause")
    body = msgspec.json.encode(Error(Problem(CODES[error.status], str(error))))
    return error.status, _JSON + error.headers, body
