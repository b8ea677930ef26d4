"""One deployment on a real broker: its topics, its settings file and its processes. Needs no pytest."""

import copy
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import orjson
from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, TopicPartition

from banditstream.errors import ClusterError
from banditstream.kafka import clients, topics
from banditstream.settings import parse_settings

DEFAULTS = {
    "model": {"context_dim": 6, "arm_dim": 6},
    "join": {"window_s": 2.0, "grace_s": 0.5},
    "worker": {"port": 0},
    "sidecar": {"port": 0},
}


def wait_until(check, what, timeout_s=120, every_s=0.1):
    """The first true value of `check()`. `what` is text, or a function that gives it on failure."""
    deadline = time.monotonic() + timeout_s
    while not (value := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what() if callable(what) else what}")
        time.sleep(every_s)
    return value


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    return repr(value) if isinstance(value, float) else json.dumps(value)


def _encoded(value):
    if value is None or isinstance(value, bytes):
        return value
    return value.encode() if isinstance(value, str) else orjson.dumps(value)


class Process(subprocess.Popen):
    """A running `banditstream` command. Its two output streams are kept in files."""

    def __init__(self, arguments, stem, env):
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".log")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            command = [sys.executable, "-m", "banditstream", *map(str, arguments)]
            super().__init__(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=env)

    @property
    def output(self):
        return self._out.read_text()

    @property
    def log(self):
        return self._err.read_text(errors="replace")

    def events(self, text=""):
        """The JSON log entries whose lines contain `text`."""
        whole_lines = self.log.split("\n")[:-1]
        return [orjson.loads(line) for line in whole_lines if line.startswith("{") and text in line]

    def wait_for(self, text, count=1, timeout_s=120):
        """The `count`th log entry that contains `text`. Fails at once if the process ends without it."""

        def seen():
            ended = self.poll() is not None
            entries = self.events(text)[count - 1 :]
            assert entries or not ended, f"exit {self.returncode} before {text!r}:\n{self.log[-4000:]}"
            return entries

        return wait_until(seen, lambda: f"{text!r} in:\n{self.log[-4000:]}", timeout_s)[0]

    def finish(self, timeout_s=120):
        """Wait for a successful end, and return standard output."""
        code = self.wait(timeout_s)
        assert code == 0, f"exit {code}:\n{self.log[-4000:]}"
        return self.output

    def stop(self, timeout_s=60):
        """SIGTERM, and expect a clean end."""
        self.terminate()
        return self.finish(timeout_s)

    def kill(self):
        """kill -9, and wait."""
        self.send_signal(signal.SIGKILL)
        self.wait()


class Deployment:
    """A context manager that creates the topics, and at its end kills the processes and deletes them.

    Keyword arguments are sections of the settings, laid over `DEFAULTS`. With `partitions=None`,
    no topic is created.
    """

    def __init__(self, address, folder, partitions=4, **sections):
        self.folder, self.partitions = Path(folder), partitions
        prefix = f"t{uuid.uuid4().hex[:10]}."
        self.config = self.folder / f"{prefix}toml"
        self.processes = []
        self._tree = copy.deepcopy(DEFAULTS) | {
            "kafka": {"bootstrap_servers": address, "topic_prefix": prefix}
        }
        self._producers = {}
        self.configure(**sections)

    def __enter__(self):
        if self.partitions:
            topics.create_topics(self.settings, self.partitions)
        return self

    def __exit__(self, failure, *_):
        for process in self.processes:
            process.kill()
        self._producers.clear()
        try:
            topics.delete_topics(self.settings)
        except ClusterError:
            if not failure:
                raise

    def configure(self, **sections):
        """Change settings for processes started from now on: `join={"window_s": 5}`. None removes a key."""
        for name, changes in sections.items():
            merged = self._tree.get(name, {}) | changes
            self._tree[name] = {key: value for key, value in merged.items() if value is not None}
        self.settings = parse_settings(self._tree)
        self.config.write_text("".join(f"{name} = {_toml(table)}\n" for name, table in self._tree.items()))

    def topic(self, role):
        return self.settings.kafka.topic(role)

    def start(self, *arguments, env=None):
        """Start `banditstream ARGUMENTS` with this deployment's settings."""
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("BANDITSTREAM_")}
        process = Process(
            ["--config", self.config, *arguments],
            self.folder / f"{self.config.stem}-{len(self.processes)}-{arguments[0]}",
            {"OMP_NUM_THREADS": "1", **inherited, **(env or {})},
        )
        self.processes.append(process)
        return process

    def run(self, *arguments, env=None, timeout_s=120):
        """Run a command to its end, whatever its exit code."""
        process = self.start(*arguments, env=env)
        process.wait(timeout_s)
        return process

    def produce(self, role, records, partitioner="consistent_random", **options):
        """Write and flush. A record is a dict, keyed by its id, or a (key, value) pair.

        Text and bytes go as they are, and None is a tombstone. `options` go to `Producer.produce`.
        """
        if partitioner not in self._producers:
            self._producers[partitioner] = clients.producer(self.settings.kafka, {"partitioner": partitioner})
        producer, failures = self._producers[partitioner], []
        for record in records:
            key, value = (str(record["id"]), record) if isinstance(record, dict) else record
            producer.produce(
                self.topic(role),
                _encoded(value),
                key,
                on_delivery=lambda error, _: error and failures.append(error),
                **options,
            )
            producer.poll(0)
        assert producer.flush(120) == 0 and not failures, f"could not produce to {role}: {failures[:1]}"

    def messages(self, role, timeout_s=120):
        """Every committed message up to each partition's present end, as an iterator."""
        name = self.topic(role)
        reader = clients.consumer(
            self.settings.kafka, {"enable.partition.eof": True, "fetch.wait.max.ms": 10}
        )
        try:
            unfinished = set(reader.list_topics(name, timeout=30).topics[name].partitions)
            assert unfinished, f"{name} does not exist"
            reader.assign([TopicPartition(name, number, OFFSET_BEGINNING) for number in unfinished])
            while unfinished:
                if (message := reader.poll(timeout_s)) is None:
                    raise TimeoutError(f"{name} gave nothing for {timeout_s} s")
                if message.error() is None:
                    yield message
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    unfinished.discard(message.partition())
                else:
                    raise KafkaException(message.error())
        finally:
            reader.close()

    def read(self, role, at_least=0, timeout_s=120):
        """The committed values of a JSON topic (None for a tombstone), once there are `at_least` of them."""
        values = []

        def enough():
            values[:] = [orjson.loads(m.value() or b"null") for m in self.messages(role)]
            return len(values) >= at_least

        def situation():
            logs = "".join(f"\n--- {p.args[5:]} (exit {p.poll()})\n{p.log[-2000:]}" for p in self.processes)
            return f"{at_least} {role}, and found {len(values)}{logs}"

        wait_until(enough, situation, timeout_s, every_s=0.3)
        return values
