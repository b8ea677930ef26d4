"""Keeps the ledger and the model topic in step, so that all workers hold one model.

A row has one writer at a time. Its partition's owner writes it until the arm is retired and has no
open window there; then the owner seals it. The owner of partition 0 looks after sealed rows: when every
partition has sealed an arm, it folds the arm into the archive and deletes the rows. A fold takes effect
in memory only when it is read from the topic, for its writer as for everyone else. Partition 0's
checkpoint lists the archive and the sealed rows, so that its next owner can tell if any were lost.
"""

import struct
from dataclasses import dataclass, field

import msgspec
import numpy as np

from banditstream.arrays import Floats, Ints, Mask
from banditstream.engine import stored
from banditstream.engine.ledger import ARM, DIRTY, PARTITION, SEAL, STORED, Cell, Ledger
from banditstream.engine.pool import Pool
from banditstream.engine.stored import CellRecord, Checkpoint, Retired, Shape
from banditstream.errors import BanditStreamError, ClusterError
from banditstream.formats.records import Records
from banditstream.model import statistics

Entry = tuple[bytes, bytes | None]
_decode_checkpoint = msgspec.msgpack.Decoder(Checkpoint).decode


class Superseded(Exception):
    """Another worker has written to a partition that this one believes it owns."""


@dataclass
class Share:
    """An owned partition's standing in the model topic."""

    serial: int
    model_from: int
    learned: int
    retired: Retired = field(default_factory=Retired)


class Sharing:
    def __init__(self, shape: Shape, partitions: int, ledger: Ledger, pool: Pool) -> None:
        self.checkpoints: dict[int, Checkpoint] = {}  # as read from the topic
        self.owned: dict[int, Share] = {}
        self.position = 0
        self.heard_ms = 0  # the latest event time in any record read
        self._shape, self._partitions, self._ledger, self._pool = shape, partitions, ledger, pool
        self._parts: dict[tuple[int, int], Floats] = {}  # of an archive being read, by serial and place
        self._archive_serial = -1  # as in `Retired`
        self._leaving: dict[str, tuple[int, int]] = {}  # sealed arms, with the pool's progress when noticed

    @property
    def learned(self) -> int:
        """How many outcomes the group has learned from."""
        latest: dict[int, Checkpoint | Share] = {**self.checkpoints, **self.owned}
        return sum(each.learned for each in latest.values())

    def read(self, records: Records) -> None:
        """Take in records of the model topic. Raises `Superseded`, `SettingsError` or `ClusterError`."""
        for row, value in enumerate(records.values):
            try:
                self._read(records.key(row) or b"", value)
            except BanditStreamError:
                raise
            except (ValueError, struct.error, msgspec.DecodeError):
                raise ClusterError(
                    f"{records.topic} has a record at offset {records.offsets[row]} that banditstream did "
                    "not write: give the model a topic of its own"
                ) from None
        if len(records.values):
            self.position = int(records.offsets[-1]) + 1

    def _read(self, key: bytes, value: bytes | None) -> None:
        serial, clock_ms, body = stored.read_header(value, self._shape) if value else (0, 0, None)
        self.heard_ms = max(self.heard_ms, clock_ms)
        kind, number, *rest = key.split(b"/", 4)
        if kind == b"archive":
            self._read_archive(int(number), serial, clock_ms, np.frombuffer(body or b"", np.float64))
            return
        partition = int(number)
        if partition in self.owned and (kind == b"partition" or rest[1] == b"0"):
            if serial > self.owned[partition].serial:
                raise Superseded
            if kind == b"cell":
                return  # our own copy is at least as new
        if kind == b"partition":
            if body is not None:
                self.checkpoints[partition] = _decode_checkpoint(body)
            return
        slot, seal, arm = rest
        cell = Cell(partition, self._pool.arms.number(arm.decode()), int(slot), int(seal))
        if body is None:
            self._ledger.remove(cell)
            return
        record = stored.read_cell(body, self._shape)
        self._ledger.put(cell, record.row, clock_ms)
        if record.features_version > self._pool.arms.versions[cell.arm]:
            self._pool.arms.describe(cell.arm, record.features, record.features_version)

    def _read_archive(self, part: int, serial: int, clock_ms: int, numbers: Floats) -> None:
        """Compaction may leave only some parts of an old archive. A whole one then follows."""
        self._parts = {key: kept for key, kept in self._parts.items() if key[0] == serial}
        self._parts[serial, part] = numbers[1:]
        if [len(self._parts)] == numbers[:1].tolist():
            self._ledger.put_archive(
                np.concatenate([self._parts[key] for key in sorted(self._parts)]), clock_ms
            )
            self._parts, self._archive_serial = {}, serial if len(self._ledger.archive) else -1

    def forget_unstored(self, partition: int) -> None:
        """After a release: drop the rows that were never written, which its next owner makes again."""
        labels = self._ledger.labels
        rows = np.flatnonzero((labels[:, PARTITION] == partition) & (labels[:, STORED] == 0))
        for cell in list(map(self._ledger.cell, rows.tolist())):
            self._ledger.remove(cell)
        if partition == 0:
            self._leaving = {}

    def cell_counts(self) -> Ints:
        """How many unsealed rows each partition has."""
        labels = self._ledger.labels
        return np.bincount(labels[labels[:, SEAL] == 0, PARTITION], minlength=self._partitions)

    def missing(self, listed: Retired) -> list[str]:
        """In words, what has not been read of that which partition 0's latest checkpoint lists."""
        lost = ["the archive of retired arms"] if self._archive_serial < listed.archive else []
        sealed = self._ledger.labels[self._ledger.labels[:, SEAL] > 0]
        rows = sum(
            max(0, count - int((sealed[sealed[:, PARTITION] == partition, SEAL] <= latest).sum()))
            for partition, (latest, count) in listed.sealed.items()
        )
        return [*lost, f"{rows:,} of the rows of retired arms"] if rows else lost

    def changes(self, now_ms: int) -> dict[int, list[Entry]]:
        """What each owned partition must write under its next serial. A checkpoint must follow."""
        ledger, labels = self._ledger, self._ledger.labels
        entries: dict[int, list[Entry]] = {}
        # Rewriting everything now and then lets a restore start there, however long the topic is.
        overdue = self.position - 4 * (ledger.size + self._partitions) - 2000
        rewriting = [partition for partition, share in self.owned.items() if share.model_from < overdue]
        tending = 0 in self.owned and self._has_read_back(0)
        folding = self._foldable(now_ms) if tending and labels[:, SEAL].any() else set()
        if tending:
            entries[0] = self._tend_sealed(folding, 0 in rewriting)
        elif 0 in rewriting:
            rewriting.remove(0)
        for partition in rewriting:
            self.owned[partition].model_from = self.position
            entries.setdefault(partition, [])

        ours = np.isin(labels[:, PARTITION], list(self.owned)) & (labels[:, SEAL] == 0)
        idle = ledger.rows[: ledger.size, statistics.OPEN] == 0
        sealing = ours & idle & ~self._in_pool()[labels[:, ARM]]
        due = (labels[:, DIRTY] > 0) | np.isin(labels[:, PARTITION], rewriting)
        labels[:, DIRTY], labels[ours, STORED] = 0, 1
        for row in np.flatnonzero(ours & due & ~sealing).tolist():
            cell = ledger.cell(row)
            entries.setdefault(cell.partition, []).append(self._entry(cell, row, cell.partition))
        for cell in list(map(ledger.cell, np.flatnonzero(sealing).tolist())):
            sealed = ledger.seal(cell, self.owned[cell.partition].serial + 1)
            # In this order, no reader sees the arm without this partition's part of it.
            pair = [self._entry(sealed, ledger.row(sealed), cell.partition), (self._key(cell), None)]
            entries.setdefault(cell.partition, []).extend(pair)
        if tending:
            self.owned[0].retired = self._retired(folding, 0 in rewriting)
        return {
            partition: written for partition, written in entries.items() if written or partition in rewriting
        }

    def checkpoint_entry(self, partition: int, checkpoint: Checkpoint) -> Entry:
        head = stored.header(self._shape, checkpoint.bookmark.serial, self._ledger.clock_ms)
        return stored.checkpoint_key(partition), head + msgspec.msgpack.encode(checkpoint)

    def _has_read_back(self, partition: int) -> bool:
        checkpoint = self.checkpoints.get(partition)
        return checkpoint is not None and checkpoint.bookmark.serial == self.owned[partition].serial

    def _in_pool(self) -> Mask:
        in_pool = np.zeros(len(self._pool.arms.ids), np.bool_)
        in_pool[self._pool.lineup.numbers] = True
        return in_pool

    def _tend_sealed(self, folding: set[str], rewrite: bool) -> list[Entry]:
        ledger, labels = self._ledger, self._ledger.labels
        entries: list[Entry] = []
        if folding or rewrite:
            archive = ledger.folded(self._pool.lineup, folding) if folding else ledger.archive
            entries += stored.archive_entries(self._header(0), archive)
            for row in np.flatnonzero(labels[:, SEAL]).tolist():
                cell = ledger.cell(row)
                if self._pool.arms.ids[cell.arm] in folding:
                    entries.append((self._key(cell), None))
                elif rewrite:
                    entries.append(self._entry(cell, row, 0))
        return entries

    def _retired(self, folding: set[str], rewrite: bool) -> Retired:
        """What the topic will hold once the changes that are being made have committed."""
        labels = self._ledger.labels
        folded = np.isin(labels[:, ARM], [self._pool.arms.numbers[arm] for arm in folding])
        kept = labels[(labels[:, SEAL] > 0) & ~folded]
        seals = {
            each: kept[kept[:, PARTITION] == each, SEAL] for each in np.unique(kept[:, PARTITION]).tolist()
        }
        writing = folding or (rewrite and len(self._ledger.archive))
        return Retired(
            self.owned[0].serial + 1 if writing else self._archive_serial,
            {partition: (int(own.max()), len(own)) for partition, own in seals.items()},
        )

    def _foldable(self, now_ms: int) -> set[str]:
        """Arms whose statistics are final: sealed everywhere, and known by every partition to have left."""
        labels = self._ledger.labels
        final = np.zeros(len(self._pool.arms.ids), np.bool_)
        final[labels[:, ARM]] = True
        # An imported row has no partition. Its seal is the time until which its arm may yet be published.
        waiting = (labels[:, PARTITION] < 0) & (labels[:, SEAL] > now_ms)
        final[labels[(labels[:, SEAL] == 0) | waiting, ARM]] = False
        arms = [self._pool.arms.ids[arm] for arm in np.flatnonzero(final & ~self._in_pool()).tolist()]
        self._leaving = {arm: self._leaving.get(arm, self._pool.progress) for arm in arms}
        if any(partition not in self.checkpoints for partition in range(self._partitions)):
            return set()
        passed, expired = np.min([each.pool_progress for each in self.checkpoints.values()], axis=0).tolist()
        folding = {arm for arm, since in self._leaving.items() if since[0] <= passed and since[1] <= expired}
        self._leaving = {arm: since for arm, since in self._leaving.items() if arm not in folding}
        return folding

    def _header(self, writer: int) -> bytes:
        return stored.header(self._shape, self.owned[writer].serial + 1, self._ledger.clock_ms)

    def _key(self, cell: Cell) -> bytes:
        return stored.cell_key(cell.partition, cell.slot, cell.seal, self._pool.arms.ids[cell.arm])

    def _entry(self, cell: Cell, row: int, writer: int) -> Entry:
        arms = self._pool.arms
        record = CellRecord(arms.versions[cell.arm], arms.features[cell.arm], self._ledger.rows[row])
        return self._key(cell), self._header(writer) + stored.cell_body(record)
