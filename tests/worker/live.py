"""Traffic, waits and the audit for a deployment on real Kafka. Needs no pytest."""

import itertools
import random
import threading
import time
import urllib.error
import urllib.request
from contextlib import closing, contextmanager
from pathlib import Path

import orjson
from confluent_kafka import IsolationLevel, KafkaException, TopicPartition
from confluent_kafka.admin import OffsetSpec
from prometheus_client.parser import text_string_to_metric_families

from banditstream.following.replica import Replica
from banditstream.formats.relay import Bookmark, read_mark
from banditstream.kafka import clients
from banditstream.kafka.link import KafkaLink
from banditstream.kafka.ports import Interrupted
from banditstream.operations.live import patient
from tests.audit import Audit
from tests.deployment import Deployment, wait_until

_QUICK = {"session.timeout.ms": "2000", "heartbeat.interval.ms": "200", "transaction.timeout.ms": "3000"}


class Site(Deployment):
    """A deployment with explicit ridges, short timeouts, 20 arms and simulated visitors."""

    def __init__(self, address, folder, partitions=4, client=_QUICK, **sections):
        super().__init__(address, folder, partitions)
        self.configure(
            kafka={"client": client},
            model={"alpha": 1.0, "ridge": 1.0, "shared_ridge": 2.0},
            buckets={"holdout": 0.1, "deploy": 0.1},
            join={"window_s": 1.0, "grace_s": 0.5},
        )
        self.configure(**sections)
        self.delayed, self.sent, self.pool = set(), 0, []
        # By role: librdkafka's name for a partitioner, or a function from an event to its key and partition.
        self.partitioners = {"impressions": "consistent_random", "clicks": "consistent_random"}
        self._random, self._arm_numbers, self._writers = random.Random(0), itertools.count(), {}
        self._owed = (0, [])

    def __enter__(self):
        super().__enter__()
        self.admin = clients.admin(self.settings.kafka)
        for _ in range(20):
            self.add_arm()
        return self

    def worker(self, *arguments, trip=None):
        """Start a worker. See tripwire/sitecustomize.py for `trip`."""
        env = {"PYTHONPATH": str(Path(__file__).with_name("tripwire")), "TRIP": trip} if trip else None
        return self.start("worker", *arguments, env=env)

    def ready_worker(self, *arguments, trip=None):
        worker = self.worker(*arguments, trip=trip)
        worker.wait_for("worker ready")
        return worker

    # Traffic

    def add_arm(self):
        self.pool.append(f"a{next(self._arm_numbers)}")
        self._write("arms", [{"id": self.pool[-1], "features": self._vector()}])

    def replace_arm(self):
        self.add_arm()
        self._write("arms", [{"id": self.pool.pop(self._random.randrange(5, 20)), "retired": True}])

    def visit(self, count, age_s=0, owe=False):
        """Impressions with early, repeated and late clicks. With `owe`, some wait for the next call."""
        draw, window_ms = self._random.random, int(1000 * self.settings.join.window_s)
        owed_at, owed = self._owed
        began = time.time() - age_s
        ts = int(1000 * began)
        numbers = range(self.sent, self.sent + count)
        visits = [{"id": f"e{n}", "user": n % 997, "ts": ts, "context": self._vector()} for n in numbers]
        clicks = [
            {"id": visit["id"], "ts": ts + self._random.choice([0, 0, 1, window_ms, window_ms + 1])}
            for visit in visits * 2
            if draw() < 0.1 * visit["context"][1]
        ]
        self._owed = (began, clicks[1::2]) if owe else (0, [])
        self._write("clicks", owed + (clicks[::2] if owe else clicks))
        self._write("impressions", visits + visits[: count // 200])
        self.sent += count
        # A busy machine or a broker's death can hold a click back for longer than any worker must wait.
        in_time = time.time() - window_ms / 1000 - self.settings.join.grace_s + 0.01
        self.delayed.update(click["id"] for click in owed if owed_at < in_time)
        self.delayed.update(click["id"] for click in clicks if began + age_s < in_time)

    @contextmanager
    def traffic(self, batch=20, every_s=0.05, arm_every=20, limit=None):
        """Visits and arm churn in the background, until the block ends or `limit` visits are sent."""
        stop, failures = threading.Event(), []

        def send():
            try:
                due = time.monotonic()
                for step in itertools.count(1):
                    self.visit(batch, owe=True)
                    if step % arm_every == 0:
                        self.replace_arm()
                    due = max(due + every_s, time.monotonic())
                    if stop.wait(due - time.monotonic()) or (limit and self.sent >= limit):
                        return self.visit(0)
            except Exception as error:
                failures.append(error)

        thread = threading.Thread(target=send)
        thread.start()
        try:
            yield thread
        finally:
            stop.set()
            thread.join()
        assert not failures, failures

    def _vector(self):
        return [1.0, *(self._random.randrange(1000) / 1000 for _ in range(5))]

    def _write(self, role, events):
        partitioner = self.partitioners.get(role, "consistent_random")
        place = partitioner if callable(partitioner) else lambda event: (event["id"],)
        partitioner = "consistent_random" if callable(partitioner) else partitioner
        if partitioner not in self._writers:
            fixed = {"partitioner": partitioner, "sticky.partitioning.linger.ms": 0, "retry.backoff.ms": 20}
            self._writers[partitioner] = clients.producer(self.settings.kafka, fixed)
        producer, topic = self._writers[partitioner], self.topic(role)
        for event in events:
            producer.produce(topic, orjson.dumps(event), *place(event))
        assert producer.flush(240) == 0, f"could not write to {topic}"

    # Checks

    def ends(self, role, committed=False):
        count = len(self.admin.list_topics(self.topic(role), timeout=30).topics[self.topic(role)].partitions)
        level = IsolationLevel.READ_COMMITTED if committed else IsolationLevel.READ_UNCOMMITTED
        request = {TopicPartition(self.topic(role), each): OffsetSpec.latest() for each in range(count)}
        futures = self.admin.list_offsets(request, isolation_level=level, request_timeout=10)
        return {each.partition: future.result().offset for each, future in futures.items()}

    def logs(self):
        return "".join(f"\n--- exit {each.poll()}\n{each.log[-1500:]}" for each in self.processes[-6:])

    def wait(self, check, what, timeout_s=120):
        return wait_until(check, lambda: what + self.logs(), timeout_s)

    def drain(self, timeout_s=120):
        """Wait until all input is read, every window is closed and no transaction is open."""

        def drained():
            try:
                return self._drained(link)
            except KafkaException, Interrupted:
                return False

        with closing(KafkaLink(self.settings.kafka)) as link:
            self.wait(drained, "every window to close", timeout_s)

    def _drained(self, link):
        for role in ("clicks", "impressions", "relay", "lessons"):
            ends = self.ends(role)
            commits = link.committed(role, list(ends), stable=False)
            if role == "relay":  # partitions that were added to it stay unused
                bookmarks = [read_mark(commit.metadata, Bookmark) for commit in commits.values()]
                ends = {each: end for each, end in ends.items() if each < self.partitions}
            if {each: commit.offset for each, commit in commits.items()} != ends:
                return False
        return all(each and each.head == each.tail for each in bookmarks) and all(
            self.ends(role) == self.ends(role, committed=True)
            for role in ("decisions", "outcomes", "dead_letters")
        )

    def records(self, role):
        return ((each.partition(), each.offset(), each.value()) for each in self.messages(role))

    def audit(self, **options):
        return Audit(self.records, self.settings, self.delayed, self.encoded, **options)

    def encoded(self, context):
        return context

    def stored(self):
        """The stored model, as a new worker would read it."""
        with closing(KafkaLink(self.settings.kafka)) as link:
            return Replica(self.settings, patient(link)).journal

    def learned(self):
        return self.stored().knowledge.cells.standing.learned

    def check(self, **options):
        """Drain, and audit the topics and the stored model. Returns the audit's counts."""
        self.drain()
        audit = self.audit(**options).check()
        audit.check_model(self.stored())
        assert audit.counts["decisions"] >= self.sent > 0
        return audit.counts


def get(worker, path):
    """The status and text of one of a worker's endpoints."""
    try:
        with urllib.request.urlopen(worker.wait_for("worker starting")["url"] + path, timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def metrics(worker):
    """A worker's metrics without labels, by their short names."""
    families = text_string_to_metric_families(get(worker, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples if not sample.labels)
    return {
        each.name.removeprefix("banditstream_worker_").removesuffix("_total"): each.value for each in samples
    }


def refusal(worker):
    """The last words of a worker that must stop by itself, with an error and no traceback."""
    assert worker.wait(120) == 1 and "Traceback" not in worker.log, worker.log
    return worker.log.splitlines()[-1]
