"""A worker and its clients at many times the usual size: cost, model traffic, restore and memory."""

import argparse
import math
import multiprocessing
import time
from contextlib import nullcontext

import psutil

from banditstream import Client
from banditstream.settings import parse_settings
from banditstream.simulate import Site
from banditstream.simulate.fitting import site_events
from benchmarks.harness import OURS, Row, show
from benchmarks.memory import resident_mb
from benchmarks.sides import NO_SCHEMA, Side, cpu_s
from tests.broker import Cluster

_MEASURES = (
    ("Worker", "CPU µs an event"),
    ("Model topic", "bytes an event"),
    ("Restart to ready", "s"),
    ("Peak memory after a restart", "MB"),
)


def shop(address, arms=10_000, partitions=12, placements=1):
    """Visits list 30 scored candidates, and go to the placements in turn."""
    events = site_events(parse_settings({}), Site(live=arms, candidates=30, lifetime=math.inf), seed=1)
    plain = events.impressions

    def placed(visits, ts):
        records = zip(visits.numbers.tolist(), plain(visits, ts), strict=True)
        return [(key, b'{"placement":"p%d",%b' % (n % placements, value[1:])) for n, (key, value) in records]

    if placements > 1:
        events.impressions = placed
    return Side(address, events=events, partitions=partitions, model=NO_SCHEMA)


def measure(address, count, **size):
    def written():
        return sum(len(message.value() or b"") for message in side.deployment.messages("model"))

    with shop(address, **size) as side:
        side.cost_us(count // 4)
        before = written()
        cost, traffic = side.cost_us(count), (written() - before) / count
        side.processes.pop().stop()
        began = time.monotonic()
        (worker := side.deployment.start("worker")).wait_for("worker ready", timeout_s=600)
        return cost, traffic, time.monotonic() - began, resident_mb(worker, "VmHWM")


def _follow(client, stop):
    while not stop.wait(1):
        client.decide({}, candidates=["a1", "a2"])
    client.close()


def followers(address, clients, seconds):
    """The mean CPU and own memory of forked clients, while the model learns 1,000 visits a second."""
    forking = multiprocessing.get_context("fork")
    with shop(address) as side, Client(side.deployment.settings) as client:
        stop = forking.Event()
        children = [forking.Process(target=_follow, args=(client, stop)) for _ in range(clients)]
        for child in children:
            child.start()
        time.sleep(5)  # to connect
        before, began = sum(map(cpu_s, children)), time.monotonic()
        for second in range(1, seconds + 1):
            side.load.stage(1000)
            side.load.release()
            time.sleep(max(0.0, began + second - time.monotonic()))
        share = (sum(map(cpu_s, children)) - before) / (time.monotonic() - began)
        own = sum(psutil.Process(child.pid).memory_full_info().uss for child in children)
        stop.set()
        for child in children:
            child.join()
    return 100 * share / clients, own / 1e6 / clients


def rows(quick=False, address=None):
    count, part = (4000, 10) if quick else (100_000, 1)
    with nullcontext() if address else Cluster(heap_mb=2048) as cluster:
        address = address or cluster.address
        usual = measure(address, count)
        for name, size in (("arms", 1_000_000), ("partitions", 256), ("placements", 50)):
            found = measure(address, count, **{name: size // part})
            for (work, unit), ours, base in zip(_MEASURES, found, usual, strict=True):
                yield Row(f"{work}, {size // part:,} {name}", {OURS: [ours], "the usual size": [base]}, unit)
        many, one = (followers(address, clients, 20 // part) for clients in (50 // part, 1))
        for unit, ours, base in zip(("% of a core", "MB of its own"), many, one, strict=True):
            yield Row(f"Each of {50 // part} clients that follow", {OURS: [ours], "one client": [base]}, unit)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--address", help="a running broker")
    show(rows(**vars(parser.parse_args())))
