"""`Client` on real Kafka: CPU against Vowpal Wabbit, the time to be ready, and pauses during faults."""

import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import nullcontext
from itertools import cycle, islice

from banditstream import Client
from benchmarks.harness import OURS, Row, interleave
from benchmarks.peers import Remote
from benchmarks.sides import main
from tests.broker import Cluster
from tests.deployment import Deployment, wait_until

WIDE = {"model": {"context_dim": None, "arm_dim": None}}
_READY = """
import sys, time
began = time.monotonic()
from banditstream import Client
with Client(sys.argv[1]) as client:
    client.decide({}, candidates=["p0"])
    assert client.counts["arms"] == int(sys.argv[2])
    print(time.monotonic() - began)
"""


def visits(candidates, count=200):
    """Simulated requests of a shop with 5,000 products, whose own recommender scores the candidates."""
    draw = random.Random(0)
    return [
        (
            {"device": draw.choice(["phone", "desktop"]), "hour": draw.randrange(24), "city": f"c{n % 50}"},
            f"u{draw.randrange(10_000)}",
            [
                {"id": f"p{product}", "features": {"score": round(draw.random(), 3)}}
                for product in draw.sample(range(5000), candidates)
            ],
        )
        for n in range(count)
    ]


def _decide(client, context, user, candidates):
    return client.decide(context, user=user, candidates=candidates)


def _learn(site, client, requests):
    """Returns the worker, which has taught the client's model these visits."""
    worker = site.start("worker")
    worker.wait_for("worker ready")
    for number, request in enumerate(requests):
        decision = _decide(client, *request)
        if number % 10 == 0:
            client.report_json(b'{"id": "%b"}' % decision.id.encode())
    wait_until(lambda: client.counts["model_outcomes"] >= len(requests), "the model")
    return worker


def cost(address, folder, events, rounds):
    """The whole process's CPU, so with librdkafka's threads, until Kafka has the last decision."""
    with Deployment(address, folder, **WIDE) as site, Client(site.settings) as client:
        _learn(site, client, visits(30, 2000)).stop()
        for size in (30, 200):
            requests, count = visits(size), events * 30 // size
            theirs = Remote("benchmarks.vowpal:choosing_rounds", requests, count // 5)

            def ours(requests=requests, count=count):
                for context, user, candidates in islice(cycle(requests), count):
                    client.decide(context, user=user, candidates=candidates)
                wait_until(lambda: not client.counts["buffered"], "Kafka", every_s=0.01)
                return count

            samples = interleave({OURS: ours, "Vowpal Wabbit": theirs}, rounds)
            assert not client.counts["decisions_dropped"]
            yield Row(f"`Client.decide`, {size} scored candidates", samples, "CPU µs an event", 4)


def ready(address, folder, arms, rounds):
    with Deployment(address, folder, **WIDE) as site:
        site.produce(
            "arms",
            ({"id": f"p{n}", "features": {"price": n % 90, "brand": f"b{n % 300}"}} for n in range(arms)),
        )
        with Client(site.settings) as client:
            _learn(site, client, visits(30, 2000)).stop()
        command = [sys.executable, "-c", _READY, site.config, str(arms)]
        seconds = [float(subprocess.check_output(command).split()[-1]) for _ in range(rounds)]
    yield Row(f"Import to first decision, {arms:,} arms", {OURS: seconds, "the limit": [3]}, "s", 1)


def pauses(broker, folder, rounds):
    """At 1,000 decisions a second: by how much the slowest exceeds the median, during each fault."""
    with Deployment(broker.address, folder, **WIDE) as site, Client(site.settings) as client:
        workers, seconds, stop = [_learn(site, client, visits(30))], [], threading.Event()

        def load():
            for request in cycle(visits(30)):
                if stop.wait(0.001):
                    return
                began = time.perf_counter()
                _decide(client, *request)
                seconds.append(time.perf_counter() - began)

        def kill_worker():
            workers[-1].kill()
            workers.append(site.start("worker"))
            workers[-1].wait_for("worker ready")

        def restart_broker():
            broker.kill(0, gently=True)
            broker.start(0)

        (thread := threading.Thread(target=load)).start()
        try:
            for name, fault in (("a worker is killed", kill_worker), ("the broker restarts", restart_broker)):
                excess_ms = []
                for _ in range(rounds):
                    seconds.clear()
                    fault()
                    so_far = client.counts["model_outcomes"]
                    wait_until(lambda n=so_far: client.counts["model_outcomes"] > n, "learning to go on")
                    excess_ms.append(1000 * (max(seconds) - statistics.median(seconds)))
                assert thread.is_alive(), "a decision failed"
                yield Row(f"Longest pause while {name}", {OURS: excess_ms, "the limit": [100]}, "ms", 1)
        finally:
            stop.set()
            thread.join()


PARTS = ("cost", "ready", "pauses")


def rows(quick=False, parts=PARTS, address=None):
    """`pauses` restarts its broker, so it always starts one."""
    own = "pauses" in parts or not address
    with Cluster() if own else nullcontext() as broker, tempfile.TemporaryDirectory() as folder:
        address = address or broker.address
        if "cost" in parts:
            yield from cost(address, folder, 4000 if quick else 10_000, 3 if quick else 7)
        if "ready" in parts:
            yield from ready(address, folder, 100_000, 1 if quick else 3)
        if "pauses" in parts:
            yield from pauses(broker, folder, 1)


if __name__ == "__main__":
    main(__doc__, rows, PARTS)
