"""Everything the sidecar counts, with no I/O: outcome records go in, and reports come out."""

from collections.abc import Collection, Sequence
from typing import Any

from banditstream.errors import InputError
from banditstream.formats.events import EARLIEST_MS, MAX_AHEAD_MS
from banditstream.settings.sections import Model
from banditstream.sidecar.arm_list import ArmQuery, list_arms
from banditstream.sidecar.clock import END_OF_TIME_MS
from banditstream.sidecar.decode import Decoder
from banditstream.sidecar.placement import Placement
from banditstream.sidecar.visits import checked_split

OTHER_PLACEMENTS = "(others)"


class Tally:
    """Totals by placement, bucket, slot, arm and time, in bounded memory.

    `shares` (holdout, learn, deploy and control) stand in for the `split` of outcomes that have none.
    The placement `""` has the outcomes that name none. Besides the `listed` placements, the first
    `max_placements` are counted apart, and any more together.
    """

    def __init__(
        self,
        shares: Sequence[float] | None = None,
        listed: Collection[str] = (),
        max_placements: int = Model().max_placements,
    ) -> None:
        self.shares = checked_split(shares)
        self._listed, self._most_unlisted = {"", *listed}, max_placements
        self.placements = {"": Placement()}

    def add(self, values: Sequence[bytes | None], now_ms: int | None = None) -> list[str]:
        """Count outcomes and their corrections. Returns a cause for each record that was unreadable.

        With `now_ms`, a time that is in seconds or over a day ahead is unreadable.
        """
        limits = (0, END_OF_TIME_MS) if now_ms is None else (EARLIEST_MS, now_ms + MAX_AHEAD_MS)
        parts, changes, unreadable = Decoder(*limits, self.shares).decode(values)
        self.placements[""].exclusions.add(["unreadable"] * len(unreadable))
        for name, excluded, columns in parts:
            if name not in self.placements:
                name = name if self._has_room(name) else OTHER_PLACEMENTS
                self.placements[name] = self.placements.get(name) or Placement()
            placement = self.placements[name]
            placement.exclusions.add(excluded)
            placement.intake_ms = now_ms
            if columns:
                placement.add(columns, now_ms)
        for name, before, after in changes:  # each follows its outcome, in the same partition
            if counted := self.placements.get(name) or self.placements.get(OTHER_PLACEMENTS):
                counted.correct(before, after)
        return unreadable

    def get(self, placement: str) -> Placement:
        """Empty for a listed one that has had no outcome. Raises `InputError` for any other such."""
        if placement not in self.placements and placement not in self._listed:
            raise InputError(f"no outcome has had the placement {placement!r:.100}")
        return self.placements.get(placement) or Placement()

    def _has_room(self, placement: str) -> bool:
        unlisted = self.placements.keys() - self._listed - {OTHER_PLACEMENTS}
        return placement in self._listed or len(unlisted) < self._most_unlisted

    def report(self, placement: str = "", arms: ArmQuery | None = None) -> dict[str, Any]:
        """One placement's report. Raises `InputError` if there is no such placement."""
        names = [name for name, each in sorted(self.placements.items()) if name or each.used]
        chosen = self.get(placement)
        listed = list_arms(chosen.arms, arms or ArmQuery(), chosen.lift.unit)
        return chosen.report() | listed | {"placement": placement, "placements": names}
