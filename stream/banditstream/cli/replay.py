import math
import shutil
import tempfile
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from banditstream.cli import _outputs as outputs
from banditstream.cli._options import (
    config_option,
    json_option,
    placement_option,
    print_json,
    start,
    stop_on_signal,
    use_one_blas_thread,
)

if TYPE_CHECKING:
    from banditstream.recording.folder import Recording
    from banditstream.settings import Settings

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_SHOWN_DIFFERENCES, _SHOWN_LETTERS = 10, 3
_CONTEXT_COLUMNS = 256  # of a schema that is fitted to the recording


@click.command()
@click.argument("folder", metavar="DIR", type=_FOLDER)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Write the results here.")
@click.option(
    "--check",
    "expected",
    metavar="EXPECTED",
    type=_FOLDER,
    help="Compare with the results of an earlier replay, and fail if they differ.",
)
@click.option("--seed", type=click.IntRange(0), help="[default: model.seed]")
@click.option(
    "--to-kafka", is_flag=True, help="Send the arms, impressions and clicks to the cluster instead."
)
@click.option(
    "--speed",
    type=click.FloatRange(0, min_open=True),
    help="With --to-kafka: 1 is the recorded pace, 60 a minute each second, inf flat out. [default: 1]",
)
@click.option("--keep-times", is_flag=True, help="With --to-kafka: do not date the events now.")
@config_option
@placement_option
@json_option
def command(
    folder: Path,
    out: Path | None,
    expected: Path | None,
    seed: int | None,
    to_kafka: bool,
    speed: float | None,
    keep_times: bool,
    config: Path | None,
    as_json: bool,
) -> None:
    """Run a recording through the production engine, with no broker.

    The same recording, settings and seed give the same bytes.
    """
    for wrong, cause in (
        (not (out or expected or to_kafka), "give --out, --check or --to-kafka"),
        (to_kafka and (out or expected or seed is not None), "--to-kafka takes no --out, --check or --seed"),
        ((speed or keep_times) and not to_kafka, "--speed and --keep-times need --to-kafka"),
        (math.isnan(speed or 0), "--speed must be a number"),
        (
            out and expected and out.exists() and out.samefile(expected),
            "--out would overwrite --check's folder",
        ),
    ):
        if wrong:
            raise click.UsageError(cause)
    use_one_blas_thread()
    settings = start(config)
    if to_kafka:
        sent = _feed(folder, settings, speed or 1.0, keep_times)
        if as_json:
            print_json(sent)
        else:
            click.echo(f"Sent {', '.join(f'{count:,} {role}' for role, count in sent.items())}")
        return

    from msgspec.structs import replace

    from banditstream.recording.check import differences, expected_files

    if seed is not None:
        settings = replace(settings, model=replace(settings.model, seed=seed))
    features = settings.features
    if not (settings.model.context_dim or features.context or features.candidate or features.file):
        settings = _fitted(settings, folder)
    wanted = expected_files(expected) if expected else {}
    with ExitStack() as stack:
        results = out or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        report = _replay(folder, settings, results)
        _warn_of_dead_letters(results)
        found = list(islice(differences(wanted, results), _SHOWN_DIFFERENCES))
    if as_json:
        print_json(report | ({"differences": found} if expected else {}))
    else:
        click.echo("\n".join([*_summary(report, out), *found]))
    if found:
        raise click.ClickException(f"the results differ from {expected}; the first differences are listed")
    if expected and not as_json:
        click.echo(f"The results match {expected}")


def _fitted(settings: Settings, folder: Path) -> Settings:
    """With the recording's length of context or, if the wide model is ruled out, a schema."""
    from msgspec.structs import replace

    from banditstream.errors import SettingsError
    from banditstream.features.choice import chosen_spec
    from banditstream.features.encoders import Named
    from banditstream.features.schema import to_toml
    from banditstream.model.spec import MAX_SHARED
    from banditstream.model.wide.spec import WideSpec
    from banditstream.recording.folder import has_only_vectors, usual_features

    with suppress(SettingsError):
        if isinstance(chosen_spec(settings), WideSpec) and not has_only_vectors(folder):
            return settings
    context = usual_features(folder, "context", _CONTEXT_COLUMNS)
    if isinstance(context, int):
        click.echo(f"Note: model.context_dim is not set, so it is the recording's: {context}", err=True)
        return replace(settings, model=replace(settings.model, context_dim=context))
    if not context:
        return settings
    tables = {"context": context}
    if settings.model.arm_dim is None and not settings.features.arm:
        arm = usual_features(folder, "arm", min(_CONTEXT_COLUMNS, MAX_SHARED // Named(context).dim))
        if arm and isinstance(arm, dict):
            tables["arm"] = arm
    text = "\n".join(to_toml(table, f"features.{side}") for side, table in tables.items())
    click.echo(f"Note: the settings have no feature schema, so this one was fitted:\n\n{text}", err=True)
    return replace(settings, features=replace(settings.features, **tables))


def _open(stack: ExitStack, folder: Path, settings: Settings, decisions: bool) -> Recording:
    from banditstream.cli._progress import progress_bar
    from banditstream.recording.folder import open_recording

    with progress_bar("Ordering", None) as advance:
        return stack.enter_context(
            open_recording(folder, settings.join, decisions=decisions, on_progress=advance)
        )


def _replay(folder: Path, settings: Settings, out: Path) -> dict[str, Any]:
    from banditstream.cli._progress import progress_bar
    from banditstream.features.choice import chosen_spec
    from banditstream.files import drafting, open_bytes
    from banditstream.recording.folder import file_of
    from banditstream.recording.replay import MODEL, REPORT, STREAMS, check_out, replay

    check_out(out)
    arms = file_of(folder, "arms")
    names = [REPORT, MODEL, *(f"{name}.jsonl" for name in STREAMS.values()), *["arms.jsonl"] * bool(arms)]
    outputs.claim(*((out / name, outputs.REPLAYED) for name in names), inputs=[arms], new_folders=True)
    chosen_spec(settings)  # wrong settings are named before the files are sorted
    with ExitStack() as stack:
        recording = _open(stack, folder, settings, decisions=True)
        with progress_bar("Replaying", recording.impressions.size) as advance:
            report = replay(recording, settings, out, advance)
    # `evaluate` and `train` take the pools and the arms' features from beside the outcomes.
    if arms:
        with open_bytes(arms) as file, drafting(out) as draft, (draft / "arms.jsonl").open("wb") as copy:
            shutil.copyfileobj(file, copy)
    return report


def _feed(folder: Path, settings: Settings, speed: float, keep_times: bool) -> dict[str, int]:
    from banditstream.cli._progress import progress_bar
    from banditstream.kafka.link import KafkaLink
    from banditstream.kafka.places import own_topics
    from banditstream.kafka.sender import Sender
    from banditstream.recording.feed import Feed

    kafka = own_topics(settings).kafka
    with ExitStack() as stack:
        KafkaLink(kafka, needed=("arms", "impressions", "clicks")).close()  # fails at once without the topics
        recording, sender = _open(stack, folder, settings, decisions=False), Sender(kafka)
        feed = Feed(recording, settings.join, sender, speed, keep_times)
        total = recording.arms.size + recording.impressions.size + recording.clicks.size
        with progress_bar("Sending", total) as advance:
            feed.run(stop_on_signal(), advance)
            sender.flush()
    return feed.sent


def _warn_of_dead_letters(out: Path) -> None:
    import orjson
    import structlog

    with (out / "dead-letters.jsonl").open("rb") as file:
        for letter in map(orjson.loads, islice(file, _SHOWN_LETTERS)):
            structlog.get_logger().warning(
                "dead letter", **{key: letter[key] for key in ("file", "line", "cause")}
            )


def _summary(report: dict[str, Any], out: Path | None) -> list[str]:
    counts, agreement = report["counts"], report["agreement"]
    lines = [
        f"Replayed {counts['impressions']:,} impressions: {counts['decisions']:,} decisions, "
        f"{counts['clicks_joined']:,} of {counts['clicks']:,} clicks credited, "
        f"{counts['dead_letters']:,} dead letters" + (f". Results: {out}" if out else "")
    ]
    for name, bucket in report["buckets"].items():
        if bucket["impressions"]:
            lines.append(f"  {name}: {bucket['impressions']:,} impressions, CTR {bucket['ctr']:.2%}")
            if bucket.get("relative_ctr") is not None:
                lines[-1] += ", {relative_ctr:.2f} times the holdout's ({low:.2f} to {high:.2f})".format(
                    **bucket
                )
    if agreement and agreement["compared"]:
        lines.append(
            "The policy agreed with {rate:.1%} of {compared:,} recorded decisions".format(**agreement)
        )
    if agreement and (missing := agreement["impressions_without_decision"]):
        lines.append(f"{missing:,} impressions have no recorded decision, and were not learned from")
    return lines
