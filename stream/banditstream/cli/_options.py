"""Options and output that several commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    import threading

    from banditstream.settings import Settings

config_option = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    default=lambda: click.get_current_context().meta.get("config"),
    help="Settings file (TOML). BANDITSTREAM_* variables override it.",
)
# A group takes --config too, so that it may stand before the subcommand.
group_config_option = click.option(
    "--config",
    hidden=True,
    expose_value=False,
    callback=lambda ctx, _, path: path and ctx.meta.update(config=path),
)
placement_option = click.option(
    "--placement",
    metavar="NAME",
    expose_value=False,
    callback=lambda ctx, _, name: name and ctx.meta.update(placement=name),
    help="The placement that is meant, with its own settings. [default: the events that name none]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def time_ms(_: click.Context, __: click.Parameter, value: str | None) -> int | None:
    from banditstream.errors import InputError
    from banditstream.formats.events import parse_time

    try:
        return None if value is None else parse_time(value)
    except InputError as error:
        raise click.BadParameter(str(error)) from None


def start(config: Path | None) -> Settings:
    """Read the settings, as they are for any --placement, and set up logging."""
    from banditstream import log_setup
    from banditstream.settings import load_settings

    settings = load_settings(config)
    log_setup.configure(settings.log.level)
    placement = click.get_current_context().meta.get("placement")
    return settings.of(placement) if placement else settings


def print_json(document: object) -> None:
    import orjson

    click.echo(orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY))


def use_one_blas_thread() -> None:
    """Idle threads would only spin, and sums must not depend on their number. Call it before NumPy loads."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def stop_on_signal() -> threading.Event:
    """An event that SIGTERM or Ctrl-C sets."""
    import signal
    import threading

    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    return stop
