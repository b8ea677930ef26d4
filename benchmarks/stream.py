"""The worker on real Kafka: throughput, latency, scaling, the sidecar, restore and start-up."""

import argparse
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import orjson

from benchmarks import replay
from benchmarks.harness import OURS, Row, show
from benchmarks.sides import JOIN, Side, Together, cpu_s
from tests.broker import Cluster

BARE, QUIX, VOWPAL = "bare loop", "Quix Streams", "Quix Streams + Vowpal Wabbit"
UNIT = "CPU µs an event"
NAMED = {
    "device": ["phone", "tablet", "desktop"],
    "member": "boolean",
    "basket": "number",
    "city": {"type": "hashed", "buckets": 8},
}


def costs(sides, rounds):
    """`sides` maps a name to (side, events a round). The first round warms up."""
    samples = {name: [] for name in sides}
    for _ in range(rounds + 1):
        for name, (side, events) in sides.items():
            samples[name].append(side.cost_us(events))
    return {name: values[1:] for name, values in samples.items()}


def throughput(address, scale, rounds):
    with ExitStack() as stack:
        sides = {
            name: (stack.enter_context(Side(address, peer)), events // scale)
            for name, peer, events in [
                (OURS, None, 500_000),
                (BARE, "bare", 500_000),
                (QUIX, "quix", 100_000),
                (VOWPAL, "quix_vowpal", 20_000),
            ]
        }
        found = costs(sides, rounds)
    for peer, target in ((VOWPAL, 10), (QUIX, 2), (BARE, 0.5)):
        samples = {OURS: found[OURS], peer: found[peer]}
        yield Row("Worker on Kafka, exactly once", samples, UNIT, target)
    for kind, samples in replay.costs(500_000 // scale, rounds).items():
        yield Row(f"`replay` of a recording {kind}", {OURS: samples, "the worker": found[OURS]}, UNIT, 1)


def latency(address, scale, rounds):
    with Side(address) as ours, Side(address, "bare") as bare:
        sides = {OURS: ours, BARE: bare}
        costs({name: (side, 100_000 // scale) for name, side in sides.items()}, 0)
        for rate in (1000, 20_000):
            found = {name: [] for name in sides}
            for _ in range(rounds + 1):
                for name, side in sides.items():
                    found[name].append(np.percentile(side.load.latencies_ms(rate, 4 / scale**0.5), [50, 99]))
            for at, percentile in enumerate(("p50", "p99")):
                samples = {name: [pair[at] for pair in pairs[1:]] for name, pairs in found.items()}
                yield Row(
                    f"Impression to decision at {rate:,} a second, {percentile}", samples, "ms", 1 / 1.5
                )


def scaling(address, scale, rounds):
    """The second row shows what sharing a model costs, apart from what sharing the machine does."""
    events = 1_200_000 // scale
    with ExitStack() as stack:
        four, one = (stack.enter_context(Side(address, workers=workers)) for workers in (4, 1))
        apart = Together(stack.enter_context(Side(address, partitions=3)) for _ in range(4))
        sides = {OURS: four, "one worker": one, "four unrelated workers at once": apart}
        found = costs({name: (side, events) for name, side in sides.items()}, min(rounds, 3))
    for other, target in zip(list(sides)[1:], (1 / 1.15, None), strict=True):
        yield Row("Four workers in one group", {name: found[name] for name in (OURS, other)}, UNIT, target)


def widths(address, scale, rounds):
    """Each shape beside Quix Streams passing the same records on, which no real peer can beat."""
    shapes = {
        "1 partition": ({"partitions": 1}, 400_000),
        "256 partitions": ({"partitions": 256}, 400_000),
        "3 slots": ({"slots": 3}, 400_000),
        "named features": (
            {"model": {"context_dim": None, "arm_dim": 0}, "features": {"context": NAMED}},
            400_000,
        ),
        "d = 32, disjoint": ({"model": {"context_dim": 32, "arm_dim": 0}}, 200_000),
        "1,000 arms": ({"arms": 1000}, 200_000),
    }
    for shape, (options, events) in shapes.items():
        with Side(address, **options) as ours, Side(address, "quix", **options) as quix:
            found = costs({OURS: (ours, events // scale), QUIX: (quix, 100_000 // scale)}, min(rounds, 3))
        yield Row(f"Worker, {shape}", found, UNIT)


def sidecar(address, scale, rounds):
    from urllib.request import urlopen

    import psutil

    events, found = 500_000 // scale, {OURS: [], "the worker": []}
    with Side(address, sidecar={"port": 0}) as side:
        process = side.deployment.start("sidecar")
        url, control = process.wait_for('"url"')["url"], psutil.Process(process.pid)
        for done in range(1, rounds + 2):
            control.suspend()  # so that it meets a backlog, as the worker does
            found["the worker"].append(side.cost_us(events))
            before = cpu_s(process)
            control.resume()
            counted = 0
            while counted < done * events:
                time.sleep(0.5)
                with urlopen(f"{url}/report") as response:
                    counted = sum(
                        each["impressions"] for each in orjson.loads(response.read())["buckets"].values()
                    )
            found[OURS].append((cpu_s(process) - before) / events * 1e6)
    yield Row("Sidecar intake", {name: values[1:] for name, values in found.items()}, UNIT, 2)


def starts(address, scale, rounds):
    def seconds(action):
        began = time.monotonic()
        action()
        return time.monotonic() - began

    def restart():
        side.processes = [side.deployment.start("worker")]
        entries.append(side.processes[0].wait_for("worker ready"))

    command = [sys.executable, "-m", "banditstream", "--help"]
    samples = [seconds(lambda: subprocess.run(command, capture_output=True, check=True)) for _ in range(9)]
    yield Row("`--help`", {OURS: samples, "the limit": [0.3]}, "s", 1)
    with Side(address, join=JOIN | {"window_s": 3600.0}) as side:
        entries, samples = [], []
        for _ in range(rounds):
            side.processes[0].stop()
            samples.append(seconds(restart))
        yield Row("Worker start to ready, warm cache", {OURS: samples, "the limit": [3.0]}, "s", 1)
        for more in (100_000 // scale, 900_000 // scale):
            side.load.stage(more)
            side.load.release()
            side.load.wait(outcomes=False)
            entries = []
            for _ in range(3):
                side.processes[0].stop()
                restart()
            restores = [entry["seconds"] for entry in entries]
            yield Row(f"Restore {entries[0]['open_windows']:,} open windows", {OURS: restores}, "s")


PARTS = {part.__name__: part for part in (throughput, latency, scaling, widths, sidecar, starts)}
USUAL = ("throughput", "sidecar", "starts")


def rows(quick, parts=USUAL):
    with Cluster(heap_mb=2048) as cluster:
        for part in parts:
            yield from PARTS[part](cluster.address, 10 if quick else 1, 2 if quick else 3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default {', '.join(USUAL)}")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    show(rows(arguments.quick, arguments.parts or USUAL))
