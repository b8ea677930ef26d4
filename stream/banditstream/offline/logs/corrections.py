"""The rewards that outcomes had in the end, from the corrections among them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from banditstream.formats.corrections import MARK, Correction, is_correction
from banditstream.formats.decisions import Decision, part_of_decision
from banditstream.offline.logs.files import json_lines

_Named = part_of_decision("id", "seq", "placement")
_Correction: Any = Correction[_Named]  # type: ignore[valid-type]


def is_outcome(line: bytes) -> bool:
    return not is_correction(line)


class FinalRewards:
    """Corrections may stand in any of the files, in any order, and more than once."""

    def __init__(self, paths: Sequence[Path], takes: Callable[[Decision], bool]) -> None:
        self._latest: dict[tuple[str, int], tuple[int, tuple[float, ...]]] = {}
        for path in paths:
            for _, corrections in json_lines(path, _Correction, MARK, is_correction):
                for each in (each for each in corrections if takes(each.corrects)):
                    key, new = _key(each.corrects), (each.revision, each.rewards_after)
                    self._latest[key] = max(new, self._latest.get(key, new))
        self._applied: set[tuple[str, int]] = set()

    @property
    def unapplied(self) -> int:
        return len(self._latest) - len(self._applied)

    def apply(self, outcomes: Sequence[Decision]) -> None:
        """In place."""
        for outcome in outcomes if self._latest else ():
            if (key := _key(outcome)) in self._latest:
                outcome.rewards = self._latest[key][1]
                self._applied.add(key)


def _key(outcome: Decision) -> tuple[str, int]:
    return str(outcome.id), outcome.seq
