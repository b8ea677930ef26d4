"""What the sidecar serves: the dashboard, the JSON report, metrics and health."""

import threading
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any

import orjson
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from banditstream.sidecar.metrics import ReportMetrics
from banditstream.web import TEXT, Response, Routes

_FRESH_S = 0.25
_FILES = {
    "/": ("index.html", "text/html"),
    "/dashboard.css": ("dashboard.css", "text/css"),
    "/dashboard.js": ("dashboard.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
    "/uplot.css": ("uplot/uPlot.min.css", "text/css"),
    "/uplot.js": ("uplot/uPlot.iife.min.js", "text/javascript"),
}


class _Recent:
    """One report serves all the requests of a moment, so that viewers cannot starve the intake."""

    def __init__(self, make: Callable[[], dict[str, Any]]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._report: dict[str, Any] = {}
        self._expires = 0.0

    def __call__(self) -> dict[str, Any]:
        with self._lock:
            if time.monotonic() >= self._expires:
                self._report = self._make()
                self._expires = time.monotonic() + _FRESH_S
            return self._report


def routes(
    report: Callable[[], dict[str, Any]], alive: Callable[[], bool], ready: Callable[[], bool]
) -> Routes:
    recent = _Recent(report)
    return {
        "/report": lambda: Response(200, "application/json", orjson.dumps(recent())),
        "/metrics": lambda: Response(200, CONTENT_TYPE_LATEST, generate_latest(ReportMetrics(recent()))),
        "/healthz": lambda: _health(alive(), b"the intake loop is stuck\n"),
        "/readyz": lambda: _health(ready(), b"not reading outcomes; /report has the cause\n"),
        **{path: partial(_file, *entry) for path, entry in _FILES.items()},
    }


def _health(well: bool, otherwise: bytes) -> Response:
    return Response(200, TEXT, b"ok\n") if well else Response(503, TEXT, otherwise)


def _file(name: str, kind: str) -> Response:
    body = files("banditstream.sidecar").joinpath(f"static/{name}").read_bytes()
    return Response(200, f"{kind}; charset=utf-8", body)
