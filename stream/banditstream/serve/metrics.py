"""Counters in memory that all of a server's processes share, so that any one can answer for all."""

import mmap
import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from banditstream.serve.routes import CODES, Route

_PREFIX = "banditstream_serve_"
_BOUNDS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)
_STATUSES = {status: place for place, status in enumerate((200, 201, 204, *CODES))}
_COUNTERS = {
    "decisions": "Decisions made",
    "retries": "Repeats of an id that got its first answer",
    "decisions_dropped": "Decisions that Kafka did not take",
    "rewards": "Clicks that Kafka took",
    "rewards_failed": "Clicks that Kafka did not take",
    "outages_reported": "Spans of failed clicks that the workers were told of",
    "cpu_seconds": "CPU time of all processes",
    "restarts": "Processes that died and were replaced",
}
_GAUGES = {
    "buffered": "Records on their way to Kafka",
    "arms": "Arms in the pool, in the process that has the fewest",
    "model_outcomes": "Outcomes behind the model, in the process that has the fewest",
}
_PLACES = {name: place for place, name in enumerate(_COUNTERS | _GAUGES)}
# A process's row: the above, two flags, and then for each route its statuses, its buckets and their sum.
_READY, _STARTED, _ROUTES = range(len(_PLACES), len(_PLACES) + 3)
_BUCKETS = len(_STATUSES)
_SECONDS = _BUCKETS + len(_BOUNDS_S) + 1
_ROUTE_WIDTH = _SECONDS + 1


class Metrics(Collector):
    """Make it before the fork. Each process writes only its own row, so none needs a lock.

    A replacement goes on from its predecessor's row, so no counter falls.
    """

    def __init__(self, routes: Sequence[Route], processes: int) -> None:
        self._names = [*(route.path for route in routes), "other"]
        width = _ROUTES + len(self._names) * _ROUTE_WIDTH
        self._rows = np.frombuffer(mmap.mmap(-1, 8 * width * processes), np.float64).reshape(processes, width)
        self._own: Any = self._rows[0].data  # a memoryview, which is quicker than an array for one number
        self._shared: dict[str, float] = {}

    @property
    def started(self) -> bool:
        """Whether every process has been ready at some time."""
        return bool(self._rows[:, _STARTED].all())

    def become(self, process: int) -> None:
        self._own = self._rows[process].data

    def died(self, process: int) -> None:
        self._rows[process, _READY] = 0
        self._rows[process, _PLACES["restarts"]] += 1

    def observe(self, route: int, status: int, seconds: float) -> None:
        """`route` is one past the last for a request that found none."""
        own, first = self._own, _ROUTES + route * _ROUTE_WIDTH
        own[first + _STATUSES[status]] += 1
        own[first + _BUCKETS + bisect_left(_BOUNDS_S, seconds)] += 1
        own[first + _SECONDS] += seconds

    def share(self, ready: bool, counts: Mapping[str, float]) -> None:
        """Bring this process's row up to its client's counts."""
        counts = {**counts, "cpu_seconds": time.process_time()}
        for name in counts.keys() & _COUNTERS:
            self._own[_PLACES[name]] += counts[name] - self._shared.get(name, 0)
        for name in _GAUGES:
            self._own[_PLACES[name]] = counts[name]
        self._shared, self._own[_READY] = counts, ready
        self._own[_STARTED] = ready or self._own[_STARTED]

    def collect(self) -> Iterator[Metric]:
        sums = self._rows.sum(axis=0)
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(_PREFIX + name, meaning, sums[_PLACES[name]])
        for name, meaning in _GAUGES.items():
            each = self._rows[:, _PLACES[name]]
            yield GaugeMetricFamily(_PREFIX + name, meaning, each.sum() if name == "buffered" else each.min())
        yield GaugeMetricFamily(f"{_PREFIX}processes", "Processes that should run", len(self._rows))
        yield GaugeMetricFamily(f"{_PREFIX}processes_ready", "Processes that can decide", sums[_READY])
        requests = CounterMetricFamily(f"{_PREFIX}requests", "Requests answered", labels=["route", "status"])
        times = HistogramMetricFamily(f"{_PREFIX}request_seconds", "Time to answer", labels=["route"])
        for name, row in zip(self._names, sums[_ROUTES:].reshape(-1, _ROUTE_WIDTH).tolist(), strict=True):
            for status, place in _STATUSES.items():
                if row[place]:
                    requests.add_metric([name, str(status)], row[place])
            if any(buckets := row[_BUCKETS:_SECONDS]):
                bounds = [*map(str, _BOUNDS_S), "+Inf"]
                times.add_metric([name], list(zip(bounds, accumulate(buckets), strict=True)), row[_SECONDS])
        yield from (requests, times)
