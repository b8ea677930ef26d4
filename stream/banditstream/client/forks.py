"""Carries clients across `fork`, which copies memory but no thread."""

import ctypes
import gc
import os
import threading
from typing import Protocol
from weakref import WeakSet


class Forkable(Protocol):
    def _before_fork(self) -> None: ...
    def _after_fork(self, in_child: bool) -> None: ...


_watched: WeakSet[Forkable] = WeakSet()
_held: list[Forkable] = []
_forking = threading.Lock()
_collecting = True


def watch(client: Forkable) -> None:
    with _forking:
        _watched.add(client)


def abandon(inherited: object) -> None:
    """Keep it for ever. Freeing a parent's Kafka handle, even at exit, would wait for absent threads."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _before() -> None:
    global _collecting
    _forking.acquire()
    _collecting = gc.isenabled()
    gc.disable()
    _held.extend(_watched)
    for client in _held:
        client._before_fork()


def _after(in_child: bool) -> None:
    if in_child:
        gc.freeze()  # the parent's garbage may hold Kafka handles too
    if _collecting:
        gc.enable()
    while _held:
        _held.pop()._after_fork(in_child)
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before, after_in_parent=lambda: _after(False), after_in_child=lambda: _after(True)
    )
