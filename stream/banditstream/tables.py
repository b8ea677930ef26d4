"""The one place that opens a user's CSV or TSV file, plain or gzip, as people and spreadsheets save it."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import BinaryIO, cast

from banditstream.errors import InputError
from banditstream.files import open_bytes

_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 200
_MAX_LINE = 1 << 20
MISSING = {"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"}
_COMMA_DECIMAL = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,.'\s])\d{3}(\1\d{3})?([.,]\d+)?")


@dataclass(frozen=True)
class Layout:
    """How a file is laid out. Its rows start after physical line `header_line`, counted from 1, and
    `blank_lines` more.

    `columns` are the header's cells, trimmed; one without a name is "". With `decimal_comma`,
    numbers are written 0,5.
    """

    path: Path
    separator: str
    header_line: int
    columns: tuple[str, ...]
    decimal_comma: bool
    blank_lines: int = 0
    line_end: str = "\n"

    def find(self, name: str) -> int | None:
        """The position of a column, whatever its letter case and spacing."""
        return self._places.get(key(name))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {key(name): at for at, name in reversed(list(enumerate(self.columns)))}

    def require(self, name: str) -> int:
        if (at := self.find(name)) is None:
            raise InputError(f"{self.path} has no column {name!r}; it has {', '.join(self.columns[:30])}")
        return at

    def number(self, cell: str) -> float | None:
        """The finite number in `cell`, or None."""
        if self.decimal_comma and "." in cell:
            return None  # 1.234 may be a thousand and more
        return _number(cell.replace(",", ".") if self.decimal_comma else cell)


def key(name: str) -> str:
    """What two spellings of one column name have in common."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING


def resembles_number(cell: str) -> bool:
    """Whether it has thousands marks or a decimal comma. If it cannot be read, it is no category either."""
    return bool(_GROUPED.fullmatch(cell) or _COMMA_DECIMAL.fullmatch(cell))


def read_layout(path: Path, expected: Sequence[str] = (), header: Sequence[str] = ()) -> Layout:
    """Find the separator and the header, below any title or blank rows. Raises `InputError`.

    `expected` names columns that the header may have, which tells it from a title of the same width.
    For a file without one, `header` names the first columns. The others are then x1, x2 and so on, and
    spaces may separate them.
    """
    with open_lines(path) as lines:
        sample = list(islice(lines, _SAMPLE_LINES))
        separator = max(_SEPARATORS, key=lambda mark: _regularity(sample, mark))
        if header and all(separator not in line or _is_spaced_numbers(line) for line in sample):
            separator = " "
        records = list(_records(sample, separator))
    if not records:
        raise InputError(f"{path} is empty")
    line, columns = (0, _named(path, records[0][1], header)) if header else _header(path, records, expected)
    cells = [cell for number, row in records if number > line for cell in row]
    return Layout(
        path,
        separator,
        line,
        tuple(columns),
        _uses_decimal_comma(cells, separator),
        len(list(takewhile(str.isspace, sample[line:]))),
        "\r" if sample[0].endswith("\r") else "\n",
    )


def _is_spaced_numbers(line: str) -> bool:
    """Then its commas are decimal ones."""
    words = line.strip().split(" ")
    return len(words) > 1 and all(
        _number(word) is not None or _COMMA_DECIMAL.fullmatch(word) for word in words
    )


def _named(path: Path, cells: list[str], header: Sequence[str]) -> list[str]:
    if len(cells) < len(header):
        raise InputError(
            f"{path} starts with a row of {len(cells)} cells, but the header names {len(header)}"
        )
    return [*header, *(f"x{at}" if cell else "" for at, cell in enumerate(cells[len(header) :], 1))]


def _header(
    path: Path, records: list[tuple[int, list[str]]], expected: Sequence[str]
) -> tuple[int, list[str]]:
    wanted = {key(name) for name in expected}
    width = _usual_width(records)
    used = len({at for _, cells in records for at, cell in enumerate(cells[:width]) if cell})
    headers = [
        at
        for at, (_, cells) in enumerate(records)
        if (len(cells) >= used and sum(map(bool, cells)) > used // 2) or wanted.intersection(map(key, cells))
    ]
    first = max(headers, key=lambda at: len(wanted.intersection(map(key, records[at][1]))), default=0)
    line, columns = records[first]
    if all(_number(name.replace(",", ".")) is not None for name in columns if name):
        raise InputError(f"{path}, line {line}: these are numbers; put a row of column names above them")
    repeated, count = Counter(key(name) for name in columns if name).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path}, line {line}: the column names hold {repeated!r} {count} times")
    return line, columns


def rows(layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank: its line number, and one trimmed cell for each column."""
    width = len(layout.columns)
    named = max(at for at, name in enumerate(layout.columns) if name) + 1
    with open_lines(layout.path) as lines:
        for line, cells in _records(lines, layout.separator):
            if line <= layout.header_line:
                continue
            if len(cells) < named or any(cells[width:]):
                raise InputError(f"{layout.path}, line {line}: {len(cells)} cells under a header of {width}")
            yield line, cells if len(cells) == width else (cells + [""] * width)[:width]


@contextmanager
def open_lines(path: Path) -> Iterator[Iterator[str]]:
    """A text file's lines, whatever they end in. Any fault of the file is an `InputError`."""

    def bounded(line: str) -> str:
        if len(line) == _MAX_LINE:
            raise InputError(f"{path} has a line of over {_MAX_LINE:,} characters")
        return line

    try:
        with open_bytes(path) as raw, io.TextIOWrapper(cast(BinaryIO, raw), "utf-8", newline="") as file:
            yield map(bounded, iter(lambda: file.readline(_MAX_LINE), ""))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV ({error}): look for a quote that is not closed") from None


def _records(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for record in reader:
        cells = [cell.strip() for cell in record]
        if any(cells):
            yield reader.line_num, cells


def _usual_width(records: list[tuple[int, list[str]]]) -> int:
    widths = Counter(len(cells) for _, cells in records)
    return max(widths, key=lambda width: (widths[width] * (width > 1), width), default=0)


def _regularity(sample: list[str], separator: str) -> tuple[float, int, int]:
    """Higher for a separator that splits the rows evenly, leaves fewer quotes in cells, and finds more."""
    try:
        records = list(_records(sample, separator))
    except csv.Error:  # a wide row, unsplit, is one overlong cell
        return 0, 0, 0
    width = _usual_width(records)
    even = sum(len(cells) == width > 1 for _, cells in records) / max(len(records), 1)
    return even, -sum(cell.count('"') for _, cells in records for cell in cells), width


def _uses_decimal_comma(cells: list[str], separator: str) -> bool:
    """Only with semicolons is 1,234 taken for a decimal without another number to show it."""
    commas = [cell for cell in cells if _COMMA_DECIMAL.fullmatch(cell)]
    if any("." in cell and _number(cell) is not None for cell in cells):
        return False
    return any(separator == ";" or not _MAYBE_THOUSANDS.fullmatch(cell) for cell in commas)


def _number(cell: str) -> float | None:
    try:
        number = float(cell.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in cell else None
