"""`banditstream model`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from banditstream.cli import _outputs as outputs
from banditstream.cli._log_options import log_options
from banditstream.cli._options import (
    config_option,
    group_config_option,
    json_option,
    placement_option,
    print_json,
    start,
    time_ms,
)

if TYPE_CHECKING:
    from banditstream.offline.logs import Log

_COLUMNS = {
    "outcomes": ",.0f",
    "share": ".1%",
    "ctr": ".4f",
    "estimate": ".4f",
    "bonus": ".4f",
    "open_windows": ",",
}


@click.group()
@group_config_option
def command() -> None:
    """See, export or correct the live model, or start a new one warm."""


@command.command()
@config_option
@placement_option
@json_option
def show(config: Path | None, as_json: bool) -> None:
    """Each arm's estimates, and the features that matter. Reads Kafka, and does not disturb the workers.

    The estimate is the expected reward for the average visitor, and the bonus what LinUCB adds to explore.
    """
    from banditstream.operations import explain
    from banditstream.operations.terminal import printable

    model = explain.show(start(config))
    if as_json:
        print_json(model)
        return
    if model["model"] == "wide":
        for name in (name for name in model if name not in ("arms", "features", "unit", "unused")):
            click.echo(f"{name.replace('_', ' '):26} {model[name]}")
    else:
        _show_arms(model)
    if model["features"]:
        click.echo(f"\n{'effect':>13}  of the   feature")
    for each in model["features"]:
        click.echo(f"{each['effect']:>13.4f}  {each['of']:7}  {printable(each['name'])}")
    if model["unused"]:
        click.echo("\n".join(["", *map(printable, model["unused"])]))


def _show_arms(model: dict[str, Any]) -> None:
    from banditstream.operations.terminal import printable

    click.echo(
        f"{model['policy']} on {model['context_dim']} context and {model['arm_dim']} arm features, "
        f"alpha {model['alpha']:.3g}: {model['learned']:,} outcomes learned here, "
        f"{model['open_windows']:,} windows open\n"
    )
    # The id comes last, where its length cannot move a number.
    click.echo("".join(f"{name.replace('_', ' '):>13}" for name in _COLUMNS) + "  in pool  arm")
    for arm in model["arms"]:
        cells = ("-" if arm[name] is None else format(arm[name], style) for name, style in _COLUMNS.items())
        numbers = "".join(f"{cell:>13}" for cell in cells)
        click.echo(f"{numbers}  {'yes' if arm['in_pool'] else 'no':7}  {printable(arm['id'])}")


@command.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@config_option
@placement_option
def export(file: Path, config: Path | None) -> None:
    """Write the live model to FILE, for `LinUCB.load` or `WideBandit.load`, and `model import`."""
    from banditstream.operations import live

    outputs.claim((file, outputs.MODEL), inputs=[config])
    journal = live.read_model(start(config))
    journal.model().save(file)
    click.echo(f"Exported a model with {journal.knowledge.pool.size:,} arms in its pool to {file}")


@command.command()
@click.option(
    "--since", metavar="TIME", callback=time_ms, help="The first impression's time at the earliest."
)
@click.option(
    "--until", metavar="TIME", callback=time_ms, help="Spare impressions from this time on. [default: now]"
)
@click.option("--user", metavar="ID", help="Only this user's impressions.")
@config_option
@placement_option
@json_option
def forget(
    since: int | None, until: int | None, user: str | None, config: Path | None, as_json: bool
) -> None:
    """Take the outcomes of a range of time, or of a user, out of the live model.

    TIME is ISO 8601 (UTC unless it has a zone) or epoch milliseconds. Returns when that is in force.
    Windows of the range that are still open will teach nothing either.
    """
    if since is None and not user:
        raise click.UsageError("give --since, --user or both")
    if since and until and since >= until:
        raise click.UsageError("--since must be before --until")
    from banditstream.operations.forgetting import forget

    done = forget(start(config), since, until, user)
    if as_json:
        print_json(done._asdict())
    else:
        click.echo("\n".join(done.sentences()))


def _or_model_file(from_log: Callable[..., None]) -> Callable[..., None]:
    """Lets LOG be a model file, which `log_options` could not open."""

    @functools.wraps(from_log)
    def run(paths: tuple[Path, ...], config: Path | None, as_json: bool, **others: Any) -> None:
        from banditstream.files import looks_like_archive

        if not any(map(looks_like_archive, paths)):
            return from_log(paths=paths, config=config, as_json=as_json, **others)
        if len(paths) > 1:
            raise click.UsageError("a model file is imported alone")
        from banditstream.operations.warm_start import import_model

        _report(import_model(start(config), paths[0]), as_json)

    return run


@command.command("import")
@json_option
@_or_model_file
@log_options
def import_(log: Log, as_json: bool) -> None:
    """Start a new deployment warm. LOG is a log, or a file from `model export` or `LinUCB.save`.

    Writes in one transaction, and refuses a deployment that has a model. Propensities are not needed.
    """
    from banditstream.operations.warm_start import import_log

    assert log.options.settings is not None
    _report(import_log(log.options.settings, log), as_json)


def _report(written: dict[str, float], as_json: bool) -> None:
    if as_json:
        print_json(written)
        return
    if "arms" not in written:
        click.echo(f"Imported {written['outcomes']:,.0f} outcomes.")
        return
    click.echo(f"Imported {written['outcomes']:,.0f} outcomes of {written['arms']:,} arms.")
    if waiting := written["arms"] - written["in_pool"]:
        click.echo(
            f"{waiting:,} of those arms are not in the pool. Publish within a day the ones to be shown; "
            "after that, only what they taught the shared coefficients remains."
        )
