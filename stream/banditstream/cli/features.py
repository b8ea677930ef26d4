"""`banditstream features fit` and `apply`"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from banditstream.cli import _outputs as outputs
from banditstream.cli._log_options import log_options
from banditstream.cli._options import json_option, print_json

if TYPE_CHECKING:
    from banditstream.offline.logs import Log

_raw_log_options = partial(log_options, allow_missing_propensities=True, add_constant=False)


@click.group()
def command() -> None:
    """Learn the LinUCB paper's features from raw ones."""


@command.command(short_help="Fit the features to a log.")
@_raw_log_options
@click.option(
    "--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The file to write."
)
@click.option("--clusters", type=click.IntRange(2, 63), default=5, show_default=True)
@click.option(
    "--min-support",
    type=click.FloatRange(0, 1),
    default=0.1,
    show_default=True,
    help="Keep a raw feature if it is non-zero for this share of visits, or of arms.",
)
@click.option(
    "--rows", type=click.IntRange(100), default=300_000, show_default=True, help="Sample at most so many."
)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@json_option
def fit(log: Log, out: Path, clusters: int, min_support: float, rows: int, seed: int, as_json: bool) -> None:
    """Fit the features to LOG, whose contexts and arm features are raw lists of numbers.

    A worker uses the result through the setting features.file.
    """
    from rich.console import Console

    from banditstream.offline.conjoint import fit_to_log

    outputs.claim((out, outputs.FEATURES), inputs=outputs.files_of(log))
    with Console(stderr=True).status("Fitting"):
        features = fit_to_log(log, rows, clusters=clusters, min_support=min_support, seed=seed)
    features.save(out)
    sides = {
        name: {"raw_dim": side.raw_dim, "kept": int(side.kept.sum()), "dim": side.dim}
        for name, side in (("users", features.users), ("articles", features.articles))
    }
    if as_json:
        print_json({"file": click.format_filename(out), "digest": features.digest, **sides})
        return
    for name, side in sides.items():
        click.echo(
            f"{name.title()}: kept {side['kept']:,} of {side['raw_dim']:,} features, to make {side['dim']}."
        )
    click.echo(
        f"Wrote {click.format_filename(out)}. "
        "Name it as features.file in the settings, or use `banditstream features apply`."
    )


@command.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@_raw_log_options
@click.option(
    "--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="The folder to write."
)
def apply(file: Path, log: Log, out: Path) -> None:
    """Write LOG again with the features in FILE in place of its raw ones.

    The folder gets outcomes.jsonl and arms.jsonl, which `evaluate`, `compare` and `train` read.
    """
    from banditstream.features.conjoint import load_conjoint
    from banditstream.offline.conjoint import apply_to_log

    rows = apply_to_log(load_conjoint(file), log, out)
    click.echo(f"Wrote {rows:,} rows to {click.format_filename(out)}.")
