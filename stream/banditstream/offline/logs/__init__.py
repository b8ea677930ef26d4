"""Logs of bandit traffic, in four formats, streamed as batches of columns. docs/logs.md has the formats."""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from banditstream.errors import InputError
from banditstream.files import open_bytes
from banditstream.offline.logs.batch import ArmTally, Batch, Pools
from banditstream.offline.logs.log import Log, LogOptions, Summary

__all__ = ["ArmTally", "Batch", "Log", "LogOptions", "Pools", "Summary", "open_log"]

# Loaded on demand: only tables need polars.
_READERS = {"outcomes": "OutcomesLog", "table": "TableLog", "r6": "R6Log", "obd": "ObdLog"}

PathLike = str | os.PathLike[str]


def open_log(
    paths: PathLike | Sequence[PathLike], format: str | None = None, options: LogOptions | None = None
) -> Log:
    """One log made of these files, in this order. Without a `format`, the first file's is recognised."""
    files = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    if not files:
        raise InputError("a log needs at least one file")
    for path in files:
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is not a file or a folder; a log is read more than once")
    format = format or _recognise(files[0])
    if format not in _READERS:
        raise InputError(f"unknown log format {format!r}; choose from {', '.join(_READERS)}")
    reader = getattr(import_module(f"{__name__}.{format}"), _READERS[format])
    log: Log = reader(files, options or LogOptions())
    return log


def _recognise(path: Path) -> str:
    if path.is_dir():
        return "obd" if (path / "item_context.csv").exists() else "outcomes"
    with open_bytes(path) as file:
        head = file.read(4096).lstrip()
    if head.startswith(b"{"):
        return "outcomes"
    return "r6" if head[:1].isdigit() and b"|user" in head.lower() else "table"
