"""`banditstream train`: learn a BanditNet policy from a log."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from banditstream.cli import _outputs as outputs
from banditstream.cli._log_options import log_options
from banditstream.cli._options import json_option, print_json

if TYPE_CHECKING:
    from banditstream.offline.logs import Log

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(short_help="Learn a policy from a log, with BanditNet.")
@click.option("--out", type=_FILE, required=True, help="The policy file to write or replace.")
@click.option("--report", type=_FILE, help="The HTML report. [default: OUT.html]")
@click.option(
    "--lambda",
    "translations",
    type=float,
    multiple=True,
    help="A λ to try; repeatable. [default: six that follow the log's rewards]",
)
@click.option(
    "--hidden",
    type=click.IntRange(1, 8192),
    multiple=True,
    default=(256, 256),
    show_default=True,
    help="A hidden layer's width; once for each layer.",
)
@click.option("--steps", type=click.IntRange(1), help="SGD steps of the warm start. [default: by log size]")
@click.option("--batch-size", type=click.IntRange(1), default=256, show_default=True)
@click.option("--learning-rate", type=click.FloatRange(0, min_open=True), default=5e-3, show_default=True)
@click.option("--device", metavar="NAME", help="cpu, cuda, cuda:1... [default: a CUDA GPU if there is one]")
@click.option("--max-memory-mb", type=click.IntRange(1), default=4096, show_default=True, help="For the log.")
@click.option("--seed", type=click.IntRange(0, 2**62), default=0, show_default=True)
@json_option
@partial(log_options, add_constant=False)  # a network has its own
def command(
    log: Log, out: Path, report: Path | None, max_memory_mb: int, as_json: bool, **options: Any
) -> None:
    """Learn a policy from LOG with BanditNet, and test it against the policy that made the log.

    A table needs the columns arm, reward and propensity; the others are features.
    """
    # PyTorch's threads spin while they wait, which is ruinous when the cores are shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    from banditstream.banditnet import Options, train
    from banditstream.banditnet import report as reports
    from banditstream.banditnet.from_log import read_feedback
    from banditstream.cli._progress import progress_bar
    from banditstream.features.schema import to_toml
    from banditstream.files import write_atomically
    from banditstream.inference import save_policy
    from banditstream.offline.pages.template import facts_of

    report = report or out.with_name(f"{out.name}.html")
    schema = outputs.schema_beside(out)
    written = [(out, outputs.POLICY), (report, outputs.TRAINING_PAGE)]
    if log.schema or log.arm_schema:
        written.append((schema, outputs.SCHEMA))
    outputs.claim(*written, inputs=outputs.files_of(log))
    chosen = Options(**options)
    with progress_bar("Rows read", None) as show:
        feedback = read_feedback(log, max_memory_mb, show)
    click.echo(f"Training on {len(feedback):,} rows and {len(feedback.latest):,} arms", err=True)
    with progress_bar("Training", 100) as show:
        result = train(feedback, None, chosen, lambda done, total: show(100 * done // total))

    click.echo("\n".join(result.screening.notes), err=True)
    policy = result.export()
    save_policy(policy, out)
    facts = facts_of(log, result.screening) | {
        "Policy": [f"{out.name}, with the digest {policy.digest}"],
        "Seed": [str(chosen.seed)],
    }
    write_atomically(report, reports.page(result, out.name, feedback.rewards, facts).encode())
    click.echo(f"Wrote policy {policy.digest} to {out}, and its report to {report}", err=True)
    proposed = {"context": log.schema, "arm": log.arm_schema, "candidate": log.candidate_schema}
    if tables := [to_toml(table, f"features.{side}") for side, table in proposed.items() if table]:
        write_atomically(schema, "\n".join(tables).encode())
        click.echo(f"The policy takes features encoded by the schema in {schema}", err=True)
    if as_json:
        print_json({"policy": policy.digest, **reports.document(result)})
    else:
        click.echo(reports.text(result))
