"""What a worker tells Prometheus and its health probes."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_LATEST
from prometheus_client.registry import Collector

from banditstream.engine.pipeline import Engine
from banditstream.features.encoders import Encoder
from banditstream.following.keeper import Keeper
from banditstream.web import TEXT, Response, Routes

_PREFIX = "banditstream_worker_"
_STUCK_S = 120.0
_SILENT_S = 10.0

COUNTERS = {
    "impressions": "Impressions read",
    "impressions_repeated": "Impressions dropped because their id already had an open window",
    "impressions_relayed": "Impressions passed on to the worker that owns their id",
    "unknown_candidates": "Candidate ids that were not in the pool",
    "decisions": "Decisions committed",
    "decisions_stale": "Decisions made too late to have been displayed",
    "outcomes": "Outcomes committed",
    "outcomes_overflow": "Outcomes left out of learning because join.max_memory_mb was reached",
    "clicks": "Clicks read",
    "clicks_joined": "Clicks that set a reward",
    "clicks_not_shown": "Click records which said that a decision was never displayed",
    "clicks_activated": "Click records which activated a deferred decision",
    "clicks_conflict": "Logged repeats of an id that were given other arms than its first decision",
    "clicks_repeated": "Clicks on a slot that already had as large a reward",
    "clicks_late": "Clicks after their window",
    "clicks_orphan": "Clicks whose impression never came",
    "clicks_wrong_arm": "Clicks that named an arm which was not shown",
    "clicks_without_arm": "Clicks on a slate that named no arm",
    "clicks_unknown_event": "Events of a type that [rewards] does not name",
    "clicks_by_user": "Events that named a user and an arm, and no impression",
    "clicks_unattributed": "Those of them for which that user had no click on that arm",
    "clicks_refused": "Events past the most that one decision, or one user and arm, may have",
    "corrections": "Corrections of outcomes committed",
    "ledger_overflow": "Clicks forgotten early because rewards.max_memory_mb was reached",
    "dead_letters": "Dead letters committed",
    "restores_after_failure": "Failures after which the state was rebuilt from Kafka",
    "losses_accepted": "Gaps passed over because of --accept-loss",
}
_GAUGES = {
    "ready": "1 when the worker is serving and Kafka answers",
    "partitions": "Shards owned",
    "learner": "1 while this worker is the one that learns",
    "arms": "Arms in all pools",
    "placements": "Placements that have a name",
    "open_windows": "Decisions that await their outcomes",
    "open_window_bytes": "Memory held by open windows",
    "backpressure": "1 while a backlog of impressions waits because join.max_memory_mb is reached",
    "held_clicks": "Clicks that await their impressions",
    "ledger_bytes": "Memory held by clicked slots that still take events",
    "model_outcomes": "Outcomes that the whole group has learned from",
    "model_age_seconds": "Time since this worker's model last took in an outcome",
    "clicks_behind_seconds": "Time since every clicks partition was last read to its end",
}


class Status(Collector):
    """Written by the worker's loop and read by the HTTP threads. Counters count only what committed."""

    def __init__(self, monotonic: Callable[[], float], keeper: Keeper) -> None:
        self.serving, self._keeper, self._lock = False, keeper, threading.Lock()
        self.counts = dict.fromkeys(COUNTERS, 0)
        self.lag = {"impressions": 0, "clicks": 0}
        self._gauges = dict.fromkeys(_GAUGES, 0.0)
        self._dropped: dict[str, dict[str, int]] = {}
        self._monotonic = monotonic
        self._beat = self._heard = self._learned = monotonic()
        self._began_s = self._clicks_s = time.time()
        self._registry = CollectorRegistry()
        self._commits = Histogram(f"{_PREFIX}commit_seconds", "Time to commit", registry=self._registry)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def beat(self) -> None:
        self._beat = self._monotonic()

    def heard_from_kafka(self) -> None:
        self._heard = self._monotonic()

    def failed(self) -> None:
        self.serving = False
        self.count({"restores_after_failure": 1})

    def committed(self, counts: Mapping[str, int], seconds: float) -> None:
        self._commits.observe(seconds)
        self.heard_from_kafka()
        self.count(counts)

    def count(self, counts: Mapping[str, int]) -> None:
        with self._lock:
            for name, count in counts.items():
                self.counts[name] += count

    @property
    def totals(self) -> dict[str, int]:
        """Of both threads."""
        return {name: count + self._keeper.counts[name] for name, count in self.counts.items()}

    def observe(self, engine: Engine, clicks_ms: int, now_ms: int) -> None:
        if self._keeper.learned != self._gauges["model_outcomes"]:
            self._learned = self._monotonic()
        joiner, deciders = engine.joiner, engine.deciders
        self._dropped = {
            "context": _summed(decider.encoder for decider in deciders.each.values()),
            "arm": _summed(pool.encoder for pool in deciders.pools.own.values()),
        }
        self._clicks_s = max(self._began_s, clicks_ms / 1000) if joiner.joins else time.time()
        self._gauges.update(
            partitions=len(joiner.joins),
            learner=self._keeper.tenure is not None,
            arms=deciders.arms,
            placements=len(deciders.each) - 1,
            open_windows=joiner.open_windows,
            open_window_bytes=joiner.nbytes,
            backpressure=joiner.needs_ms(now_ms) > 0,
            held_clicks=joiner.held_clicks,
            ledger_bytes=sum(join.attribution.ledger.nbytes for join in joiner.joins.values()),
            model_outcomes=self._keeper.learned,
        )

    @property
    def ready(self) -> bool:
        return self.serving and self._monotonic() - self._heard < _SILENT_S

    def collect(self) -> Iterator[Metric]:
        for name, count in self.totals.items():
            yield CounterMetricFamily(_PREFIX + name, COUNTERS[name], count)
        gauges = self._gauges | {
            "ready": self.ready,
            "model_age_seconds": self._monotonic() - self._learned,
            "clicks_behind_seconds": time.time() - self._clicks_s,
        }
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(_PREFIX + name, meaning, gauges[name])
        lag = GaugeMetricFamily(
            f"{_PREFIX}lag_records", "Unread records in owned partitions", labels=["topic"]
        )
        for topic, records in self.lag.items():
            lag.add_metric([topic], records)
        yield lag
        dropped = CounterMetricFamily(
            f"{_PREFIX}features_dropped", "What the schema left out", labels=["side", "kind"]
        )
        for side, totals in self._dropped.items():
            for kind, count in totals.items():
                dropped.add_metric([side, kind], count)
        yield dropped

    def routes(self) -> Routes:
        return {
            "/metrics": lambda: Response(200, CONTENT_TYPE_LATEST, generate_latest(self._registry)),
            "/healthz": lambda: _verdict(self._monotonic() - self._beat < _STUCK_S, "the main loop is stuck"),
            "/readyz": lambda: _verdict(
                self.ready, "Kafka is silent" if self.serving else "joining or restoring"
            ),
        }


def _summed(encoders: Iterable[Encoder]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for encoder in encoders:
        totals.update(dict(encoder.dropped))
    return totals


def _verdict(healthy: bool, cause: str) -> Response:
    return Response(200, TEXT, b"ok\n") if healthy else Response(503, TEXT, f"{cause}\n".encode())
