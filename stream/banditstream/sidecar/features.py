"""What the page says about the model's features. The model is read only while someone looks."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

import structlog

from banditstream.errors import BanditStreamError
from banditstream.sidecar.tally import OTHER_PLACEMENTS

_FRESH_S = 60.0
_REST = 20  # times as long as a reading took, so that a large model costs a small share of the time

FeatureSource = Callable[[str], dict[str, Any]]  # by placement


class FeatureWatch:
    def __init__(self, source: FeatureSource | None) -> None:
        self._source = source
        self._reading = threading.Lock()
        self._due: dict[str, float] = {OTHER_PLACEMENTS: math.inf}  # they have no one model
        self._latest: dict[str, dict[str, Any]] = {}

    def latest(self, placement: str) -> dict[str, Any]:
        """Answers at once, and starts another reading if one is due and none is running."""
        is_due = time.monotonic() >= self._due.get(placement, 0.0)
        if self._source and is_due and self._reading.acquire(blocking=False):
            arguments = self._source, placement
            threading.Thread(target=self._read, args=arguments, name="features", daemon=True).start()
        return self._latest.get(placement, {"features": [], "unused": []})

    def _read(self, source: FeatureSource, placement: str) -> None:
        began, rest_s = time.thread_time(), _FRESH_S
        try:
            found = self._latest[placement] = source(placement)
            rest_s = _FRESH_S if found["features"] else _FRESH_S / 10
        except BanditStreamError as error:
            structlog.get_logger().warning("cannot show the model's features", cause=str(error))
        finally:
            self._due[placement] = time.monotonic() + max(rest_s, _REST * (time.thread_time() - began))
            self._reading.release()
