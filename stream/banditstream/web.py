"""A small read-only HTTP server on a background thread, for metrics, health and the dashboard."""

import errno
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import structlog

from banditstream.errors import InputError, SettingsError

TEXT = "text/plain; charset=utf-8"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:",
    "X-Content-Type-Options": "nosniff",
}


class Response(NamedTuple):
    status: int
    content_type: str
    body: bytes


class WithQuery(NamedTuple):
    """A route that takes the parameters of the URL. It raises `InputError` to refuse them."""

    answer: Callable[[dict[str, str]], Response]


Routes = Mapping[str, Callable[[], Response] | WithQuery]


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10  # a client that sends nothing must not hold a thread for ever

    def do_GET(self) -> None:
        response = self._respond()
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(response.body)))
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(response.body)

    do_HEAD = do_GET

    def _respond(self) -> Response:
        path, _, query = self.path.partition("?")
        routes = self.server.routes
        if path not in routes:
            return Response(404, TEXT, f"not found; try {', '.join(routes)}\n".encode())
        try:
            route = routes[path]
            return (
                route.answer(dict(parse_qsl(query, keep_blank_values=True)))
                if isinstance(route, WithQuery)
                else route()
            )
        except InputError as error:
            return Response(400, TEXT, f"{error}\n".encode())
        except Exception:
            structlog.get_logger().exception("request failed", path=path)
            return Response(500, TEXT, b"the request failed; the log has the cause\n")

    def log_message(self, format: str, *args: Any) -> None:
        """Probes and scrapes would flood the log."""


class Server(socketserver.ThreadingTCPServer):
    """A running server. `url` has no trailing slash."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, routes: Routes, host: str, port: int) -> None:
        self.routes = routes
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.url = url_of(host, self.server_address[1])
        threading.Thread(target=self.serve_forever, args=(0.1,), name="http", daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        structlog.get_logger().debug("an HTTP client went away", exc_info=True)

    def close(self) -> None:
        self.shutdown()
        self.server_close()


def url_of(host: str, port: int) -> str:
    """Where this machine reaches a server that listens on `host`."""
    name = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{name}]' if ':' in name else name}:{port}"


def serve(routes: Routes, host: str = "127.0.0.1", port: int = 0, ports_to_try: int = 1) -> Server:
    """Answer GET and HEAD at the first free port from `port` on. Port 0 lets the system choose.

    Each request runs on its own thread. Raises `SettingsError` if no port can be had.
    """
    last = min(port + ports_to_try - 1, 65535)
    for candidate in range(port, last + 1):
        try:
            return Server(routes, host, candidate)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise SettingsError(f"cannot listen on {host}, port {candidate}: {error.strerror}") from None
    taken = f"port {port} is" if last == port else f"ports {port} to {last} are"
    raise SettingsError(f"{taken} in use on {host}; set another port, or 0 for any free one")
