"""Measure several contenders side by side: interleaved in one run, as medians with their spread."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

OURS = "banditstream"


@dataclass(frozen=True)
class Row:
    """One comparison. `samples` maps each contender to its costs in `unit`; lower is better."""

    work: str
    samples: Mapping[str, list[float]]
    unit: str = "µs an event"
    target: float | None = None  # the least `ratio` that meets the goal

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    @property
    def best_peer(self) -> str | None:
        return min((name for name in self.samples if name != OURS), key=self.median, default=None)

    @property
    def ratio(self) -> float | None:
        """The best peer's cost over ours."""
        return None if self.best_peer is None else self.median(self.best_peer) / self.median(OURS)

    def cell(self, name: str) -> str:
        low, high = min(self.samples[name]), max(self.samples[name])
        spread = f" ({_figure(low)}–{_figure(high)})" if len(self.samples[name]) > 1 else ""
        return _figure(self.median(name)) + spread

    def __str__(self) -> str:
        sides = "; ".join(f"{name} {self.cell(name)}" for name in self.samples)
        ratio = "" if self.ratio is None else f" -> {self.ratio:.2f}x"
        target = "" if self.target is None else f" (target {self.target:.2g}x)"
        return f"{self.work} [{self.unit}]: {sides}{ratio}{target}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def interleave(contenders: Mapping[str, Callable[[], int]], rounds: int = 5) -> dict[str, list[float]]:
    """CPU µs an event for each contender, a function that does some work and returns its event count.

    The first round warms up and is not kept. A contender in another process brings its own `clock`.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, work in contenders.items():
            clock = getattr(work, "clock", time.process_time)
            began = clock()
            events = work()
            samples[name].append((clock() - began) / events * 1e6)
    return {name: costs[1:] for name, costs in samples.items()}


def show(rows: Iterable[Row]) -> None:
    for row in rows:
        print(row, flush=True)
