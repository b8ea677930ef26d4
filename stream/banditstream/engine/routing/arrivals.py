"""Input events on their way to their shards."""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import repeat

import msgspec
import numpy as np

from banditstream.arrays import Ints, Mask
from banditstream.formats import relay, text
from banditstream.formats.events import MAX_LOGGED_BYTES, Arm, Click, Decoded, Impression, RawImpression
from banditstream.formats.records import Origin, Outgoing, Records
from banditstream.formats.relay import ClickParcel, Parcel

_SURELY_FITS = 100_000
_SLOT_BYTES, _OTHER_BYTES = 3200, 5000  # the most that a decision adds to its impression


class Arrivals[Event: (Impression, Click, Arm)](Decoded[Event]):
    """Decoded events, with their ids as a column and the time at which each reached Kafka."""

    def __init__(self, kind: type[Event], records: Records, now_ms: int) -> None:
        self.arrived_ms: Ints = np.full(len(records.values), now_ms)  # by row of the records
        self.homes: Ints = np.zeros(len(records.values), np.int64)  # the same
        self._kind: type = kind
        self._names: list[str] | None = None
        self._ids: text.Text | None = None
        super().__init__(kind, records, now_ms)  # type: ignore[arg-type]

    @classmethod
    def unpacked(
        cls, kind: type[Event], topic: str, parcels: Sequence[Parcel], homes: Ints, now_ms: int
    ) -> Arrivals[Event]:
        """Events from the relay, which still name the place in `topic` that they came from."""
        places = np.array([(each.partition, each.offset, each.arrived_ms) for each in parcels], np.int64)
        partitions, offsets, arrived_ms = places.reshape(-1, 3).T
        values = [each.value for each in parcels]
        records = Records(
            topic,
            values,
            partitions,
            offsets,
            lambda at: parcels[at].key,
            lambda at: parcels[at].ts,
            lambda at: parcels[at].origin,
        )
        arrivals = cls(kind, records, now_ms)
        arrivals.arrived_ms, arrivals.homes = arrived_ms, homes
        return arrivals

    @property
    def names(self) -> list[str]:
        if self._names is None:
            self._names = self.ids()
        return self._names

    @property
    def id_column(self) -> text.Text:
        if self._ids is None:
            self._ids = text.json_column(self.names)
        return self._ids

    def keep(self, positions: Ints) -> Ints:
        self._names = self._ids = None
        return super().keep(positions)

    def by_placement(self: Arrivals[Impression]) -> list[tuple[str, Arrivals[Impression]]]:
        """The first part also has what was rejected so far."""
        names = [event.placement for event in self.detailed]
        if len(set(names)) <= 1:
            return [(names[0] or "" if names else "", self)]
        rows: dict[str, list[int]] = {}
        for at, name in enumerate(names):
            rows.setdefault(name or "", []).append(at)
        parts = [(name, copy(self)) for name in rows]
        for name, part in parts:
            part.keep(np.array(rows[name]))
            part.rejected, self.rejected = self.rejected, []
        return parts

    def decoded_as(self, kind: type[Event], now_ms: int) -> Arrivals[Event]:
        if kind is self._kind:
            return self
        again = Arrivals(kind, self.records.take(self.rows), now_ms)
        again.arrived_ms, again.homes = self.arrived_ms[self.rows], self.homes[self.rows]
        again.rejected += self.rejected
        return again

    def reject_oversize(self, record_bytes: int) -> None:
        """Refuse the events whose parcels or decisions might not fit in a record."""
        if self.largest > _SURELY_FITS and (causes := self._oversize(record_bytes)):
            self.reject(causes)

    def pass_on(self, kind: type[Parcel], leaving: Mask) -> Outgoing:
        """Take these events out, as records for the relay."""
        records, rows = self.records, self.rows[leaving]
        columns = (records.partitions[rows], records.offsets[rows], self.arrived_ms[rows], self.ts[leaving])
        keys = [(key := records.key(row)) and key[:1024] for row in rows.tolist()]
        values = [records.values[row] for row in rows.tolist()]
        partitions, *others = (column.tolist() for column in columns)
        found = {
            each: records.origin(row)
            for each, row in dict(zip(partitions, rows.tolist(), strict=True)).items()
        }
        origins = {each: origin and Origin(origin.topic, origin.partition) for each, origin in found.items()}
        parcels = map(kind, partitions, *others, keys, values, map(origins.get, partitions), strict=True)
        outgoing = Outgoing(
            "relay", [None] * len(rows), list(map(relay.encode, parcels)), self.homes[rows].tolist()
        )
        self.keep(np.flatnonzero(~leaving))
        return outgoing

    def notices(self, at: Sequence[int], homes: Sequence[int], clicks: Sequence[Click]) -> Outgoing:
        """Clicks for these shards, on behalf of these events, as records for the relay."""
        rows = self.rows[list(at)]
        records, ts = self.records, self.ts[list(at)]
        columns: list[Ints] = [records.partitions[rows], records.offsets[rows], self.arrived_ms[rows], ts]
        values = map(msgspec.json.encode, clicks)
        parcels = map(ClickParcel, *(each.tolist() for each in columns), repeat(None), values)
        return Outgoing("relay", [None] * len(rows), list(map(relay.encode, parcels)), homes)

    def _oversize(self, record_bytes: int) -> Mapping[int, str]:
        causes = {}
        for at, (row, event) in enumerate(zip(self.rows.tolist(), self.events, strict=True)):
            if (size := len(self.records.values[row] or b"")) > _SURELY_FITS:
                added = _SLOT_BYTES * (getattr(event, "slots", 0) or 1)
                if isinstance(event, RawImpression):
                    added += MAX_LOGGED_BYTES
                else:
                    added += 2 * len(getattr(event, "candidates", ()) or ())
                if max(size, len(msgspec.json.encode(event)) + added) + _OTHER_BYTES > record_bytes:
                    causes[at] = (
                        f"the value is too large: {size:,} bytes, and what is made of it must fit in the "
                        f"{record_bytes:,} that the output topics take (max.message.bytes)"
                    )
        return causes
