"""Under one schema, the same data gives the same vector from a table as from events."""

import pytest

from banditstream.errors import InputError
from banditstream.features.encoders import Named
from banditstream.offline.logs import LogOptions, open_log
from banditstream.settings import parse_settings
from tests import needs

pl = needs.module("polars", "offline")

HASHED = {"type": "hashed", "buckets": 1000}
LISTED = ["a", "b", "it's", "a, b", "[deleted]", "007", "1.10", 1, -2, 1.5, 0.1, True, False]


def csv(folder, *cells, separator=","):
    frame = pl.DataFrame({"arm": "a", "reward": 1, "x": cells})
    frame.write_csv(folder / "log.csv", separator=separator)
    return folder / "log.csv"


def parquet(folder, column):
    pl.DataFrame({"arm": "a", "reward": 1, "x": column}).write_parquet(folder / "log.parquet")
    return folder / "log.parquet"


def opened(path, field=None):
    settings = field and parse_settings({"features": {"context": {"x": field}}})
    return open_log(path, options=LogOptions(uniform=True, settings=settings))


def assert_as_events(path, field, values):
    expected, causes = Named({"x": field}).encode([{"x": value} for value in values])
    assert not causes and expected[:, 1:].any()
    [batch] = opened(path, field)
    assert batch.contexts.tolist() == expected.tolist()


@pytest.mark.parametrize("field", [HASHED, LISTED])
@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ('["a","b"]', ["a", "b"]),
        ("['a', 'b']", ["a", "b"]),
        ("['a' 'b']", ["a", "b"]),
        ("""["it's", 'a, b']""", ["it's", "a, b"]),
        ("[1.0, true, null]", [1, True]),
        ("['a', None, nan]", ["a"]),
        ("[deleted]", "[deleted]"),
        ("a, b", "a, b"),
        ("True", True),
        ("FALSE", False),
        ("1.0", 1),
        ("-2.0", -2),
        ("1.5", 1.5),
        ("1.10", "1.10"),
        ("007", "007"),
    ],
)
def test_a_csv_cell_is_the_value_that_was_saved(tmp_path, field, cell, value):
    assert_as_events(csv(tmp_path, cell, "[]", None), field, [value, [], None])


def test_a_listed_category_is_taken_as_it_is_written(tmp_path):
    cells = ["1.0", "True", "1", '["a"]']
    assert_as_events(csv(tmp_path, *cells), [*cells, True, "a"], cells)


def test_a_listed_number_is_found_in_any_spelling(tmp_path):
    assert_as_events(csv(tmp_path, "1.50"), LISTED, [1.5])
    for field in (LISTED, HASHED):
        assert_as_events(csv(tmp_path, "1,5", "1,0", separator=";"), field, [1.5, 1])


def test_a_hashed_cell_that_could_be_text_is_noted(tmp_path):
    log = opened(csv(tmp_path, "1.0", "1.0", "1", "a"), HASHED)
    assert log.summary.rows == 4
    assert log.notes == ["cells of 'x' such as 1.0 or True, hashed as numbers or booleans and not as text: 2"]


@pytest.mark.parametrize("field", [HASHED, [*LISTED, "1.0", "True", ""]])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([["a", "b"], [], None, ["a", None]], pl.List(pl.String)),
        ([[1, -2]], pl.Array(pl.Int64, 2)),
        ([[1.0, 1.5]], pl.List(pl.Float64)),
        (["1.0", "True", "", None], pl.String),
        (["1.0", "a"], pl.Categorical),
        ([1.0, 0.1, -2.0, None], pl.Float32),
        ([True, False, None], pl.Boolean),
    ],
)
def test_a_parquet_column_keeps_its_type(tmp_path, field, values, dtype):
    assert_as_events(parquet(tmp_path, pl.Series(values, dtype=dtype)), field, values)


def test_lists_of_labels_get_a_proposal_and_other_lists_are_refused(tmp_path):
    for path in (csv(tmp_path, '["a", "b"]', '["c"]'), parquet(tmp_path, [["a", "b"], ["c"]])):
        assert opened(path).schema == {"x": ["a", "b", "c"]}
    for path in (csv(tmp_path, "[0.5, 0.25]"), parquet(tmp_path, [[0.5, 0.25]])):
        with pytest.raises(InputError, match=r"'x' holds neither single numbers nor labels.*--ignore"):
            opened(path)
    with pytest.raises(InputError, match=r"line 2: context\.x must be a label or a list of labels"):
        list(opened(csv(tmp_path, '[{"a": 1}]'), HASHED))
    with pytest.raises(InputError, match="column 'x' holds"):
        list(opened(parquet(tmp_path, [[{"a": 1}]]), HASHED))


@pytest.mark.parametrize("flags", [[True, False, None], ["TRUE", "no", "NA"]])
def test_a_column_of_booleans_is_proposed_as_one_that_takes_events_too(tmp_path, flags):
    frame = pl.DataFrame({"arm": "a", "reward": 1, "city": "Lima", "flag": flags})
    frame.write_csv(tmp_path / "log.csv")
    frame.write_parquet(tmp_path / "log.parquet")
    expected, _ = Named({"city": ["Lima"], "flag": "boolean"}).encode(
        [{"city": "Lima", "flag": flag} for flag in (True, False, None)]
    )
    for log in map(opened, tmp_path.glob("log.*")):
        assert log.schema["flag"] == "boolean"
        assert next(iter(log)).contexts.tolist() == expected.tolist()


@pytest.mark.parametrize("bins", [["(1.5, 2.5]", "[0.5, 1.5]"], ["[0,10)", "[10,20]"]])
def test_a_closed_bin_is_not_a_list(tmp_path, bins):
    assert opened(csv(tmp_path, *bins)).schema == {"x": bins}
