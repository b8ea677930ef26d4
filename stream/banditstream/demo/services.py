"""The production worker, server and sidecar, run in the background for as long as the demo lasts."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from multiprocessing.connection import Connection
from typing import Any, Literal
from urllib.parse import urlsplit

import orjson

from banditstream import log_setup
from banditstream.errors import BanditStreamError
from banditstream.settings import Settings

_SAMPLE_OUTCOME = b'{"id":"e","user":"u","ts":1700000000000,"bucket":"learn","arms":["a"],"rewards":[1.0]}'


@contextmanager
def service_process(name: Literal["worker", "server"], settings: Settings) -> Iterator[Callable[[], str]]:
    """Yields a check that raises if the process has died. Once ready, that gives its URL or its name."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_work, args=(name, settings, theirs), daemon=True)
    # Ctrl-C reaches the whole process group. The process inherits this, and leaves the stopping to us.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    process.start()
    signal.signal(signal.SIGINT, handler)
    said = ""

    def ready() -> str:
        nonlocal said
        if not process.is_alive():
            raise BanditStreamError(f"the demo's {name} ended with exit code {process.exitcode}")
        said = said or (ours.recv() if ours.poll() else "")
        return said

    try:
        yield ready
    finally:
        process.kill()  # the broker is about to vanish, so there is nothing to save
        process.join()


def _work(name: str, settings: Settings, demo: Connection) -> None:
    def follow_the_demo() -> None:
        demo.poll(None)  # nothing is ever sent: this returns when the demo's process is gone
        os._exit(1)

    threading.Thread(target=follow_the_demo, daemon=True).start()
    log_setup.configure(settings.log.level)
    try:
        if name == "worker":
            from banditstream.worker.service import run_worker

            run_worker(settings, threading.Event(), on_ready=lambda: demo.send(name))
        else:
            from banditstream.serve.service import run_serve

            run_serve(settings, threading.Event(), on_ready=demo.send)
    except BanditStreamError as error:
        sys.exit(f"{name.title()}: {error}")


class Sidecar:
    """Runs in a thread until `close`. Its report is read over HTTP, as the dashboard reads it."""

    def __init__(self, settings: Settings) -> None:
        self._stop = threading.Event()
        self._url: Future[str] = Future()
        self._thread = ThreadPoolExecutor(1)
        self._run = self._thread.submit(self._serve, settings)

    @property
    def url(self) -> str | None:
        """None until it is ready. Raises what the sidecar raised, if it has failed."""
        if self._run.done():
            self._run.result()
        return self._url.result() if self._url.done() else None

    def report(self) -> dict[str, Any]:
        with closing(HTTPConnection(urlsplit(self.url or "").netloc, timeout=60)) as connection:
            connection.request("GET", "/report")
            report: dict[str, Any] = orjson.loads(connection.getresponse().read())
        return report

    def close(self) -> None:
        self._stop.set()
        self._thread.shutdown()

    def _serve(self, settings: Settings) -> None:
        from banditstream.sidecar.service import run_sidecar
        from banditstream.sidecar.tally import Tally

        # Compile now: the embedded broker would drop outcomes while a first batch did so.
        tally = Tally()
        tally.add([_SAMPLE_OUTCOME])
        tally.report()
        run_sidecar(settings, self._stop, on_ready=self._url.set_result)
