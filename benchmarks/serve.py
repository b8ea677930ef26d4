"""`banditstream serve` on real Kafka: its cost, its latency, and the clicks that it wins."""

import asyncio
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress

import numpy as np
import orjson
import psutil
import uvloop
from confluent_kafka import TopicPartition

from banditstream.kafka import clients
from banditstream.serve.process import HTTP_OPTIONS
from banditstream.simulate.caller import Caller, Endpoint
from benchmarks.harness import OURS, Row
from benchmarks.peers import ROOT, python
from benchmarks.shop import as_requests
from benchmarks.shop_sites import Shop, SimulatedShop, batches
from benchmarks.sides import NO_SCHEMA, cpu_s, main
from tests.broker import Cluster
from tests.deployment import Deployment, wait_until
from tests.serve.calls import Http

VOWPAL, EMPTY = "Vowpal Wabbit", "an empty handler"
DECIDE = b"/v1/decide"
CONNECTIONS = 64
STEP, STEP_S = 250, 0.2  # visits that come together, and the least time between such steps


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
            interpreter = python() if peer == "vowpal" else sys.executable
            command = [interpreter, "-m", "benchmarks.serve_peers", peer, orjson.dumps(HTTP_OPTIONS)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.process = self.enter_context(subprocess.Popen(command, cwd=ROOT, **pipes))
            self.callback(self.process.kill)
            url = self.process.stdout.readline().decode().strip()
        else:
            folder = self.enter_context(tempfile.TemporaryDirectory())
            sections = {"model": NO_SCHEMA, "join": {"window_s": 1.0, "grace_s": 0.1}, "serve": {"port": 0}}
            self.deployment = self.enter_context(Deployment(address, folder, **sections))
            self.worker, self.process = self.deployment.start("worker"), self.deployment.start("serve")
            self.worker.wait_for("worker ready", timeout_s=600)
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

    def learned(self):
        return Http(self.endpoint.url).metric("model_outcomes")

    def wait_for_learning(self, bodies):
        self.cost_us(bodies, 10 * len(bodies))
        wait_until(self.learned, "the model to learn")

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


@contextmanager
def elsewhere(processes):
    """These stand for other machines, so meanwhile they get only the CPU that is left over."""

    def schedule(policy):
        for process in processes:
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setscheduler(thread.id, policy, os.sched_param(0))

    schedule(os.SCHED_IDLE)
    try:
        yield
    finally:
        with suppress(PermissionError):
            schedule(os.SCHED_OTHER)


def speed(address, quick):
    rounds, seconds = (1, 1.5) if quick else (3, 3)
    with ExitStack() as stack:
        peers = {OURS: None, VOWPAL: "vowpal", EMPTY: "empty"}
        servers = {name: stack.enter_context(Server(address, peer)) for name, peer in peers.items()}
        ours = servers[OURS]
        ours.wait_for_learning(requests(30))
        family = psutil.Process().children(recursive=True)
        others = [each for each in family if each.pid == ours.worker.pid or each.name() == "java"]
        for candidates, count in ((30, 4000), (200, 1000)):
            bodies, costs = requests(candidates), {name: [] for name in servers}
            for _ in range(2 if quick else 6):
                for name, server in servers.items():
                    costs[name].append(server.cost_us(bodies, count))
            work = f"`serve`, {candidates} scored candidates"
            row = Row(work, {name: costs[name][1:] for name in (OURS, VOWPAL)}, "CPU µs a request", 2)
            yield row
            yield Row(work, {name: costs[name][1:] for name in (OURS, EMPTY)}, row.unit)
            rate, waits = 1e6 / row.median(OURS) / 2, {OURS: [], EMPTY: []}
            for _ in range(rounds):
                with elsewhere(others):
                    before = ours.learned()
                    waits[OURS].append(uvloop.run(ours.p99_ms(bodies, rate, seconds)))
                    assert quick or ours.learned() > before, "the model stood still"
                    waits[EMPTY].append(uvloop.run(servers[EMPTY].p99_ms(bodies, rate, seconds)))
            yield Row(f"{work}: p99 at {rate:,.0f} a second, while it learns", waits, "ms", 1 / 3)


class Served(ExitStack):
    """Four `serve` processes, among which a load balancer deals out the calls."""

    def __init__(self, deployment):
        super().__init__()
        servers = [deployment.start("serve", "--port", 0) for _ in range(4)]
        endpoints = [Endpoint(server.wait_for("serve ready", timeout_s=600)["url"]) for server in servers]
        self._callers = [self.enter_context(closing(Caller(each, threading.Event()))) for each in endpoints]

    def decide(self, visits):
        return self._post(DECIDE, visits)

    def click(self, clicks):
        self._post(b"/v1/reward", clicks)

    def _post(self, path, records):
        bodies, count = list(map(orjson.dumps, records)), len(self._callers)
        return [
            each for at, caller in enumerate(self._callers) for each in caller.post(path, bodies[at::count])
        ]


class Topics(ExitStack):
    def __init__(self, deployment):
        super().__init__()
        self._deployment, topic = deployment, deployment.topic("decisions")
        self._reader = self.enter_context(closing(clients.consumer(deployment.settings.kafka)))
        self._reader.assign([TopicPartition(topic, at, 0) for at in range(deployment.partitions)])

    def decide(self, visits):
        self._deployment.produce("impressions", visits)
        found = []

        def read():
            found.extend(message.value() for message in self._reader.consume(len(visits) - len(found), 0.01))
            return len(found) == len(visits)

        wait_until(read, "the decisions", every_s=0)
        return found

    def click(self, clicks):
        self._deployment.produce("clicks", clicks)


def clicks(address, quick):
    """The same simulated visitors, with the same luck, in step: through four processes and through topics.

    Each side learns from the clicks that it wins, and is scored by their chances, which takes out the luck.
    """
    visits, shop = 3000 if quick else 60_000, SimulatedShop(Shop("", 1000, 30, 0.3, ctr=0.05), 0)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        sections = {"model": NO_SCHEMA, "join": {"window_s": 2.0, "grace_s": 0.1}}
        sites = [stack.enter_context(Deployment(address, folder, **sections)) for _ in range(2)]
        for site in sites:
            site.produce("arms", ({"id": at, "features": arm} for at, arm in enumerate(shop.arms)))
        for worker in [site.start("worker") for site in sites]:
            worker.wait_for("worker ready", timeout_s=600)
        sides = {
            OURS: stack.enter_context(Served(sites[0])),
            "the topics": stack.enter_context(Topics(sites[1])),
        }
        expected, at_random = dict.fromkeys(sides, 0.0), 0.0
        for step, traffic in enumerate(batches(shop, visits, STEP)):
            began, first = time.monotonic(), step * STEP
            events = [{"id": first + at, **each} for at, each in enumerate(as_requests(traffic))]
            at_random += traffic.chances.mean(axis=1).sum()
            for name, side in sides.items():
                shown = {
                    int(each["id"]): int(each["arms"][0]) for each in map(orjson.loads, side.decide(events))
                }
                chosen = traffic.arms == np.array([[shown[event["id"]]] for event in events])
                expected[name] += traffic.chances[chosen].sum()
                clicked = np.flatnonzero((traffic.luck < traffic.chances)[chosen])
                side.click([{"id": first + at} for at in clicked.tolist()])
            time.sleep(max(0.0, began + STEP_S - time.monotonic()))
    print("Relative to random choice:", {name: f"{won / at_random:.3f}" for name, won in expected.items()})
    samples = {name: [visits / won] for name, won in expected.items()}
    yield Row("Clicks won through four `serve` processes", samples, "visits an expected click", 0.98)


PARTS = {part.__name__: part for part in (speed, clicks)}


def rows(quick, parts=tuple(PARTS), address=None):
    with nullcontext() if address else Cluster(heap_mb=1024) as cluster:
        for part in parts:
            yield from PARTS[part](address or cluster.address, quick)


if __name__ == "__main__":
    main(__doc__, rows, PARTS)
