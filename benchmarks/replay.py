"""Replay's cost on a simulated recording: reading, ordering, deciding, learning, writing and the report."""

import gc
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from banditstream.recording.folder import create_lines, open_recording, write_lines
from banditstream.recording.replay import replay
from banditstream.settings import Settings, parse_settings
from banditstream.simulate import World
from banditstream.simulate.events import Events
from benchmarks.harness import OURS, Row, interleave, show

SETTINGS = {"model": {"context_dim": 6, "arm_dim": 6}, "join": {"window_s": 60}}
_START_MS = 1_700_000_000_000
_BLOCK = 5000  # the simulated site changes an article this often


def write_recording(folder: Path, events: int) -> None:
    """A visit each millisecond, 20 live articles, and clicks on about 4% of the visits, whatever is shown."""
    world, rng, before = World(), np.random.default_rng(0), range(0)
    source = Events(world)
    folder.mkdir()
    with (
        create_lines(folder, "arms") as arms,
        create_lines(folder, "impressions") as impressions,
        create_lines(folder, "clicks") as clicks,
    ):
        for first in range(0, events, _BLOCK):
            visits = world.visits(np.arange(first, min(first + _BLOCK, events)))
            ts, live = _START_MS + visits.numbers, world.pools(visits)[0]
            pool = range(live[0], live[-1] + 1)
            write_lines(arms, [value for _, value in source.pool_changes(before, pool, int(ts[0]))])
            write_lines(impressions, [value for _, value in source.impressions(visits, ts)])
            clicked = visits.numbers[rng.random(len(ts)) < 0.04].tolist()
            write_lines(clicks, [b'{"id":"e%d","ts":%d}' % (n, _START_MS + n + 5000) for n in clicked])
            before = pool


def _run(folder: Path, settings: Settings, out: Path) -> int:
    with open_recording(folder, settings.join) as recording:
        return replay(recording, settings, out)["counts"]["outcomes"]


def costs(events: int = 500_000, rounds: int = 5) -> dict[str, list[float]]:
    """CPU µs an impression in each round, "without decisions" and "with decisions" in the recording."""
    settings = parse_settings(SETTINGS)
    gc.set_threshold(200_000)  # as the command does
    with tempfile.TemporaryDirectory() as scratch:
        bare, full, out = (Path(scratch, name) for name in ("bare", "full", "out"))
        write_recording(bare, events)
        _run(bare, settings, out)
        shutil.copytree(bare, full)
        shutil.copy(out / "decisions.jsonl", full)
        folders = {"without decisions": bare, "with decisions": full}
        return interleave(
            {name: partial(_run, path, settings, out) for name, path in folders.items()}, rounds
        )


def rows(quick: bool) -> Iterator[Row]:
    for name, samples in (costs(100_000, 3) if quick else costs()).items():
        yield Row(f"Replay of a recording {name}", {OURS: samples})


if __name__ == "__main__":
    show(rows(quick=False))
