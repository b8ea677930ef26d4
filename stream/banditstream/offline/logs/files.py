"""Files of lines, plain or gzip, read in bounded memory."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import TypeVar

import msgspec

from banditstream.errors import InputError

_MAX_LINE_MB = 4
_BLOCK_BYTES = 2 * _MAX_LINE_MB << 20

Record = TypeVar("Record")


@contextmanager
def open_bytes(path: Path) -> Iterator[BufferedIOBase]:
    """The file, unpacked if its name ends in .gz, and past any UTF-8 byte order mark."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            if file.read(3) != b"\xef\xbb\xbf":
                file.seek(0)
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is not a complete gzip file: {error}") from None


def whole_lines(path: Path) -> Iterator[memoryview]:
    """Blocks that end with a newline. Each is overwritten by the next."""
    buffer = bytearray(_BLOCK_BYTES + 1)
    view, kept = memoryview(buffer), 0
    with open_bytes(path) as file:
        while size := file.readinto(view[kept:_BLOCK_BYTES]):
            end = buffer.rfind(b"\n", 0, kept + size) + 1
            kept += size - end
            if kept > _MAX_LINE_MB << 20:
                raise InputError(f"{path} has a line of over {_MAX_LINE_MB} MB")
            yield view[:end]
            buffer[:kept] = buffer[end : end + kept]
    if kept:
        buffer[kept] = ord("\n")
        yield view[: kept + 1]


def json_lines(path: Path, kind: type[Record]) -> Iterator[tuple[list[int], list[Record]]]:
    """Runs of records with their line numbers. Blank lines are passed over."""
    decode = msgspec.json.Decoder(kind, strict=False).decode
    first = 1
    for block in whole_lines(path):
        lines = bytes(block).split(b"\n")[:-1]
        numbers = [number for number, line in enumerate(lines, first) if line and not line.isspace()]
        records: list[Record] = []
        try:
            records.extend(decode(lines[number - first]) for number in numbers)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f"{path}, line {numbers[len(records)]}: {error}") from None
        first += len(lines)
        yield numbers, records


def plain_or_gzip(folder: Path, name: str) -> Path | None:
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)
