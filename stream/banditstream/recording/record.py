"""Writes the records of topics as a recording."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from banditstream.arrays import Ints
from banditstream.errors import InputError
from banditstream.features.encoders import Encoder, Ignored
from banditstream.features.listing import listing_of
from banditstream.files import drafting
from banditstream.formats.events import Arm, decode, parse_time, placement_of
from banditstream.formats.records import Records, Rejected, dead_letters
from banditstream.formats.text import json_column
from banditstream.recording.folder import (
    MANIFEST,
    ROLES,
    VERSION,
    Manifest,
    create_lines,
    file_of,
    write_lines,
)
from banditstream.recording.lines import UNREADABLE, decode_fields, decode_head, keys_of
from banditstream.recording.timeline import NEVER
from banditstream.settings.sections import Role


class _Entry(NamedTuple):
    """A record as a line. One whose own time is unusable has the record's, and one without an id has ""."""

    line: bytes
    id: int | str
    ts: int


def check_unused(folder: Path) -> None:
    if (folder / MANIFEST).exists() or any(file_of(folder, role) for role in ROLES):
        raise InputError(f"{folder} already holds a recording: choose another folder")


def record(
    read: Callable[[Role], Iterable[Records]],
    folder: Path,
    now_ms: int,
    *,
    since_ms: int | None = None,
    until_ms: int | None = None,
    compress: bool = False,
    arm_encoder: Callable[[str], Encoder] = lambda _: Ignored(),
    reach_ms: int = 0,
    placement: str = "",
) -> Manifest:
    """Save the impressions from `since_ms` up to `until_ms`, and all that belongs to them.

    With a `placement`, only those that name it. `arm_encoder` tells for each placement which arm records
    the workers refused, and so what the pool was at `since_ms`.
    An event that names no impression may belong to one that is `reach_ms` older.
    """
    check_unused(folder)
    manifest = Manifest(VERSION, now_ms, since_ms, until_ms)
    span = None
    if since_ms or until_ms or placement:
        span = _Span(since_ms or 0, until_ms or NEVER, arm_encoder, reach_ms)
    with drafting(folder) as draft:
        for role in ROLES:
            batches: Iterable[list[_Entry]] = (_entries(role, records, now_ms) for records in read(role))
            if placement and role != "clicks":
                batches = _of_placement(placement, role, batches)
            manifest.lines[role] = 0
            with create_lines(draft, role, compress) as file:
                for entries in span.select(role, batches) if span else batches:
                    write_lines(file, [entry.line for entry in entries])
                    manifest.lines[role] += len(entries)
        (draft / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        check_unused(folder)
    return manifest


def _entries(role: Role, records: Records, now_ms: int) -> list[_Entry]:
    entries = []
    for row, value in enumerate(records.values):
        try:
            head = decode_head(value or b"")
            if not (value and head.ts and value.isascii()):
                raise InputError
            entry = _Entry(value, head.id, parse_time(head.ts))
        except UNREADABLE:
            entry = _unusual_entry(role, records, row, records.timestamp(row) or now_ms)
        if b"\n" in entry.line or b"\r" in entry.line:  # JSON has them only as white space
            entry = entry._replace(line=b" ".join(entry.line.splitlines()))
        entries.append(entry)
    return entries


def _unusual_entry(role: Role, records: Records, row: int, stamp_ms: int) -> _Entry:
    value, key = records.values[row], records.key(row)
    if value is None and key and role == "arms":
        arm = key.decode(errors="replace")
        return _Entry(msgspec.json.encode({"id": arm, "ts": stamp_ms, "retired": True}), arm, stamp_ms)
    try:
        fields: dict[str, Any] = decode_fields((value or b"").decode())
    except UNREADABLE as error:
        cause = f"the value is not a JSON object: {error}" if value else "the value is null or empty"
        (letter,) = dead_letters([Rejected.at(records, row, cause)]).values
        return _Entry(letter or b"", "", stamp_ms)
    entry = _Entry(value or b"", "", stamp_ms)
    try:
        head = decode_head(entry.line)
        entry = entry._replace(id=head.id)
        if head.ts is not None:
            return entry._replace(ts=parse_time(head.ts))
    except UNREADABLE:
        if role != "arms" or entry.id == "":  # a worker takes an arm whatever its `ts` says
            return entry
    return entry._replace(line=msgspec.json.encode(fields | {"ts": stamp_ms}))


def _of_placement(placement: str, role: Role, batches: Iterable[list[_Entry]]) -> Iterator[list[_Entry]]:
    wanted = (placement, "") if role == "arms" else (placement,)
    for entries in batches:
        yield [entry for entry in entries if placement_of(entry.line) in wanted]


class _Span:
    """Selects by time. It must see the impressions before the clicks, and keeps 8 bytes for each."""

    def __init__(
        self, since_ms: int, until_ms: int, arm_encoder: Callable[[str], Encoder], reach_ms: int
    ) -> None:
        self._reach_ms = reach_ms
        self._since_ms, self._until_ms, self._arm_encoder = since_ms, until_ms, arm_encoder
        self._keys: list[Ints] = [np.zeros(0, np.int64)]

    def select(self, role: Role, batches: Iterable[list[_Entry]]) -> Iterator[list[_Entry]]:
        if role == "arms":
            return self._pool_and_changes(batches)
        return self._clicks(batches) if role == "clicks" else self._by_time(role, batches)

    def _within(self, entry: _Entry, reach_ms: int = 0) -> bool:
        return self._since_ms <= entry.ts < self._until_ms + reach_ms

    def _by_time(self, role: Role, batches: Iterable[list[_Entry]]) -> Iterator[list[_Entry]]:
        for entries in batches:
            kept = list(filter(self._within, entries))
            if role == "impressions":
                self._keys.append(_keys(kept))
            yield kept

    def _clicks(self, batches: Iterable[list[_Entry]]) -> Iterator[list[_Entry]]:
        known = np.sort(np.concatenate(self._keys))
        for entries in batches:
            keys = _keys(entries)
            joined = known.searchsorted(keys, "right") > known.searchsorted(keys)
            pairs = zip(entries, joined.tolist(), strict=True)
            yield [
                entry
                for entry, found in pairs
                if (self._within(entry, self._reach_ms) if entry.id == "" else found)
            ]

    def _pool_and_changes(self, batches: Iterable[list[_Entry]]) -> Iterator[list[_Entry]]:
        pool: dict[str, dict[str, _Entry]] = defaultdict(dict)  # by arm, and then by placement
        changes: list[_Entry] = []
        for entries in batches:
            changes += filter(self._within, entries)
            for entry in entries:
                if entry.ts >= self._since_ms:
                    continue
                try:
                    arm = decode(Arm, entry.line)
                    listing = listing_of(arm, self._arm_encoder(arm.placement or ""))
                except InputError:
                    continue  # it left the arm as it was
                listed = pool[str(arm.id)]
                listed[arm.placement or ""] = entry
                if listing is None and not arm.placement:  # it is retired everywhere
                    listed.clear()
                elif listing is None or (listing.expires_ms or NEVER) <= self._since_ms:
                    del listed[arm.placement or ""]
                if not listed:
                    del pool[str(arm.id)]
        yield [*(entry for listed in pool.values() for entry in listed.values()), *changes]


def _keys(entries: list[_Entry]) -> Ints:
    return keys_of(json_column([entry.id for entry in entries]))
