"""A simulated shop's requests through the whole engine and through a worker, against Vowpal Wabbit."""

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
from benchmarks.harness import OURS, Row, interleave
from benchmarks.peers import Remote
from benchmarks.shop_sites import Shop, SimulatedShop
from benchmarks.sides import NO_SCHEMA, Side, main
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

    def __init__(self, candidates, different, products=PRODUCTS, slots=1):
        shop = SimulatedShop(Shop("", products, candidates, 0.5), 0)
        # The world gives ids and clicks. A load on Kafka also publishes its live arms.
        world = World(Site(live=min(products, PRODUCTS), lifetime=math.inf, users=100), seed=1)
        super().__init__(world, arm_values=lambda arms: [shop.arms[arm] for arm in arms.tolist()])
        traffic, ids = shop.traffic(0, different), world.arm_ids(np.arange(products))
        self.products = dict(zip(ids, shop.arms, strict=True))
        self.slate = {"slots": slots, "slot_ids": list(range(slots))} if slots > 1 else {}
        self.bodies = [orjson.dumps(each | self.slate) for each in as_requests(traffic, ids.__getitem__)]

    def impressions(self, visits, ts):
        bodies = (self.bodies[number % len(self.bodies)] for number in visits.numbers.tolist())
        columns = zip(self._keys(visits.numbers), ts.tolist(), bodies, strict=True)
        return [(key, b'{"id":"%b","ts":%d,%b' % (key, time, body[1:])) for key, time, body in columns]


class Engine:
    """Decides, writes decisions, joins clicks, writes outcomes and learns, with default settings."""

    def __init__(self, events, batches, size=PIECE):
        """The input of all `batches` is written beforehand."""
        settings = parse_settings({})
        self._alone, self._batches, now_ms = Standalone(settings), [], 1_700_000_000_000
        arms = events.pool_changes(range(0), range(len(events.products)), now_ms)
        self._alone.read_arms(unkeyed("", [value for _, value in arms]))
        for first in range(0, batches * size, size):
            now_ms += settings.join.window_ms // _WINDOW
            visits, ts = events.source.visits(np.arange(first, first + size)), np.full(size, now_ms)
            clicked = np.flatnonzero(events.source.clicks(visits, events.source.random_arms(visits))) + first
            common = {"ts": now_ms, "slot": 0} if events.slate else {"ts": now_ms}
            clicks = [orjson.dumps({"id": f"e{number}", **common}) for number in clicked.tolist()]
            impressions = [value for _, value in events.impressions(visits, ts)]
            self._batches.append((now_ms, unkeyed("", impressions), unkeyed("", clicks)))
        self.run(_WINDOW + 1)

    @property
    def window_bytes(self):
        joiner = self._alone.engine.joiner
        return joiner.nbytes / joiner.open_windows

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


def _compare(quick, candidates, products=PRODUCTS, slots=1):
    """A round has about 200,000 candidates. For a slate, Vowpal Wabbit still chooses and learns only once."""
    rounds, size = 1 if quick else 5, min(PIECE, 200_000 // candidates)
    batches = 1 if quick else 200_000 // candidates // size
    events = ShopEvents(candidates, (30_000 if quick else 400_000) // candidates, products, slots)
    ours = Engine(events, _WINDOW + 1 + (rounds + 1) * batches, size)
    theirs = Remote("benchmarks.vowpal:shop_rounds", events.products, events.bodies[: batches * size // 10])
    samples = interleave({OURS: partial(ours.run, batches), "Vowpal Wabbit": theirs}, rounds)
    print(f"An open window takes {ours.window_bytes:,.0f} bytes, for a request of {len(events.bodies[0]):,}")
    return samples


def engine(_, quick):
    for size in SIZES:
        yield Row(f"The whole engine, {size} scored candidates", _compare(quick, size), UNIT, 10)


def shapes(_, quick):
    for work, shape in (
        ("1,000 scored candidates", {"candidates": 1000}),
        ("5 slots from 60 scored candidates", {"candidates": 60, "slots": 5}),
        ("60 scored candidates of 100,000 products", {"candidates": 60, "products": 100_000}),
    ):
        yield Row(f"The whole engine, {work}", _compare(quick, **shape), UNIT)


def worker(address, quick):
    with nullcontext() if address else Cluster(heap_mb=2048) as cluster:
        for size in SIZES:
            count = (300_000 if quick else 1_200_000) // size
            events = ShopEvents(size, count // 4)
            where = {"address": address or cluster.address, "events": events, "model": NO_SCHEMA}
            with Side(**where) as ours, Side(peer="quix_vowpal_shop", **where) as quix:
                found = costs({OURS: (ours, count), VOWPAL: (quix, count // 10)}, 1 if quick else 2)
            yield Row(f"Worker on Kafka, exactly once, {size} scored candidates", found, UNIT, 10)


PARTS = {part.__name__: part for part in (engine, shapes, worker)}


def rows(quick, parts=tuple(PARTS), address=None):
    for part in parts:
        yield from PARTS[part](address, quick)


if __name__ == "__main__":
    main(__doc__, rows, PARTS)
