"""A recording's folder: its files, its manifest, and how such a folder is written."""

import gzip
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedIOBase
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from banditstream.errors import InputError
from banditstream.features.survey import usual_form
from banditstream.files import open_bytes, plain_or_gzip
from banditstream.formats.events import Arm, Candidate, Impression, decode
from banditstream.recording import dating
from banditstream.recording.lines import UNREADABLE, Lines, read_lines
from banditstream.recording.timeline import Timeline
from banditstream.settings.sections import Join, Role

MANIFEST, VERSION = "manifest.json", 1
ROLES: tuple[Role, ...] = ("arms", "impressions", "clicks", "decisions", "outcomes")

_LAST_MS = 3_471_292_800_000  # the start of 2080
_REACH_MS = 5 * 365 * 86_400_000


class Manifest(msgspec.Struct):
    version: int
    recorded: int | None = None
    since: int | None = None
    until: int | None = None
    lines: dict[str, int] = {}


class Recording(NamedTuple):
    """Each file in order of time. Events dated over a day after `present_ms` are in the future."""

    arms: Timeline
    impressions: Timeline
    clicks: Timeline
    decisions: Timeline
    impression_times: dating.ImpressionTimes
    present_ms: int


@contextmanager
def open_recording(
    folder: Path, join: Join, *, decisions: bool = True, on_progress: Callable[[int], None] = lambda _: None
) -> Iterator[Recording]:
    """Sort the files into temporary ones. `on_progress` gets the number of lines read so far."""
    manifest = _read_manifest(folder / MANIFEST)
    for role in ("impressions", "arms"):
        if not file_of(folder, role):
            raise InputError(f"{folder} has no {role}.jsonl, so it is not a recording")
    count = 0

    def blocks(role: Role) -> Iterator[Lines]:
        nonlocal count
        path = file_of(folder, role)
        for lines in read_lines(path) if path else ():
            count += lines.size
            on_progress(count)
            yield lines

    with ExitStack() as stack:

        def in_order(dated: Iterable[Lines]) -> Timeline:
            return Timeline(dated, stack.enter_context(tempfile.TemporaryFile()))

        impressions = in_order(dating.date_impressions(blocks("impressions"), _LAST_MS))
        times = dating.ImpressionTimes(impressions, join.open_ms)
        # The wall clock must not reach a replay's output, so the recording itself says what time it is.
        present_ms = manifest.recorded or min((impressions.middle_ms() or _LAST_MS) + _REACH_MS, _LAST_MS)
        yield Recording(
            in_order(dating.date_arms(blocks("arms"))),
            impressions,
            in_order(dating.date_clicks(blocks("clicks"), times)),
            in_order(dating.date_decisions(blocks("decisions"), times) if decisions else ()),
            times,
            present_ms,
        )


def has_only_vectors(folder: Path) -> bool:
    """Whether most of the first impressions have a list as their context, and only ids as candidates."""
    path, votes = file_of(folder, "impressions"), 0
    for lines in islice(read_lines(path) if path else (), 1):
        for value in lines.values():
            with suppress(*UNREADABLE):
                event = decode(Impression, value)
                plain = isinstance(event.context, list) and Candidate not in map(type, event.candidates or ())
                votes += 1 if plain else -1
    return votes > 0


def usual_features(folder: Path, side: str, max_columns: int) -> int | dict[str, Any] | None:
    """The `usual_form` of a recording's contexts, or of its arms' features. Faulty lines play no part."""
    path = file_of(folder, "arms" if side == "arm" else "impressions")

    def values(lines: Lines) -> Iterator[Any]:
        for value in lines.values():
            with suppress(*UNREADABLE):
                if side == "context":
                    yield decode(Impression, value).context
                elif not (arm := decode(Arm, value)).retired:
                    yield arm.features

    return usual_form((list(values(lines)) for lines in (read_lines(path) if path else ())), max_columns)


def file_of(folder: Path, role: str) -> Path | None:
    return plain_or_gzip(folder, f"{role}.jsonl")


def _read_manifest(path: Path) -> Manifest:
    if not path.exists():
        return Manifest(VERSION)
    try:
        with open_bytes(path) as file:
            fields = msgspec.json.decode(file.read(1 << 20), type=dict)
        if isinstance(version := fields.get("version"), int) and version > VERSION:
            raise InputError(
                f"{path.parent} is a version {version} recording, and this banditstream reads up to "
                f"version {VERSION}: upgrade it"
            )
        return msgspec.convert(fields, Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}); a recording also works without it") from None


def create_lines(folder: Path, name: str, compress: bool = False) -> BufferedIOBase:
    if compress:
        return gzip.GzipFile(folder / f"{name}.jsonl.gz", "xb", compresslevel=3, mtime=0)
    return (folder / f"{name}.jsonl").open("xb")


def write_lines(file: BufferedIOBase, values: Sequence[bytes | None]) -> None:
    if values:
        file.write(b"\n".join([*filter(None, values), b""]))
