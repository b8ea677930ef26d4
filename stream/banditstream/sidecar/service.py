"""The sidecar's loop: restore, read outcomes, checkpoint, and connect again after any failure."""

import threading
import time
from collections.abc import Callable
from contextlib import closing

import structlog

from banditstream import web
from banditstream.kafka.outcomes import Outage, OutcomeLink, OutOfRange
from banditstream.settings import Settings
from banditstream.sidecar import pages
from banditstream.sidecar.state import State

_READ_WAIT_S = 0.2
_PROBE_EVERY_S = 2.0
_RETRY_AFTER_S = 0.5
_STUCK_AFTER_S = 120.0
# A checkpoint only saves rereading, so they can be rare. The first few come quickly, so that a sidecar
# which keeps being restarted still gets on.
_FIRST_CHECKPOINT_S, _CHECKPOINT_EVERY_S = 0.5, 30.0

log = structlog.get_logger()


def run_sidecar(
    settings: Settings, stop: threading.Event, *, on_ready: Callable[[str], None] | None = None
) -> None:
    """Count outcomes and serve the report until `stop` is set.

    `on_ready` gets the URL once the checkpoint is restored and reading has begun. The sidecar waits
    out Kafka's outages; it raises `SettingsError` or `ClusterError` only for what needs an operator.
    """
    state = State(settings)
    intake = _Intake(settings, state, stop)
    routes = pages.routes(lambda: state.report(_now_ms()), intake.alive, lambda: state.connected)
    with closing(web.serve(routes, settings.sidecar.host, settings.sidecar.port)) as server:
        log.info("sidecar listening", url=server.url)
        intake.run(lambda: on_ready(server.url) if on_ready else None)
    log.info("sidecar stopped")


class _Intake:
    def __init__(self, settings: Settings, state: State, stop: threading.Event) -> None:
        self._settings, self._state, self._stop = settings, state, stop
        self._beat = self._saved_at = time.monotonic()
        self._checkpoint_every_s = _FIRST_CHECKPOINT_S

    def alive(self) -> bool:
        return time.monotonic() - self._beat < _STUCK_AFTER_S

    def run(self, on_ready: Callable[[], None]) -> None:
        state, refused, announced = self._state, False, False
        while not self._stop.is_set():
            self._beat = time.monotonic()
            try:
                with closing(OutcomeLink(self._settings)) as link:
                    self._connect(link, refused)
                    refused = False
                    if not announced:
                        announced = True
                        on_ready()
                    self._follow(link)
            except OutOfRange:
                refused = True
                self._stop.wait(_RETRY_AFTER_S)
            except Outage as outage:
                if str(outage) != state.outage:
                    log.warning("cannot read outcomes; trying again", cause=str(outage))
                state.outage, state.connected, state.lag = str(outage), False, None
                self._stop.wait(_RETRY_AFTER_S)

    def _connect(self, link: OutcomeLink, refused: bool) -> None:
        state = self._state
        partitions = link.partitions()
        if not state.restored:
            state.restore(*link.load(), _now_ms())
        state.align({each: link.bounds(each) for each in partitions}, _now_ms(), refused=refused)
        link.assign(state.progress.offsets)
        # After an outage, connecting proves too little: the fault may lie in the reading.
        if state.outage is None:
            self._reading()

    def _reading(self) -> None:
        state = self._state
        state.outage, state.connected = None, True
        log.info("reading outcomes", topic=state.progress.topic, partitions=len(state.progress.offsets))

    def _follow(self, link: OutcomeLink) -> None:
        """Returns on a stop, or when the topic's partitions change."""
        state = self._state
        saved: dict[int, int] = {}
        probed_at = time.monotonic()
        while not self._stop.is_set():
            values, offsets = link.read(_READ_WAIT_S)
            if values and state.outage:
                self._reading()
            state.take(values, offsets, _now_ms())
            state.lag = link.lag(state.progress.offsets)
            now = self._beat = time.monotonic()
            if link.save_error and not state.save_error:
                log.error("a checkpoint was not stored", cause=link.save_error)
            state.save_error = link.save_error
            unsaved = state.progress.offsets != saved or link.save_error
            if unsaved and now - self._saved_at >= self._checkpoint_every_s:
                link.save(state.checkpoint())
                saved, self._saved_at = state.progress.offsets, now
                self._checkpoint_every_s = min(2 * self._checkpoint_every_s, _CHECKPOINT_EVERY_S)
            if now - probed_at >= _PROBE_EVERY_S:
                probed_at = now
                if link.partitions() != sorted(state.progress.offsets):
                    return
                if state.outage:
                    self._reading()
        link.save(state.checkpoint(), wait_s=5)
        if link.save_error:
            log.warning("the last checkpoint was not stored; the next start rereads", cause=link.save_error)


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
