"""The engine and its learner in one process, with their records handed straight across."""

from collections.abc import Iterable, Iterator

import numpy as np

from banditstream.engine.deciding.decider import Decider
from banditstream.engine.deciding.visits import Visits
from banditstream.engine.learning.journal import Journal
from banditstream.engine.learning.learner import Learner
from banditstream.engine.learning.solver import Solver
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
        self.decider, self.journal = Decider(settings), Journal(settings)
        self.engine = Engine(settings, self.decider, Layout(1))
        self.engine.adopt(0)
        self.knowledge = self.journal.knowledge
        self._learner = Learner(self.knowledge)
        self._relayed = 0
        self._solver = Solver(self.decider)

    def read_arms(self, records: Records) -> list[Rejected]:
        self.decider.pool.read(records)
        return self._learner.read_arms(records)

    def visits(self, records: Records, now_ms: int, after_ms: int = 0) -> Visits:
        """Ready for the engine to decide, with all that has been learned."""
        visits = self.engine.visits(
            self.engine.read_impressions(records, now_ms, np.array([after_ms])), now_ms
        )
        if self._solver.is_due(self.knowledge):
            self._solver.solve(self.knowledge)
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
            parcels = [parcel for parcel in relay.decode(relayed) if isinstance(parcel, relay.Parcel)]
            self.engine.unpack(parcels, relayed.partitions, relayed.offsets, now_ms)

    def tick(self, impressions: Horizon, clicks: Horizon, limit: int) -> Iterator[Outgoing]:
        yield from self._learning(self.engine.tick(impressions, clicks, limit))
        self._learner.read(self._learner.fold(self.decider.clock_ms), {}, 0)
        self.knowledge.forget_changes()

    def model(self) -> LinUCB | WideBandit:
        return self.journal.model()

    def _learning(self, outgoing: Iterable[Outgoing]) -> Iterator[Outgoing]:
        for each in outgoing:
            if each.role == "lessons":
                self._learner.read(lessons.decode(unkeyed("lessons", each.values)), {}, 0)
            else:
                yield each
