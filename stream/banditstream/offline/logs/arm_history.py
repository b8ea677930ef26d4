"""A recording's arms.jsonl: which arms were in the pool when, and with which features."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from banditstream.arrays import Floats
from banditstream.errors import InputError
from banditstream.features.encoders import Encoder, Ignored
from banditstream.features.listing import Listing, listing_of
from banditstream.formats.events import Arm, Features, decode
from banditstream.offline.logs.encoding import (
    Schema,
    column_names,
    drop_notes,
    fitting_encoder,
    start_counting,
)
from banditstream.offline.logs.times import ordering_ms
from banditstream.recording.dating import date_arms
from banditstream.recording.lines import UNUSABLE, read_lines


class Change(NamedTuple):
    time_ms: int
    arm: str
    features: Floats | None  # None where the arm leaves the pool


class _Record(NamedTuple):
    time_ms: int
    path: Path
    line: int
    arm: Arm


class ArmHistory:
    """`changes` are in time order. A record that a worker refuses leaves its arm as it was.

    Without the settings' `encoder`, one is fitted to the records. Raises `InputError` if no arm is usable.
    """

    def __init__(self, paths: Sequence[Path], encoder: Encoder | None, placement: str = "") -> None:
        self.schema: Schema | None = None
        self._skipped: list[tuple[Path, int, str]] = []
        records = _records(paths, placement, self._skipped)
        if encoder is None:
            encoder, self.schema = _usual_encoder([record.arm for record in records])
        start_counting(encoder)
        listed = []
        for record in records:
            try:
                listed.append((record, listing_of(record.arm, encoder)))
            except InputError as error:
                self._skipped.append((record.path, record.line, str(error)))
        has_arms = any(listing for _, listing in listed)
        if self._skipped and not has_arms:
            raise InputError(f"no arm is usable: {_first(self._skipped)}")
        self.arm_dim = encoder.dim if has_arms else 0
        self.names = column_names(encoder) if has_arms else ()
        self.changes = _with_expiries(listed)
        self.oddities = drop_notes(encoder, self.schema is not None) if has_arms else {}
        if self._skipped:
            self.oddities[f"arm records skipped as unusable (such as {_first(self._skipped)})"] = len(
                self._skipped
            )


class Published:
    """Each arm's features as they were written, over time."""

    def __init__(self, paths: Sequence[Path], placement: str) -> None:
        self._records: dict[str, list[_Record]] = {}
        for record in _records(paths, placement, []):
            if not record.arm.retired:
                self._records.setdefault(str(record.arm.id), []).append(record)

    def features(self, arm: str, time_ms: int) -> Features | None:
        """Before an arm's first record, that one."""
        if not (records := self._records.get(arm)):
            return None
        return records[
            max(0, bisect_right(records, time_ms, key=lambda record: record.time_ms) - 1)
        ].arm.features


def _records(paths: Sequence[Path], placement: str, skipped: list[tuple[Path, int, str]]) -> list[_Record]:
    """In time order, those that shape this placement's pool. It has the shared arms until one names it."""
    records: list[_Record] = []
    shares = True
    for record in sorted(
        (each for path in paths for each in _read(path, skipped)), key=lambda each: each.time_ms
    ):
        arm = record.arm
        if shares and placement and arm.placement == placement and not arm.retired:
            shared, shares = dict.fromkeys(each.arm.id for each in records), False
            records += [record._replace(arm=Arm(name, retired=True)) for name in shared]
        if (arm.placement == placement and not shares) if arm.placement else shares or arm.retired:
            records.append(record)
    return records


def _read(path: Path, skipped: list[tuple[Path, int, str]]) -> Iterator[_Record]:
    for lines in date_arms(read_lines(path)):
        for row, (time, _, line) in enumerate(lines.labels.tolist()):
            try:
                arm = decode(Arm, lines.value(row))
                yield _Record(ordering_ms(arm.ts) if time == UNUSABLE else time, path, line, arm)
            except InputError as error:
                skipped.append((path, line, str(error)))


def _usual_encoder(arms: Sequence[Arm]) -> tuple[Encoder, Schema | None]:
    """A few arms with vectors among many without do not make the others unusable."""
    values = [arm.features for arm in arms if not arm.retired]
    encoder, schema = fitting_encoder([values], "arm")
    if encoder and encoder.plain:
        fitting = sum(isinstance(value, list) and len(value) == encoder.dim for value in values)
        encoder = encoder if fitting >= sum(not value for value in values) else None
    return encoder or Ignored(), schema


def _with_expiries(listed: Sequence[tuple[_Record, Listing | None]]) -> list[Change]:
    """An expiry is a change too, unless a later record of that arm came first."""
    changes: list[Change] = []
    replaced_at: dict[str, int] = {}
    for record, listing in reversed(listed):
        arm = str(record.arm.id)
        if listing and listing.expires_ms:
            expiry = max(record.time_ms, listing.expires_ms)
            if expiry < replaced_at.get(arm, expiry + 1):
                changes.append(Change(expiry, arm, None))
        changes.append(Change(record.time_ms, arm, listing.features if listing else None))
        replaced_at[arm] = record.time_ms
    changes.reverse()  # so that changes at one time keep the file's order
    return sorted(changes, key=lambda change: change.time_ms)


def _first(faults: Sequence[tuple[Path, int, str]]) -> str:
    path, line, cause = min(faults)
    return f"{path}, line {line}: {cause}"
