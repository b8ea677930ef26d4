"""Files of lines, plain or gzip, read in bounded memory."""

from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from banditstream.errors import InputError
from banditstream.files import open_bytes

_MAX_LINE_MB = 4
_BLOCK_BYTES = 2 * _MAX_LINE_MB << 20


def whole_lines(path: Path) -> Iterator[memoryview]:
    """Blocks that end with a newline. Each is overwritten by the next."""
    buffer = bytearray(_BLOCK_BYTES + 1)
    view, kept = memoryview(buffer), 0
    with open_bytes(path) as file:
        while True:
            size = kept + file.readinto(view[kept:_BLOCK_BYTES])
            end = buffer.rfind(b"\n", 0, size) + 1
            if (kept := size - end) > _MAX_LINE_MB << 20:
                raise InputError(f"{path} has a line of over {_MAX_LINE_MB} MB")
            if size < _BLOCK_BYTES:  # the last block, whose last line may lack its newline
                buffer[size] = ord("\n")
                yield view[: size + bool(kept)]
                return
            yield view[:end]
            buffer[:kept] = buffer[end:size]


def marks_in(paths: Sequence[Path], marks: Sequence[bytes]) -> set[bytes]:
    """Those that stand anywhere in these files, found in one pass."""
    found: set[bytes] = set()
    for text in (bytes(block) for path in paths for block in whole_lines(path)):
        found.update([mark for mark in marks if mark not in found and mark in text])
    return found


def json_lines[Record](
    path: Path, kind: type[Record], having: bytes = b"", only: Callable[[bytes], object] | None = None
) -> Iterator[tuple[list[int], list[Record]]]:
    """Runs of records with their line numbers. Blank lines are passed over.

    So are runs without the bytes `having`, at little cost, and lines that fail the test `only`.
    """
    decode = msgspec.json.Decoder(kind, strict=False).decode
    first = 1
    for block in whole_lines(path):
        text = bytes(block)
        if having not in text:
            first += text.count(b"\n")
            continue
        lines = text.splitlines()
        numbers = [number for number, line in enumerate(lines, first) if line and not line.isspace()]
        if only:
            numbers = [number for number in numbers if only(lines[number - first])]
        records: list[Record] = []
        try:
            # Files that were joined together keep their byte order marks.
            records.extend(decode(lines[number - first].removeprefix(BOM_UTF8)) for number in numbers)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            number = numbers[len(records)]
            raise InputError(f"{path}, line {number}: {error}{_advice(lines[number - first])}") from None
        first += len(lines)
        yield numbers, records


def _advice(line: bytes) -> str:
    if b"\0" in line[:8]:
        return ". Save the file as UTF-8"
    if line.lstrip().startswith(b"[") or line.strip() == b"{":
        return ". Each line must hold one whole object, as `jq -c` writes them, and no list around them"
    return ""
