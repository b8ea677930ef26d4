"""`banditstream demo`."""

import click

from banditstream.cli._options import json_option, print_json, stop_on_signal


@click.command()
@click.option(
    "--events", type=click.IntRange(1), default=60_000, show_default=True, help="Visits to simulate."
)
@click.option(
    "--keep-running",
    is_flag=True,
    help="Then keep the server, the shoppers and the dashboard live until Ctrl-C.",
)
@json_option
def command(events: int, keep_running: bool, as_json: bool) -> None:
    """Watch the whole system learn, with no set-up.

    Runs `serve`, a worker, the sidecar and a simulated shop on an embedded broker that keeps nothing.
    It reads no settings and touches no other broker.
    """
    stop = stop_on_signal()

    from rich.console import Console

    from banditstream.demo.run import run_demo

    console = Console(stderr=as_json, highlight=False)
    run_demo(events, keep_running, stop, console, print_json if as_json else lambda report: None)
