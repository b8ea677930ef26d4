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
from banditstream.demo.services import Sidecar, service_process
from banditstream.demo.view import INTRODUCTION, NEXT_STEPS, curl_line, scoreboard
from banditstream.errors import BanditStreamError
from banditstream.kafka.embedded import embedded_broker
from banditstream.settings import sections

_RATE, _LINGERING_RATE = 4000.0, 1000.0
_MAX_UNCOUNTED = 12_000  # the embedded broker keeps little, so readers wait for a worker that is behind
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
        with (
            service_process("worker", settings) as worker,
            service_process("server", settings) as server,
            closing(Sidecar(settings)) as sidecar,
        ):
            console.print("Starting. The first run takes longer, while the kernels compile.")
            audience = _Audience(settings, worker, server, sidecar, stop)
            while not all([worker(), server(), sidecar.url]):
                if stop.wait(0.05):
                    raise BanditStreamError("stopped before the first visit")
            audience.send(1, _RATE)  # the server now has the products
            console.print(f"Dashboard: [link]{sidecar.url}[/]", soft_wrap=True)
            console.print(curl_line(server()), soft_wrap=True, markup=False, emoji=False)
            report = audience.visit(events, _RATE, console)
            console.print(scoreboard(report, audience.visits, events))
            on_report(report)
            if keep_running and not stop.is_set():
                console.print(
                    f"\nShoppers keep coming until Ctrl-C. Watch them at {sidecar.url}\n", soft_wrap=True
                )
                audience.visit(None, _LINGERING_RATE, console)
    console.print(NEXT_STEPS)


def _settings(kafka: sections.Kafka) -> sections.Settings:
    """Large side buckets and a short window, so that a lift shows within seconds."""
    return sections.Settings(
        kafka=kafka,
        buckets=sections.Buckets(holdout=0.1, deploy=0.1, control=0.3),
        join=sections.Join(window_s=1.5, grace_s=0.5, max_decision_delay_s=1.25),
        worker=sections.Worker(port=0),
        sidecar=sections.Sidecar(port=0),
        serve=sections.Serve(port=0),
        log=sections.Logging(level="error"),
    )


class _Audience:
    def __init__(
        self,
        settings: sections.Settings,
        worker: Callable[[], str],
        server: Callable[[], str],
        sidecar: Sidecar,
        stop: threading.Event,
    ) -> None:
        # Imported only now, so that the other processes have a head start on their compiling.
        from banditstream.simulate import Site
        from banditstream.simulate.fitting import site_events
        from banditstream.simulate.readers import Readers

        self._kafka, self._stop = settings.kafka, stop
        self._worker, self._server, self._sidecar = worker, server, sidecar
        shop = Site(ctr=0.15, live=40, candidates=8, lifetime=math.inf)
        self._readers = Readers(site_events(settings, shop, seed=0), settings.join)

    @property
    def visits(self) -> int:
        return self._readers.counts.impressions

    def send(self, total: float, rate: float, on_step: Callable[[], None] = lambda: None) -> None:
        from banditstream.simulate.caller import Endpoint
        from banditstream.simulate.traffic import run_readers

        run_readers(
            self._kafka,
            self._readers,
            self._stop,
            events=total,
            rate=rate,
            endpoint=Endpoint(self._server()),
            on_step=on_step,
        )

    def visit(self, total: int | None, rate: float, console: Console) -> dict[str, Any]:
        """Send readers until there have been `total`, and return the report that counts them all."""
        report, refreshed = self._sidecar.report(), 0.0

        def refresh() -> None:
            nonlocal report, refreshed
            if time.monotonic() - refreshed >= _REFRESH_S:
                self._worker(), self._server()
                report, refreshed = self._sidecar.report(), time.monotonic()
                live.update(scoreboard(report, self.visits, total), refresh=True)

        def catch_up(uncounted: int) -> None:
            refresh()
            deadline = time.monotonic() + _STALLED_AFTER_S
            while (missing := self.visits - _counted(report)) > uncounted and not self._stop.wait(0.05):
                if time.monotonic() > deadline:
                    raise BanditStreamError(f"the sidecar never saw the outcomes of {missing:,} visits")
                refresh()

        with Live(console=console, auto_refresh=False, transient=True) as live:
            self.send(total or math.inf, rate, lambda: catch_up(_MAX_UNCOUNTED))
            catch_up(0)
        return report


def _counted(report: dict[str, Any]) -> int:
    shown = sum(figures["impressions"] for figures in report["buckets"].values())
    return int(shown + sum(report["excluded"].values()))
