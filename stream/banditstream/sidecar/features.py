"""What the page says about the model's features. The model is read only while someone looks."""

import threading
import time
from collections.abc import Callable
from typing import Any

import structlog

from banditstream.errors import BanditStreamError

_FRESH_S = 60.0
_REST = 20  # times as long as a reading took, so that a large model costs a small share of the time

FeatureSource = Callable[[], dict[str, Any]]


class FeatureWatch:
    def __init__(self, source: FeatureSource | None) -> None:
        self._source = source
        self._reading = threading.Lock()
        self._due = 0.0
        self._latest: dict[str, Any] = {"features": [], "unused": []}

    def latest(self) -> dict[str, Any]:
        """Answers at once, and starts another reading if one is due."""
        if self._source and time.monotonic() >= self._due and self._reading.acquire(blocking=False):
            threading.Thread(target=self._read, args=(self._source,), name="features", daemon=True).start()
        return self._latest

    def _read(self, source: FeatureSource) -> None:
        began, rest_s = time.thread_time(), _FRESH_S
        try:
            self._latest = source()
            rest_s = _FRESH_S if self._latest["features"] else _FRESH_S / 10
        except BanditStreamError as error:
            structlog.get_logger().warning("cannot show the model's features", cause=str(error))
        finally:
            self._due = time.monotonic() + max(rest_s, _REST * (time.thread_time() - began))
            self._reading.release()
