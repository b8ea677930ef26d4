"""A real worker's memory on real Kafka (Linux): with a million open windows, and over a long run."""

import argparse
import tempfile
import time
from collections import deque
from itertools import repeat
from pathlib import Path

import numpy as np
import orjson

from banditstream.kafka import clients
from tests.broker import Cluster
from tests.deployment import Process
from tests.worker.live import Site, metrics

PARTITIONS, ROUND = 12, 50_000
_CONTEXTS = [
    orjson.dumps([1.0, *row]) for row in np.random.default_rng(0).random((1009, 5)).round(6).tolist()
]


def resident_mb(worker: Process, field: str = "VmRSS") -> float:
    """Resident memory now or, with "VmHWM", at its peak."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{worker.pid}/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e6


def send(site: Site, worker: Process, count: int, new_arms: int = 0) -> None:
    """Simulated impressions with ids as long as UUIDs, 4% of them clicked, as fast as the worker decides."""
    producer = clients.producer(site.settings.kafka, {"compression.type": "lz4"})
    for _ in range(count // ROUND):
        numbers, ts = range(site.sent, site.sent + ROUND), int(time.time() * 1000)
        ids = [b"%036d" % n for n in numbers]
        visit = b'{"id":"%s","user":"user-%07d","ts":%d,"context":%s}'
        visits = [
            visit % (key, n % 100_003, ts, _CONTEXTS[n % 1009]) for key, n in zip(ids, numbers, strict=True)
        ]
        clicks = [b'{"id":"%s","ts":%d}' % (key, ts) for key in ids[::25]]
        for role, values, keys in (("impressions", visits, ids), ("clicks", clicks, ids[::25])):
            deque(map(producer.produce, repeat(site.topic(role)), values, keys), maxlen=0)
        producer.flush()
        for _ in range(new_arms):
            site.replace_arm()
        site.wait(lambda: metrics(worker)["decisions"] >= site.sent, "decisions", 600)
        site.sent += ROUND
    site.wait(lambda: metrics(worker)["decisions"] == site.sent, "decisions", 600)


def open_windows(site: Site, count: int) -> None:
    def report(when: str, worker: Process, expected: int) -> None:
        site.wait(lambda: metrics(worker)["open_windows"] == expected, "the open windows", 600)
        print(
            f"{when}: {expected:,} open windows take {metrics(worker)['open_window_bytes'] / 1e6:.0f} MB; "
            f"the process has {resident_mb(worker):.0f} MB (peak {resident_mb(worker, 'VmHWM'):.0f} MB)",
            flush=True,
        )

    site.configure(join={"window_s": 86_400.0})
    site.ready_worker().stop()  # compiling the kernels, if they are not cached, takes memory of its own
    worker = site.ready_worker()
    report("idle", worker, 0)
    send(site, worker, count)
    report("after deciding", worker, count)
    worker.kill()
    report("after a restore", site.worker(), count)


def long_run(site: Site, count: int) -> None:
    site.configure(join={"window_s": 1.0, "max_memory_mb": 32.0})
    worker = site.ready_worker()
    for _ in range(10):
        send(site, worker, count // 10, new_arms=10)
        retired = site.sent // ROUND * 10
        print(f"{site.sent:,} impressions, {retired:,} arms gone: {resident_mb(worker):.0f} MB", flush=True)
    site.drain(600)
    cells = site.stored().knowledge.cells
    print(f"peak: {resident_mb(worker, 'VmHWM'):.0f} MB")
    print(f"restores after a failure: {len(worker.events('after a failure'))}")
    print(f"the stored model: {cells.standing.learned:,} outcomes in {len(cells.rows)} rows")


def wide_restart(site: Site, columns: int = 257, arms: int = 190) -> None:
    """Every arm has outcomes, in every shard. The model is then stored whole and read again."""
    site.configure(
        model={"context_dim": columns, "arm_dim": 0, "alpha": None, "ridge": None, "shared_ridge": None}
    )
    site.produce("arms", [{"id": f"a{n}"} for n in range(arms)])
    contexts = np.random.default_rng(0).random((24 * arms, columns)).round(3).tolist()
    worker = site.ready_worker()
    site.produce(
        "impressions",
        [{"id": n, "context": x, "shown": {"arms": [f"a{n % arms}"]}} for n, x in enumerate(contexts)],
    )
    for when in ("after learning", "after a restart"):
        site.drain(600)
        site.wait(lambda worker=worker: metrics(worker)["model_outcomes"] == len(contexts), "the model", 600)
        time.sleep(15)  # for a solve
        print(
            f"{columns} columns and {arms} arms, {when}: peak {resident_mb(worker, 'VmHWM'):.0f} MB",
            flush=True,
        )
        worker.stop()
        worker = site.ready_worker()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=1_000_000, help="0 skips this part")
    parser.add_argument("--events", type=int, default=20_000_000, help="0 skips this part")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Cluster() as cluster:
        for measure, count in ((open_windows, options.windows), (long_run, options.events)):
            if count:
                join = {"max_decision_delay_s": float("inf")}
                with Site(cluster.address, folder, PARTITIONS, {}, join=join) as site:
                    measure(site, count)
        with Site(cluster.address, folder, PARTITIONS, {}) as site:
            wide_restart(site)


if __name__ == "__main__":
    main()
