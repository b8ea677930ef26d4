import math
import signal
from pathlib import Path

import click

from banditstream.cli._options import config_option, json_option, placement_option, print_json, start


@click.command()
@config_option
@placement_option
@click.option(
    "--arms", type=click.IntRange(1, 100_000), default=20, show_default=True, help="Arms in the pool."
)
@click.option(
    "--slots", type=click.IntRange(1, 100), default=1, show_default=True, help="Arms shown a visit."
)
@click.option("--partitions", type=click.IntRange(1, 4096), default=12, show_default=True)
@click.option(
    "--events",
    type=click.IntRange(1000, 50_000_000),
    default=500_000,
    show_default=True,
    help="The size of the backlog that measures throughput.",
)
@click.option(
    "--rate",
    type=click.IntRange(1, 200_000),
    default=1000,
    show_default=True,
    help="Impressions a second, for latency and memory.",
)
@json_option
def command(
    config: Path | None, arms: int, slots: int, partitions: int, events: int, rate: int, as_json: bool
) -> None:
    """Size a deployment: one worker's throughput, latency and memory.

    Runs simulated traffic with your model settings through your cluster, in temporary topics that it
    removes afterwards. Your own topics are not touched.
    """
    start(config)
    from banditstream.operations.sizing import measure
    from banditstream.simulate import Site

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the topics are removed
    site = Site(live=arms, slots=slots, lifetime=math.inf)
    found = measure(config, site, partitions, events, rate, lambda step: click.echo(step, err=True))
    if as_json:
        print_json(found)
        return
    per_cpu = found["events_per_cpu_s"] and f" ({found['events_per_cpu_s']:,.0f} for each CPU-second)"
    whole = found["worker_mb"] and f"; the whole worker took {found['worker_mb']:,.0f} MB"
    click.echo(
        f"One worker on simulated traffic, with {found['context_dim']} context features, "
        f"{found['arm_dim']} arm features, {arms:,} arms and {partitions} partitions\n"
        f"Throughput  {found['events_per_s']:,.0f} events a second{per_cpu or ''}\n"
        f"Latency     at {rate:,} a second, impression to committed decision: "
        f"p50 {found['latency_p50_ms']:.1f} ms, p99 {found['latency_p99_ms']:.1f} ms\n"
        f"Memory      {found['bytes_per_open_window']:.0f} bytes an open window, so "
        f"{found['open_windows_mb']:,.0f} MB at that rate and your window{whole or ''}"
    )
