"""No command replaces a file that is not its own earlier result. A result is recognised by its content."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from banditstream.errors import InputError

if TYPE_CHECKING:
    from banditstream.offline.logs import Log

_HEAD_BYTES = 16_384
_SCHEMA_SUFFIX = ".features.toml"


class Kind(NamedTuple):
    name: str
    recognises: Callable[[Path], bool]


def claim(*outputs: tuple[Path, Kind], inputs: Iterable[Path | None] = (), new_folders: bool = False) -> None:
    """Call it before the long work, with every file that the command will write.

    Raises `InputError` unless each can be written, and is new, empty or an earlier result of its kind.
    `new_folders` says that the command makes the folders that are missing.
    """
    read = [path for path in inputs if path and path.exists()]
    places = [os.path.realpath(path) for path, _ in outputs]
    for (path, kind), place in zip(outputs, places, strict=True):
        folder = next(filter(Path.exists, path.absolute().parents)) if new_folders else path.parent
        if not folder.is_dir():
            raise InputError(f"{path} cannot be written: there is no folder {folder}")
        if not os.access(folder, os.W_OK):
            raise InputError(f"{path} cannot be written: the folder {folder} is read-only")
        if places.count(place) > 1:
            raise InputError(f"two results would be written to {path}; give each its own name")
        if not os.path.lexists(path):
            continue
        if not path.is_file():
            raise InputError(f"{path} cannot be written: it is not a regular file")
        if any(map(path.samefile, read)):
            raise InputError(f"{path} is an input, so it will not be replaced; choose another name")
        if path.stat().st_size and not _is(kind, path):
            raise InputError(
                f"{path} exists and is not {kind.name}, so it will not be replaced; "
                "choose another name, or remove it"
            )


def files_of(log: Log) -> list[Path | None]:
    """All that a command reads along with a log."""
    config = click.get_current_context().params.get("config")
    return [*log.paths, log.options.arms_table, *(path.parent / "arms.jsonl" for path in log.paths), config]


def schema_beside(policy: Path) -> Path:
    return policy.with_name(policy.name + _SCHEMA_SUFFIX)


def _is(kind: Kind, path: Path) -> bool:
    try:
        return kind.recognises(path)
    except ValueError, LookupError, TypeError, AttributeError, FileNotFoundError:  # it is something else
        return False


def _starts(pattern: bytes) -> Callable[[Path], bool]:
    def recognises(path: Path) -> bool:
        from banditstream.files import open_bytes

        with open_bytes(path) as file:
            return bool(re.match(pattern, file.read(_HEAD_BYTES), re.DOTALL))

    return recognises


def _page(command: bytes, first_release: bytes) -> Callable[[Path], bool]:
    """Pages name their generator. Those of 0.1.0 did not, and are known by their words."""
    return _starts(
        rb'<!doctype html>.*(<meta name="generator" content="banditstream %b">|%b)' % (command, first_release)
    )


def _archive(kind: str) -> Callable[[Path], bool]:
    def recognises(path: Path) -> bool:
        from banditstream.files import archive_kind

        return archive_kind(path) == kind

    return recognises


def _is_proposed_schema(path: Path) -> bool:
    """It lies beside its policy, and holds nothing but what `train` writes."""
    import tomllib

    from banditstream.features.schema import to_toml

    text = path.read_text(encoding="utf-8")
    tables = [to_toml(table, f"features.{side}") for side, table in tomllib.loads(text)["features"].items()]
    return text == "\n".join(tables) and POLICY.recognises(
        path.with_name(path.name.removesuffix(_SCHEMA_SUFFIX))
    )


def _is_simulated_log(path: Path) -> bool:
    """Every simulated log starts at the same instant."""
    from banditstream.simulate.logs import START_MS

    if path.suffix.lower() != ".parquet":
        table, r6 = (
            rb"ts,user,arm,reward,propensity[^\n]*\n%d,u\d+," % START_MS,
            rb"%d 1\d+ [01] \|user " % (START_MS // 1000),
        )
        return _starts(table + b"|" + r6)(path)
    import polars as pl

    try:
        first = pl.read_parquet(path, n_rows=1, glob=False)
    except pl.exceptions.PolarsError:
        return False
    return first.columns[:5] == ["ts", "user", "arm", "reward", "propensity"] and bool(
        first.item(0, 0) == START_MS
    )


def _is_replayed(path: Path) -> bool:
    """A replay's files lie beside its report."""
    import orjson

    from banditstream.recording.replay import MODEL as MODEL_NAME
    from banditstream.recording.replay import REPORT

    report = orjson.loads(path.with_name(REPORT).read_bytes())
    return {"buckets", "counts", "agreement"} <= report.keys() and (
        path.name != MODEL_NAME or MODEL.recognises(path)
    )


MODEL = Kind("a model file", _archive("model"))
POLICY = Kind("a policy file", _archive("policy"))
FEATURES = Kind("a file from `features fit`", _archive("features"))
SCHEMA = Kind("the schema that `train` proposed for the policy beside it", _is_proposed_schema)
TRAINING_PAGE = Kind("a report from `train`", _page(b"train", rb"\n<title>BanditNet: "))
COMPARISON_PAGE = Kind(
    "a report from `compare`", _page(b"compare", rb"</h1>\n<p>The experiment of Li, Chu, ")
)
COMPARISON_TABLE = Kind("a table from `compare`", _starts(rb"stage,policy,parameter,data_pct,bucket,"))
SIMULATED_LOG = Kind("a log from `simulate`", _is_simulated_log)
REPLAYED = Kind("a result of `replay`", _is_replayed)
