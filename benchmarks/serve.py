"""`banditstream serve` on real Kafka: its cost, its latency, and the clicks that it wins."""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, nullcontext

import numpy as np
import orjson
import uvloop

from banditstream.simulate.caller import Caller, Endpoint
from benchmarks.harness import OURS, Row, show
from benchmarks.peers import ROOT
from benchmarks.sides import cpu_s
from tests.broker import Cluster
from tests.deployment import Deployment, wait_until

VOWPAL, EMPTY = "Vowpal Wabbit", "an empty handler"
DECIDE = b"/v1/decide"
NO_SCHEMA = {"context_dim": None, "arm_dim": None}
CONNECTIONS = 64


def requests(candidates, count=500, products=2000):
    """Simulated visits, each with a recommender's scored candidates."""
    rng = np.random.default_rng(0)
    prices = rng.uniform(5, 80, products).round(2).tolist()
    return [
        orjson.dumps(
            {
                "user": f"u{visit}",
                "context": {f"c{at}": value for at, value in enumerate(rng.random(6).round(3).tolist())},
                "candidates": [
                    {
                        "id": f"p{product}",
                        "features": {"score": round(rng.random(), 3), "price": prices[product]},
                    }
                    for product in rng.choice(products, candidates, replace=False).tolist()
                ],
            }
        )
        for visit in range(count)
    ]


class Server(ExitStack):
    """Ours, with a worker that learns from its decisions, or a handler of `serve_peers`."""

    def __init__(self, address, peer=None):
        super().__init__()
        self.ours = not peer
        if peer:
            command = [sys.executable, "-m", "benchmarks.serve_peers", peer]
            self.process = self.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE))
            self.callback(self.process.kill)
            url = self.process.stdout.readline().decode().strip()
        else:
            folder = self.enter_context(tempfile.TemporaryDirectory())
            sections = {"model": NO_SCHEMA, "join": {"window_s": 1.0, "grace_s": 0.1}, "serve": {"port": 0}}
            self.deployment = self.enter_context(Deployment(address, folder, **sections))
            worker, self.process = self.deployment.start("worker"), self.deployment.start("serve")
            worker.wait_for("worker ready", timeout_s=600)
            url = self.process.wait_for("serve ready", timeout_s=600)["url"]
        self.endpoint = Endpoint(url)
        self._caller = self.enter_context(closing(Caller(self.endpoint, threading.Event())))

    def cost_us(self, bodies, count):
        """CPU µs a decision, over all the server's threads. Ours also logs it, and takes a click on 4%."""
        before = cpu_s(self.process)
        for _ in range(count // len(bodies)):
            answers = self._caller.post(DECIDE, bodies)
            if self.ours:
                clicks = [orjson.dumps({"id": orjson.loads(answer)["id"]}) for answer in answers[::25]]
                self._caller.post(b"/v1/reward", clicks)
        return (cpu_s(self.process) - before) / count * 1e6

    def wait_for_learning(self, bodies):
        """Until some decision comes from a model that has learned."""

        def learned():
            self.cost_us(bodies[:25], 25)
            return any(decision["model"] for decision in self.deployment.read("decisions"))

        wait_until(learned, "the model to learn", every_s=1)

    async def p99_ms(self, bodies, rate, seconds):
        """Requests come on a schedule whatever the server does, and a wait for a connection counts."""
        ready = [self.endpoint.request(DECIDE, body) for body in bodies]
        connections, free = [await self.endpoint.connect() for _ in range(CONNECTIONS)], asyncio.Queue()
        for connection in connections:
            free.put_nowait(connection)

        async def ask(number, began):
            connection = await free.get()
            status, answer = await connection.ask(ready[number % len(ready)])
            assert status == 200, answer
            free.put_nowait(connection)
            return time.perf_counter() - began

        tasks, start = [], time.perf_counter()
        while (now := time.perf_counter()) < start + seconds:
            tasks += [asyncio.create_task(ask(n, now)) for n in range(len(tasks), int((now - start) * rate))]
            await asyncio.sleep(0.001)
        waits = await asyncio.wait_for(asyncio.gather(*tasks), 120)
        for connection in connections:
            connection.close()
        return 1000 * np.percentile(waits, 99)


def speed(address, quick):
    rounds, seconds = (1, 0.5) if quick else (5, 5)
    with ExitStack() as stack:
        peers = {OURS: None, VOWPAL: "vowpal", EMPTY: "empty"}
        servers = {name: stack.enter_context(Server(address, peer)) for name, peer in peers.items()}
        servers[OURS].wait_for_learning(requests(30))
        for candidates, count in ((30, 20_000), (200, 5000)):
            bodies, count = requests(candidates), count // (10 if quick else 1)
            costs = {name: [] for name in servers}
            for _ in range(rounds + 1):
                for name, server in servers.items():
                    costs[name].append(server.cost_us(bodies, count))
            work = f"`serve`, {candidates} scored candidates"
            row = Row(work, {name: costs[name][1:] for name in (OURS, VOWPAL)}, "CPU µs a request", 2)
            yield row
            yield Row(work, {name: costs[name][1:] for name in (OURS, EMPTY)}, row.unit)
            capacity = {name: 1e6 / np.median(values[1:]) for name, values in costs.items()}
            print("Requests a CPU-second:", "; ".join(f"{name} {n:,.0f}" for name, n in capacity.items()))
            rate, waits = capacity[OURS] / 2, {OURS: [], EMPTY: []}
            for _ in range(rounds):
                for name, found in waits.items():
                    found.append(uvloop.run(servers[name].p99_ms(bodies, rate, seconds)))
            yield Row(f"{work}: p99 at {rate:,.0f} a second, while it learns", waits, "ms", 1 / 3)


def clicks(address, quick):
    """The same simulated visitors, with the same luck, at the same time: by four processes and by topics."""
    visits = 2000 if quick else 200_000
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        sections = {"join": {"window_s": 5.0}, "serve": {"port": 0, "processes": 4}}
        served, topics = (stack.enter_context(Deployment(address, folder, **sections)) for _ in range(2))
        server = served.start("serve")
        for worker in [served.start("worker"), topics.start("worker")]:
            worker.wait_for("worker ready", timeout_s=600)
        url = server.wait_for("serve ready", timeout_s=600)["url"]
        site = "simulate", "--json", "--events", visits, "--rate", 1000
        runs = {OURS: served.start(*site, "--url", url), "the topics": topics.start(*site)}
        began, won = time.monotonic(), {}
        while len(won) < len(runs):
            time.sleep(0.5)
            for name, run in runs.items():
                if name not in won and (run.poll() is not None or time.monotonic() > began + 1200):
                    counts = orjson.loads(run.finish(0))
                    won[name] = counts["clicks"]
                    # A side that fell behind the rate had more time to learn, so the times must agree.
                    print(f"Through {name}, in {time.monotonic() - began:.0f} s: {counts}")
    samples = {name: [visits / count] for name, count in won.items()}
    yield Row("Clicks won through four `serve` processes", samples, "visits a click", 0.98)


PARTS = {part.__name__: part for part in (speed, clicks)}


def rows(quick, parts=tuple(PARTS), address=None):
    with nullcontext() if address else Cluster(heap_mb=1024) as cluster:
        for part in parts:
            yield from PARTS[part](address or cluster.address, quick)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument(
        "--broker", help="the address that `python tests/broker.py` printed; else it starts one"
    )
    arguments = parser.parse_args()
    show(rows(arguments.quick, arguments.parts or PARTS, arguments.broker))
