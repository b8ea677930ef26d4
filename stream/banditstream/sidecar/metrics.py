"""The report as Prometheus metrics. Arms are left out: their ids would be labels without bound."""

from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

ALARMS = (
    "sample_ratio",
    "clicks_stopped",
    "outcomes_stopped",
    "outcomes_missed",
    "kafka_unreachable",
    "checkpoint_failing",
)
_BY_WINDOW = {
    "ctr": ("ctr", "Reward per impression"),
    "relative_ctr": ("relative_ctr", "CTR over the holdout's; absent with too little data"),
    "low": ("relative_ctr_low", "Lower end of the 95% interval of relative CTR"),
    "high": ("relative_ctr_high", "Upper end of the 95% interval of relative CTR"),
}


class ReportMetrics(Collector):
    def __init__(self, report: dict[str, Any]) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        report, status = self._report, self._report["sidecar"]
        raised = {alarm["name"] for alarm in report["alarms"]}
        yield _gauge("alarm", "1 while the alarm is raised", ["name"], {(n,): n in raised for n in ALARMS})
        if not status["restored"]:
            return  # zeros would look like a reset of every counter
        buckets = report["buckets"].items()
        impressions = {(name,): each["impressions"] for name, each in buckets}
        yield _counter("impressions", "Outcomes counted", ["bucket"], impressions)
        # A gauge, because rewards may be negative.
        yield _gauge(
            "clicks", "Sum of rewards", ["bucket"], {(name,): each["clicks"] for name, each in buckets}
        )
        yield _gauge(
            "users", "Distinct users", ["bucket"], {(name,): each["users"] for name, each in buckets}
        )
        windows = {"all": report, **report["windows"]}
        for key, (name, meaning) in _BY_WINDOW.items():
            values = {
                (bucket, window): figures.get(key)
                for window, part in windows.items()
                for bucket, figures in part["buckets"].items()
            }
            yield _gauge(name, meaning, ["bucket", "window"], values)
        skipped = {(cause,): count for cause, count in report["excluded"].items()}
        skipped["unreadable",] = report["unreadable"]
        yield _counter("skipped", "Outcomes read but not counted in CTR", ["cause"], skipped)
        yield _counter("missed", "Offsets that expired before they were read", [], {(): status["missed"]})
        yield _gauge("lag", "Offsets of the outcomes topic still to read", [], {(): status["lag"]})
        last = status["last_intake"] and status["last_intake"] / 1000
        yield _gauge("last_outcome_timestamp_seconds", "When an outcome was last read", [], {(): last})


def _gauge(name: str, meaning: str, labels: list[str], values: dict[Any, Any]) -> Metric:
    return _fill(GaugeMetricFamily(f"banditstream_sidecar_{name}", meaning, labels=labels), values)


def _counter(name: str, meaning: str, labels: list[str], values: dict[Any, Any]) -> Metric:
    return _fill(CounterMetricFamily(f"banditstream_sidecar_{name}", meaning, labels=labels), values)


def _fill(family: GaugeMetricFamily | CounterMetricFamily, values: dict[Any, Any]) -> Metric:
    for labels, value in values.items():
        if value is not None:
            family.add_metric(labels, float(value))
    return family
