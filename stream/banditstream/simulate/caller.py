"""Calls `banditstream serve` as a busy site would: over many connections that stay open."""

import asyncio
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

import httptools
import structlog

from banditstream.errors import ClusterError, InputError

_CONNECTIONS = 32
_RETRY_S, _SILENT_S = 0.1, 10.0
_GIVE_UP_AFTER_S = 120.0


class Connection(asyncio.Protocol):
    """One request at a time. If the connection is lost first, the answer has status 0."""

    def __init__(self) -> None:
        self.open, self._asked_s = False, 0.0
        self._parser, self._body = httptools.HttpResponseParser(self), b""
        self._answer: asyncio.Future[tuple[int, bytes]] | None = None

    def ask(self, request: bytes) -> asyncio.Future[tuple[int, bytes]]:
        self._answer, self._body = asyncio.get_running_loop().create_future(), b""
        self._asked_s = time.monotonic()
        self._transport.write(request)
        return self._answer

    def waited_s(self) -> float:
        return time.monotonic() - self._asked_s if self._answer else 0.0

    def close(self) -> None:
        self.open = False
        self._transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport, self.open = transport, True

    def connection_lost(self, exc: Exception | None) -> None:
        self.open = False
        self._resolve(0, b"the connection closed without an answer")

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.close()

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if not self._parser.should_keep_alive():
            self.close()
        self._resolve(self._parser.get_status_code(), self._body)

    def _resolve(self, status: int, body: bytes) -> None:
        answer, self._answer = self._answer, None
        if answer and not answer.done():
            answer.set_result((status, body))


class Endpoint:
    """A server's address and key. Raises `InputError` for an address that is not usable."""

    def __init__(self, url: str, key: str = "") -> None:
        try:
            parts = urlsplit(url)
            self._secure = parts.scheme == "https"
            self._host, self._port = parts.hostname, parts.port or (443 if self._secure else 80)
            if parts.scheme not in ("http", "https") or not self._host or "@" in parts.netloc:
                raise ValueError
        except ValueError:
            raise InputError("the URL of `serve` must be like http://127.0.0.1:8000") from None
        self.url = f"{parts.scheme}://{parts.netloc}"
        self._prefix = parts.path.rstrip("/").encode()
        self._headers = f"Host: {parts.netloc}\r\nContent-Type: application/json\r\n".encode()
        if key.strip():
            self._headers += f"Authorization: Bearer {key.strip()}\r\n".encode()

    def request(self, path: bytes, body: bytes) -> bytes:
        pattern = b"POST %b%b HTTP/1.1\r\n%bContent-Length: %d\r\n\r\n%b"
        return pattern % (self._prefix, path, self._headers, len(body), body)

    async def connect(self) -> Connection:
        assert self._host
        loop = asyncio.get_running_loop()
        opening = loop.create_connection(Connection, self._host, self._port, ssl=self._secure or None)
        return (await asyncio.wait_for(opening, _SILENT_S))[1]


class Caller:
    """Sends a request again when the server is away or says 503, until `stop` is set."""

    def __init__(self, endpoint: Endpoint, stop: threading.Event) -> None:
        self._endpoint, self._stop, self._warned = endpoint, stop, False
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._connections: dict[int, Connection] = {}

    def post(self, path: bytes, bodies: Sequence[bytes], lenient_s: float = 0.0) -> list[bytes | None]:
        """The answers in order, with None where `stop` cut the retries short. Raises `ClusterError`.

        A request that is refused as bad is sent again for `lenient_s` after the server began to answer.
        """
        answers: list[bytes | None] = [None] * len(bodies)

        async def take_turns(number: int, places: Iterator[int]) -> None:
            for at in places:
                answers[at] = await self._call(number, self._endpoint.request(path, bodies[at]), lenient_s)

        async def post_all() -> None:
            places = iter(range(len(bodies)))
            tasks = {
                asyncio.create_task(take_turns(n, places)) for n in range(min(_CONNECTIONS, len(bodies)))
            }
            while tasks:
                done, tasks = await asyncio.wait(tasks, timeout=1)
                if failures := [error for task in done if (error := task.exception())]:
                    raise failures[0]
                for connection in self._connections.values():
                    if connection.waited_s() > _SILENT_S:
                        connection.close()

        if bodies:
            self._runner.get_loop().run_until_complete(post_all())
        return answers

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()
        self._runner.close()

    async def _call(self, number: int, request: bytes, lenient_s: float) -> bytes | None:
        began = away = time.monotonic()
        while True:
            status, body = 0, b"it takes no connections"
            with suppress(OSError):
                if not (number in self._connections and self._connections[number].open):
                    self._connections[number] = await self._endpoint.connect()
                status, body = await self._connections[number].ask(request)
            if 200 <= status < 300:
                return body
            now, cause = time.monotonic(), body[:500].decode(errors="replace")
            if status in (0, 502, 503):
                away = now
            elif status != 400 or now - away >= lenient_s:
                raise ClusterError(f"{self._endpoint.url} answered {status}: {cause}")
            if self._stop.is_set():
                return None
            if now - began > _GIVE_UP_AFTER_S:
                raise ClusterError(f"{self._endpoint.url} failed for {_GIVE_UP_AFTER_S:.0f} s: {cause}")
            if now - began > _SILENT_S and not self._warned:
                self._warned = True
                structlog.get_logger().warning("is `banditstream serve` running?", url=self._endpoint.url)
            await asyncio.sleep(_RETRY_S)
