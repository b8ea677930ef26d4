"""What the sidecar serves: the dashboard, the JSON report, metrics and health."""

import threading
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from banditstream.errors import InputError
from banditstream.sidecar.arm_list import ArmQuery
from banditstream.sidecar.features import FeatureSource, FeatureWatch
from banditstream.sidecar.metrics import ReportMetrics
from banditstream.sidecar.state import State
from banditstream.web import TEXT, Response, Routes, WithQuery

_JSON = "application/json"
_FRESH_S = 0.25
_STARTING_S = 15.0
_FILES = {
    "/": ("index.html", "text/html"),
    "/dashboard.css": ("dashboard.css", "text/css"),
    "/dashboard.js": ("dashboard.js", "text/javascript"),
    "/arms.js": ("arms.js", "text/javascript"),
    "/features.js": ("features.js", "text/javascript"),
    "/text.js": ("text.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
    "/uplot.css": ("uplot/uPlot.min.css", "text/css"),
    "/uplot.js": ("uplot/uPlot.iife.min.js", "text/javascript"),
}


class _Asked(ArmQuery, frozen=True):
    placement: str | None = None
    wait: bool = True


class _Reports:
    """One answer serves all the like requests of a moment, so that viewers cannot starve the intake."""

    def __init__(self, state: State, now_ms: Callable[[], int]) -> None:
        self._state, self._now_ms = state, now_ms
        self._lock = threading.Lock()
        self._started = time.monotonic()
        self._answers: dict[_Asked, tuple[float, dict[str, Any]]] = {}

    def report(self, asked: _Asked) -> dict[str, Any]:
        """Just after a start, this waits a little for the totals rather than answer without them."""
        state = self._state
        while asked.wait and not state.outage and time.monotonic() < self._started + _STARTING_S:
            if state.restored.wait(0.05):
                break
        with self._lock:
            now = time.monotonic()
            self._answers = {key: each for key, each in self._answers.items() if each[0] > now}
            if asked not in self._answers:
                report = state.report(self._now_ms(), asked.placement, asked)
                if not report["sidecar"]["restored"]:
                    return report
                self._answers[asked] = time.monotonic() + _FRESH_S, report
            return self._answers[asked][1]

    def as_json(self, query: dict[str, str]) -> Response:
        try:
            asked = msgspec.convert(query, _Asked, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(str(error)) from None
        return Response(200, _JSON, msgspec.json.encode(self.report(asked)))

    def as_metrics(self) -> Response:
        first = self.report(_Asked(limit=0, placement=""))
        named = [self.report(_Asked(limit=0, placement=name)) for name in first["placements"] if name]
        return Response(200, CONTENT_TYPE_LATEST, generate_latest(ReportMetrics([first, *named])))


def routes(
    state: State, now_ms: Callable[[], int], alive: Callable[[], bool], features: FeatureSource | None = None
) -> Routes:
    reports, watch = _Reports(state, now_ms), FeatureWatch(features)

    def features_of(query: dict[str, str]) -> Response:
        return Response(200, _JSON, msgspec.json.encode(watch.latest(state.meant(query.get("placement")))))

    return {
        "/report": WithQuery(reports.as_json),
        "/features": WithQuery(features_of),
        "/metrics": reports.as_metrics,
        "/healthz": lambda: _health(alive(), b"the intake loop is stuck\n"),
        "/readyz": lambda: _health(
            state.connected and state.restored.is_set(), b"not up to date; /report has the cause\n"
        ),
        **{path: partial(_file, *entry) for path, entry in _FILES.items()},
    }


def _health(well: bool, otherwise: bytes) -> Response:
    return Response(200, TEXT, b"ok\n") if well else Response(503, TEXT, otherwise)


def _file(name: str, kind: str) -> Response:
    body = files("banditstream.sidecar").joinpath(f"static/{name}").read_bytes()
    return Response(200, f"{kind}; charset=utf-8", body)
