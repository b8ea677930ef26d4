"""The report as Prometheus metrics. Arms are left out: their ids would be labels without bound."""

from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

_OF_A_PLACEMENT = ("loss", "sample_ratio", "clicks_stopped", "outcomes_excluded", "outcomes_stopped")
ALARMS = (*_OF_A_PLACEMENT, "outcomes_missed", "kafka_unreachable", "checkpoint_failing")
_RATIO = {
    "relative_ctr": ("", "{}; absent with too little data"),
    "low": ("_low", "Lower end of the 95% interval of {}"),
    "high": ("_high", "Upper end of the 95% interval of {}"),
}
_Family = tuple[str, str, str, list[str], dict[Any, Any]]  # type, name, meaning, labels, values


class ReportMetrics(Collector):
    """One report a placement. The first is that of no placement, whose series have no such label."""

    def __init__(self, reports: Sequence[dict[str, Any]]) -> None:
        self._reports = reports

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for report in self._reports:
            common = {"placement": report["placement"]} if report["placement"] else {}
            for kind, name, meaning, labels, values in _families(report):
                family = families.setdefault(name, Metric(f"banditstream_sidecar_{name}", meaning, kind))
                sample = family.name + "_total" * (kind == "counter")
                for key, value in values.items():
                    if value is not None:
                        family.add_sample(sample, dict(zip(labels, key, strict=True)) | common, float(value))
        yield from families.values()


def _families(report: dict[str, Any]) -> Iterator[_Family]:
    status, raised = report["sidecar"], {alarm["name"] for alarm in report["alarms"]}
    alarms = _OF_A_PLACEMENT if report["placement"] else ALARMS
    yield (
        "gauge",
        "alarm",
        "1 while the alarm is raised",
        ["name"],
        {(name,): name in raised for name in alarms},
    )
    if not report["placement"]:
        yield "gauge", "lag", "Offsets of the outcomes topic still to read", [], {(): status["lag"]}
    if not status["restored"]:
        return  # zeros would look like a reset of every counter

    def by_bucket(key: str) -> dict[Any, Any]:
        return {(name,): figures[key] for name, figures in report["buckets"].items()}

    yield "counter", "impressions", "Outcomes counted", ["bucket"], by_bucket("impressions")
    yield "gauge", "clicks", "Sum of rewards, which may be negative", ["bucket"], by_bucket("clicks")
    yield "gauge", "users", "Distinct users", ["bucket"], by_bucket("users")
    windows, labels = {"all": report, **report["windows"]}, ["bucket", "window"]
    figures = {
        (name, window): each for window, part in windows.items() for name, each in part["buckets"].items()
    }
    yield "gauge", "ctr", "Reward per impression", labels, {key: each["ctr"] for key, each in figures.items()}
    controlled = {key: each.get("vs_control", {}) for key, each in figures.items()}
    for name, base, ratios in (("relative_ctr", "holdout", figures), ("vs_control", "control", controlled)):
        for part, (suffix, meaning) in _RATIO.items():
            values = {key: each.get(part) for key, each in ratios.items()}
            yield "gauge", name + suffix, meaning.format(f"CTR over the {base}'s"), labels, values
    skipped = {(cause,): count for cause, count in report["excluded"].items()}
    skipped["unreadable",] = report["unreadable"]
    yield "counter", "skipped", "Outcomes read but not counted in CTR", ["cause"], skipped
    last = status["last_intake"] and status["last_intake"] / 1000
    yield "gauge", "last_outcome_timestamp_seconds", "When an outcome was last read", [], {(): last}
    if not report["placement"]:
        yield "counter", "missed", "Offsets that expired before they were read", [], {(): status["missed"]}
