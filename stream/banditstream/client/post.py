"""Takes decisions and rewards to Kafka in the background, and owns up to what it could not."""

import threading
import time
from concurrent.futures import Future
from types import MappingProxyType

import msgspec
import structlog

from banditstream.engine.joining.outages import Span, merged
from banditstream.errors import ClusterError
from banditstream.formats.events import REWARD_PATIENCE_MS, Click
from banditstream.kafka.outbox import Outbox
from banditstream.kafka.places import own_topics
from banditstream.settings import Settings

_WARN_EVERY_S = 10.0
_PUMP_S = 0.05


class Post:
    """Any thread may `log` and `report`. `counts` holds the failures and the rewards."""

    NOTHING = MappingProxyType(
        {"decisions_dropped": 0, "rewards": 0, "rewards_failed": 0, "outages_reported": 0}
    )

    def __init__(self, settings: Settings) -> None:
        self.counts = dict(self.NOTHING)
        self._window_ms = settings.join.window_ms
        # A click waits only so long for its impression, which would then pass for a visit with no click.
        patience_ms = max(1000, min(settings.join.open_ms, 30_000))
        kafka = own_topics(settings).kafka
        self._impressions = Outbox(kafka, "impressions", patience_ms, self._dropped)
        self._clicks = Outbox(kafka, "clicks", REWARD_PATIENCE_MS)
        self.log = self._impressions.send
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._outages: list[Span] = []  # that the workers have yet to be told of
        self._telling, self._next_warning_s = 0, 0.0
        self._thread = threading.Thread(target=self._run, name="banditstream-post", daemon=True)
        self._thread.start()

    @property
    def buffered(self) -> int:
        return len(self._impressions) + len(self._clicks)

    def report(self, key: str, record: bytes, now_ms: int) -> Future[None]:
        """The future cannot be cancelled, and its callbacks run on this object's thread."""
        stored = Future[None]()
        stored.set_running_or_notify_cancel()

        def settle(cause: str | None) -> None:
            with self._lock:
                self.counts["rewards_failed" if cause else "rewards"] += 1
                if cause:
                    self._note((now_ms, now_ms))
            if cause:
                self._warn("Kafka did not take a reward, so the windows now open will not be learned", cause)
                stored.set_exception(ClusterError(f"Kafka has not acknowledged the record: {cause}"))
            else:
                stored.set_result(None)

        self._clicks.send(key, record, settle)
        return stored

    def close(self) -> None:
        """Sends what it holds, for up to three times the patience of a reward."""
        self._stop.set()
        self._thread.join()
        patience_s = REWARD_PATIENCE_MS / 1000
        self._impressions.close(patience_s)
        deadline = time.monotonic() + 2 * patience_s
        while (len(self._clicks) or self._outages) and time.monotonic() < deadline:
            self._pump()
        self._clicks.close(0)

    def _run(self) -> None:
        while not self._stop.is_set():
            self._pump()

    def _pump(self) -> None:
        if self._outages and not self._telling:
            with self._lock:
                outages, self._outages = self._outages, []
            self._telling = len(outages)
            for span in outages:
                self._tell(span)
        self._clicks.pump(_PUMP_S)
        self._impressions.pump(0)

    def _tell(self, span: Span) -> None:
        def settle(cause: str | None) -> None:
            with self._lock:
                self._telling -= 1
                self.counts["outages_reported"] += not cause
                if cause:
                    self._note(span)

        name = f"outage-{span[0]}"
        self._clicks.send(name, msgspec.json.encode(Click(name, span[1], outage=span)), settle)

    def _note(self, span: Span) -> None:
        self._outages = merged([*self._outages, span], self._window_ms)

    def _dropped(self, cause: str | None) -> None:
        with self._lock:
            self.counts["decisions_dropped"] += 1
        self._warn("Kafka did not take a decision, so it will not be learned", cause)

    def _warn(self, event: str, cause: str | None) -> None:
        if time.monotonic() >= self._next_warning_s:
            self._next_warning_s = time.monotonic() + _WARN_EVERY_S
            structlog.get_logger().warning(event, cause=cause, **self.counts)
