"""Measures one worker on the user's cluster and dimensions, in topics of its own."""

import math
import os
import secrets
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from prometheus_client.parser import text_string_to_metric_families

from banditstream.errors import ClusterError
from banditstream.features.encoders import model_spec
from banditstream.kafka import topics
from banditstream.kafka.places import own_topics
from banditstream.operations.load import Load, delete_group, loading
from banditstream.settings import Settings, load_settings
from banditstream.settings.sections import Topics
from banditstream.simulate import Site
from banditstream.simulate.fitting import site_events

_WINDOW_S = 1.0


class _Worker:
    """A real `banditstream worker`, seen through its log and its metrics."""

    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self._process, self._log = process, log

    def check(self) -> None:
        if self._process.poll() is not None:
            raise ClusterError(f"the worker stopped: {self._log.read_text()[-1000:].strip()}")

    def logged(self, event: str) -> Any:
        while True:
            for line in self._log.read_bytes().split(b"\n")[:-1]:
                if f'"event": "{event}"'.encode() in line:
                    return orjson.loads(line)
            self.check()
            time.sleep(0.1)

    def metrics(self) -> dict[str, float]:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.logged("worker starting")["url"] + "/metrics", timeout=60) as response:
            families = text_string_to_metric_families(response.read().decode())
        return {s.name.removeprefix("banditstream_worker_"): s.value for f in families for s in f.samples}


@contextmanager
def _running(config: Path | None, environ: dict[str, str]) -> Iterator[_Worker]:
    command = [sys.executable, "-m", "banditstream", "worker", *(["--config", str(config)] if config else [])]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(command, env=environ, stdin=subprocess.DEVNULL, stderr=log)
        try:
            yield _Worker(process, Path(log.name))
        finally:
            process.terminate()
            process.wait()


def _apart(settings: Settings) -> dict[str, str]:
    """The environment of a deployment that shares no topic, group or port with the user's."""
    name = f"bench-{secrets.token_hex(6)}"
    overrides = {
        "KAFKA_TOPIC_PREFIX": f"{settings.kafka.topic_prefix}{name}.",
        **{f"KAFKA_TOPICS_{role.upper()}": getattr(Topics(), role) for role in topics.ROLES},
        "KAFKA_GROUP_ID": f"{settings.kafka.group}.{name}",
        "KAFKA_INSTANCE_ID": "",
        "KAFKA_START_AT": "earliest",
        "JOIN_WINDOW_S": str(_WINDOW_S),
        "JOIN_GRACE_S": "0",
        "JOIN_MAX_DECISION_DELAY_S": "inf",
        "WORKER_HOST": "127.0.0.1",
        "WORKER_PORT": "0",
        "LOG_LEVEL": "info",
    }
    ours = {f"BANDITSTREAM_{key}": value for key, value in overrides.items()}
    return {
        key: value for key, value in os.environ.items() if key.replace("__", "_").upper() not in ours
    } | ours


def measure(
    config: Path | None, site: Site, partitions: int, events: int, rate: float, say: Callable[[str], None]
) -> dict[str, Any]:
    """Throughput, latency and memory. The CPU and whole-process figures are None outside Linux."""
    real = load_settings(config)
    spec, environ = model_spec(real), _apart(real)
    settings = load_settings(config, environ)
    with ExitStack() as cleanup:
        say(f"Creating topics that start with {settings.kafka.topic_prefix}")
        topics.inspect_topics(settings.kafka)  # an unreachable cluster fails once, with nothing to remove
        cleanup.callback(topics.delete_topics, settings)
        topics.create_topics(settings, partitions)
        cleanup.callback(delete_group, settings.kafka)
        say("Starting a worker")
        worker = cleanup.enter_context(_running(config, environ))
        worker.logged("worker ready")
        load = cleanup.enter_context(
            loading(own_topics(settings).kafka, site_events(settings, site, 0), worker.check)
        )
        figures = _throughput(load, worker, events, say)
        say(f"Sending {rate:,.0f} impressions a second")
        p50, p99 = np.percentile(load.latencies_ms(rate, 5.0), [50, 99]).tolist()
        steady = worker.metrics()
    resident = steady.get("process_resident_memory_bytes")
    return {
        "context_dim": spec.context_dim,
        "arm_dim": spec.arm_dim,
        "arms": site.live,
        "partitions": partitions,
        **figures,
        "rate": rate,
        "latency_p50_ms": p50,
        "latency_p99_ms": p99,
        "worker_mb": resident and resident / 1e6,
        "open_windows_mb": figures["bytes_per_open_window"]
        * rate
        * (real.join.window_s + real.join.grace_s)
        / 1e6,
    }


def _throughput(load: Load, worker: _Worker, events: int, say: Callable[[str], None]) -> dict[str, Any]:
    say(f"Writing {events:,} simulated impressions")
    load.stage(events)
    say("Working them off")
    before, began = worker.metrics(), time.monotonic()
    load.release()
    load.wait(outcomes=False)
    seconds = time.monotonic() - began
    while not (fullest := worker.metrics())["open_windows"] and fullest["outcomes_total"] < events:
        worker.check()  # its gauges follow at the next checkpoint
        time.sleep(0.05)
    load.wait(outcomes=True)
    after, cpu = worker.metrics(), "process_cpu_seconds_total"
    if after["dead_letters_total"]:
        raise ClusterError("the worker refused simulated events, so these settings cannot be measured")
    return {
        "events": events,
        "events_per_s": events / seconds,
        "events_per_cpu_s": events / max(after[cpu] - before[cpu], 0.01) if cpu in after else None,
        "bytes_per_open_window": fullest["open_window_bytes"] / (fullest["open_windows"] or math.nan),
    }
