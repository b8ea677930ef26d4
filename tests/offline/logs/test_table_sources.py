"""The same rows give the same log, however they were saved or handed over."""

import os
from datetime import UTC, datetime

import numpy as np
import pytest

from banditstream.errors import InputError
from banditstream.offline.logs import LogOptions, open_log
from banditstream.settings import parse_settings
from tests import needs

pl = needs.module("polars", "offline")
pd = needs.module("pandas", "test")

ROWS = {
    "user": ["u1", None, "u1", None],
    "arm": ["a", "a", "b", "b"],
    "reward": [1, 0, 0, 1],
    "propensity": [0.5, 0.25, 0.5, 0.75],
    "city": ["Oslo", "Lima", None, "Oslo"],
    "age": [30, None, 41, 7],
}


def content(log):
    batches = list(log)
    arms = [batch.arm_ids[arm] for batch in batches for arm in batch.arms]
    names = ("rewards", "propensities", "contexts", "users")
    return arms, *(np.concatenate([getattr(batch, name) for batch in batches]).tolist() for name in names)


@pytest.fixture
def expected(tmp_path):
    pl.DataFrame(ROWS).write_csv(tmp_path / "plain.csv")
    return content(open_log(tmp_path / "plain.csv"))


@pytest.mark.parametrize(
    "frame",
    [
        lambda: pl.DataFrame(ROWS).select(list(ROWS)[::-1]),
        lambda: pl.LazyFrame(ROWS),
        lambda: [pl.DataFrame(ROWS)[:1], pd.DataFrame(ROWS)[1:]],
        lambda: pd.DataFrame(ROWS, index=[9, 3, 3, 0]),
        lambda: pd.DataFrame(ROWS, index=pd.Index([9, 3, 3, 0], name="event")),
        lambda: pd.DataFrame(ROWS).set_index(["user", "arm"]),
        lambda: pd.DataFrame(ROWS).convert_dtypes(),
        lambda: pd.DataFrame(ROWS).astype({"city": "category", "reward": bool, "age": object}),
    ],
)
def test_a_frame_reads_as_its_file(frame, expected):
    assert content(open_log(frame())) == expected


def test_a_frame_may_hold_times_lists_objects_and_a_frame_of_arms():
    frame = pd.DataFrame(
        {
            "ts": pd.to_datetime(["2024-01-01 01:00+01:00"] * 2),
            "arm": [1, 2],
            "reward": 0,
            "candidates": [np.array([1.0, 2.0]), (2, 3)],
            "visitor": [{"phone": True}, {"phone": False, "os": "x"}],
        }
    )
    arms = pd.DataFrame({"price": [30, 10, 20]}, index=pd.Index([3, 1, 2], name="arm"))
    log = open_log(frame, options=LogOptions(uniform=True, arms_table=arms))
    [batch] = log
    assert (log.name, log.context_names) == ("the data frame", ["", "visitor.os", "visitor.phone"])
    assert batch.times.tolist() == [1000 * datetime(2024, 1, 1, tzinfo=UTC).timestamp()] * 2
    assert batch.arm_features[batch.pools.members(batch.pool_of[1])].tolist() == [[20], [30]]


def test_a_bad_cell_of_a_frame_is_named_by_its_position():
    with pytest.raises(InputError, match="the data frame, row 2: reward is 'x'"):
        list(open_log(pd.DataFrame({"arm": "a", "reward": [1, "x"]}, index=[5, 0])))


@pytest.mark.parametrize("name", [b"caf\xe9.csv", b"caf\xe9.parquet", b"[x]*.csv"])
def test_a_files_name_plays_no_part(tmp_path, expected, name):
    path = tmp_path / os.fsdecode(name)
    with path.open("wb") as file:
        getattr(pl.DataFrame(ROWS), f"write_{path.suffix[1:]}")(file)
    log = open_log(path)
    assert content(log) == expected and log.name.encode()


def test_a_title_blank_rows_and_words_for_no_user_play_no_part(tmp_path, expected):
    text = pl.DataFrame(ROWS).with_columns(pl.col("user").fill_null("NULL")).write_csv()
    (tmp_path / "log.csv").write_text("May\n" + text.replace("\n", "\n\n"))
    assert content(open_log(tmp_path / "log.csv")) == expected


def test_a_folder_of_parts_is_one_table(tmp_path, expected):
    frame, folder = pl.DataFrame(ROWS), tmp_path / "parts"
    (folder / "_temporary").mkdir(parents=True)
    (folder / "_SUCCESS").touch()
    for name, part in {
        "part-2": frame[:3],
        "part-10": frame[3:],
        "part-3": frame[:0],
        "_temporary/x": frame,
    }.items():
        part.write_parquet(folder / f"{name}.snappy.parquet")
    assert content(open_log(folder)) == expected


def test_a_partitioned_folder_keeps_the_column_in_its_names(tmp_path, expected):
    for (arm,), part in pl.DataFrame(ROWS).partition_by("arm", as_dict=True, include_key=False).items():
        (tmp_path / f"parts/arm={arm}").mkdir(parents=True)
        part.write_csv(tmp_path / f"parts/arm={arm}/part-0.csv")
    assert content(open_log(tmp_path / "parts")) == expected


@pytest.mark.parametrize("log_format", [None, "obd"])
@pytest.mark.parametrize("parent", [".", "random"])
def test_the_parent_of_open_bandit_campaigns_names_them(tmp_path, parent, log_format):
    for name in ("all", "men"):
        (tmp_path / "random" / name).mkdir(parents=True)
        (tmp_path / "random" / name / "item_context.csv").touch()
    with pytest.raises(InputError, match=r"Open Bandit campaigns.*random/all, .*random/men"):
        open_log(tmp_path / parent, log_format)


def test_a_folder_of_other_files_says_how_to_read_them(tmp_path, expected):
    with pytest.raises(InputError, match=r"no outcomes\.jsonl.* no Parquet parts.*\*\.csv"):
        open_log(tmp_path)


@pytest.mark.parametrize(
    ("cell", "ids"),
    [
        *(
            (cell, ["blue hat", "red hat"])
            for cell in (
                "red hat|blue hat",
                "red hat; blue hat",
                "red hat, blue hat",
                "red hat\nblue hat",
                "('red hat', 'blue hat')",
                "{'red hat', 'blue hat'}",
                "['red hat'\n 'blue hat']",
                "[red hat, blue hat]",
                '{"red hat","blue hat"}',
                'c("red hat", "blue hat")',
                "[np.str_('red hat'), np.str_('blue hat')]",
                "array(['red hat', 'blue hat'], dtype='<U8')",
            )
        ),
        ("red hat", ["red hat"]),
        ("('a',)", ["a"]),
        ("{a,b}", ["a", "b"]),
        ("[1. 2.]", ["1", "2"]),
        ("[1.0, 2.0]", ["1", "2"]),
        ('["caf\\u00e9", "z"]', ["café", "z"]),
        ("hat, red|men's hat", ["hat, red", "men's hat"]),
        ("(new) hat|cap (old)", ["(new) hat", "cap (old)"]),
        ("None|a", ["None", "a"]),
    ],
)
def test_candidates_are_read_as_common_tools_write_them(cell, ids):
    for shown in ids:
        [batch] = open_log(pl.DataFrame({"arm": [shown], "reward": 0, "propensity": 1, "candidates": cell}))
        assert [batch.arm_ids[arm] for arm in batch.pools.members(0)] == ids


@pytest.mark.parametrize(
    ("cell", "cause"), [("[1 2 ... 8 9]", r"saved with \.\.\."), ("2|3", r"not among the candidates '2\|3'")]
)
def test_candidates_that_are_cut_short_or_lack_the_arm_are_refused(cell, cause):
    with pytest.raises(InputError, match=cause):
        list(open_log(pl.DataFrame({"arm": [1], "reward": 0, "propensity": 1, "candidates": cell})))


def table(schema=None, **features):
    settings = schema and parse_settings({"features": {"context": schema}})
    frame = pl.DataFrame(features | {"arm": "a", "reward": 0, "propensity": 1})
    return open_log(frame, options=LogOptions(settings=settings))


@pytest.mark.parametrize(
    ("features", "names"),
    [
        ({"x": [0, 1]}, ["", "x"]),
        ({"x": [True, False]}, ["", "x"]),
        ({"x": [-1, 1]}, ["", "x"]),
        ({"x": [1] * 40_000 + [0]}, ["", "x"]),
        ({"x": [2.5, 0, 7], "y": [3, 0, 0]}, ["", "x", "y"]),
        ({"x": [0, 1], "y": [1, 0]}, ["x", "y"]),
        ({"one": [1, 1], "x": [0, 1]}, ["one", "x"]),
    ],
)
def test_flags_and_rows_of_zeros_get_a_constant_unless_they_have_one(features, names):
    log = table(**features)
    contexts = np.concatenate([batch.contexts for batch in log])
    assert (log.context_names, log.notes) == (names, [])
    assert contexts.T.tolist() == [features.get(name, [1] * len(contexts)) for name in names]


def test_other_numbers_stay_as_they_are_and_the_lack_of_a_constant_is_noted():
    log = table(age=[20, 30, 45])
    assert next(iter(log)).contexts.tolist() == [[20], [30], [45]]
    assert "no intercept" in log.notes[0]


def test_labels_and_columns_that_first_occur_late_are_used():
    log = table(city=["Oslo"] * 40_000 + ["Lima"], plan=[None] * 40_000 + ["pro"])
    assert log.schema == {"city": ["Lima", "Oslo"], "plan": ["pro"]}
    first = pl.DataFrame({"arm": ["a"], "reward": 0, "propensity": 1})
    log = open_log([first, first.with_columns(age=3)])
    assert [batch.contexts.tolist() for batch in log] == [[[1, 0, 1]], [[1, 0, 0]]]


@pytest.mark.parametrize("schema", [None, {"visitor": {"phone": "boolean"}}])
@pytest.mark.parametrize(
    "features",
    [
        {"visitor": [{"phone": True}, {"phone": False}, None]},
        {"visitor": ['{"phone": true}', "{'phone': False}", None]},
        {"visitor.phone": [True, False, None]},
    ],
)
def test_nested_fields_of_a_table_are_used(features, schema):
    log = table(schema, **features, city="Oslo")
    assert next(iter(log)).contexts[:, log.context_names.index("visitor.phone")].tolist() == [1, -1, 0]


def test_what_a_stated_schema_drops_from_a_table_is_named_once_for_all_passes():
    log = table({"device": ["phone"], "plan": "hashed"}, device=["Phone", "phone"], plan=None, age=3)
    assert len(list(log) + list(log)) == 2
    assert log.notes == [
        "columns left out, as [features.context] does not name them ('age'): 1",
        "labels left out, as [features.context] does not list them (device = 'Phone'): 1",
        "fields of [features.context] that never occur ('plan'): 1",
    ]


def test_an_empty_column_is_left_out_and_named():
    log = table(remarks=[None, None], x=[0, 1])
    assert next(iter(log)).contexts.tolist() == [[1, 0], [1, 1]]
    assert log.notes == ["columns left out, as they hold nothing ('remarks'): 1"]
    assert next(iter(table(remarks=[None]))).contexts.tolist() == [[1]]
