"""`banditstream simulate`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from banditstream.cli import _outputs as outputs
from banditstream.cli._options import (
    config_option,
    json_option,
    placement_option,
    print_json,
    start,
    stop_on_signal,
)

if TYPE_CHECKING:
    from banditstream.settings import Settings
    from banditstream.simulate.events import Events

_POSITIVE = click.FloatRange(0, min_open=True)
_LIVE_RATE, _LOGGED_RATE, _LOGGED_EVENTS = 1000.0, 20.0, 100_000
_MAX_UNANSWERED = 10_000


@click.command()
@click.option(
    "--events",
    "count",
    type=click.IntRange(1),
    help=f"Visits to make. [default: until stopped; {_LOGGED_EVENTS:,} with --out]",
)
@click.option(
    "--rate",
    type=_POSITIVE,
    help=f"Visits a second; inf is as fast as the workers answer. [default: {_LIVE_RATE:g}; "
    f"with --out it spaces the timestamps, {_LOGGED_RATE:g}]",
)
@click.option("--url", help="Decide and click through this `banditstream serve`, with serve.key.")
@click.option("--slots", type=click.IntRange(1, 100), default=1, help="Arms shown at each visit.")
@click.option("--shadow", is_flag=True, help="Show random arms, and report them in `shown`.")
@click.option(
    "--click-delay",
    type=click.FloatRange(0, 1e7),
    help="Mean seconds until a click. [default: 5, or a sixth of join.window_s if less]",
)
@click.option(
    "--table",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Take visits from a labelled CSV file: each row clicks only on its class.",
)
@click.option("--label", metavar="NAME", help="The table's class column. [default: the first]")
@click.option("--ctr", type=float, help="CTR of a random article. [default: 0.04]")
@click.option("--arms", "live", type=click.IntRange(1, 100_000), help="Live articles. [default: 20]")
@click.option(
    "--candidates",
    type=click.IntRange(1, 10_000),
    help="The site's own recommender lists so many of them for each visit, with scores.",
)
@click.option("--lifetime", type=float, help="Visits that an article lives, or inf. [default: 100000]")
@click.option("--drift", type=float, help="Visits until tastes have wholly changed. [default: inf]")
@click.option("--users", type=click.IntRange(1, 1_000_000), help="[default: 20000]")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--out", type=click.Path(path_type=Path), help="Write a uniformly random log, with no broker.")
@click.option(
    "--format",
    "log_format",
    type=click.Choice(["r6", "table", "recording"], case_sensitive=False),
    help="[default: table for .csv and .parquet, a recording folder for no suffix, else r6]",
)
@config_option
@placement_option
@json_option
def command(
    count: int | None,
    rate: float | None,
    url: str | None,
    slots: int,
    shadow: bool,
    click_delay: float | None,
    table: Path | None,
    label: str | None,
    seed: int,
    out: Path | None,
    log_format: str | None,
    config: Path | None,
    as_json: bool,
    **site_options: Any,
) -> None:
    """Simulated readers, against a broker or `serve`, or written to a log.

    They publish articles and visits that fit the settings' features, read the decisions, and click.
    The workers learn from them, so give them a kafka.topic_prefix of their own.
    """
    site = {name: value for name, value in site_options.items() if value is not None}
    for wrong, cause in (
        (table and site, "--table sets the arms, users and clicks: drop the simulated site's options"),
        (label and not table, "--label needs --table"),
        (url and (out or shadow), "--url shows what the server decides: drop --out and --shadow"),
        (log_format and not out, "--format needs --out"),
        (math.isnan(rate or 0) or math.isnan(click_delay or 0), "--rate and --click-delay must be numbers"),
    ):
        if wrong:
            raise click.UsageError(cause)
    if out and (log_format := log_format or _format_of(out)) != "recording":
        if "candidates" in site:
            raise click.UsageError("only a recording holds --candidates: give --out a folder")
        outputs.claim((out, outputs.SIMULATED_LOG), inputs=[table, config], new_folders=True)

    from banditstream.simulate import Site, read_labelled
    from banditstream.simulate.fitting import site_events, table_events
    from banditstream.simulate.readers import default_click_delay_s

    settings = start(config)
    if table:
        labelled = read_labelled(table, label)
        click.echo(
            f"{table}: {len(labelled.labels):,} rows, {len(labelled.classes):,} classes, "
            f"{len(labelled.columns):,} feature columns",
            err=True,
        )
        events = table_events(settings, labelled, slots, seed)
    else:
        events = site_events(settings, Site(slots=slots, **site), seed)
    delay_s = default_click_delay_s(settings.join) if click_delay is None else click_delay
    if out and log_format:
        counts = _write(events, out, log_format, count or _LOGGED_EVENTS, rate or _LOGGED_RATE, delay_s)
    else:
        counts = _send(settings, events, count, rate or _LIVE_RATE, delay_s, shadow, url)
    if as_json:
        print_json(counts)
    else:
        summary = ", ".join(f"{number:,} {name.replace('_', ' ')}" for name, number in counts.items())
        click.echo(f"Simulated {summary}" + (f": {out}" if out else ""))


def _format_of(out: Path) -> str:
    is_table = out.name.lower().endswith((".csv", ".csv.gz", ".parquet"))
    return "table" if is_table else "r6" if out.suffix and not out.is_dir() else "recording"


def _write(
    events: Events, out: Path, log_format: str, count: int, rate: float, delay_s: float
) -> dict[str, int]:
    from banditstream.cli._progress import progress_bar
    from banditstream.simulate.logs import LogWriter

    with progress_bar("Writing", count) as advance:
        clicks = getattr(LogWriter(events, count, rate, delay_s, advance), log_format)(out)
    return {"impressions": count, "clicks": clicks}


def _send(
    settings: Settings,
    events: Events,
    count: int | None,
    rate: float,
    delay_s: float,
    shadow: bool,
    url: str | None,
) -> dict[str, int]:
    from dataclasses import asdict

    from banditstream.cli._progress import progress_bar
    from banditstream.kafka.places import own_topics
    from banditstream.simulate.caller import Endpoint
    from banditstream.simulate.readers import Readers
    from banditstream.simulate.traffic import run_readers

    if not settings.kafka.bootstrap_servers:
        raise click.UsageError("set kafka.bootstrap_servers in a --config file, or write a log with --out")
    readers = Readers(events, settings.join, delay_s, shadow)
    with progress_bar("Decisions", count) as advance:
        run_readers(
            own_topics(settings).kafka,
            readers,
            stop_on_signal(),
            events=count or math.inf,
            rate=rate,
            max_unanswered=_MAX_UNANSWERED if math.isinf(rate) else math.inf,
            endpoint=Endpoint(url, settings.serve.key) if url else None,
            on_step=lambda: advance(readers.counts.decisions),
        )
    return asdict(readers.counts)
