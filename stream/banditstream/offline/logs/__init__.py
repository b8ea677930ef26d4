"""Logs of bandit traffic, streamed as batches of columns. docs/logs.md has the formats."""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from banditstream import frames
from banditstream.errors import InputError
from banditstream.offline.logs.batch import ArmTally, Batch, Pools
from banditstream.offline.logs.log import Log, LogOptions, Summary
from banditstream.offline.logs.recognise import recognise

__all__ = ["ArmTally", "Batch", "Log", "LogOptions", "Pools", "Summary", "open_log"]

# Loaded on demand: only tables need polars.
_READERS = {
    "outcomes": "OutcomesLog",
    "table": "TableLog",
    "r6": "R6Log",
    "obd": "ObdLog",
    "dsjson": "DsjsonLog",
    "vw": "VwLog",
}

Source = str | os.PathLike[str] | Any  # a file, a folder, or a pandas or Polars frame


def open_log(
    paths: Source | Sequence[Source], format: str | None = None, options: LogOptions | None = None
) -> Log:
    """One log made of these files, folders or data frames, in this order.

    Without a `format`, the first one's is recognised.
    """
    given: list[Any] = [paths] if isinstance(paths, str | os.PathLike) or _is_frame(paths) else list(paths)
    sources = [each if _is_frame(each) else Path(each) for each in given]
    files = [each for each in sources if isinstance(each, Path)]
    if not sources:
        raise InputError("a log needs at least one file")
    for path in files:
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is not a file or a folder; a log is read more than once")
    if len(files) < len(sources) and (format := format or "table") != "table":
        raise InputError(f"a data frame is a table, and cannot be read as {format!r}")
    format = format or recognise(files[0])
    if format not in _READERS:
        raise InputError(f"unknown log format {format!r}; choose from {', '.join(_READERS)}")
    reader = getattr(import_module(f"{__name__}.{format}"), _READERS[format])
    log: Log = reader(sources, options or LogOptions())
    return log


def _is_frame(value: object) -> bool:
    return frames.is_frame(value) or hasattr(type(value), "collect_schema")
