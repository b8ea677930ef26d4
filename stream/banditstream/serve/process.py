"""One serving process: uvicorn on the main thread, and a client that follows Kafka behind it."""

import gc
import logging
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import structlog
import uvicorn

from banditstream.client import Client
from banditstream.serve.access import BACKLOG
from banditstream.serve.app import App
from banditstream.settings import Settings
from banditstream.worker.warm_up import warm_up

HTTP_OPTIONS: dict[str, Any] = {  # uvicorn's
    "http": "httptools",
    "ws": "none",
    "lifespan": "off",
    "interface": "asgi3",
    "log_config": None,
    "access_log": False,  # a URL may hold a key or a visitor's id
    "proxy_headers": False,
    "server_header": False,
    "backlog": BACKLOG,
    "timeout_keep_alive": 620,  # longer than load balancers keep a connection, so that they close it
    "timeout_graceful_shutdown": 15,
}
_SWITCH_S = 0.0001  # how long a background thread may keep a request waiting for the interpreter


class HttpServer(uvicorn.Server):
    """Calls `tick` ten times a second, and drains once that returns True. It leaves signals alone."""

    def __init__(self, app: Any, tick: Callable[[], bool], drain_s: int = 0) -> None:
        super().__init__(uvicorn.Config(app, timeout_lame_duck=drain_s, **HTTP_OPTIONS))
        self._tick = tick
        logger = logging.getLogger("uvicorn")
        logger.handlers, logger.propagate = [_ToStructlog(logging.ERROR)], False

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._tick()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class _ToStructlog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().error(record.getMessage(), exc_info=record.exc_info)


def run_process(
    settings: Settings,
    app: App,
    listener: socket.socket,
    stopping: Callable[[], bool],
    *,
    replacement: bool = False,
    on_tick: Callable[[], None] = lambda: None,
) -> None:
    """Serve until `stopping()`, then drain. Raises what the client raises when it cannot start.

    A `replacement` leaves every connection to the other processes until its own client is ready.
    """
    sys.setswitchinterval(_SWITCH_S)
    starting: Future[Client] = Future()

    def start() -> None:
        try:
            warm_up(settings)  # or the first request would wait for the kernels
            starting.set_result(Client(settings))
        except BaseException as error:
            starting.set_exception(error)

    def tick() -> bool:
        if app.client is None and starting.done():
            app.client = starting.result()
            gc.freeze()  # a full collection would otherwise walk every loaded module, inside some request
        app.share_counts()
        on_tick()
        app.draining = stopping()
        return app.draining

    threading.Thread(target=start, name="start", daemon=True).start()
    try:
        while replacement and not app.client and not tick():
            with suppress(TimeoutError):
                starting.result(0.1)
        HttpServer(app, tick, settings.serve.drain_s).run([listener])
    finally:
        if app.client:
            app.client.close()
