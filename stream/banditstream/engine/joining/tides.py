"""Proves that no event is still on its way to a clicked slot, so that the slot can be forgotten.

An event that names a user crosses the relay three times: the click to its shard, word of that to the user's
shard, and the credit back. So each shard tells all the others, through the relay and hence behind whatever it
has sent them, up to what time it has done the first step, and up to what time the second.
"""

from banditstream.formats.relay import Tide

_STEPS, _LEAST_STEP_MS = 20, 5000


class Tides:
    def __init__(self, shard: int, shards: int, span_ms: int) -> None:
        self.heard = [(0, 0)] * shards
        self._shard, self._step_ms = shard, max(span_ms // _STEPS, _LEAST_STEP_MS)
        self._announced: Tide | None = None

    @property
    def settled_ms(self) -> int:
        """All that Kafka held at this time has been credited."""
        return min(assigned_ms for _, assigned_ms in self.heard)

    def hear(self, tide: Tide) -> None:
        joined_ms, assigned_ms = self.heard[tide.shard]
        self.heard[tide.shard] = max(joined_ms, tide.joined_ms), max(assigned_ms, tide.assigned_ms)

    def announce(self, joined_ms: int) -> Tide | None:
        """For every shard, if there is news. This one has joined all that Kafka held at that time."""
        assigned_ms = min(each for each, _ in self.heard)
        tide = Tide(self._shard, joined_ms - joined_ms % self._step_ms, assigned_ms)
        news, self._announced = tide != self._announced, tide
        return tide if news else None
