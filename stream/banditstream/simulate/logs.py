"""Write simulated traffic to files, as logged by a system that picks uniformly at random."""

import csv
import gzip
import heapq
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import numpy as np

from banditstream.arrays import Floats, Ints
from banditstream.errors import InputError
from banditstream.files import drafting
from banditstream.simulate.events import Events, Record
from banditstream.simulate.source import Visits

START_MS = 1_700_000_000_000
_BATCH = 8192
_R6_DIM = 6
_R6_FIRST_ID = 100_001
_FORMULA = re.compile(r"(?![-+]?[\d.]+$)[=+\-@\t\r]")


class _Stretch(NamedTuple):
    """Consecutive visits that share one pool."""

    visits: Visits
    pool: range
    ts: Ints
    shown: Ints


@dataclass(frozen=True)
class LogWriter:
    """Writes `count` visits, dated at `rate` a second. `on_progress` gets the number written so far.

    A file appears whole or not at all, and is compressed if its name ends in .gz.
    """

    events: Events
    count: int
    rate: float
    click_delay_s: float
    on_progress: Callable[[int], None] = lambda written: None

    def r6(self, path: Path) -> int:
        """Yahoo's R6A line format. Like the other writers, it returns the number of clicks."""
        source = self.events.source
        dims = source.contexts.shape[1], source.arm_features(np.arange(1)).shape[1]
        if dims != (_R6_DIM, _R6_DIM) or source.slots > 1:
            raise InputError("the R6A format has 6 context features, 6 arm features and 1 slot")
        users, clicks = _r6_features(source.contexts), 0
        with _draft(path) as draft, _open(draft) as file:
            for visits, pool, ts, shown in self._stretches():
                features = _r6_features(source.arm_features(np.array(pool)))
                tail = b" ".join(
                    b"|%d %b" % (_R6_FIRST_ID + a, f) for a, f in zip(pool, features, strict=True)
                )
                clicked = source.clicks(visits, shown)[:, 0]
                rows = np.column_stack(
                    [ts // 1000, _R6_FIRST_ID + shown[:, 0], clicked, visits.users]
                ).tolist()
                lines = [
                    b"%d %d %d |user %b %b\n" % (s, arm, c, users[user], tail) for s, arm, c, user in rows
                ]
                file.write(b"".join(lines))
                clicks += int(clicked.sum())
        return clicks

    def table(self, path: Path) -> int:
        """CSV, or Parquet if the name says so: a row for each arm shown."""
        with _draft(path) as draft:
            if path.suffix.lower() != ".parquet":
                return self._csv(draft, _as_text)
            import polars as pl

            clicks = self._csv(text := draft.with_suffix(".csv"), str)
            ids = dict.fromkeys(("arm", "candidates"), pl.String)
            pl.scan_csv(text, schema_overrides=ids, infer_schema_length=10_000, glob=False).sink_parquet(
                draft
            )
            text.unlink()
            return clicks

    def recording(self, folder: Path) -> int:
        """The files that `replay` takes. Each impression says what was `shown`."""
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise InputError(f"{folder} exists and is not an empty folder")
        source, before, clicks = self.events.source, range(0), 0
        waiting: list[tuple[int, Record]] = []
        with _draft(folder) as draft:
            draft.mkdir()
            with (
                _open(draft / "arms.jsonl") as arms_file,
                _open(draft / "impressions.jsonl") as impressions_file,
                _open(draft / "clicks.jsonl") as clicks_file,
            ):
                for visits, pool, ts, shown in self._stretches():
                    _write_lines(arms_file, self.events.pool_changes(before, pool, int(ts[0])))
                    _write_lines(impressions_file, self.events.impressions(visits, ts, shown))
                    delays = source.click_delays(visits, 1000 * self.click_delay_s).astype(np.int64)
                    for click in self.events.clicks(visits, shown, ts + delays):
                        heapq.heappush(waiting, click)
                        clicks += 1
                    while waiting and waiting[0][0] <= ts[-1]:
                        _write_lines(clicks_file, [heapq.heappop(waiting)[1]])
                    before = pool
                _write_lines(clicks_file, [record for _, record in sorted(waiting)])
        return clicks

    def _csv(self, path: Path, escape: Callable[[str], str]) -> int:
        source, contexts, clicks = self.events.source, self.events.contexts, 0
        if isinstance(contexts[0], dict):
            names = [escape(name) for name in contexts[0]]
            contexts = [[escape(v) if isinstance(v, str) else v for v in c.values()] for c in contexts]
        else:
            names = [f"x{column}" for column in range(len(contexts[0]))]
        features = [_csv_cells(context) for context in contexts]
        changing = source.pool_at(self.count - 1).start > 0
        header = ["ts", "user", "arm", "reward", "propensity", *["slot"] * (source.slots > 1)]
        slots = [b",%d" % slot if source.slots > 1 else b"" for slot in range(source.slots)]
        with _open(path) as file:
            file.write(_csv_cells([*header, *["candidates"] * changing, *names]) + b"\n")
            for visits, pool, ts, shown in self._stretches():
                ids = [escape(arm) for arm in source.arm_ids(np.array(pool))]
                arms = {arm: _csv_cells([text]) for arm, text in zip(pool, ids, strict=True)}
                candidates = b"," + " ".join(ids).encode() if changing else b""
                middles = [b"%r%b%b" % (1 / source.live, slot, candidates) for slot in slots]
                clicked = source.clicks(visits, shown)
                columns = ts.tolist(), visits.users.tolist(), shown.tolist(), clicked.tolist()
                lines = [
                    b"%d,u%d,%b,%d,%b,%b\n" % (time, user, arms[arm], reward, middle, features[user])
                    for time, user, slate, rewards in zip(*columns, strict=True)
                    for arm, reward, middle in zip(slate, rewards, middles, strict=True)
                ]
                file.write(b"".join(lines))
                clicks += int(clicked.sum())
        return clicks

    def _stretches(self) -> Iterator[_Stretch]:
        source = self.events.source
        for start in range(0, self.count, _BATCH):
            batch = source.visits(np.arange(start, min(start + _BATCH, self.count)))
            changes = np.flatnonzero(np.diff(batch.first_arm)) + 1
            for visits in map(Visits, *(np.split(column, changes) for column in batch), strict=True):
                ts = START_MS + (visits.numbers * (1000 / self.rate)).astype(np.int64)
                yield _Stretch(visits, source.pool_at(visits.numbers[0]), ts, source.random_arms(visits))
            self.on_progress(start + len(batch.numbers))


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    """Where to build the file or folder that then takes the place of `path`."""
    path = path.resolve()
    with drafting(path.parent) as folder:
        yield folder / path.name


def _open(path: Path) -> BinaryIO:
    if path.suffix.lower() == ".gz":
        return cast(BinaryIO, gzip.GzipFile(path, "wb", compresslevel=3, mtime=0))
    return path.open("wb")


def _write_lines(file: BinaryIO, records: Iterable[Record]) -> None:
    file.write(b"".join([value + b"\n" for _, value in records]))


def _r6_features(vectors: Floats) -> list[bytes]:
    """As in Yahoo's files, the constant has id 1 and comes last."""
    return [b"2:%f 3:%f 4:%f 5:%f 6:%f 1:%f" % (*row[1:], row[0]) for row in vectors.tolist()]


def _csv_cells(cells: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(cells)
    return line.getvalue().removesuffix("\r\n").encode()


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a label as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
