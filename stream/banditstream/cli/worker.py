import gc
import os
from pathlib import Path

import click

from banditstream.cli._options import config_option, start, stop_on_signal


@click.command()
@config_option
@click.option(
    "--accept-loss",
    is_flag=True,
    help="Go on although records or state are gone, or were partitioned wrongly. Use it for one start only.",
)
def command(config: Path | None, accept_loss: bool) -> None:
    """Decide and learn, as one member of the consumer group."""
    stop = stop_on_signal()
    settings = start(config)
    # Workers scale by process; idle BLAS threads would only spin.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from banditstream.worker.service import run_worker

    # A batch makes tens of thousands of short-lived objects and no cycles.
    gc.set_threshold(200_000)
    run_worker(settings, stop, accept_loss=accept_loss, on_ready=gc.freeze)
