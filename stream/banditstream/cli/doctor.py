"""`banditstream doctor`."""

from pathlib import Path

import click

from banditstream.cli._options import config_option, json_option, placement_option, print_json, start

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


@click.command(short_help="Check a deployment, and say what to fix.")
@click.option(
    "--schema",
    "only_schema",
    is_flag=True,
    help="Print only the proposed feature settings, as TOML. Findings go to standard error.",
)
@config_option
@placement_option
@json_option
def command(only_schema: bool, config: Path | None, as_json: bool) -> None:
    """Check the settings, cluster, topics, recent events and model, and say what to fix.

    Writes nothing to Kafka. Exits with 1 on a fault. Proposes a mapping for events that are not in the
    native format, and a feature schema for contexts and arm features that the settings do not describe yet.
    Impressions, arms and the model are those of one --placement.
    """
    if only_schema and as_json:
        raise click.UsageError("--json already holds the proposed schema: drop --schema")
    from banditstream.errors import SettingsError
    from banditstream.features.choice import is_wide
    from banditstream.operations.doctor import Doctor
    from banditstream.operations.findings import Finding
    from banditstream.operations.terminal import printable

    findings, doctor, wanted = [], None, only_schema
    try:
        doctor = Doctor(settings := start(config))
        wanted |= not is_wide(settings)  # the wide model needs no schema
        pending = doctor.findings()
    except SettingsError as error:
        pending = iter([Finding("settings", "fault", str(error))])
    for finding in pending:
        findings.append(finding)
        if not as_json:
            level = click.style(f"{finding.level:8}", fg=_COLOURS[finding.level])
            click.echo(f"{level}{finding.check:14}{printable(finding.message)}", err=only_schema)
    proposal, mapping = (doctor.proposal, doctor.mapping) if doctor else (None, None)
    healthy = all(finding.level != "fault" for finding in findings)
    if as_json:
        listed = [each._asdict() for each in findings]
        print_json({"ok": healthy, "findings": listed, "schema": proposal, "mapping": mapping})
    elif text := mapping if mapping and not only_schema else wanted and proposal:
        click.echo("\n# Proposed by `banditstream doctor` from recent events.")
        click.echo("\n".join(map(printable, text.split("\n"))), nl=False)
    elif only_schema:
        raise click.ClickException("no recent event has features that the settings do not describe")
    if not (healthy or only_schema):
        raise SystemExit(1)
