"""What a running sidecar knows: the tally, how far it has read, and its health. Time is passed in."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import structlog

from banditstream.errors import ClusterError, InputError
from banditstream.settings import Settings
from banditstream.sidecar import checkpoint
from banditstream.sidecar.checkpoint import Gap, Progress
from banditstream.sidecar.relative import alarm
from banditstream.sidecar.tally import Tally

_GAP_ALARM_MS = 7 * 86_400_000  # as long as the longest window
_MIN_SILENCE_MS = 120_000
_SILENT_INTERVALS = 50  # of the mean time between outcomes; generous, because nights are quiet
_WARNING_EVERY_MS = 10_000

log = structlog.get_logger()


class State:
    """One thread changes it. `report` may be called from any."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._tally = Tally(settings.buckets.shares)
        self._warned_ms = 0
        self.progress = Progress(settings.kafka.topic("outcomes"))
        self.restored = False
        self.connected = False
        self.outage: str | None = None
        self.save_error: str | None = None
        self.lag: int | None = None

    def restore(self, stored: bytes | None, ever_written: bool, now_ms: int) -> None:
        """Raises `ClusterError` rather than replace a checkpoint that it cannot use."""
        topic = self._settings.kafka.topic("sidecar")
        way_on = "To count again from the outcomes that Kafka still holds, rename kafka.topics.sidecar"
        if stored is not None:
            try:
                tally, progress = checkpoint.restore(stored)
            except InputError as error:
                raise ClusterError(f"{topic}: {error}. {way_on}") from None
            if progress.topic != self.progress.topic:
                raise ClusterError(f"{topic} counts {progress.topic}, not {self.progress.topic}. {way_on}")
            if tally.lift.shares != self._tally.lift.shares:
                log.warning("the bucket shares changed: users are counted afresh, and totals mix both splits")
                tally.lift.shares = self._tally.lift.shares
                tally.lift.sketches[:] = 0
            with self._lock:
                self._tally, self.progress = tally, progress
            log.info("restored", offsets=sum(progress.offsets.values()))
        elif ever_written:
            self._gap(now_ms, f"The checkpoint in {topic} was deleted, so expired outcomes are not counted.")
        self.restored = True

    def align(self, bounds: Mapping[int, tuple[int, int]], now_ms: int, *, refused: bool) -> None:
        """Bring the offsets within each partition's first offset and end.

        An end may be out of date just after a change of leader, so it is trusted only once the broker
        has `refused` an offset.
        """
        known, offsets, missed, shrunk = self.progress.offsets, {}, 0, []
        for partition, (first, end) in bounds.items():
            offset = known.get(partition, 0 if known else first)
            missed += max(0, first - offset)
            if refused and offset > end:
                shrunk.append(partition)
                offset = end  # what it holds may have been counted already
            offsets[partition] = max(offset, first)
        self.progress.offsets = offsets
        self.progress.missed += missed
        topic = self.progress.topic
        if missed:
            self._gap(now_ms, f"Up to {missed:,} outcomes expired from {topic} before they were counted.")
        if shrunk:
            self._gap(
                now_ms,
                f"{topic} was truncated or made again (partitions {shrunk}). Counting goes on from its end.",
            )

    def take(self, values: Sequence[bytes | None], offsets: dict[int, int], now_ms: int) -> None:
        if values:
            with self._lock:
                causes = self._tally.add(values, now_ms)
            self.progress.last_intake_ms = now_ms
            if causes and now_ms - self._warned_ms >= _WARNING_EVERY_MS:
                self._warned_ms = now_ms
                log.warning("skipped unreadable outcomes", count=len(causes), first_cause=causes[0])
        self.progress.offsets = offsets

    def checkpoint(self) -> bytes:
        return checkpoint.dump(self._tally, self.progress)

    def report(self, now_ms: int) -> dict[str, Any]:
        with self._lock:
            report = self._tally.report()
        progress = self.progress
        alarms = report["alarms"]
        if self.outage:
            alarms.append(alarm("kafka_unreachable", f"Outcomes cannot be read: {self.outage}."))
        elif self.connected and progress.last_intake_ms is not None:
            silence_ms = now_ms - progress.last_intake_ms
            if silence_ms > _longest_silence_ms(report):
                message = (
                    f"No outcome has come for {silence_ms // 60_000:,} minutes. Check workers and traffic."
                )
                alarms.append(alarm("outcomes_stopped", message))
        if self.save_error:
            message = (
                f"Checkpoints are not being stored ({self.save_error}). A restart would lose expired counts."
            )
            alarms.append(alarm("checkpoint_failing", message))
        if progress.gap and now_ms - progress.gap.ts < _GAP_ALARM_MS:
            alarms.append(alarm("outcomes_missed", progress.gap.message))
        report["sidecar"] = {
            "topic": progress.topic,
            "restored": self.restored,
            "connected": self.connected,
            "lag": self.lag,
            "missed": progress.missed,
            "last_intake": progress.last_intake_ms,
            "now": now_ms,
        }
        return report

    def _gap(self, now_ms: int, message: str) -> None:
        log.error("counts were lost", detail=message)
        self.progress.gap = Gap(now_ms, message)


def _longest_silence_ms(report: dict[str, Any]) -> float:
    """How long outcomes may pause, judged by their pace in the last day of traffic."""
    day = report["windows"]["day"]
    outcomes = sum(bucket["impressions"] for bucket in day["buckets"].values())
    interval_ms = (report["to"] - day["from"]) / outcomes if outcomes else 0
    return max(_MIN_SILENCE_MS, _SILENT_INTERVALS * interval_ms)
