"""A decider for each placement, and tables of decisions that mix placements."""

import threading
from collections.abc import Iterator, Sequence

import numpy as np

from banditstream.arrays import Ints, groups
from banditstream.engine.deciding.decider import Decider
from banditstream.engine.decisions import PLACEMENT, Decisions, concat
from banditstream.engine.learning.knowledge import Knowledge
from banditstream.engine.learning.solver import offer_of
from banditstream.engine.names import Names
from banditstream.engine.pools import Pools
from banditstream.features.choice import chosen_spec
from banditstream.formats.decisions import Decision
from banditstream.formats.events import Impression, RawImpression
from banditstream.inference.deployed import PolicyFile
from banditstream.settings import Settings


class Deciders:
    """Holds nothing that a failed transaction could spoil, so it lasts as long as its process.

    One thread decides and reads arms. Another may call `get`, and set `heard_ms` and each decider's `offer`.
    """

    def __init__(self, settings: Settings) -> None:
        self.pools, self.names = Pools(settings), Names()
        self.clock_ms = self.heard_ms = 0  # the latest event time: here, and in the whole group
        self.each: dict[str, Decider] = {}
        self._numbers: dict[str, int] = {}
        self._files: dict[str, PolicyFile] = {}
        self.renew_locks()
        listed = [self.get(name) for name in ("", *settings.placements)]
        self.main = listed[0]  # of the events that name no placement
        raw = any(decider.scorer.kind is RawImpression for decider in listed)
        self.kind: type[Impression] = RawImpression if raw else Impression  # what fits every placement
        self._width = max(decider.encoder.dim for decider in listed)

    @property
    def ready(self) -> bool:
        """Whether the stored models have been offered."""
        return self.main.offer is not None

    @property
    def batch_limit(self) -> int:
        return min(decider.batch_limit for decider in self.each.values())

    @property
    def arms(self) -> int:
        return sum(pool.size for pool in self.pools.own.values())

    def renew_locks(self) -> None:
        """In the child of a fork, where the threads that held them no longer exist."""
        self._lock = threading.Lock()
        for pool in self.pools.own.values():
            pool.renew_lock()

    def get(self, placement: str) -> Decider:
        """Made if need be, whatever the limit, and made again when the placement gets a pool of its own."""
        if (known := self.each.get(placement)) and known.pool is self.pools.of(placement):
            return known
        with self._lock:
            known, pool = self.each.get(placement), self.pools.of(placement)
            if not (known and known.pool is pool):
                self.pools.enter(placement)
                self._numbers.setdefault(placement, len(self._numbers))
                decider = Decider(self.pools.settings.of(placement), pool, self.names)
                if known:
                    decider.take_over(known)
                self.each = self.each | {placement: decider}
            return self.each[placement]

    def admit(self, placement: str) -> Decider:
        """Ready to decide, if only from its priors. Raises `InputError` if there is no room for it."""
        if placement:
            self.pools.admit(placement)
        if (decider := self.get(placement)).offer is None:
            blank = offer_of(Knowledge(chosen_spec(decider.settings), decider.pool), decider.pool)
            decider.offer = decider.offer or blank
        return decider

    def advance(self, clock_ms: int) -> None:
        """Move event time on, which may expire arms."""
        self.clock_ms = max(self.clock_ms, self.heard_ms, clock_ms)
        for pool in self.pools.own.values():
            pool.expire(self.clock_ms)

    def load_policies(self) -> None:
        """Take up the files of served policies as they are now. The first call raises if one is bad."""
        for name, decider in self.each.items():
            if decider.settings.buckets.deploy_policy:
                watched = self._files[name] = self._files.get(name) or PolicyFile(decider.settings)
                decider.policy = watched()

    def mixable(self, table: Decisions, placement: str) -> Decisions:
        """One placement's table, in the form that all share among the open windows."""
        table.numbers[:, PLACEMENT] = self._numbers[placement]
        if lacking := self._width - table.contexts.shape[1]:
            return table._replace(contexts=np.pad(table.contexts, ((0, 0), (0, lacking))))
        return table

    def tables(self, mixed: Decisions) -> Iterator[tuple[Decider, Decisions, Ints]]:
        """The reverse: each placement's decider, its own table, and which rows those are."""
        if len(names := list(self._numbers)) == 1:
            yield self.main, mixed, np.arange(mixed.size)
            return
        for number, rows in groups(mixed.numbers[:, PLACEMENT]):
            decider, table = self.get(names[number]), mixed if len(rows) == mixed.size else mixed.take(rows)
            contexts = np.ascontiguousarray(table.contexts[:, : decider.encoder.dim])
            yield decider, table._replace(contexts=contexts), rows

    def table(self, records: Sequence[Decision]) -> Decisions:
        """The mixed table that these records were written from. Raises `InputError` if they do not fit."""
        rows: dict[str, list[int]] = {}
        for row, record in enumerate(records):
            rows.setdefault(record.placement or "", []).append(row)
        tables = [
            self.mixable(self.get(name).codec.table([records[row] for row in own], restoring=True), name)
            for name, own in rows.items()
        ]
        return (
            tables[0] if len(rows) == 1 else concat(tables).take(np.argsort(np.concatenate([*rows.values()])))
        )
