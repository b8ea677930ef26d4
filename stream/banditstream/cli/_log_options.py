"""The arguments that name a log, shared by `evaluate`, `train` and `compare`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from banditstream.cli._options import config_option, placement_option, start

if TYPE_CHECKING:
    from banditstream.offline.logs import Log


def _names(_: click.Context, __: click.Parameter, text: str | None) -> tuple[str, ...]:
    return tuple(name.strip() for name in (text or "").split(",") if name.strip())


_COLUMNS = {
    "arm": "the arm shown. [default: arm]",
    "reward": "the reward. [default: reward]",
    "propensity": "the probability that this arm was shown. [default: propensity]",
    "user": "the user, if known. [default: user or user_id]",
    "slot": "the slot, from 0 or 1. [default: slot]",
    "time": "the time. [default: ts or timestamp]",
    "candidates": "the arms that could have been shown. [default: candidates]",
}
_LISTS = {
    "feature_columns": ("--features", "Table: the feature columns. [default: all the others]"),
    "ignored_columns": ("--ignore", "Table: columns that are not features."),
    "header": ("--header", "Table without a header: the names of its first columns."),
}
_PARAMETERS = [
    click.argument(
        "paths", metavar="LOG...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path)
    ),
    click.option(
        "--format",
        "log_format",
        type=click.Choice(["outcomes", "table", "r6", "obd", "dsjson", "vw"], case_sensitive=False),
        help="This product's outcomes, CSV or Parquet, Yahoo R6, an Open Bandit folder, or Vowpal Wabbit's "
        "dsjson or text. [default: recognised from LOG]",
    ),
    click.option("--uniform", is_flag=True, help="Each arm shown was drawn uniformly from its candidates."),
    *(
        click.option(f"--{role}-column", metavar="NAME", help=f"Table: {meaning}")
        for role, meaning in _COLUMNS.items()
    ),
    *(
        click.option(flag, name, metavar="A,B", callback=_names, help=meaning)
        for name, (flag, meaning) in _LISTS.items()
    ),
    click.option(
        "--arms-table",
        type=click.Path(exists=True, path_type=Path),
        help="Table: a second one, with the arm column and the arms' features.",
    ),
    config_option,
    placement_option,
]


def log_options(command: Callable[..., None], **fixed: Any) -> Callable[..., None]:
    """Add LOG... and the options that describe it. `command` gets them as one argument, `log: Log`.

    The settings are in `log.options.settings`. What the reader skipped is printed when the command ends.
    `fixed` are further `LogOptions`.
    """

    @functools.wraps(command)
    def run(paths: tuple[Path, ...], log_format: str | None, config: Path | None, **others: Any) -> None:
        from banditstream.offline.logs import LogOptions, open_log

        names = ["uniform", "arms_table", *(f"{role}_column" for role in _COLUMNS), *_LISTS]
        options = LogOptions(settings=start(config), **fixed, **{name: others.pop(name) for name in names})
        log: Log = open_log(paths, log_format, options)
        command(log=log, **others)
        for note in log.notes:
            click.echo(f"Note: {note}", err=True)

    for parameter in reversed(_PARAMETERS):
        run = parameter(run)
    return run
