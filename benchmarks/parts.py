"""The worker's three parts on real Kafka: the learner's pace, and decisions beside a large, changing pool."""

import argparse
import os
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from unittest import mock

import numpy as np

from banditstream.following.replica import Replica
from banditstream.following.tenure import Tenure
from banditstream.kafka.link import KafkaLink
from banditstream.operations.live import patient
from benchmarks.harness import OURS, Row, show
from benchmarks.sides import Side
from benchmarks.stream import UNIT, costs
from tests.broker import Cluster


def learning_us(settings):
    """CPU for each outcome of learning the whole lessons topic anew, with Kafka's client and the deltas."""
    with closing(KafkaLink(settings.kafka)) as link:
        waiter = patient(link)
        replica = Replica(settings, waiter)
        end = replica.journal.knowledge.lessons_next
        replica.journal = type(replica.journal)(settings)
        began = time.process_time()
        tenure = Tenure(replica, None, None)
        tenure.arms.sync()
        knowledge = replica.journal.knowledge
        while knowledge.lessons_next < end:
            tenure.learn(min(end, knowledge.lessons_next + 16))
            tenure.store(0, 0)
        return (time.process_time() - began) / knowledge.cells.standing.learned * 1e6


def learner(address, scale, rounds):
    with Side(address) as side:
        found = costs({"the worker": (side, 500_000 // scale)}, rounds)
        side.processes[0].stop()
        samples = [learning_us(side.deployment.settings) for _ in range(rounds + 1)][1:]
    yield Row("The learner takes outcomes", {OURS: samples, **found}, UNIT, 20)


@contextmanager
def changing(side, arms, rate=5):
    """Other features for some arm, `rate` times a second."""
    stop, rng = threading.Event(), np.random.default_rng(0)

    def change():
        while not stop.wait(1 / rate):
            side.deployment.produce(
                "arms", [{"id": f"p{rng.integers(arms)}", "features": rng.random(6).tolist()}]
            )

    thread = threading.Thread(target=change)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def waits_ms(side, arms, seconds, rate=200):
    """Each request lists 19 arms of the pool, and one id that is in none."""
    rng, impressions = np.random.default_rng(1), side.events.impressions

    def listing(visits, ts):
        lists = (b",".join(b'"p%d"' % n for n in rng.integers(arms, size=19)) for _ in visits.numbers)
        pairs = zip(impressions(visits, ts), lists, strict=True)
        return [(key, b'%b,"candidates":[%b,"unknown"]}' % (value[:-1], ids)) for (key, value), ids in pairs]

    with mock.patch.object(side.events, "impressions", listing), changing(side, arms):
        return side.load.latencies_ms(rate, seconds)


def large_pool(address, scale, rounds):
    sizes, rng = {OURS: 100_000 // scale, "20 arms": 20}, np.random.default_rng(0)
    found = {name: [] for name in sizes}
    with ExitStack() as stack:
        sides = {name: stack.enter_context(Side(address, arms=1)) for name in sizes}
        for name, arms in sizes.items():
            features = rng.random((arms, 6)).round(3).tolist()
            sides[name].deployment.produce(
                "arms", [{"id": f"p{n}", "features": each} for n, each in enumerate(features)]
            )
        for _ in range(rounds + 1):
            for name, arms in sizes.items():
                found[name].append(np.percentile(waits_ms(sides[name], arms, 8 / scale**0.5), 95))
    yield Row(
        f"Impression to decision with {sizes[OURS]:,} changing arms, p95",
        {name: each[1:] for name, each in found.items()},
        "ms",
        0.5,
    )


def against(address, scale, rounds, source):
    """The 6 + 6 worker beside that of another checkout."""
    with Side(address) as ours:
        with mock.patch.dict(os.environ, PYTHONPATH=source):
            theirs = Side(address)
        with theirs:
            found = costs(
                {OURS: (ours, 500_000 // scale), "the other": (theirs, 500_000 // scale)}, 2 * rounds + 1
            )
    yield Row("Worker on Kafka, against another checkout", found, UNIT)


def rows(quick, other=None):
    size = (10, 2) if quick else (1, 3)
    with Cluster(heap_mb=2048) as cluster:
        for part in [partial(against, source=other)] if other else [learner, large_pool]:
            yield from part(cluster.address, *size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument(
        "--against", metavar="STREAM", help="only compare with the `stream` folder of a checkout"
    )
    arguments = parser.parse_args()
    show(rows(arguments.quick, arguments.against))
