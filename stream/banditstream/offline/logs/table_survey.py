"""One pass over a table's feature columns, to see what kind each is, wherever its values first occur."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl

from banditstream import tables
from banditstream.arrays import Floats
from banditstream.offline.logs.table_file import TableFile

_FITTED_ROWS = 2048


class ColumnSurvey:
    """`booleans` are among the `numeric` columns. The last three facts hold only if all are numeric."""

    def __init__(self, files: Sequence[TableFile], columns: Sequence[str]) -> None:
        self.everywhere = all(file.layout.find(name) is not None for file in files for name in columns)
        self.numeric, self.booleans, self.empty = set(columns), set(columns), set(columns)
        self.spans_constant, self.only_flags, self.has_zero_row = True, True, False
        self._lead: Counter[str] = Counter()  # of numbers over other cells
        self._weights: Floats | None = None
        for file in files:
            for frame in file.frames((), columns):
                numbers = [self._numbers(file, frame, name) for name in columns if name in self.numeric]
                if not self.numeric:
                    return
                if len(self.numeric) == len(columns):
                    self._look_at(np.array(numbers).T)

    def _numbers(self, file: TableFile, frame: pl.DataFrame, name: str) -> Floats | None:
        """A mistyped cell or thousands marks must be reported, and not turn the column into a category."""
        if not frame[name].dtype.is_nested():
            values, wrong = file.try_numbers(frame, name)
            self._lead[name] += int(np.count_nonzero(~np.isnan(values))) - len(wrong)
            if wrong or not np.isnan(values).all():
                self.empty.discard(name)
            if self._lead[name] >= 0 or all(
                map(tables.resembles_number, file.ids(frame, name).gather(wrong))
            ):
                if name in self.booleans and not file.holds_booleans(frame, name):
                    self.booleans.remove(name)
                return values
        self.numeric.remove(name)
        self.empty.discard(name)
        self.booleans.discard(name)
        return None

    def _look_at(self, matrix: Floats) -> None:
        self.has_zero_row |= not matrix.any(axis=1).all()
        self.only_flags = self.only_flags and bool(((matrix == 0) | (np.abs(matrix) == 1)).all())
        if self.spans_constant and np.isfinite(matrix).all():
            if self._weights is None:
                sample = matrix[:: len(matrix) // _FITTED_ROWS + 1]
                self._weights = np.linalg.lstsq(sample, np.ones(len(sample)))[0].astype(np.float64)
            self.spans_constant = bool(np.allclose(matrix @ self._weights, 1, atol=1e-3))
