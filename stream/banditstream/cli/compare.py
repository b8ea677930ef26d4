"""`banditstream compare`"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from banditstream.cli import _outputs as outputs
from banditstream.cli._log_options import log_options
from banditstream.cli._options import json_option, print_json

if TYPE_CHECKING:
    from banditstream.offline.compare import Comparison
    from banditstream.offline.logs import Log


@click.command(short_help="Run the LinUCB paper's experiment on a log.")
@log_options
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default="comparison.html",
    show_default=True,
    help="The report. The CSV file goes beside it.",
)
@click.option("--title", help="The report's heading.")
@click.option(
    "--tune-fraction",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="The share of rows to tune on. [default: the first of several files, or else 0.1]",
)
@click.option("--jobs", type=click.IntRange(1), help="Processes. [default: one a core]")
@click.option("--seed", type=click.IntRange(0, 2**63), default=0, show_default=True)
@json_option
def command(
    log: Log,
    out: Path,
    title: str | None,
    tune_fraction: float | None,
    jobs: int | None,
    seed: int,
    as_json: bool,
) -> None:
    """Compare the policies of Li et al. (2010) on LOG, by replay.

    Tunes ε and α on the first part of the log, then evaluates each policy on the rest, learning from
    100, 30, 20, 10, 5 and 1% of it. Writes the paper's table and figures as one HTML page, and as CSV.
    """
    from contextlib import ExitStack

    from banditstream.cli._progress import progress_bar
    from banditstream.files import write_atomically
    from banditstream.offline.compare import compare, to_csv, to_html

    page = (
        out
        if out.suffix.lower() in (".html", ".htm")
        else out.with_name(f"{out.name.removesuffix('.csv')}.html")
    )
    table = page.with_suffix(".csv")
    outputs.claim(
        (page, outputs.COMPARISON_PAGE), (table, outputs.COMPARISON_TABLE), inputs=outputs.files_of(log)
    )
    with ExitStack() as bar:

        def start_stage(name: str, rows: int | None) -> Callable[[int], None]:
            bar.close()
            return bar.enter_context(progress_bar(name, rows))

        comparison = compare(log, tune_fraction=tune_fraction, jobs=jobs, seed=seed, on_stage=start_stage)
    write_atomically(table, to_csv(comparison).encode())
    write_atomically(page, to_html(comparison, title or f"Bandit policies on {Path(log.name).name}").encode())
    page_name, table_name = map(click.format_filename, (page, table))
    if as_json:
        rows = {"tuning_rows": comparison.tuning_rows, "evaluation_rows": comparison.evaluation_rows}
        print_json(
            {
                "html": page_name,
                "csv": table_name,
                "conclusion": comparison.conclusion,
                "winner": comparison.winner,
                "features": comparison.screening.used,
                "left_out": dict(comparison.screening.left_out),
                **rows,
                "notes": comparison.notes,
                "cells": comparison.cells,
            }
        )
    else:
        _show(comparison)
        click.echo(f"The table and figures are in {page_name}, and every number is in {table_name}.")


def _show(comparison: Comparison) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    title = f"Relative {comparison.evaluation.measure} with all the data"
    table = Table(Column("Policy", no_wrap=True), "ε or α", "Deploy", "Learn", title=title, box=None)
    for policy in comparison.policies:
        cells = comparison.select(stage="evaluation", policy=policy, data_pct=100)
        values = [
            "no support"
            if cell.relative_ctr is None
            else f"{cell.relative_ctr:.2f} ({cell.interval_text}){'†' if cell.flag else ''}"
            for cell in cells
        ]
        table.add_row(policy, "" if cells[0].parameter is None else f"{cells[0].parameter:g}", *values)
    Console().print(table)
    if any(cell.flag for cell in comparison.select(stage="evaluation", data_pct=100)):
        click.echo("† is weak evidence; the CSV file says why.")
    for note in (*comparison.screening.notes, *comparison.notes, comparison.conclusion):
        click.echo(note)
