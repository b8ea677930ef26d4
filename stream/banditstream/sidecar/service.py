"""The sidecar's loop: restore, read outcomes, checkpoint, and connect again after any failure."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress

import structlog

from banditstream import web
from banditstream.errors import InputError
from banditstream.formats import events
from banditstream.kafka.checkpoints import Checkpoints
from banditstream.kafka.outcomes import Outage, OutcomeLink, OutOfRange, read_all
from banditstream.settings import Settings
from banditstream.sidecar import pages
from banditstream.sidecar.features import FeatureSource
from banditstream.sidecar.state import State

_READ_WAIT_S = 0.2
_PROBE_EVERY_S = 2.0
_RETRY_AFTER_S = 0.5
_STUCK_AFTER_S = 120.0
# A checkpoint only saves rereading, so they can be rare. The first few come quickly, so that a sidecar
# which keeps being restarted still gets on.
_FIRST_CHECKPOINT_S, _CHECKPOINT_EVERY_S = 0.5, 30.0
# A large one waits until enough outcomes have come to pay for it, so what is written follows the events.
_FREE_BYTES, _BYTES_AN_OUTCOME, _LONGEST_WAIT_S = 1_000_000, 40, 3600.0

log = structlog.get_logger()


def run_sidecar(
    settings: Settings,
    stop: threading.Event,
    *,
    on_ready: Callable[[str], None] | None = None,
    features: FeatureSource | None = None,
) -> None:
    """Count outcomes and serve the report until `stop` is set.

    `on_ready` gets the URL once the checkpoint is restored and reading has begun. `features` reads what
    the page says of the model. The sidecar waits out Kafka's outages; it raises `SettingsError` or
    `ClusterError` only for what needs an operator.
    """
    state = State(settings)
    intake = _Intake(settings, state, stop)
    routes = pages.routes(state, _now_ms, intake.alive, features)
    with closing(web.serve(routes, settings.sidecar.host, settings.sidecar.port)) as server:
        log.info("sidecar listening", url=server.url)
        intake.run(lambda: on_ready(server.url) if on_ready else None)
    log.info("sidecar stopped")


class _Saver:
    """Stores checkpoints, on a thread of its own so that a slow broker does not hold up the counting."""

    def __init__(self, store: Checkpoints, state: State) -> None:
        self._store, self._state = store, state
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[str | None] | None = None
        self._offsets: dict[int, int] = {}
        self._saved_at, self._every_s = time.monotonic(), _FIRST_CHECKPOINT_S
        self._size = self._outcomes = 0

    def load(self) -> None:
        stored = self._store.load()
        self._state.restore(*stored, _now_ms())
        self._offsets, self._size = self._state.progress.offsets, len(stored.checkpoint or b"")

    def step(self, outcomes: int) -> None:
        self._outcomes += outcomes
        if self._pending and not self._pending.done():
            return
        self._collect()
        waited = time.monotonic() - self._saved_at
        paid = self._size <= _FREE_BYTES + _BYTES_AN_OUTCOME * self._outcomes or self._state.save_error
        if waited >= (self._every_s if paid else _LONGEST_WAIT_S):
            self._save()

    def forget_failure(self) -> None:
        """For after an outage, which has an alarm of its own. The next step may try again."""
        if self._pending or self._state.save_error:
            self._pending, self._state.save_error, self._offsets, self._size = None, None, {}, 0

    def finish(self) -> None:
        self._collect()
        self._save()
        self._collect()
        self._thread.shutdown()

    def _save(self) -> None:
        if self._state.progress.offsets != self._offsets or self._state.save_error:
            checkpoint = self._state.checkpoint()
            self._pending = self._thread.submit(self._store.save, checkpoint)
            self._offsets, self._size, self._outcomes = self._state.progress.offsets, len(checkpoint), 0
            self._saved_at, self._every_s = time.monotonic(), min(2 * self._every_s, _CHECKPOINT_EVERY_S)

    def _collect(self) -> None:
        if self._pending:
            error, self._pending = self._pending.result(), None
            if error and not self._state.save_error:
                log.error("a checkpoint was not stored", cause=error)
            self._state.save_error = error


class _Intake:
    def __init__(self, settings: Settings, state: State, stop: threading.Event) -> None:
        self._settings, self._state, self._stop = settings, state, stop
        self._beat = time.monotonic()
        self._saver = _Saver(Checkpoints(settings), state)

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
        if state.connected:
            self._saver.finish()

    def _connect(self, link: OutcomeLink, refused: bool) -> None:
        state = self._state
        partitions = link.partitions()
        if not state.loaded:
            self._saver.load()
        state.align({each: link.bounds(each) for each in partitions}, _now_ms(), refused=refused)
        link.assign(state.progress.offsets)
        # After an outage, connecting proves too little: the fault may lie in the reading.
        if state.outage is None:
            self._reading()

    def _reading(self) -> None:
        state = self._state
        if state.outage:
            self._saver.forget_failure()
        state.outage, state.connected = None, True
        log.info("reading outcomes", topic=state.progress.topic, partitions=len(state.progress.offsets))

    def _follow(self, link: OutcomeLink) -> None:
        """Returns on a stop, or when the topic's partitions change."""
        state = self._state
        probed_at = time.monotonic()
        while not self._stop.is_set():
            values, offsets = link.read(_READ_WAIT_S)
            if values and state.outage:
                self._reading()
            state.take(values, offsets, _now_ms())
            state.lag = link.lag(state.progress.offsets)
            if state.crowded:
                state.make_room(self._pool())
            self._saver.step(len(values))
            now = self._beat = time.monotonic()
            if now - probed_at >= _PROBE_EVERY_S:
                probed_at = now
                if link.partitions() != sorted(state.progress.offsets):
                    return
                if state.outage:
                    self._reading()

    def _pool(self) -> dict[str, bool]:
        """Whether each arm of the arms topic is live."""
        pool, now_ms = {}, _now_ms()
        try:
            for message in read_all(self._settings.kafka, "arms"):
                self._beat = time.monotonic()
                if message.value() is None:
                    pool[(message.key() or b"").decode(errors="replace")] = False
                with suppress(InputError):
                    arm = events.decode(events.Arm, message.value())
                    expired = arm.expires is not None and events.parse_time(arm.expires) <= now_ms
                    pool[str(arm.id)] = not (arm.retired or expired)
        except Outage as outage:
            log.warning("cannot read the arms; those not shown for longest make room", cause=str(outage))
        return pool


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
