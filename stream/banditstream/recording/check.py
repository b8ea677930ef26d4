"""Compares the results of two replays."""

import math
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import orjson

from banditstream.errors import InputError
from banditstream.files import open_bytes, plain_or_gzip
from banditstream.recording.replay import REPORT, STREAMS

_NAMES = (*(f"{name}.jsonl" for name in STREAMS.values()), REPORT)
_ABSENT = object()
_TOLERANCE = 1e-9  # processors round differently


def expected_files(folder: Path) -> dict[str, Path]:
    """Raises `InputError` unless an earlier replay wrote this folder."""
    paths = {name: path for name in _NAMES if (path := plain_or_gzip(folder, name))}
    if missing := [name for name in _NAMES if name not in paths]:
        raise InputError(f"{folder} lacks {', '.join(missing)}: write it with `replay DIR --out {folder}`")
    return paths


def differences(expected: dict[str, Path], out: Path) -> Iterator[str]:
    """Each line of the results that differs, and each figure of the report, in words."""
    for name, path in expected.items():
        with open_bytes(path) as old, open_bytes(out / name) as new:
            if name == REPORT:
                yield from (f"{name}: {found}" for found in _compare(_parse(old.read()), _parse(new.read())))
                continue
            numbered = ((number, line) for number, line in enumerate(old, 1) if not line.isspace())
            for count, (entry, got) in enumerate(zip_longest(numbered, new), 1):
                number, wanted = entry or (count, None)
                if wanted != got and (found := list(_compare(before := _parse(wanted), _parse(got)))):
                    event = (
                        f" (id {_brief(before['id'])})" if isinstance(before, dict) and "id" in before else ""
                    )
                    yield f"{name}, line {number}{event}: {'; '.join(found)}"


def _parse(document: bytes | None) -> Any:
    try:
        return _ABSENT if document is None else orjson.loads(document)
    except orjson.JSONDecodeError:
        return repr(document)


def _compare(wanted: Any, got: Any, where: str = "") -> Iterator[str]:
    if isinstance(wanted, dict) and isinstance(got, dict):
        for key in wanted | got:
            yield from _compare(wanted.get(key, _ABSENT), got.get(key, _ABSENT), f"{where}.{key}")
    elif isinstance(wanted, list) and isinstance(got, list) and len(wanted) == len(got):
        for at, (one, other) in enumerate(zip(wanted, got, strict=True)):
            yield from _compare(one, other, f"{where}[{at}]")
    elif wanted != got and not (
        isinstance(wanted, float) and isinstance(got, float) and math.isclose(wanted, got, rel_tol=_TOLERANCE)
    ):
        yield f"{where[1:]} expected {_brief(wanted)}, got {_brief(got)}".lstrip()


def _brief(value: Any) -> str:
    text = "nothing" if value is _ABSENT else orjson.dumps(value).decode()
    return text if len(text) <= 100 else f"{text[:100]}…"
