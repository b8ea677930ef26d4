"""The demo from start to end."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from rich.console import Console
from rich.live import Live

from banditstream import log_setup
from banditstream.demo.services import Sidecar, worker_process
from banditstream.demo.view import INTRODUCTION, NEXT_STEPS, scoreboard
from banditstream.errors import BanditStreamError
from banditstream.kafka.embedded import embedded_broker
from banditstream.settings import sections

_RATE, _LINGERING_RATE = 10_000.0, 2000.0
_MAX_UNANSWERED = 2000  # a busy machine slows the readers down, and decisions still come in time
_REFRESH_S = 0.25
_STALLED_AFTER_S = 30.0


def run_demo(
    events: int,
    keep_running: bool,
    stop: threading.Event,
    console: Console,
    on_report: Callable[[dict[str, Any]], None],
) -> None:
    """Run `events` visits and pass the sidecar's report to `on_report`; then end, or go on until `stop`.

    An early `stop` reports what has been counted so far.
    """
    console.print(INTRODUCTION)
    with embedded_broker() as kafka:
        settings = _settings(kafka)
        log_setup.configure(settings.log.level)
        with worker_process(settings) as serving, closing(Sidecar(settings)) as sidecar:
            console.print("Starting. The first run takes longer, while the kernels compile.")
            audience = _Audience(settings, serving, sidecar, stop)
            while not (serving() and sidecar.url):
                if stop.wait(0.05):
                    raise BanditStreamError("stopped before the first visit")
            console.print(f"Dashboard: [link]{sidecar.url}[/]\n", soft_wrap=True)
            report = audience.visit(events, _RATE, console)
            console.print(scoreboard(report, audience.visits, events))
            on_report(report)
            if keep_running and not stop.is_set():
                console.print(
                    f"\nReaders keep coming until Ctrl-C. Watch them at {sidecar.url}\n", soft_wrap=True
                )
                audience.visit(None, _LINGERING_RATE, console)
    console.print(NEXT_STEPS)


def _settings(kafka: sections.Kafka) -> sections.Settings:
    """Large side buckets and a short window, so that a lift shows within seconds."""
    return sections.Settings(
        kafka=kafka,
        model=sections.Model(context_dim=6, arm_dim=6),
        buckets=sections.Buckets(holdout=0.25, deploy=0.15),
        join=sections.Join(window_s=1.5, grace_s=0.5, max_decision_delay_s=1.25),
        worker=sections.Worker(port=0),
        sidecar=sections.Sidecar(port=0),
        log=sections.Logging(level="error"),
    )


class _Audience:
    def __init__(
        self,
        settings: sections.Settings,
        serving: Callable[[], bool],
        sidecar: Sidecar,
        stop: threading.Event,
    ) -> None:
        # Imported only now, so that the worker has a head start on its compiling.
        from banditstream.simulate import World
        from banditstream.simulate.events import Events
        from banditstream.simulate.readers import Readers

        self._kafka, self._serving, self._sidecar, self._stop = settings.kafka, serving, sidecar, stop
        self._readers = Readers(Events(World()), settings.join)

    @property
    def visits(self) -> int:
        return self._readers.counts.impressions

    def visit(self, total: int | None, rate: float, console: Console) -> dict[str, Any]:
        """Send readers until there have been `total`, and return the report that counts them all."""
        from banditstream.simulate.traffic import run_readers

        report, refreshed = self._sidecar.report(), 0.0

        def refresh() -> None:
            nonlocal report, refreshed
            if time.monotonic() - refreshed >= _REFRESH_S:
                self._serving()
                report, refreshed = self._sidecar.report(), time.monotonic()
                live.update(scoreboard(report, self.visits, total), refresh=True)

        with Live(console=console, auto_refresh=False, transient=True) as live:
            limit = total or math.inf
            run_readers(
                self._kafka,
                self._readers,
                self._stop,
                events=limit,
                rate=rate,
                max_unanswered=_MAX_UNANSWERED,
                on_step=refresh,
            )
            deadline = time.monotonic() + _STALLED_AFTER_S
            while (missing := self.visits - _counted(report)) > 0 and not self._stop.wait(0.05):
                if time.monotonic() > deadline:
                    raise BanditStreamError(f"the sidecar never saw the outcomes of {missing:,} visits")
                refresh()
        return report


def _counted(report: dict[str, Any]) -> int:
    shown = sum(figures["impressions"] for figures in report["buckets"].values())
    return int(shown + sum(report["excluded"].values()))
