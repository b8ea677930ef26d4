import time
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path

import click

from banditstream.cli._options import config_option, json_option, placement_option, print_json, start, time_ms


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--since", metavar="TIME", callback=time_ms, help="The first impression's time at the earliest."
)
@click.option("--until", metavar="TIME", callback=time_ms, help="Leave out impressions from this time on.")
@click.option("--gzip", "compress", is_flag=True, help="Compress the files.")
@config_option
@placement_option
@json_option
def command(
    folder: Path, since: int | None, until: int | None, compress: bool, config: Path | None, as_json: bool
) -> None:
    """Save the topics as files, for `replay` and `evaluate`.

    TIME is ISO 8601 (UTC unless it has a zone) or epoch milliseconds. A range keeps the pool as it was
    then, and the clicks, decisions and outcomes of its impressions. It goes by each event's `ts`, so the
    topics are still read whole. Without --placement, every placement is saved.
    """
    if since and until and since >= until:
        raise click.UsageError("--since must be before --until")
    import msgspec

    from banditstream.cli._progress import progress_bar
    from banditstream.features.encoders import Ignored, stated_encoders
    from banditstream.formats.records import Records
    from banditstream.kafka.link import KafkaLink
    from banditstream.kafka.snapshot import Snapshot
    from banditstream.recording.folder import ROLES
    from banditstream.recording.record import check_unused, record
    from banditstream.settings.sections import Role

    settings = start(config)
    arm_encoder = lru_cache(lambda placement: stated_encoders(settings.of(placement))[1] or Ignored())
    reach_ms = settings.join.window_ms + settings.rewards.attribution_ms if settings.rewards.events else 0
    check_unused(folder)
    with closing(KafkaLink(settings, needed=ROLES)) as link:
        # Effects before their causes, so that every recorded outcome has its decision and impression.
        snapshot = Snapshot(link, ("outcomes", "decisions", "impressions", "clicks", "arms"))
        with progress_bar("Recording", snapshot.size) as advance:

            def read(role: Role) -> Iterator[Records]:
                for records in snapshot.read(role):
                    advance(snapshot.passed)
                    yield records

            now_ms = time.time_ns() // 1_000_000
            manifest = record(
                read,
                folder,
                now_ms,
                since_ms=since,
                until_ms=until,
                compress=compress,
                arm_encoder=arm_encoder,
                reach_ms=reach_ms,
                placement=settings.placement,
            )
    if as_json:
        print_json(msgspec.to_builtins(manifest))
    else:
        click.echo(f"Recorded {', '.join(f'{manifest.lines[role]:,} {role}' for role in ROLES)}: {folder}")
