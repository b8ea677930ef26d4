"""Keeps the knowledge and the model topic in step: a snapshot, then deltas that follow the events.

Each snapshot and its deltas overwrite the keys of the snapshot before the last, so compaction bounds the
topic without tombstones, and a writer that dies halfway leaves the last one whole.
"""

import struct

import msgspec

from banditstream.engine.learning.knowledge import Knowledge
from banditstream.engine.learning.models import Models, shape_of
from banditstream.engine.learning.upgrade import from_version1
from banditstream.errors import BanditStreamError, ClusterError
from banditstream.formats import version1
from banditstream.formats.journal import (
    HEADER,
    Assembly,
    Change,
    Entry,
    Statistics,
    check_shape,
    cut,
    shape_in,
)
from banditstream.formats.lessons import Blob
from banditstream.formats.records import Records
from banditstream.inference.wide_bandit import WideBandit
from banditstream.model import LinUCB
from banditstream.settings import Settings

LEAST_BYTES, MOST_RECORDS = 1 << 20, 2000  # of the deltas between two snapshots
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Change).decode


class Journal:
    """`serial` numbers the change that `models` stand at. It is 0 until there has been a snapshot."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.shape = settings, shape_of(settings.of(""))
        self.models, self.placement = Models(settings), settings.placement
        self.serial = 0
        self.model_from = 0  # the latest snapshot stands at or after this offset
        self.deltas = 0  # records since then
        self._side = self._snapshot_bytes = self._delta_bytes = self._began = 0
        self._assembly = Assembly()
        self._old: version1.Stored | None = None
        self._old_shape = self.shape

    @property
    def overdue(self) -> bool:
        """Whether the deltas have come to cost a restore more than another snapshot would cost to write."""
        heavy = self._delta_bytes > max(2 * self._snapshot_bytes, LEAST_BYTES)
        return not self.serial or heavy or self.deltas > max(MOST_RECORDS, self._snapshot_bytes // 1000)

    @property
    def knowledge(self) -> Knowledge:
        """Of the settings' placement."""
        return self.models.of(self.placement)

    def model(self) -> LinUCB | WideBandit:
        return self.models.model(self.placement)

    def read(self, records: Records) -> None:
        """Take in records of the model topic. Raises `SettingsError` or `ClusterError`."""
        for row, value in enumerate(records.values):
            try:
                self._read(records.key(row) or b"", value, int(records.offsets[row]))
            except BanditStreamError:
                raise
            except ValueError, struct.error, msgspec.DecodeError:
                raise ClusterError(
                    f"{records.topic} has a record at offset {records.offsets[row]} that banditstream did "
                    "not write: give the model a topic of its own"
                ) from None

    def upgrade(self) -> bool:
        """With no snapshot in the whole topic, take what version 1 stored. False if some of it is missing."""
        old, self._old = self._old, None
        if old is None or self.serial:
            return True
        check_shape(self._old_shape, self.shape)
        self.models = Models(self._settings)
        from_version1(old, self.models.main)
        return old.whole

    def write(self, snapshot: bool, position: int) -> list[Entry]:
        """The next change. `position` is an offset that the topic has reached."""
        self.serial += 1
        payload = _encode(self.models.dump(snapshot))
        values = cut(self.shape, self.serial, payload)
        if snapshot:
            keys = [b"snapshot/%d/%d" % (1 - self._side, part) for part in range(len(values))]
            self._began_anew(1 - self._side, position, len(payload))
        else:
            keys = [b"delta/%d/%d" % (self._side, self.deltas + part) for part in range(len(values))]
            self._went_on(len(values), len(payload))
        return list(zip(keys, values, strict=True))

    def write_blob(
        self, name: str, stamp: int, statistics: Statistics, position: int
    ) -> tuple[Blob, list[Entry]]:
        """Statistics outside the journal, which followers pass over."""
        values = cut(self.shape, stamp, _encode(statistics))
        blob = Blob(name, stamp, position, len(values))
        return blob, list(zip(blob_keys(blob), values, strict=True))

    def _read(self, key: bytes, value: bytes | None, offset: int) -> None:
        shape = self.shape if value is None else shape_in(value)
        # Under a schema, a change or a blob says what its columns mean, and may have others.
        if not (self.models.main.columns and shape.context_dim):
            check_shape(shape, self.shape)
        if version1.is_version1(key) and not self.serial:
            self._old = self._old or version1.Stored()
            self._old_shape = shape if value else self._old_shape
            self._old.read(key, value)
        if value is None or not key.startswith((b"snapshot/", b"delta/")):
            return
        *_, serial, part, parts = HEADER.unpack_from(value)
        snapshot = key.startswith(b"snapshot/")
        if serial <= self.serial or not (snapshot or 0 < self.serial == serial - 1):
            return  # our own, or one that follows changes which compaction has taken
        self._began = self._began if part else offset
        if (payload := self._assembly.add(value)) is None:
            return
        if snapshot:
            self.models, self._old = Models(self._settings), None
            self._began_anew(int(key.split(b"/")[1]), self._began, len(payload))
        else:
            self._went_on(parts, len(payload))
        self.models.load(_decode(payload), shape)
        self.serial = serial

    def _began_anew(self, side: int, offset: int, size: int) -> None:
        self._side, self.model_from, self._snapshot_bytes = side, offset, size
        self.deltas = self._delta_bytes = 0

    def _went_on(self, records: int, size: int) -> None:
        self.deltas += records
        self._delta_bytes += size


def blob_keys(blob: Blob) -> list[bytes]:
    return [b"%s/%d" % (blob.name.encode(), part) for part in range(blob.parts)]


class BlobSearch:
    """Give it the model topic from `blob.model_from` on, until it returns the statistics."""

    def __init__(self, blob: Blob) -> None:
        self._keys, self._stamp, self._assembly = set(blob_keys(blob)), blob.stamp, Assembly()

    def read(self, records: Records) -> Statistics | None:
        for row, value in enumerate(records.values):
            ours = value and records.key(row) in self._keys and HEADER.unpack_from(value)[-3] == self._stamp
            if value and ours and (payload := self._assembly.add(value)):
                return msgspec.msgpack.decode(payload, type=Statistics)
        return None
