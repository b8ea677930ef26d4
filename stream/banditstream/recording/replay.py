"""Replays a recording into a folder of results."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import orjson

from banditstream.errors import InputError
from banditstream.files import drafting
from banditstream.recording.driver import Driver
from banditstream.recording.folder import Recording, create_lines, file_of, write_lines
from banditstream.settings.sections import Role, Settings
from banditstream.sidecar.tally import Tally

STREAMS: dict[Role, str] = {"decisions": "decisions", "outcomes": "outcomes", "dead_letters": "dead-letters"}
REPORT, MODEL = "report.json", "model.npz"

_ALWAYS_COUNTED = "impressions decisions outcomes dead_letters clicks clicks_joined clicks_late clicks_orphan"
_TALLY_ROWS = 4096


def check_out(out: Path) -> None:
    """Raises `InputError` if results written there would replace recorded files."""
    if file_of(out, "impressions"):
        raise InputError(f"{out} holds a recording, which the results would overwrite: choose another folder")


def replay(
    recording: Recording,
    settings: Settings,
    out: Path,
    on_progress: Callable[[int], None] = lambda _: None,
) -> dict[str, Any]:
    """Returns the report. Earlier results in `out` are replaced, and only once all has gone well."""
    check_out(out)
    tally = Tally(settings.buckets.split)
    uncounted: list[bytes | None] = []

    with drafting(out) as draft, ExitStack() as stack:
        files = {role: stack.enter_context(create_lines(draft, name)) for role, name in STREAMS.items()}

        def emit(role: Role, values: Sequence[bytes | None]) -> None:
            write_lines(files[role], list(map(_with_line, values)) if role == "dead_letters" else values)
            if role == "outcomes":
                uncounted.extend(values)
            if len(uncounted) >= _TALLY_ROWS:
                tally.add(uncounted)
                uncounted.clear()

        driver = Driver(recording, settings, emit)
        agreement = driver.run(on_progress)
        tally.add(uncounted)
        counts = dict.fromkeys(_ALWAYS_COUNTED.split(), 0) | +driver.engine.counts
        report = tally.report(settings.placement) | {
            "counts": dict(sorted(counts.items())),
            "agreement": agreement,
        }
        options = orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
        (draft / REPORT).write_bytes(orjson.dumps(report, option=options))
        driver.standalone.model().save(draft / MODEL)
    return report


def _with_line(value: bytes | None) -> bytes:
    """A dead letter that names a file and a line in place of a topic and an offset."""
    letter = orjson.loads(value or b"")
    origin = {"cause": letter["cause"], "file": f"{letter.pop('topic')}.jsonl", "line": letter.pop("offset")}
    del letter["partition"], letter["key"]
    if "value" in letter:
        letter["value"] = letter["value"].rstrip("\r\n")
    return orjson.dumps(origin | letter | _recorded_cause(letter.get("value", "")))


def _recorded_cause(line: str) -> dict[str, Any]:
    """`record` saves a value that is not a JSON object as a dead letter, which has the true cause."""
    try:
        return {"cause": orjson.loads(line)["cause"]} if line.startswith('{"cause":') else {}
    except orjson.JSONDecodeError:
        return {}
