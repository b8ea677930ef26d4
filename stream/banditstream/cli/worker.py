import gc
from pathlib import Path

import click

from banditstream.cli._options import config_option, start, stop_on_signal, use_one_blas_thread


@click.command()
@config_option
@click.option(
    "--accept-loss",
    is_flag=True,
    help="Go on although records or state are gone. Use it for one start only.",
)
def command(config: Path | None, accept_loss: bool) -> None:
    """Decide and learn, as one member of the consumer group."""
    stop = stop_on_signal()
    settings = start(config)
    use_one_blas_thread()
    from banditstream.worker.service import run_worker

    run_worker(settings, stop, accept_loss=accept_loss, on_ready=gc.freeze)
