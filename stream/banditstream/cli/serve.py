"""`banditstream serve`."""

from pathlib import Path

import click

from banditstream.cli._options import (
    config_option,
    placement_option,
    start,
    stop_on_signal,
    use_one_blas_thread,
)


@click.command(short_help="Decide and take rewards over HTTP, from a local copy of the model.")
@config_option
@placement_option
@click.option(
    "--host", help="Any but loopback needs BANDITSTREAM_SERVE_KEY.  [default: serve.host, 127.0.0.1]"
)
@click.option(
    "--port", type=click.IntRange(0, 65535), help="0 takes any free port.  [default: serve.port, 8000]"
)
@click.option(
    "--processes", type=click.IntRange(1, 256), help="One for each core.  [default: serve.processes, 1]"
)
def command(config: Path | None, **options: object) -> None:
    """Decide and take rewards over HTTP. Workers must run too, to learn.

    Serves POST /v1/decide and /v1/reward, Azure Personalizer's routes under /personalizer, and
    /openapi.json, /metrics, /healthz and /readyz. Drains and stops on SIGTERM or Ctrl-C.
    """
    use_one_blas_thread()
    stop = stop_on_signal()

    from msgspec.structs import replace

    from banditstream.serve.service import run_serve

    settings = start(config)
    given = {name: value for name, value in options.items() if value is not None}
    run_serve(replace(settings, serve=replace(settings.serve, **given)), stop)
