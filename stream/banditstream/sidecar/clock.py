"""The span of event time that the outcomes cover, which a few wrong clocks cannot stretch."""

import numpy as np

from banditstream.arrays import Ints
from banditstream.sidecar.stored import Stored

END_OF_TIME_MS = 10**14
_SKEW_MS = 60_000
_LEAST_LEAP_MS = 600_000
_LEAP_SPACINGS = 200
_WITNESSES = 20
_REMEMBERED = 64


class Clock(Stored):
    """Time may *leap*, as after a pause, once enough outcomes in a row agree that it has."""

    STORED = ("oldest", "newest", "latest", "doubted")

    def __init__(self) -> None:
        self.oldest, self.newest = END_OF_TIME_MS, -1
        self.latest = np.zeros(0, np.int64)  # the last times believed, which give the usual spacing
        self.doubted = 0  # outcomes in a row that lay past a leap

    def date(self, ts: Ints, now_ms: int | None) -> Ints:
        """The times under which to count outcomes: their own, but at most the newest that is believed."""
        if now_ms is not None:
            ts = np.where(ts > now_ms + _SKEW_MS, now_ms, ts)
        self.newest = max(self.newest, self._believed(ts))
        ts = np.minimum(ts, self.newest)
        self.oldest = min(self.oldest, int(ts.min()))
        self.latest = np.concatenate([self.latest, ts[-_REMEMBERED:]])[-_REMEMBERED:]
        return ts

    def _believed(self, ts: Ints) -> int:
        newest, doubted, self.doubted = int(ts.max()), self.doubted, 0
        if newest - self.newest <= _LEAST_LEAP_MS:
            return newest
        times = np.sort(np.concatenate([self.latest, ts]))
        if len(times) <= _WITNESSES:
            return newest
        gaps = np.diff(times)
        leaps = np.flatnonzero(gaps > max(_LEAST_LEAP_MS, _LEAP_SPACINGS * np.median(gaps)))
        for leap in leaps.tolist():
            beyond = len(times) - 1 - leap
            in_a_row = beyond + doubted if beyond >= len(ts) else beyond
            if in_a_row < max(_WITNESSES, len(ts) // 20):
                self.doubted = in_a_row if beyond >= len(ts) else 0
                return int(times[leap])
        return newest
