"""What a break in the clicks topic's answers means for the decisions that clients have logged.

A `Client` gives up a reward that Kafka does not take in time, and reports the outage once it can. So after
any break windows stay open for that report. A break in which Kafka failed a question is an outage by itself,
since the client that knew of it may not have lived to tell.
"""

from banditstream.engine.joining.outages import Span
from banditstream.formats.events import REWARD_PATIENCE_MS
from banditstream.settings import Settings

_HOLD_MS = 5000  # a client reconnects within a second, and then has its oldest rewards to give up
_SLACK_MS = 1500


class Silence:
    """It lasts as long as the process, through every restore."""

    def __init__(self, settings: Settings) -> None:
        self._usual_ms = round(2000 * settings.worker.checkpoint_s)
        self._heard_ms = self._hold_ms = 0
        self._failed = False

    @property
    def holding(self) -> bool:
        return self._hold_ms > 0

    def failed(self) -> None:
        self._failed = True

    def answered(self, asked_ms: int) -> Span | None:
        """Returns the outage that this answer ends, if any."""
        heard_ms, failed = self._heard_ms, self._failed
        self._heard_ms, self._failed = asked_ms, False
        if asked_ms - heard_ms > self._usual_ms + _SLACK_MS and not self.holding:
            self._hold_ms = _HOLD_MS
        else:  # also after another break, or a slow worker would never close a window
            self._hold_ms -= min(asked_ms - heard_ms, max(self._usual_ms, 500))
        return (
            (heard_ms, asked_ms) if failed and heard_ms and asked_ms - heard_ms > REWARD_PATIENCE_MS else None
        )
