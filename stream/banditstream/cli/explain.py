"""`banditstream explain`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from banditstream.cli._options import config_option, json_option, print_json, start

_BEST = 10
_FEATURES = 3


@click.command(short_help="Say why an impression got its arms.")
@click.argument("impression", metavar="ID")
@config_option
@json_option
def command(impression: str, config: Path | None, as_json: bool) -> None:
    """Show a decision's candidates, with their estimates, bonuses and the features that counted most.

    Reads Kafka, and does not disturb the workers. The figures come from the model as it is now.
    """
    from banditstream.operations.explain import explain
    from banditstream.operations.terminal import printable

    found = explain(start(config), impression)
    if as_json:
        print_json(found)
    else:
        click.echo("\n".join(map(printable, _lines(found))))


def _lines(found: dict[str, Any]) -> Iterator[str]:
    import orjson

    model, arms = found["model"], ", ".join(map(str, found["arms"]))
    yield f"{found['id']} was in the {found['bucket']} bucket and got {arms}: {found['reason']}."
    yield f"Context: {orjson.dumps(found['context']).decode()}"
    if found["would_choose"]:
        yield f"The model would have chosen {', '.join(map(str, found['would_choose']))}."
    if found["stale"]:
        yield "It was decided too late to be displayed."
    if model["later"]:
        yield (
            f"These figures come from a later model: it has learned {model['explained_with']:,} outcomes, "
            f"and the one that decided had {model['decided_with']:,}."
        )
    else:
        yield f"The model is the one that decided: it has learned {model['decided_with']:,} outcomes."
    if found["pool_changed"]:
        yield "The pool has changed since, and the candidates are today's."
    if found["unit"] == "log-odds":
        yield "The figures are log-odds, less a part that all of the candidates share."
    yield ""
    yield f"{'slot':>4}{'estimate':>11}{'bonus':>11}  candidate, and what sets it apart from the average one"
    listed = [each for rank, each in enumerate(found["candidates"]) if rank < _BEST or each["slot"]]
    for each in listed:
        known = each["estimate"] is not None
        numbers = f"{each['estimate']:>11.4f}{each['bonus']:>11.4f}" if known else f"{'not in the pool':>22}"
        yield f"{each['slot'] or '':>4}{numbers}  {each['id']}"
        for feature in each["features"][:_FEATURES]:
            yield f"{'':30}{feature['effect']:+.4f}  {feature['name']}"
    if more := found["candidates_total"] - len(listed):
        yield f"and {more:,} more"
