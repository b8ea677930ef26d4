"""Which of a log's outcomes are meant, where they come from several placements."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from banditstream.errors import InputError
from banditstream.formats.corrections import MARK
from banditstream.formats.decisions import Decision, part_of_decision
from banditstream.offline.logs.corrections import is_outcome
from banditstream.offline.logs.files import json_lines, marks_in

PLACEMENT, FEATURES = b'"placement"', b'"features"'
_Placed = part_of_decision("placement")


class Selection:
    """The `wanted` placement, else the default one, else the only one. All of a log that names none."""

    def __init__(self, paths: Sequence[Path], wanted: str) -> None:
        self.marks = marks_in(paths, (PLACEMENT, FEATURES, MARK))  # a log pays only for what it has
        self._only = is_outcome if MARK in self.marks else None

        def placements(having: bytes) -> Iterator[str]:
            runs = (run for path in paths for _, run in json_lines(path, _Placed, having, self._only))
            return (each.placement or "" for run in runs for each in run)

        counts = Counter(placements(b"") if PLACEMENT in self.marks and any(placements(PLACEMENT)) else ())
        self.placement = next(iter(counts)) if len(counts) == 1 and not wanted else wanted
        self._names = ", ".join(map(repr, sorted(filter(None, counts))[:10]))
        if counts and self.placement not in counts:
            cause = f"no outcomes of placement {wanted!r}" if wanted else "several placements"
            raise InputError(f"{paths[0]} has {cause}: give --placement one of {self._names}")
        self._others = counts.total() - counts[self.placement]

    @property
    def oddities(self) -> dict[str, int]:
        return {f"outcomes left out as of other placements (--placement takes {self._names})": self._others}

    def takes(self, outcome: Decision) -> bool:
        return not self._others or (outcome.placement or "") == self.placement

    def records(
        self, path: Path, kind: Any, having: bytes = b""
    ) -> Iterator[tuple[list[int], list[Decision]]]:
        """Runs of outcomes with their lines. `kind` must have `placement`."""
        for lines, records in json_lines(path, kind, having, self._only):
            if self._others:
                kept = list(map(self.takes, records))
                lines, records = list(compress(lines, kept)), list(compress(records, kept))
            yield lines, records
