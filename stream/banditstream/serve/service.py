"""The server as a whole: its socket, and the processes that share it."""

import multiprocessing
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import structlog

from banditstream import web
from banditstream.errors import BanditStreamError
from banditstream.features.choice import chosen_spec
from banditstream.serve import native, personalizer
from banditstream.serve.access import listen
from banditstream.serve.app import App
from banditstream.serve.metrics import Metrics
from banditstream.serve.process import run_process
from banditstream.serve.routes import Route
from banditstream.settings import Settings
from banditstream.worker.warm_up import warm_up

ROUTES: Sequence[Route] = (*native.ROUTES, *personalizer.ROUTES)
_RESTART_S = 1.0


def run_serve(
    settings: Settings, stop: threading.Event, on_ready: Callable[[str], None] = lambda url: None
) -> None:
    """Serve until `stop` is set, then drain. Raises `SettingsError` or `ClusterError` if it cannot start.

    With several processes it forks, so call it before any thread starts, with SIGTERM setting `stop`.
    """
    chosen_spec(settings)  # wrong settings are named before any wait for Kafka
    serve, log = settings.serve, structlog.get_logger()
    metrics = Metrics(ROUTES, serve.processes)
    app, announced = App(ROUTES, serve.key, metrics), False

    def announce() -> None:
        nonlocal announced
        if not announced and (announced := metrics.started):
            log.info("serve ready", url=url)
            on_ready(url)

    with listen(serve) as listener:
        url = web.url_of(*listener.getsockname()[:2])
        log.info("serve starting", url=url, processes=serve.processes)
        if serve.processes == 1:
            run_process(settings, app, listener, stop.is_set, on_tick=announce)
        else:
            warm_up(settings)  # once, and the processes share the memory
            _Family(settings, app, metrics, listener, stop).run(announce)
    log.info("serve stopped")


class _Family:
    """Forks the processes, and replaces any that dies. The parent has no client and answers nothing."""

    def __init__(
        self, settings: Settings, app: App, metrics: Metrics, listener: socket.socket, stop: threading.Event
    ) -> None:
        self._settings, self._app, self._metrics = settings, app, metrics
        self._listener, self._stop, self._pid = listener, stop, os.getpid()

    def run(self, on_tick: Callable[[], None]) -> None:
        children: list[BaseProcess] = []
        try:
            children.extend(map(self._start, range(self._settings.serve.processes)))
            while True:
                wait([child.sentinel for child in children], 0.1)
                if self._stop.is_set():
                    break
                on_tick()
                for number, child in enumerate(children):
                    if not child.is_alive():
                        children[number] = self._replace(number, child)
        finally:
            self._listener.close()
            for child in children:
                child.terminate()
            for child in children:
                child.join()

    def _replace(self, number: int, child: BaseProcess) -> BaseProcess:
        if not self._metrics.started:
            raise BanditStreamError("a process ended before it was ready: the line above has the cause")
        structlog.get_logger().error("a process died, and is replaced", exit_code=child.exitcode)
        self._metrics.died(number)
        time.sleep(_RESTART_S)
        return self._start(number)

    def _start(self, number: int) -> BaseProcess:
        child = multiprocessing.get_context("fork").Process(target=self._serve, args=(number,))
        child.start()
        return child

    def _serve(self, number: int) -> None:
        def stopping() -> bool:
            return self._stop.is_set() or os.getppid() != self._pid

        self._metrics.become(number)
        try:
            run_process(
                self._settings, self._app, self._listener, stopping, replacement=self._metrics.started
            )
        except BanditStreamError as error:
            structlog.get_logger().error(str(error))
            sys.exit(1)
