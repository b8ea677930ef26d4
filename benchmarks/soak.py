"""Simulated traffic through three real brokers while workers and brokers are killed, and then the audit."""

import argparse
import random
import sys
import tempfile
import time

from tests.broker import Cluster
from tests.worker.live import Site, metrics
from tests.worker.test_group_features import SCHEMA, Shop

WORKERS, PARTITIONS, BATCH = 3, 12, 1000


class SteadyShop(Shop):
    """Arms come and none goes, since with slates or a half-life only unfolded arms can be solved directly."""

    expiring = False

    def replace_arm(self) -> None:
        self.add_arm()


def soak(site: Site, cluster: Cluster, options: argparse.Namespace) -> None:
    """The faults are spread evenly over the traffic, and each waits until a worker is serving again.

    Every other kill is the learner's.
    """
    chance = random.Random(options.seed)
    faults = ["worker"] * options.kills
    for node in range(options.restarts):
        faults.insert((2 * node + 1) * options.kills // (2 * options.restarts) + node, "broker")
    workers = [site.worker() for _ in range(WORKERS)]
    for worker in workers:
        worker.wait_for("worker ready")
    for number, fault in enumerate([*faults, "none"], 1):
        limit = options.impressions * number // (len(faults) + 1)
        with site.traffic(BATCH, BATCH / options.rate, arm_every=10, limit=limit) as sender:
            time.sleep(chance.uniform(0.1, 0.9) * (limit - site.sent) / options.rate)
            assert all(worker.poll() is None for worker in workers), f"a worker stopped{site.logs()}"
            if fault == "worker":
                serving = site.wait(lambda: [w for w in workers if w.events("worker ready")], "a worker")
                learners = [each for each in serving if metrics(each)["learner"]]
                workers.remove(victim := chance.choice(learners if learners and number % 2 else serving))
                victim.kill()
                workers.append(site.worker())
            elif fault == "broker":
                node = faults[:number].count("broker") % cluster.nodes
                cluster.kill(node)
                cluster.start(node)
            sender.join()
        if fault == "worker":
            workers[-1].wait_for("worker ready", timeout_s=300)
        elif fault == "broker":
            site.wait(lambda: _in_sync(site), "the restarted broker to catch up", 300)
        print(f"{site.sent:,} impressions; killed: {fault}", file=sys.stderr)
    site.drain(600)
    for worker in workers:
        worker.stop()


def _in_sync(site: Site) -> bool:
    topics = site.admin.list_topics(timeout=60).topics.values()
    return all(len(each.isrs) == 3 for topic in topics for each in topic.partitions.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=2_000_000)
    parser.add_argument("--kills", type=int, default=30, help="of workers, with SIGKILL")
    parser.add_argument("--restarts", type=int, default=3, help="of brokers, with SIGKILL")
    parser.add_argument("--rate", type=float, default=10_000, help="impressions a second")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--plain",
        action="store_true",
        help="vectors and retiring arms, in place of named features, slates, shadow traffic and a half-life",
    )
    options = parser.parse_args()
    kind, sections = Site, {}
    if not options.plain:
        kind, sections = SteadyShop, {"model": {"half_life_s": 120.0}, "features": {"context": SCHEMA}}
    # No staleness, so that every impression that waited for a restart must still get its true reward.
    join = {"window_s": 20.0, "grace_s": 2.0, "max_decision_delay_s": float("inf")}
    client = {"session.timeout.ms": "4000", "transaction.timeout.ms": "6000"}
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(3) as cluster,
        kind(cluster.address, folder, PARTITIONS, client, join=join, **sections) as site,
    ):
        soak(site, cluster, options)
        audit, stored = site.audit(), site.stored()
        for name in ("impressions", "clicks", "decisions", "outcomes", "rewarded", "learned", "dead_letters"):
            print(f"{name}: {audit.counts[name]:,}")
        print(f"distinct impressions sent: {site.sent:,}")
        print(f"impressions whose clicks reached Kafka too late to be owed: {len(site.delayed):,}")
        print(f"restores after a failure: {sum(len(p.events('after a failure')) for p in site.processes)}")
        print(f"lost, doubled or wrong: {audit.faults.total()}")
        audit.check()
        assert audit.counts["decisions"] >= site.sent >= options.impressions
        print(f"largest error of the stored model: {audit.check_model(stored):.1e}")
        assert audit.solved, "the model was not compared with a direct solve"
        print(f"model rows: {len(stored.knowledge.cells.rows)}")


if __name__ == "__main__":
    main()
