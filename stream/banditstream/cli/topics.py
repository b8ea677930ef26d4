"""`banditstream topics`."""

from pathlib import Path

import click

from banditstream.cli._options import config_option, group_config_option, json_option, print_json, start


@click.group()
@group_config_option
def command() -> None:
    """Set up a deployment's Kafka topics."""


@command.command()
@click.option(
    "--partitions",
    type=click.IntRange(1, 10_000),
    help="The number of shards: the most workers that can share the load. "
    "[default: 12, or that of the existing topics]",
)
@config_option
@json_option
def create(partitions: int | None, config: Path | None, as_json: bool) -> None:
    """Create the missing topics with the right settings.

    Safe to repeat: existing topics are checked and never changed. Exits with 1 if one does not fit.
    """
    from banditstream.formats.mapping.mapper import Mapper
    from banditstream.kafka import topics

    settings = start(config)
    for role in settings.input.mapped:
        Mapper(settings, role)  # a faulty mapping is named before any topic is made for it
    created = topics.create_topics(settings, partitions)
    found = topics.inspect_topics(settings)
    problems = topics.problems(settings, found, partitions)
    if as_json:
        listed = [
            {"name": t.name, "partitions": t.partitions, "replicas": t.replicas, "created": t.name in created}
            for t in found
        ]
        print_json({"topics": listed, "problems": problems})
    else:
        for topic in found:
            state = "created" if topic.name in created else "exists "
            click.echo(f"{state} {topic.name} (partitions: {topic.partitions}, replicas: {topic.replicas})")
    if problems:
        raise click.ClickException("\n- ".join(["some existing topics do not fit:", *problems]))
