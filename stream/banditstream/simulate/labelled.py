"""A labelled table as traffic: each class is an arm, and a row clicks only on its own class."""

import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from banditstream import tables
from banditstream.arrays import Floats, Ints
from banditstream.errors import InputError
from banditstream.simulate.source import Source, Visits

_MAX_CLASSES = 10_000
_MAX_WIDTH = 1023
_WITH_UNIT = re.compile(r"([$€£¥]?)\s*([-+]?[\d.,]+)\s*([^\d\s]{0,5})")

Column = list[float | None] | list[str | None]


class LabelledTable(NamedTuple):
    """`columns` holds the features by name: numbers, or text for categories. None is a missing cell."""

    classes: list[str]
    labels: Ints
    columns: dict[str, Column]

    def records(self) -> list[dict[str, float | str | None]]:
        """Each row's features as an object, for a feature schema."""
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*self.columns.values(), strict=True)]

    def matrix(self) -> Floats:
        """Each row as a vector, with no constant: numbers unscaled (missing is 0), categories one-hot."""
        categories = {
            name: sorted({cell for cell in cells if isinstance(cell, str)})
            for name, cells in self.columns.items()
        }
        if (width := sum(len(values) or 1 for values in categories.values())) > _MAX_WIDTH:
            widest = max(categories, key=lambda name: len(categories[name]))
            raise InputError(
                f"the table needs {width:,} numbers a row and the limit is {_MAX_WIDTH:,} (column {widest} "
                f"has {len(categories[widest]):,} categories): describe the columns in [features.context]"
            )
        return np.column_stack(
            [
                np.array(cells, object)[:, None] == np.array(categories[name], object)
                if categories[name]
                else np.nan_to_num(np.array(cells, np.float64))
                for name, cells in self.columns.items()
            ]
        ).astype(np.float64)


def read_labelled(path: Path, label: str | None = None) -> LabelledTable:
    """Read a CSV file whose class is in the column `label`, by default the first named one."""
    layout = tables.read_layout(path, [label] if label else [])
    named = [at for at, name in enumerate(layout.columns) if name]
    target = layout.require(label) if label else named[0]
    numbered = list(tables.rows(layout))
    if not numbered or len(named) < 2:
        raise InputError(f"{path} needs rows with a label and at least one feature")
    lines = [line for line, _ in numbered]
    cells = [_one_spelling(column) for column in zip(*(row for _, row in numbered), strict=True)]
    if "" in cells[target]:
        raise InputError(f"{path}, line {lines[cells[target].index('')]}: {layout.columns[target]} is empty")
    if cells[target].index(last := cells[target][-1]) == len(lines) - 1 and last.casefold().startswith(
        "total"
    ):
        raise InputError(f"{path}, line {lines[-1]}: this looks like a row of totals; remove it")
    classes, labels = np.unique(cells[target], return_inverse=True)
    if not 2 <= len(classes) <= _MAX_CLASSES:
        raise InputError(
            f"{path}: column {layout.columns[target]} has {len(classes):,} classes, and 2 to "
            f"{_MAX_CLASSES:,} are needed. Name the label's column with --label"
        )
    columns = {layout.columns[at]: _column(layout, at, cells[at], lines) for at in named if at != target}
    return LabelledTable(classes.tolist(), labels, columns)


def _one_spelling(cells: tuple[str, ...]) -> list[str]:
    """Words that differ only in case or Unicode form take their commonest spelling; letters do not."""
    commonest: dict[str, str] = {}
    spelling = {}
    for cell, _ in Counter(cells).most_common():
        word = unicodedata.normalize("NFKC", cell)
        spelling[cell] = commonest.setdefault(word.casefold() if len(word) > 1 else word, cell)
    return [spelling[cell] for cell in cells]


def _column(layout: tables.Layout, at: int, cells: list[str], lines: list[int]) -> Column:
    present = {cell for cell in set(cells) if not tables.is_missing(cell)}
    amounts = {cell: match for cell in present if (match := _WITH_UNIT.fullmatch(cell))}
    one_unit = len(amounts) == len(present) and len({match.group(1, 3) for match in amounts.values()}) == 1
    numbers = {
        cell: number
        for cell in present
        if (number := layout.number(amounts[cell][2] if one_unit else cell)) is not None
    }
    if len(numbers) == len(present):
        return [numbers.get(cell) for cell in cells]
    others = present - numbers.keys()
    most_are_numbers = 2 * sum(cell in numbers for cell in cells) > len(cells)
    if (most_are_numbers and len(numbers) > 2 * len(others)) or all(map(tables.resembles_number, others)):
        line, cell = next((n, c) for n, c in zip(lines, cells, strict=True) if c in others)
        raise InputError(
            f"{layout.path}, line {line}: {layout.columns[at]} is {cell[:40]!r}, among numbers. "
            "Write a plain number such as 1234.5, or leave the cell empty"
        )
    return [cell if cell in present else None for cell in cells]


class LabelledSource(Source):
    """Visits walk a seeded shuffle of the rows, again and again. A visit's user is its row's number.

    `contexts` has a row for each of the table's, such as `table.matrix()`. Arms have only a constant.
    """

    def __init__(
        self, table: LabelledTable, contexts: Floats, *, arm_dim: int = 0, slots: int = 1, seed: int = 0
    ) -> None:
        super().__init__(len(table.classes), slots, seed)
        self.table, self.contexts, self._arm_dim = table, contexts, arm_dim
        self._numbers = {name: number for number, name in enumerate(table.classes)}
        self._order = np.random.default_rng(seed).permutation(len(table.labels))

    def visits(self, numbers: Ints) -> Visits:
        rows = self._order[numbers % len(self._order)]
        return Visits(numbers, rows, self.contexts[rows], np.zeros_like(numbers))

    def probabilities(self, visits: Visits, arms: Ints) -> Floats:
        return np.asarray(arms == self.table.labels[visits.users, None], np.float64)

    def arm_ids(self, arms: Ints) -> list[str]:
        return [self.table.classes[arm] for arm in arms.tolist()]

    def arm_number(self, arm_id: str) -> int:
        return self._numbers.get(arm_id, -1)

    def arm_features(self, arms: Ints) -> Floats:
        return np.tile(np.eye(1, self._arm_dim), (len(arms), 1))
