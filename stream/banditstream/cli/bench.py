"""`banditstream bench`."""

import math
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from banditstream.cli._options import config_option, json_option, placement_option, print_json, start

if TYPE_CHECKING:
    from banditstream.operations.traffic import Traffic
    from banditstream.settings import Settings

_EXACT_ARMS, _WIDE_ARMS, _WIDE_CANDIDATES = 20, 5000, 30


@click.command()
@click.argument("recording", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@config_option
@placement_option
@click.option(
    "--arms",
    type=click.IntRange(1, 100_000),
    help=f"Simulated arms in the pool.  [default: {_EXACT_ARMS}, or {_WIDE_ARMS} with candidates]",
)
@click.option(
    "--candidates",
    type=click.IntRange(0, 10_000),
    help=f"Scored candidates in a simulated visit.  [default: 0, or {_WIDE_CANDIDATES} for the wide model]",
)
@click.option("--slots", type=click.IntRange(1, 100), help="Arms shown in a simulated visit.  [default: 1]")
@click.option("--partitions", type=click.IntRange(1, 4096), default=12, show_default=True)
@click.option(
    "--events",
    type=click.IntRange(1000, 50_000_000),
    help="The size of the backlog that measures throughput.  [default: 500,000, or what fits in 200 MB]",
)
@click.option(
    "--rate",
    type=click.IntRange(1, 200_000),
    default=1000,
    show_default=True,
    help="Impressions a second, for latency and memory.",
)
@click.option("--serve", is_flag=True, help="Measure `serve` too, with the same requests.")
@json_option
def command(
    recording: Path | None,
    config: Path | None,
    arms: int | None,
    candidates: int | None,
    slots: int | None,
    as_json: bool,
    **plan: Any,
) -> None:
    """Size a deployment: one worker's throughput, latency and memory.

    Sends the last impressions of RECORDING over and over, with their own placements and candidates, or
    else simulated ones. It uses your settings and your cluster, in temporary topics that it removes
    afterwards. Your own topics are not touched.
    """
    if recording and (arms, candidates, slots) != (None, None, None):
        raise click.UsageError(
            "--arms, --candidates and --slots shape simulated traffic, and not a recording"
        )
    settings = start(config)
    from banditstream.operations.sizing import Plan, measure

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the topics are removed
    traffic, facts = (
        _recorded(recording, settings) if recording else _simulated(settings, arms, candidates, slots)
    )
    found = facts | measure(config, settings, traffic, Plan(**plan), lambda step: click.echo(step, err=True))
    if as_json:
        print_json(found)
    else:
        click.echo("\n".join(_lines(found)))


def _recorded(folder: Path, settings: Settings) -> tuple[Traffic, dict[str, Any]]:
    from banditstream.operations.terminal import printable
    from banditstream.operations.traffic import Recorded

    traffic = Recorded(folder, settings)
    if refusals := traffic.refusals:
        note = f"{len(refusals):,} impressions are left out as unusable, the first as {refusals[0]}"
        click.echo(f"Note: {printable(note)}", err=True)
    facts = {"traffic": "recorded", "arms": traffic.arm_count, "placements": sorted(traffic.placements)}
    return traffic, facts


def _simulated(
    settings: Settings, arms: int | None, candidates: int | None, slots: int | None
) -> tuple[Traffic, dict[str, Any]]:
    from banditstream.features.choice import is_wide
    from banditstream.operations.traffic import Simulated
    from banditstream.simulate import Site
    from banditstream.simulate.fitting import site_events

    if candidates is None:
        candidates = min(max(_WIDE_CANDIDATES, slots or 1), arms or _WIDE_ARMS) * is_wide(settings)
    arms = arms or (max(_WIDE_ARMS, candidates) if candidates else _EXACT_ARMS)
    site = Site(live=arms, slots=slots or 1, candidates=candidates, lifetime=math.inf)
    facts = {"traffic": "simulated", "arms": arms, "placements": [settings.placement]}
    return Simulated(site_events(settings, site, 0)), facts


def _lines(found: dict[str, Any]) -> list[str]:
    def latency(figures: dict[str, Any]) -> str:
        return f"p50 {figures['latency_p50_ms']:.1f} ms, p99 {figures['latency_p99_ms']:.1f} ms"

    model = "the wide model"
    if found["model"] == "exact":
        model = f"{found['context_dim']} context features, {found['arm_dim']} arm features"
    per_cpu = found["events_per_cpu_s"] and f" ({found['events_per_cpu_s']:,.0f} for each CPU-second)"
    whole = found["worker_mb"] and f"; the whole worker took {found['worker_mb']:,.0f} MB"
    lines = [
        f"One worker on {found['traffic']} traffic, with {model}, {found['arms']:,} arms, "
        f"{len(found['placements'])} placement(s), {found['impression_bytes']:,.0f} bytes an impression "
        f"and {found['partitions']} partitions",
        f"Throughput  {found['events_per_s']:,.0f} events a second{per_cpu or ''}",
        f"Latency     at {found['rate']:,} a second, impression to committed decision: {latency(found)}",
        f"Memory      {found['bytes_per_open_window']:,.0f} bytes an open window, so "
        f"{found['open_windows_mb']:,.0f} MB at that rate and your window{whole or ''}",
    ]
    if serve := found.get("serve"):
        lines += [
            f"`serve` with {serve['processes']} process(es), asked from this machine",
            f"Throughput  {serve['requests_per_s']:,.0f} requests a second "
            f"({serve['requests_per_cpu_s']:,.0f} for each CPU-second)",
            f"Latency     at {found['rate']:,} a second, request to answer: {latency(serve)}",
        ]
    return lines
