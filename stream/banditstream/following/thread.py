"""Runs a keeper beside the thread that decides."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from banditstream.following.keeper import Keeper

_PATIENCE_S = 5.0  # for a solve to end; nothing is lost by leaving it unfinished


@contextmanager
def keeping(keeper: Keeper, close: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Gives a function that raises whatever has ended the keeper. `close` is then called on its thread."""
    stop, ended = threading.Event(), Future[None]()
    keeper.stopping = stop.is_set

    def run() -> None:
        try:
            while not stop.is_set():
                stop.wait(keeper.step())
        except BaseException as error:
            ended.set_exception(error)
        finally:
            close()

    def check() -> None:
        if ended.done():
            ended.result()

    thread = threading.Thread(target=run, name="model", daemon=True)
    thread.start()
    try:
        yield check
    finally:
        stop.set()
        thread.join(_PATIENCE_S)
