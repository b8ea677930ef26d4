"""`banditstream sidecar`."""

from pathlib import Path
from typing import Any

import click

from banditstream.cli._options import config_option, placement_option, start, stop_on_signal


@click.command(short_help="Show the lift over control and holdout, on a live dashboard.")
@config_option
@placement_option
@click.option("--host", help="Address to listen on.  [default: sidecar.host, 127.0.0.1]")
@click.option(
    "--port", type=click.IntRange(0, 65535), help="0 takes any free port.  [default: sidecar.port, 8080]"
)
def command(config: Path | None, host: str | None, port: int | None) -> None:
    """Show the lift over the control and the holdout: dashboard, JSON and Prometheus.

    Serves the dashboard at /, and /report, /features, /metrics, /healthz and /readyz.
    --placement chooses the report that they give unless asked for another. Stops on SIGTERM or Ctrl-C.
    """
    from msgspec.structs import replace

    from banditstream.sidecar.service import run_sidecar

    settings = start(config)
    given = {name: value for name, value in (("host", host), ("port", port)) if value is not None}
    settings = replace(settings, sidecar=replace(settings.sidecar, **given))

    def features(placement: str) -> dict[str, Any]:
        from banditstream.operations.explain import for_dashboard

        return for_dashboard(settings.of(placement))

    run_sidecar(settings, stop_on_signal(), features=features)
