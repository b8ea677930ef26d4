"""pandas and Polars must read alike."""

import subprocess
import sys
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest

from banditstream import frames
from banditstream.errors import InputError

TABLE = {
    "age": [30, None, 5],
    "city": ["Oslo", "Lima", None],
    "new": [True, False, None],
    "tags": [["a"], [], None],
}
each_library = pytest.mark.parametrize(
    "make",
    [
        pl.DataFrame,
        lambda table: pd.DataFrame(table, index=[7, 7, 0]),
        lambda table: pd.DataFrame(table, index=["c", "b", "a"]).convert_dtypes(),
    ],
    ids=["polars", "pandas", "pandas-nullable"],
)


@each_library
def test_columns_go_by_name_and_rows_by_position(make):
    frame = make(TABLE)
    assert frames.names(frame) == list(TABLE)
    assert {name: frames.cells(frames.column(frame, name)) for name in TABLE} == TABLE
    np.testing.assert_array_equal(frames.numbers(frame, ["new", "age"]), [[1, 30], [0, np.nan], [np.nan, 5]])
    assert frames.records(frame)[1:] == [{"city": "Lima", "new": False, "tags": []}, {"age": 5}]


@each_library
def test_frames_and_series_are_told_from_other_values(make):
    frame = make({"columns": [1, 2, 3], "to_list": [1, 2, 3]})
    values = [frame, frame["columns"], np.ones(3), [1], {"columns": 1}, "log.csv"]
    assert [frames.is_frame(value) for value in values] == [True] + [False] * 5
    assert [frames.is_series(value) for value in values] == [False, True] + [False] * 4


@each_library
@pytest.mark.parametrize("name", ["city", "tags", "day", "absent"])
def test_a_column_that_is_not_numbers_is_named(make, name):
    with pytest.raises(InputError, match=f"column '{name}'"):
        frames.numbers(make(TABLE | {"day": [date(2026, 1, 1)] * 3}), ["age", name])


def test_labels_are_read_as_text_and_must_differ():
    assert frames.numbers(pd.DataFrame([[1, 2]]), ["1", "0"]).tolist() == [[2, 1]]
    with pytest.raises(InputError, match="two columns are named '1'"):
        frames.names(pd.DataFrame([[1, 2]], columns=[1, "1"]))


def test_neither_library_is_imported():
    code = "import sys, banditstream.frames; assert not {'pandas', 'polars'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
