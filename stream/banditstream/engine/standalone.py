"""The engine and its learner in one process, with their records handed straight across."""

from collections.abc import Iterable, Iterator

import numpy as np

from banditstream.engine.deciders import Deciders
from banditstream.engine.deciding.decider import Decider
from banditstream.engine.deciding.visits import Visits
from banditstream.engine.learning.journal import Journal
from banditstream.engine.learning.learners import Learners
from banditstream.engine.learning.solver import Solvers
from banditstream.engine.pipeline import Engine
from banditstream.engine.routing.clocks import Horizon
from banditstream.engine.routing.layout import Layout
from banditstream.formats import lessons, relay
from banditstream.formats.records import Outgoing, Records, Rejected, unkeyed
from banditstream.inference.wide_bandit import WideBandit
from banditstream.model import LinUCB
from banditstream.settings import Settings


class Standalone:
    """One shard. The `engine` decides the `visits`, and `tick` gives the outcomes and dead letters."""

    def __init__(self, settings: Settings) -> None:
        self.deciders, self.journal = Deciders(settings), Journal(settings)
        self.engine = Engine(settings, self.deciders, Layout(1))
        self.engine.adopt(0)
        self.knowledge = self.journal.knowledge
        self._learners = Learners(self.journal.models)
        self._relayed = 0
        self._solvers = Solvers(self.deciders.get)

    @property
    def decider(self) -> Decider:
        """Of the settings' placement, as are `knowledge` and `model`."""
        return self.deciders.get(self.engine.settings.placement)

    def read_arms(self, records: Records) -> list[Rejected]:
        self.deciders.pools.read(records)
        return self._learners.read_arms(records)

    def visits(self, records: Records, now_ms: int, after_ms: int = 0) -> list[Visits]:
        """Ready for the engine to decide, with all that has been learned."""
        visits = self.engine.visits(
            self.engine.read_impressions(records, now_ms, np.array([after_ms])), now_ms
        )
        self._solvers.solve(self.journal.models)
        return visits

    def read_clicks(self, records: Records, now_ms: int, timely: bool = False) -> None:
        """With `timely`, each is taken to have come at its own time."""
        clicks = self.engine.read_clicks(records, now_ms)
        if timely:
            clicks.arrived_ms[clicks.rows] = clicks.ts
        list(self.relaying(self.engine.route_clicks(clicks), now_ms))

    def relaying(self, outgoing: Iterable[Outgoing], now_ms: int) -> Iterator[Outgoing]:
        """Hands the relay's records back to the engine, and gives the others."""
        for each in outgoing:
            if each.role != "relay":
                yield each
                continue
            relayed = unkeyed("relay", each.values, self._relayed)
            self._relayed += len(each.values)
            messages = relay.decode(relayed)
            for note in (each for each in messages if isinstance(each, relay.Note)):
                self.engine.hear(note, 0)
            if parcels := [parcel for parcel in messages if isinstance(parcel, relay.Parcel)]:
                self.engine.unpack(parcels, relayed.partitions, relayed.offsets, now_ms)

    def tick(self, impressions: Horizon, clicks: Horizon, limit: int) -> Iterator[Outgoing]:
        relayed = None
        while self.engine.settings.rewards.events and relayed != self._relayed:  # before any window closes
            relayed = self._relayed
            yield from self._learning(self.engine.tick(impressions, clicks, 0))
        yield from self._learning(self.engine.tick(impressions, clicks, limit))
        self._learners.read(self._learners.fold(self.deciders.clock_ms), {}, 0)
        self.journal.models.forget_changes()

    def model(self) -> LinUCB | WideBandit:
        return self.journal.model()

    def _learning(self, outgoing: Iterable[Outgoing]) -> Iterator[Outgoing]:
        for each in self.relaying(outgoing, 0):
            if each.role == "lessons":
                taught = lessons.decode(unkeyed("lessons", each.values))
                self._learners.read([*zip((str(key or "") for key in each.keys), taught, strict=True)], {}, 0)
            elif each.role != "ledger":
                yield each
