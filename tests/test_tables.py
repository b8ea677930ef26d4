import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream import tables
from banditstream.errors import InputError

CLEAN = "arm,price,note\na,0.5,x\nb,1250,y z\nc,-2.25,\n"


def read(tmp_path, content, name="t.csv", expected=()):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    layout = tables.read_layout(path, expected)
    return layout, list(tables.rows(layout))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n,,\n"),
        "Prices, May\n\n" + CLEAN,
        "Prices in May,,\n,,\n" + CLEAN,
        CLEAN.replace("arm,price", "ARM,Price").rstrip(),
    ],
)
def test_ordinary_variants_read_the_same(tmp_path, text):
    layout, rows = read(tmp_path, text)
    arm, price, note = map(layout.require, ("arm", "price", "note"))
    found = [(cells[arm], layout.number(cells[price]), cells[note]) for _, cells in rows]
    assert found == [("a", 0.5, "x"), ("b", 1250, "y z"), ("c", -2.25, "")]


def test_rows_of_a_gzip_file_keep_their_line_numbers(tmp_path):
    layout, rows = read(tmp_path, gzip.compress(b"Title\na,b\n\n1,2\n"), "t.csv.gz")
    assert (layout.header_line, rows) == (2, [(4, ["1", "2"])])


def test_expected_names_tell_the_header_from_a_title_of_the_same_width(tmp_path):
    layout, _ = read(tmp_path, "Exported,May\narm,reward\na,1\n", expected=["reward"])
    assert layout.columns == ("arm", "reward")


def test_a_comma_that_may_group_thousands_is_not_a_number(tmp_path):
    layout, rows = read(tmp_path, 'a,b\nx,"1,234"\n')
    assert layout.number(rows[0][1][1]) is None


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("\n\n", "t.csv", "is empty"),
        ("1,2\n3,4\n", "t.csv", "column names"),
        ("a,b,A\n1,2,3\n", "t.csv", "'a' 2 times"),
        ("a,b,c\n1,2,3\n1,2\n", "t.csv", "line 3: 2 cells"),
        ("a,b\n1,2\n1,2,3\n", "t.csv", "line 3: 3 cells"),
        ("a,b\né,1\n".encode("latin-1"), "t.csv", "not UTF-8"),
        (gzip.compress(CLEAN.encode())[:-9], "t.csv.gz", "not a complete gzip"),
        ("a,b\n" + "1," * 10**6, "t.csv", "has a line of over"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, name, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content, name)


cell = st.text('ab ,;|\t"\né', min_size=1).map(lambda text: f"<{text}>")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(cell, cell, cell), min_size=1, max_size=6), st.sampled_from(",;\t|"))
def test_quoted_cells_survive_any_separator(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL).writerows([("x", "y", "z"), *rows])
    _, found = read(tmp_path_factory.mktemp("t"), text.getvalue())
    assert [tuple(cells) for _, cells in found] == rows
