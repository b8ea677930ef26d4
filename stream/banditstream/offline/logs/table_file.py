"""A CSV file, a Parquet file or a data frame as a stream of frames, and its cells as ids and numbers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from banditstream import tables
from banditstream.arrays import Floats
from banditstream.errors import InputError
from banditstream.files import open_bytes
from banditstream.offline.logs.recognise import table_parts
from banditstream.offline.logs.table_sources import partition_values, polars_frame

LINE = "\0line"
_CELLS = 2_000_000  # in one frame
_MAX_ROWS = 32_768
_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


def open_tables(source: Any, expected: Sequence[str], header: Sequence[str] = ()) -> list[TableFile]:
    """A file, a data frame, or each part in a folder."""
    if isinstance(source, str | os.PathLike):
        source = Path(source)
    if not isinstance(source, Path):
        return [TableFile(polars_frame(source, expected), expected)]
    if not source.is_dir():
        return [TableFile(source, expected, header)]
    if not (parts := table_parts(source)):
        raise InputError(f"{source} is a folder without Parquet parts; name the CSV or Parquet files in it")
    return [TableFile(part, expected, header, partition_values(part, source)) for part in parts]


class TableFile:
    """`expected` helps to find the header row. `header` names the first columns of a file without one.

    `fixed` are further columns, with one value for all rows. Only a CSV file's cells have no types.
    """

    def __init__(
        self,
        source: Path | pl.DataFrame,
        expected: Sequence[str],
        header: Sequence[str] = (),
        fixed: Mapping[str, str | None] | None = None,
    ) -> None:
        self._frame = None if isinstance(source, Path) else source
        self.path = source if isinstance(source, Path) else Path("the data frame")
        self.is_file = self._frame is None
        self.has_types = not self.is_file or _is_parquet(self.path)
        self.unit = "row" if self.has_types else "line"
        if self.has_types:
            try:
                with ExitStack() as stack:
                    names = self._rows(stack).collect_schema().names()
            except pl.exceptions.PolarsError as error:
                raise self._unreadable(error) from None
            self._own = tables.Layout(self.path, "", 0, tuple(names), False)
        else:
            self._own = tables.read_layout(self.path, expected, header)
        self._fixed = {name: value for name, value in (fixed or {}).items() if self._own.find(name) is None}
        self.layout = replace(self._own, columns=(*self._own.columns, *self._fixed))
        self._widths_checked = self.has_types

    def frames(self, names: Sequence[str], optional: Sequence[str] = ()) -> Iterator[pl.DataFrame]:
        """These columns, and `LINE`. An `optional` one that the file lacks is null. No row is blank."""
        places = {name: self.layout.find(name) for name in optional}
        places |= {name: self.layout.require(name) for name in names}
        cells = [pl.nth(at + 1) for at in range(len(self._own.columns))]
        cells += [pl.lit(value, pl.String) for value in self._fixed.values()]
        columns = [
            (pl.lit(None, pl.String) if at is None else cells[at]).alias(n) for n, at in places.items()
        ]
        size = min(_MAX_ROWS, _CELLS // len(self.layout.columns) + 1)
        try:
            with ExitStack() as stack:
                rows = self._rows(stack).with_row_index(
                    LINE, self._own.header_line + self._own.blank_lines + 1
                )
                for frame in rows.collect_batches(chunk_size=size):
                    if not self.has_types:
                        frame = self._without_blank_rows(frame)
                    if len(frame):
                        yield frame.select(LINE, *columns)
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
            return frame.select(as_ids(pl.nth(frame.get_column_index(name)))).to_series()
        except pl.exceptions.PolarsError:
            raise self.wrong_type(frame[name]) from None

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
        def fit(part: pl.DataFrame) -> bool:
            cells = self.ids(part, name).drop_nulls().unique()
            return all(cell.casefold() in _TRUTH or tables.is_missing(cell) for cell in cells)

        return fit(frame.head(1)) and fit(frame)

    def _rare_number(self, cell: str) -> float | None:
        return np.nan if tables.is_missing(cell) else _TRUTH.get(cell.casefold(), self.layout.number(cell))

    def _rows(self, stack: ExitStack) -> pl.LazyFrame:
        """Polars gets the open file, as it takes only names that are UTF-8."""
        if self._frame is not None:
            return self._frame.lazy()
        file = stack.enter_context(self.path.open("rb"))
        if self.has_types:
            return pl.scan_parquet(file)
        return pl.scan_csv(
            file,
            has_header=False,
            separator=self._own.separator,
            eol_char=self._own.line_end,
            skip_lines=self._own.header_line + self._own.blank_lines,  # the first row read sets the width
            schema={f"column_{at + 1}": pl.String for at in range(len(self._own.columns))},
            raise_if_empty=False,
        )

    def _without_blank_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        last = max(at for at, name in enumerate(self._own.columns) if name) + 1
        if frame.select((pl.nth(last).str.strip_chars() != "").fill_null(False).all()).item():
            return frame
        frame = frame.filter(pl.any_horizontal(pl.exclude(LINE).str.strip_chars() != ""))
        if frame.to_series(last).has_nulls():  # an empty cell, or a row cut short?
            self._check_widths()
        return frame

    def _check_widths(self) -> None:
        """Polars is quick but names no line, so on any doubt the file is walked once by rows."""
        if not self._widths_checked:
            for _ in tables.rows(self._own):
                pass
            self._widths_checked = True

    def _unreadable(self, error: Exception) -> InputError:
        return InputError(f"{self.path} cannot be read: {str(error).strip().splitlines()[0][:200]}")


def as_ids(cells: pl.Expr) -> pl.Expr:
    return cells.cast(pl.String).str.strip_chars().str.replace(r"^(\d+)\.0+$", "$1").replace("", None)


def _is_parquet(path: Path) -> bool:
    with open_bytes(path) as file:
        return file.read(4) == b"PAR1"
