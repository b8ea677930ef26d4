"""Yahoo's Front Page Today Module logs, R6A and R6B: plain or gzip, any number of files in a row."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from banditstream.arrays import Ints
from banditstream.errors import InputError
from banditstream.files import open_bytes
from banditstream.model.statistics import unusable
from banditstream.offline.logs.batch import Batch, Pools
from banditstream.offline.logs.files import whole_lines
from banditstream.offline.logs.log import Log, LogOptions
from banditstream.offline.logs.r6_parser import CAUSES, Columns, parse

_R6A_DIMS, _R6B_DIMS = (6, 6), (136, 0)
_ROWS = 16_384
_POOL_ENTRIES = 65_536
_ODD = "articles with a feature id out of range (that feature was left out)"


class R6Log(Log):
    """Feature id `i` is column `i - 1`, so the constant comes first."""

    contexts_come_first = True

    def __init__(self, paths: Sequence[Path], options: LogOptions) -> None:
        super().__init__(paths, options)
        kinds = {path: _is_r6b(path) for path in paths}
        if {True, False} <= set(kinds.values()):
            raise InputError(f"{self.name} mix R6A and R6B files, whose features differ")
        is_r6b = any(kinds.values())
        self.context_dim, self.arm_dim = _R6B_DIMS if is_r6b else _R6A_DIMS
        self._context_names = ["", *(f"user {at}" for at in range(2, self.context_dim + 1))]
        self._arm_names = ["", *(f"article {at}" for at in range(2, self.arm_dim + 1))][: self.arm_dim]
        self._prefix = "id-" if is_r6b else ""
        self._features = np.zeros((0, self.arm_dim))
        self._odd_articles: set[int] = set()

    def _batches(self) -> Iterator[Batch]:
        for path in self.paths:
            line = 1
            for block in whole_lines(path):
                data, at = np.frombuffer(block, np.uint8), 0
                while at < len(data):
                    out = self._room()
                    rows, pools, reached, line, cause = parse(data, at, line, out)
                    if cause:
                        found = bytes(data[reached : reached + 40]).split(b"\n")[0].decode(errors="replace")
                        raise InputError(f"{path}, line {line}: {CAUSES[cause]}, at {found.strip()!r}")
                    if reached == at:
                        raise InputError(f"{path}, line {line}: the pool has over {_POOL_ENTRIES:,} articles")
                    at = reached
                    yield self._batch(out, rows, pools, path)

    def _room(self) -> Columns:
        return Columns(
            seconds=np.empty(_ROWS, np.int64),
            shown=np.empty(_ROWS, np.int64),
            clicks=np.empty(_ROWS),
            contexts=np.zeros((_ROWS, self.context_dim)),
            pool_of=np.empty(_ROWS, np.int64),
            lines=np.empty(_ROWS, np.int64),
            pool_starts=np.zeros(_ROWS + 1, np.int64),
            articles=np.empty(_POOL_ENTRIES, np.int64),
            features=np.zeros((_POOL_ENTRIES, self.arm_dim)),
            odd=np.empty(_POOL_ENTRIES, np.int64),
        )

    def _batch(self, out: Columns, rows: int, pool_count: int, path: Path) -> Batch:
        starts = out.pool_starts[: pool_count + 1].copy()
        pools = Pools(starts, self._take_in_articles(out, starts, path))
        sizes = pools.sizes()[out.pool_of[:rows]]
        return Batch(
            contexts=out.contexts[:rows],
            arms=pools.arms[out.shown[:rows]],
            rewards=out.clicks[:rows],
            propensities=1 / sizes,
            slots=np.zeros(rows, np.int64),
            pool_of=out.pool_of[:rows],
            pool_sizes=sizes,
            lines=out.lines[:rows],
            times=out.seconds[:rows] * 1000,
            pools=pools,
            arm_ids=self._arm_ids[:],
            arm_features=self._features,
            source=str(path),
        )

    def _take_in_articles(self, out: Columns, starts: Ints, path: Path) -> Ints:
        """The arm numbers of the parsed pools' entries. An article keeps the features it first had."""
        count = starts[-1]
        articles, first, place = np.unique(out.articles[:count], return_index=True, return_inverse=True)
        numbers = np.array([self._number(f"{self._prefix}{article}") for article in articles], np.int64)
        new = first[numbers >= len(self._features)]
        if len(new):
            for bad, cause in sorted(unusable(out.features[new]).items())[:1]:
                pool = np.searchsorted(starts, new[bad], "right") - 1
                line = out.lines[np.argmax(out.pool_of == pool)]
                raise InputError(f"{path}, line {line}: arm '{out.articles[new[bad]]}': features{cause}")
            self._features = np.concatenate([self._features, out.features[new]])
        self._odd_articles.update(np.unique(out.articles[:count][out.odd[:count] > 0]).tolist())
        self._oddities[_ODD] = len(self._odd_articles)
        return numbers[place]


def _is_r6b(path: Path) -> bool | None:
    """R6B features are bare ids, with no `:value`. None for an empty file."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the R6 files in it, in order, as in {path}/*.gz")
    with open_bytes(path) as file:
        line = file.read(65_536).lstrip().partition(b"\n")[0].rstrip()
    if b"\r" in line:
        raise InputError(f"{path}: its lines end in a bare CR; save it with LF or CRLF line ends")
    return b":" not in line if line else None
