"""Measures one worker, and `serve`, on the user's cluster and settings, in topics of their own."""

import math
import os
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from banditstream.arrays import Floats
from banditstream.errors import ClusterError
from banditstream.features.choice import chosen_spec
from banditstream.kafka import topics
from banditstream.kafka.places import own_topics
from banditstream.model import ModelSpec
from banditstream.operations.load import Load, answer_times_ms, delete_group, loading
from banditstream.operations.processes import Process, running
from banditstream.operations.traffic import Traffic
from banditstream.settings import Settings, load_settings
from banditstream.settings.sections import Topics
from banditstream.simulate.caller import Endpoint

_WINDOW_S = 1.0
_STEADY_S = 5.0
_MOST_EVENTS, _MOST_BYTES = 500_000, 200_000_000  # of a backlog, unless its size is given
_MOST_REQUESTS = 20_000


class Plan(NamedTuple):
    partitions: int
    events: int | None  # in the backlog that measures throughput
    rate: float  # for latency and memory
    serve: bool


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
        "SERVE_HOST": "127.0.0.1",
        "SERVE_PORT": "0",
        "SERVE_KEY": "",
        "LOG_LEVEL": "info",
    }
    ours = {f"BANDITSTREAM_{key}": value for key, value in overrides.items()}
    return {
        key: value for key, value in os.environ.items() if key.replace("__", "_").upper() not in ours
    } | ours


def measure(
    config: Path | None, real: Settings, traffic: Traffic, plan: Plan, say: Callable[[str], None]
) -> dict[str, Any]:
    """Throughput, latency and memory. The CPU and whole-process figures are None outside Linux.

    `real` are the settings in `config`, as some placement sees them.
    """
    spec, environ = chosen_spec(real), _apart(real)
    settings, exact = load_settings(config, environ), spec if isinstance(spec, ModelSpec) else None
    with ExitStack() as cleanup:
        say(f"Creating topics that start with {settings.kafka.topic_prefix}")
        topics.inspect_topics(settings.kafka)  # an unreachable cluster fails once, with nothing to remove
        cleanup.callback(topics.delete_topics, settings)
        topics.create_topics(settings, plan.partitions)
        cleanup.callback(delete_group, settings.kafka)
        say("Starting a worker")
        worker = cleanup.enter_context(running("worker", config, environ))
        load = cleanup.enter_context(loading(own_topics(settings).kafka, traffic, worker.check))
        size = float(np.mean([len(value) for _, value in load.visits(100)[0]]))
        events = plan.events or min(_MOST_EVENTS, int(_MOST_BYTES / size))
        figures = _throughput(load, worker, events, say)
        say(f"Sending {plan.rate:,.0f} impressions a second")
        figures |= _percentiles(load.latencies_ms(plan.rate, _STEADY_S))
        resident = worker.metrics().get("process_resident_memory_bytes")
        if plan.serve:
            say("Starting `serve`, and asking it")
            server = cleanup.enter_context(running("serve", config, environ))
            figures["serve"] = _served(load, server, min(events, _MOST_REQUESTS), plan.rate)
    open_windows = plan.rate * (real.join.window_s + real.join.grace_s)
    return {
        "model": "exact" if exact else "wide",
        "context_dim": exact and exact.context_dim,
        "arm_dim": exact and exact.arm_dim,
        "impression_bytes": size,
        "partitions": plan.partitions,
        "rate": plan.rate,
        **figures,
        "worker_mb": resident and resident / 1e6,
        "open_windows_mb": figures["bytes_per_open_window"] * open_windows / 1e6,
    }


def _percentiles(times_ms: Floats) -> dict[str, float]:
    p50, p99 = np.percentile(times_ms, [50, 99]).tolist()
    return {"latency_p50_ms": p50, "latency_p99_ms": p99}


def _served(load: Load, server: Process, count: int, rate: float) -> dict[str, float]:
    def bodies(count: int) -> list[bytes]:
        return [value for _, value in load.visits(count)[0]]

    def cpu_s() -> float:
        time.sleep(0.3)  # each process reports at its next tick
        return server.metrics()["cpu_seconds_total"]

    endpoint, backlog = Endpoint(server.url), bodies(count)
    answer_times_ms(endpoint, bodies(100), math.inf)  # the first requests load what they need
    before, began = cpu_s(), time.monotonic()
    answer_times_ms(endpoint, backlog, math.inf)
    seconds, used_s = time.monotonic() - began, cpu_s() - before
    return {
        "processes": int(server.metrics()["processes"]),
        "requests_per_s": count / seconds,
        "requests_per_cpu_s": count / max(used_s, 0.01),
        **_percentiles(answer_times_ms(endpoint, bodies(round(rate * _STEADY_S)), rate)),
    }


def _throughput(load: Load, worker: Process, events: int, say: Callable[[str], None]) -> dict[str, Any]:
    say(f"Writing {events:,} impressions")
    load.stage(events)
    say("Working them off")
    before, began = worker.metrics(), time.monotonic()
    load.release()
    load.wait(outcomes=False)
    seconds = time.monotonic() - began
    while not (fullest := worker.metrics())["open_windows"]:
        if fullest["outcomes_total"] + fullest["dead_letters_total"] >= events:
            break
        worker.check()  # its gauges follow at the next checkpoint
        time.sleep(0.05)
    load.wait(outcomes=True)
    after, cpu = worker.metrics(), "process_cpu_seconds_total"
    if after["decisions_total"] < events and after["dead_letters_total"]:
        raise ClusterError("the worker refused the impressions, so these settings cannot be measured")
    return {
        "events": events,
        "events_per_s": events / seconds,
        "events_per_cpu_s": events / max(after[cpu] - before[cpu], 0.01) if cpu in after else None,
        "bytes_per_open_window": fullest["open_window_bytes"] / (fullest["open_windows"] or math.nan),
    }
