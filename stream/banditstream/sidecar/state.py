"""What a running sidecar knows: the tally, how far it has read, and its health. Time is passed in."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import structlog

from banditstream.errors import ClusterError, InputError
from banditstream.settings import Settings
from banditstream.sidecar import checkpoint
from banditstream.sidecar.arm_list import ArmQuery
from banditstream.sidecar.arms import CROWDED_ARMS
from banditstream.sidecar.checkpoint import Gap, Progress
from banditstream.sidecar.figures import alarm
from banditstream.sidecar.tally import Tally

_WEEK_MS = 7 * 86_400_000  # the longest window
_MIN_SILENCE_MS = 120_000
_SILENT_INTERVALS = 50  # of the mean time between outcomes; generous, because nights are quiet
_WARNING_EVERY_MS = 10_000

log = structlog.get_logger()


class State:
    """One thread changes it. The reports may be asked for from any.

    An earlier sidecar may have shown more than it stored. So no figure is given out until the reading has
    passed the ends that the topic had at the start, and figures never go back.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        general, listed = settings.of(""), [settings.placement, *settings.placements]
        self._tally = Tally(general.buckets.split, listed, general.model.max_placements)
        self._warned_ms = 0
        self.progress = Progress(settings.kafka.topic("outcomes"))
        self._goal: dict[int, int] | None = None
        self.loaded = False
        self.restored = threading.Event()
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
                placements, progress = checkpoint.restore(stored)
            except InputError as error:
                raise ClusterError(f"{topic}: {error}. {way_on}") from None
            if progress.topic != self.progress.topic:
                raise ClusterError(f"{topic} counts {progress.topic}, not {self.progress.topic}. {way_on}")
            with self._lock:
                self._tally.placements, self.progress = placements, progress
            log.info("restored", offsets=sum(progress.offsets.values()))
        elif ever_written:
            self._gap(now_ms, f"The checkpoint in {topic} was deleted, so expired outcomes are not counted.")
        self.loaded = True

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
        goal = self._goal or {}
        self._goal = {each: min(end, goal.get(each, end)) for each, (_, end) in bounds.items()}
        self._note_progress()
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
        self._note_progress()

    @property
    def crowded(self) -> bool:
        return any(len(each.arms.ids) > CROWDED_ARMS for each in self._tally.placements.values())

    def make_room(self, pool: Mapping[str, bool]) -> None:
        """`pool` says of each arm that it knows whether it is live."""
        with self._lock:
            for placement in self._tally.placements.values():
                if len(placement.arms.ids) > CROWDED_ARMS:
                    placement.arms.make_room(pool)

    def checkpoint(self) -> bytes:
        return checkpoint.dump(self._tally.placements, self.progress)

    def meant(self, placement: str | None) -> str:
        """By default the settings' placement. Raises `InputError` if there is no such placement."""
        if placement is None:
            return self._settings.placement
        self._tally.get(placement)
        return placement

    def report(
        self, now_ms: int, placement: str | None = None, arms: ArmQuery | None = None
    ) -> dict[str, Any]:
        """Raises `InputError` if there is no such placement."""
        progress, restored = self.progress, self.restored.is_set()
        placement = self._settings.placement if placement is None else placement
        with self._lock:
            report = (
                self._tally.report(placement, arms)
                if restored
                else Tally(listed=[placement]).report(placement)
            )
            intake_ms = self._tally.get(placement).intake_ms if restored else None
        # A placement that has been silent for a week, while others go on, is no longer in use.
        if progress.last_intake_ms and progress.last_intake_ms - (intake_ms or 0) > _WEEK_MS:
            intake_ms = progress.last_intake_ms
        alarms = report["alarms"]
        if self.outage:
            alarms.append(alarm("kafka_unreachable", f"Outcomes cannot be read: {self.outage}."))
        elif self.connected and restored and intake_ms is not None:
            silence_ms = now_ms - intake_ms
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
        if progress.gap and now_ms - progress.gap.ts < _WEEK_MS:
            alarms.append(alarm("outcomes_missed", progress.gap.message))
        report["sidecar"] = {
            "topic": progress.topic,
            "restored": restored,
            "connected": self.connected,
            "lag": self.lag,
            "missed": progress.missed,
            "last_intake": intake_ms,
            "now": now_ms,
        }
        return report

    def _note_progress(self) -> None:
        offsets = self.progress.offsets
        if self._goal is not None and all(offsets.get(each, 0) >= end for each, end in self._goal.items()):
            self.restored.set()

    def _gap(self, now_ms: int, message: str) -> None:
        log.error("counts were lost", detail=message)
        self.progress.gap = Gap(now_ms, message)


def _longest_silence_ms(report: dict[str, Any]) -> float:
    """How long outcomes may pause, judged by their pace in the last day of traffic."""
    day = report["windows"]["day"]
    outcomes = sum(bucket["impressions"] for bucket in day["buckets"].values())
    interval_ms = (report["to"] - day["from"]) / outcomes if outcomes else 0
    return max(_MIN_SILENCE_MS, _SILENT_INTERVALS * interval_ms)
