"""A simulated shop's requests through the whole engine and through a worker, against Vowpal Wabbit."""

import argparse
import math
from contextlib import nullcontext
from functools import partial

import numpy as np
import orjson

from banditstream.engine.pipeline import PIECE
from banditstream.engine.routing.clocks import Horizon
from banditstream.engine.standalone import Standalone
from banditstream.formats.records import unkeyed
from banditstream.settings import parse_settings
from banditstream.simulate import Site, World
from banditstream.simulate.events import Events
from benchmarks.harness import OURS, Row, interleave, show
from benchmarks.peers import Remote
from benchmarks.shop_sites import Shop, SimulatedShop
from benchmarks.sides import NO_SCHEMA, Side
from benchmarks.stream import UNIT, VOWPAL, costs
from tests.broker import Cluster

SIZES = (30, 200)
PRODUCTS = 5000
_WINDOW = 5  # batches for which a window stays open


def as_requests(traffic, name=int):
    """`name` gives a product's id."""
    values = np.stack(list(traffic.features.values()), -1)
    for user, context, arms, rows in zip(*traffic[:3], values, strict=True):
        listed = [
            {"id": name(arm), "features": dict(zip(traffic.features, row, strict=True))}
            for arm, row in zip(arms.tolist(), rows.tolist(), strict=True)
        ]
        yield {"user": user, "context": context, "candidates": listed}


class ShopEvents(Events):
    """So many different requests, over and over under new ids. About 4% of them get a click."""

    def __init__(self, candidates, different):
        shop = SimulatedShop(Shop("", PRODUCTS, candidates, 0.5), 0)
        world = World(Site(live=PRODUCTS, lifetime=math.inf, users=100), seed=1)
        super().__init__(world, arm_values=lambda arms: [shop.arms[arm] for arm in arms.tolist()])
        traffic, ids = shop.traffic(0, different), world.arm_ids(np.arange(PRODUCTS))
        self.products = dict(zip(ids, shop.arms, strict=True))
        self.bodies = list(map(orjson.dumps, as_requests(traffic, ids.__getitem__)))

    def impressions(self, visits, ts):
        bodies = (self.bodies[number % len(self.bodies)] for number in visits.numbers.tolist())
        columns = zip(self._keys(visits.numbers), ts.tolist(), bodies, strict=True)
        return [(key, b'{"id":"%b","ts":%d,%b' % (key, time, body[1:])) for key, time, body in columns]


class Engine:
    """Decides, writes decisions, joins clicks, writes outcomes and learns, with default settings."""

    def __init__(self, events, batches):
        """The input of all `batches` is written beforehand."""
        settings = parse_settings({})
        self._alone, self._batches, now_ms = Standalone(settings), [], 1_700_000_000_000
        arms = events.pool_changes(range(0), range(PRODUCTS), now_ms)
        self._alone.read_arms(unkeyed("", [value for _, value in arms]))
        for first in range(0, batches * PIECE, PIECE):
            now_ms += settings.join.window_ms // _WINDOW
            visits, ts = events.source.visits(np.arange(first, first + PIECE)), np.full(PIECE, now_ms)
            clicked = np.flatnonzero(events.source.clicks(visits, events.source.random_arms(visits))) + first
            clicks = [b'{"id":"e%d","ts":%d}' % (number, now_ms) for number in clicked.tolist()]
            impressions = [value for _, value in events.impressions(visits, ts)]
            self._batches.append((now_ms, unkeyed("", impressions), unkeyed("", clicks)))
        self.run(_WINDOW + 1)

    def run(self, batches):
        """Returns the number of outcomes."""
        alone, before = self._alone, self._alone.engine.counts["outcomes"]
        for _ in range(batches):
            now_ms, impressions, clicks = self._batches.pop(0)
            alone.engine.decide(alone.visits(impressions, now_ms), now_ms)
            alone.read_clicks(clicks, now_ms)
            for _ in alone.tick(Horizon(now_ms), Horizon(now_ms), PIECE):
                pass
        assert not alone.engine.counts["dead_letters"]
        return alone.engine.counts["outcomes"] - before


def engine(_, quick):
    rounds = 1 if quick else 5
    for size in SIZES:
        batches = max(1, (60 if quick else 400) // size)
        events = ShopEvents(size, (30_000 if quick else 600_000) // size)
        ours = Engine(events, _WINDOW + 1 + (rounds + 1) * batches)
        theirs = Remote(
            "benchmarks.vowpal:shop_rounds", events.products, events.bodies[: batches * PIECE // 10]
        )
        sides = {OURS: partial(ours.run, batches), "Vowpal Wabbit": theirs}
        yield Row(f"The whole engine, {size} scored candidates", interleave(sides, rounds), UNIT, 10, True)


def worker(address, quick):
    with nullcontext() if address else Cluster(heap_mb=2048) as cluster:
        for size in SIZES:
            count = (300_000 if quick else 2_400_000) // size
            events = ShopEvents(size, count // 4)
            where = {"address": address or cluster.address, "events": events, "model": NO_SCHEMA}
            with Side(**where) as ours, Side(peer="quix_vowpal_shop", **where) as quix:
                found = costs({OURS: (ours, count), VOWPAL: (quix, count // 10)}, 1 if quick else 3)
            yield Row(f"Worker on Kafka, exactly once, {size} scored candidates", found, UNIT, 10, True)


PARTS = {part.__name__: part for part in (engine, worker)}


def rows(quick, parts=tuple(PARTS), address=None):
    for part in parts:
        yield from PARTS[part](address, quick)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument(
        "--broker", help="the address that `python tests/broker.py` printed; else it starts one"
    )
    arguments = parser.parse_args()
    show(rows(arguments.quick, arguments.parts or PARTS, arguments.broker))
