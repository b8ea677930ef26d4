"""`banditstream evaluate`: what a policy would have earned on a log."""

from typing import TYPE_CHECKING

import click

from banditstream.cli._log_options import log_options
from banditstream.cli._options import json_option, print_json

if TYPE_CHECKING:
    from banditstream.offline.estimators import Estimate
    from banditstream.offline.logs import Log


@click.command(short_help="Estimate what a policy would have earned on a log.")
@click.option(
    "--policy",
    "policies",
    metavar="NAME",
    multiple=True,
    help="See above. Repeat it to compare several. [default: logging, random and any shadow]",
)
@click.option(
    "--estimator",
    "estimators",
    type=click.Choice(["replay", "ips", "snips", "dm", "dr"], case_sensitive=False),
    multiple=True,
    help="Repeatable. dm and dr read the log once more. [default: all that apply]",
)
@click.option("--alpha", type=click.FloatRange(0), help="α for the policies that take one and state none.")
@click.option("--epsilon", type=click.FloatRange(0, 1), help="ε for the ε-greedy ones that do not state one.")
@click.option(
    "--learn-fraction",
    type=click.FloatRange(0, 1),
    default=1.0,
    show_default=True,
    help="The share of its matches that a learning policy learns from.",
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@json_option
@log_options
def command(
    log: Log,
    policies: tuple[str, ...],
    estimators: tuple[str, ...],
    alpha: float | None,
    epsilon: float | None,
    learn_fraction: float,
    seed: int,
    as_json: bool,
) -> None:
    """Estimate what policies would have earned on LOG, with 95% intervals.

    \b
    A policy is one of:
      random     a uniform choice among the candidates
      logging    the policy that made the log
      shadow     what the worker would have shown in shadow mode
      arm:ID     always this arm
      FILE       from `banditstream train` or `banditstream model export`
      a learner  any that a worker runs, such as linucb:alpha=0.5 or thompson,
                 or one of the LinUCB paper's (all are in docs/paper.md)
    """
    from banditstream.cli._progress import progress_bar
    from banditstream.offline.estimators.screening import Screening
    from banditstream.offline.evaluation import ESTIMATORS, evaluate

    names = _with_option(_with_option(policies, "alpha", alpha), "epsilon", epsilon)
    with progress_bar("Rows read", None) as show:
        estimates = evaluate(
            log,
            names,
            tuple(dict.fromkeys(estimators)) or ESTIMATORS,
            learn_fraction=learn_fraction,
            seed=seed,
            on_rows=show,
        )
    if as_json:
        print_json(estimates)
    else:
        _show(estimates)
    if (used := estimates[0].features) is not None:
        for note in Screening(used, estimates[0].left_out).notes:
            click.echo(note, err=as_json)


def _with_option(policies: tuple[str, ...], option: str, value: float | None) -> tuple[str, ...]:
    from banditstream.offline.policies import options_of

    def takes_it(policy: str) -> bool:
        return option in options_of(policy) and f"{option}=" not in policy.lower()

    if value is None:
        return policies
    if not any(map(takes_it, policies)):
        raise click.UsageError(f"--{option} applies to none of the policies given")
    return tuple(
        f"{policy}{',' if ':' in policy else ':'}{option}={value:g}" if takes_it(policy) else policy
        for policy in policies
    )


def _show(estimates: list[Estimate]) -> None:
    for policy in dict.fromkeys(estimate.policy for estimate in estimates):
        own = {estimate.estimator: estimate for estimate in estimates if estimate.policy == policy}
        main = next(own[name] for name in ("snips", *own) if name in own)
        lines = [*own.items(), *((f"  slot {slot}", each) for slot, each in main.slots.items())]
        flags = list(dict.fromkeys(estimate.flag for _, estimate in lines if estimate.flag))
        click.secho(f"{policy}, on {main.rows:,} rows", bold=True)
        click.echo(f"  {'':<15}{'value':<12}{'95% interval':<24}{'S':<8}effective rows")
        for name, estimate in lines:
            value, interval = "no support", ""
            if estimate.value is not None:
                value, interval = f"{estimate.value:.5g}", f"{estimate.low:.4g} to {estimate.high:.4g}"
            weight = "" if estimate.mean_weight is None else f"{estimate.mean_weight:.4g}"
            mark = f"  [{flags.index(estimate.flag) + 1}]" if estimate.flag else ""
            click.echo(
                f"  {name:<15}{value:<11} {interval:<23} {weight:<7} {estimate.effective_rows:,.0f}{mark}"
            )
        if main.slots:
            click.echo(f"  Slots are by {main.estimator}.")
        for number, flag in enumerate(flags, 1):
            click.secho(f"  [{number}] {flag}", fg="yellow")
        if main.estimator != "mean" and main.value is not None:
            click.echo(f"  {main.verdict}")
        click.echo()
