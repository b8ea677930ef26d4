"""A CSV or Parquet file as a stream of data frames, and its cells as ids and numbers."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np
import polars as pl

from banditstream import tables
from banditstream.arrays import Floats
from banditstream.errors import InputError
from banditstream.files import open_bytes

LINE = "\0line"
_CELLS = 2_000_000  # in one frame
_MAX_ROWS = 32_768
_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_LISTED = re.compile(r'"([^"]*)"|\'([^\']*)\'|([^\s,;|\[\]]+)')


class TableFile:
    """`expected` helps to find the header row. `header` names the first columns of a file without one."""

    def __init__(self, path: Path, expected: Sequence[str], header: Sequence[str] = ()) -> None:
        if path.is_dir():
            raise InputError(f"{path} is a folder; name the CSV or Parquet files in it")
        self.path = path
        with open_bytes(path) as file:
            head = file.read(1 << 16)
        self.is_parquet = head.startswith(b"PAR1")
        self._line_end = "\r" if b"\r" in head[:-1] and b"\n" not in head else "\n"
        self.unit = "row" if self.is_parquet else "line"
        if self.is_parquet:
            try:
                self.layout = tables.Layout(path, "", 0, tuple(pl.read_parquet_schema(path)), False)
            except pl.exceptions.PolarsError as error:
                raise self._unreadable(error) from None
        else:
            self.layout = _headerless(path, header) if header else tables.read_layout(path, expected)
        # Polars takes the width from the first row that it reads, which must not be blank.
        below = head.splitlines()[self.layout.header_line :] if not self.is_parquet else []
        self._skipped = self.layout.header_line + len(list(takewhile(lambda line: not line.strip(), below)))
        self._widths_checked = self.is_parquet

    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        """These columns, and `LINE`. A CSV file's cells are text, and its blank rows are passed over."""
        places = {name: self.layout.require(name) for name in names}
        size = min(_MAX_ROWS, _CELLS // len(self.layout.columns) + 1)
        try:
            for frame in self._scan().collect_batches(chunk_size=size):
                if not self.is_parquet:
                    frame = self._without_blank_rows(frame)
                if len(frame):
                    yield frame.select(LINE, *(pl.nth(at + 1).alias(name) for name, at in places.items()))
        except pl.exceptions.PolarsError as error:
            self._check_widths()
            raise self._unreadable(error) from None

    def refusal(self, frame: pl.DataFrame, row: int, cause: str) -> InputError:
        return InputError(f"{self.path}, {self.unit} {frame[LINE][row]}: {cause}")

    def wrong_type(self, column: pl.Series) -> InputError:
        return InputError(f"{self.path}: column {column.name!r} holds {column.dtype}, not single values")

    def ids(self, frame: pl.DataFrame, name: str) -> pl.Series:
        """As text, with null for an empty cell. 7, 7.0 and "7" are one id."""
        try:
            text = frame[name].cast(pl.String).str.strip_chars()
        except pl.exceptions.PolarsError:
            raise self.wrong_type(frame[name]) from None
        return text.str.replace(r"^(\d+)\.0+$", "$1").replace("", None)

    def numbers(self, frame: pl.DataFrame, name: str) -> Floats:
        """With NaN for a missing value. Any other cell that is not a number is refused."""
        values, wrong = self.try_numbers(frame, name)
        for row in wrong[:1]:
            raise self.refusal(frame, row, f"{name} is {frame[name][row]!r:.40}, which is not a number")
        return values

    def try_numbers(self, frame: pl.DataFrame, name: str) -> tuple[Floats, list[int]]:
        """The numbers, with NaN for the others, and the rows that are neither numbers nor missing."""
        column = frame[name]
        if column.dtype.is_numeric() or column.dtype == pl.Boolean:
            return column.cast(pl.Float64).to_numpy(), []
        text = column if column.dtype == pl.String else self.ids(frame, name)
        if self.layout.decimal_comma:
            numbers = (
                text.str.replace(".", "?", literal=True).str.replace(",", ".").cast(pl.Float64, strict=False)
            )
        else:
            numbers = text.cast(pl.Float64, strict=False)
        values = numbers.to_numpy(writable=True)
        rows = (numbers.is_null() & text.is_not_null()).arg_true().to_numpy()
        cells = [cell.strip() for cell in text.gather(rows)]
        meanings = {cell: self._rare_number(cell) for cell in set(cells)}
        values[rows] = np.array([meanings[cell] for cell in cells], np.float64)
        return values, [int(row) for row, cell in zip(rows, cells, strict=True) if meanings[cell] is None]

    def holds_booleans(self, frame: pl.DataFrame, name: str) -> bool:
        cells = self.ids(frame, name).drop_nulls().unique()
        return all(cell.casefold() in _TRUTH or tables.is_missing(cell) for cell in cells)

    def _rare_number(self, cell: str) -> float | None:
        return np.nan if tables.is_missing(cell) else _TRUTH.get(cell.casefold(), self.layout.number(cell))

    def _scan(self) -> pl.LazyFrame:
        if self.is_parquet:
            rows = pl.scan_parquet(self.path, glob=False)
        else:
            rows = pl.scan_csv(
                self.path,
                glob=False,
                has_header=False,
                separator=self.layout.separator,
                eol_char=self._line_end,
                skip_lines=self._skipped,
                schema={f"column_{at + 1}": pl.String for at in range(len(self.layout.columns))},
                raise_if_empty=False,
            )
        return rows.with_row_index(LINE, self._skipped + 1)

    def _without_blank_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        last = max(at for at, name in enumerate(self.layout.columns) if name) + 1
        if frame.select((pl.nth(last).str.strip_chars() != "").fill_null(False).all()).item():
            return frame
        frame = frame.filter(pl.any_horizontal(pl.exclude(LINE).str.strip_chars() != ""))
        if frame.to_series(last).has_nulls():  # an empty cell, or a row cut short?
            self._check_widths()
        return frame

    def _check_widths(self) -> None:
        """Polars is quick but names no line, so on any doubt the file is walked once by rows."""
        if not self._widths_checked:
            for _ in tables.rows(self.layout):
                pass
            self._widths_checked = True

    def _unreadable(self, error: Exception) -> InputError:
        return InputError(f"{self.path} cannot be read: {str(error).strip().splitlines()[0][:200]}")


def listed(cell: str, absent: Sequence[str] = ()) -> list[str]:
    """The items of a list in a cell: in quotes, or between spaces, commas, `;` or `|` and not `absent`."""
    return ["".join(forms) for forms in _LISTED.findall(cell) if forms[-1] not in absent]


def _headerless(path: Path, header: Sequence[str]) -> tables.Layout:
    """Columns past those that `header` names are x1, x2 and so on. Spaces may separate them."""
    with open_bytes(path) as file:
        head = file.read(1 << 20).decode(errors="replace")
    line = head.lstrip().partition("\n")[0].rstrip("\r")
    separator = next((mark for mark in "\t;," if mark in line), " ")
    cells = line.split(separator)
    if len(cells) < len(header):
        raise InputError(
            f"{path} starts with a row of {len(cells)} cells, but the header names {len(header)}"
        )
    others = [f"x{at}" if cell else "" for at, cell in enumerate(cells[len(header) :], 1)]
    blank_lines = head[: -len(head.lstrip())].count("\n")
    return tables.Layout(path, separator, blank_lines, (*header, *others), separator != "," and "," in line)
