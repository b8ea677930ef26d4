"""The placements that exist, and the pool of each."""

from collections import defaultdict
from contextlib import suppress

import msgspec
import numpy as np

from banditstream.engine.pool import Edits, Pool
from banditstream.errors import InputError
from banditstream.features.choice import chosen_encoders
from banditstream.formats.records import Records, Rejected
from banditstream.settings import Settings


class _Address(msgspec.Struct, gc=False):
    placement: str | None = None
    retired: bool | None = None


_decode = msgspec.json.Decoder(_Address).decode


class Pools:
    """A placement chooses among the `shared` arms, which name none, until an arm names it.

    One whose arms have another form than those has a pool of its `own` from the start.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings = settings.of("")
        self.shared = Pool(chosen_encoders(settings)[1])
        self.own = {"": self.shared}
        self._unlisted: set[str] = set()
        # The windows that a retired placement left open still close, and need no arms for that.
        self._retired = {name: self._new(name) for name, own in settings.placements.items() if own.retired}
        for name in filter(self.is_wanted, settings.placements):
            if (pool := self._new(name)).form != self.shared.form:
                self.own[name] = pool

    def of(self, placement: str) -> Pool:
        return self.own.get(placement) or self._retired.get(placement, self.shared)

    def is_wanted(self, placement: str) -> bool:
        return placement not in self._retired

    def admit(self, placement: str) -> None:
        """Raises `InputError` if it is retired, or would be one too many."""
        if not self.is_wanted(placement):
            raise InputError(f"placement {placement!r} is retired in the settings")
        new = placement and placement not in self.settings.placements and placement not in self._unlisted
        if new and len(self._unlisted) >= (most := self.settings.model.max_placements):
            raise InputError(
                f"placement {placement!r} is unknown, and {most} that the settings do not list exist already "
                "(model.max_placements): list it under [placements]"
            )
        self.enter(placement)

    def enter(self, placement: str) -> None:
        """One that has stored state is kept whatever the limit."""
        if placement and placement not in self.settings.placements:
            self._unlisted.add(placement)

    def separate(self, placement: str) -> Pool:
        """Its own pool, which is made if it has none."""
        if placement not in self.own:
            self._adopt(placement, self._new(placement))
        return self.own[placement]

    def start_from(self, other: Pools) -> None:
        for name, pool in other.own.items():
            self.separate(name).start_from(pool)

    def read(self, records: Records) -> tuple[dict[str, Edits], list[Rejected]]:
        """Apply arm records, each to its placement's pool. One that retires and names none applies to all."""
        rows: dict[str, list[int]] = defaultdict(list)
        everywhere = []
        for row, value in enumerate(records.values):
            address = _Address(retired=value is None)
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):  # the pool says why
                address = _decode(value or b"")
            rows[address.placement or ""].append(row)
            if address.retired and not address.placement:
                everywhere.append(row)
        edits: dict[str, Edits] = {}
        rejected: dict[tuple[str, int, int], Rejected] = {}
        for name in dict.fromkeys([*self.own, *rows]):
            if own := sorted({*rows[name], *everywhere}):
                edits[name], faults = self._read(name, records.take(np.array(own)))
                ours = {Rejected.at(records, row, "")[:3] for row in rows[name]} if faults else set()
                rejected |= {bad[:3]: bad for bad in faults if bad[:3] in ours}
        passed = dict(zip(records.partitions.tolist(), (records.offsets + 1).tolist(), strict=True))
        for pool in self.own.values():
            pool.offsets.update(passed)
        return edits, [rejected[place] for place in sorted(rejected)]

    def _read(self, placement: str, records: Records) -> tuple[Edits, list[Rejected]]:
        """A tombstone has only its key to go by, which may be `PLACEMENT/ID`."""
        if placement:
            key, prefix = records.key, f"{placement}/".encode()
            records = records._replace(key=lambda row: (key(row) or b"").removeprefix(prefix))
        if placement in self.own:
            return self.own[placement].read(records)
        edits, rejected = (pool := self._new(placement)).read(records)
        if len(rejected) == len(records.values):
            return {}, rejected
        try:
            if not edits and self.shared.size:
                raise InputError(
                    f"placement {placement!r} has no arms of its own: retire the arm without `placement`, "
                    "or `exclude` it in that placement's requests"
                )
            self.admit(placement)
        except InputError as error:
            return {}, [Rejected.at(records, row, str(error)) for row in range(len(records.values))]
        self._adopt(placement, pool)
        return edits, rejected

    def _new(self, placement: str) -> Pool:
        pool = Pool(chosen_encoders(self.settings.of(placement))[1])
        pool.offsets = dict(self.shared.offsets)
        if pool.descriptions and self.shared.descriptions:
            pool.descriptions.update(self.shared.descriptions.retired)
        return pool

    def _adopt(self, placement: str, pool: Pool) -> None:
        self.enter(placement)
        self.own = self.own | {placement: pool}  # another thread may be going through the last one
