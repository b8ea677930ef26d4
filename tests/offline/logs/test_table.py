import gzip

import numpy as np
import pytest

from banditstream.errors import InputError
from banditstream.offline.logs import LogOptions, open_log
from banditstream.settings import parse_settings
from tests import needs

pl = needs.module("polars", "offline")

CLEAN = "user,arm,reward,propensity,age\nu1,10,1,0.25,30.5\nu2,9,0,0.5,41\nu1,10,0,0.25,7\n"


def read(folder, text, name="log.csv", **options):
    (folder / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    [batch] = open_log(folder / name, "table", LogOptions(**options))
    return batch


def content(batch):
    pools = [[batch.arm_ids[arm] for arm in batch.pools.members(pool)] for pool in batch.pool_of]
    arms = [batch.arm_ids[arm] for arm in batch.arms]
    return arms, batch.rewards.tolist(), batch.propensities.tolist(), batch.contexts.tolist(), pools


EXPECTED = (["10", "9", "10"], [1, 0, 0], [0.25, 0.5, 0.25], [[30.5], [41], [7]], [["9", "10"]] * 3)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").upper(),
        CLEAN.replace(",", ", ").replace("\n", ",\n\n"),
        "Clicks in May\n\n" + CLEAN + ",,,,\n",
        CLEAN.replace(",1,", ",TRUE,").replace(",0,", ",false,").replace(",10,", ',"10.0",'),
        "".join(f"{at or ''},{line}\n" for at, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_ordinary_variants_read_the_same(tmp_path, text):
    batch = read(tmp_path, text)
    assert content(batch) == EXPECTED
    assert batch.users[0] == batch.users[2] != batch.users[1]


def test_gzip_and_parquet_read_the_same(tmp_path):
    assert content(read(tmp_path, CLEAN, "log.csv.gz")) == EXPECTED
    frame = pl.read_csv(CLEAN.encode()).with_columns(candidates=pl.lit([10, 9]))
    frame.write_parquet(tmp_path / "log.parquet")
    [batch] = open_log(tmp_path / "log.parquet")
    assert content(batch) == EXPECTED
    assert batch.where(1).endswith("log.parquet, row 2")


def test_columns_can_be_named_chosen_and_ignored(tmp_path):
    text = CLEAN.replace("arm,reward,propensity", "Item Id,click,p")
    names = {"arm_column": "item_id", "reward_column": "click", "propensity_column": "p"}
    assert content(read(tmp_path, text, **names)) == EXPECTED
    assert read(tmp_path, text, **names, ignored_columns=["age"]).contexts.tolist() == [[1]] * 3
    assert read(tmp_path, text, **names, feature_columns=["age", "p"]).contexts[0].tolist() == [30.5, 0.25]
    with pytest.raises(InputError, match="no column 'arm'; name it with --arm-column"):
        read(tmp_path, text)


def test_a_headerless_file_with_spaces_can_be_declared_uniform(tmp_path):
    batch = read(tmp_path, "2 0 5 0 \n1 1 3 7 \n", header=["arm", "reward"], uniform=True)
    assert content(batch) == (["2", "1"], [0, 1], [0.5, 0.5], [[5, 0], [3, 7]], [["1", "2"]] * 2)


@pytest.mark.parametrize(
    "cell", ["a b c", "c|b|a", '"a, b, c"', '"[""a"", ""b"", ""c""]"', "\"['a', 'b', 'c']\""]
)
def test_candidates_slots_and_times_are_read(tmp_path, cell):
    text = f"ts,arm,reward,slot,candidates\n2024-01-01 00:00:01,b,0,2,{cell}\n"
    text += "2024-01-01T01:00:02+01:00,a,1,1,a\n"
    batch = read(tmp_path, text, uniform=True)
    assert content(batch)[4] == [["a", "b", "c"], ["a"]]
    assert (batch.slots.tolist(), batch.propensities.tolist()) == ([1, 0], [1 / 3, 1])
    assert batch.times.tolist() == [1704067201000, 1704067202000]


def test_categories_are_encoded_as_a_worker_with_that_schema_would(tmp_path):
    text = "arm,reward,propensity,City,age\na,0,1,Oslo,20\na,0,1,Lima,\na,0,1,Oslo,40\n"
    proposed = read(tmp_path, text).contexts
    assert proposed.tolist() == [[1, 0, 1, -1, 0], [1, 1, 0, 0, 1], [1, 0, 1, 1, 0]]
    settings = parse_settings({"features": {"context": {"city": ["Oslo"]}}})
    assert read(tmp_path, text, settings=settings).contexts.tolist() == [[1, 1], [1, 0], [1, 1]]


def test_arm_features_come_from_a_second_table(tmp_path):
    (tmp_path / "arms.csv").write_text("arm,price\n10,3\n9,4\n11,5\n")
    batch = read(tmp_path, CLEAN, arms_table=tmp_path / "arms.csv")
    assert batch.arm_features[batch.arms].tolist() == [[3], [4], [3]]
    with pytest.raises(InputError, match=r"arms\.csv has no row for arm '12'"):
        read(tmp_path, CLEAN + "u,12,0,1,1\n", arms_table=tmp_path / "arms.csv")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("u,9,0,,1", "the propensity is missing"),
        ("u,9,0,0,1", "the propensity is 0;"),
        ("u,9,0,1.01,1", "the propensity is 1.01;"),
        ("u,9,,0.5,1", "the reward is missing"),
        ("u,,0,0.5,1", "the arm is missing"),
        ("u,9,0,0.5,4O", "age is '4O', which is not a number"),
        ("u,9,0,0.5,NaN", "age is missing or not finite"),
        ("u,9,0,0.5,1e200", ".*'age'"),
        ("u,9,0,0.5", "4 cells under a header of 5"),
        ("u,9,0,0.5,1,2", "6 cells under a header of 5"),
    ],
)
def test_a_bad_row_is_reported_with_file_line_and_cause(tmp_path, row, cause):
    with pytest.raises(InputError, match=f"log.csv, line 7: {cause}"):
        read(tmp_path, f"Title\n{CLEAN}\n{row}\n")


def test_a_long_table_streams_and_finds_late_arms(tmp_path):
    (tmp_path / "log.csv").write_text("arm,reward\n" + "a,1\n" * 40_000 + "b,0\n" * 40_000)
    batches = list(open_log(tmp_path / "log.csv", options=LogOptions(uniform=True)))
    assert len(batches) > 1
    assert np.array_equal(np.concatenate([batch.lines for batch in batches]), np.arange(2, 80_002))
    assert batches[0].propensities[0] == 0.5


@pytest.mark.parametrize("name", ["men.csv", "MEN.CSV"])
def test_an_open_bandit_folder_offers_every_item_in_every_position(tmp_path, name):
    (tmp_path / "item_context.csv").write_text(",item_id,item_feature_0\n0,0,0.5\n1,1,1.5\n2,2,2.5\n")
    (tmp_path / name).write_text(
        ",timestamp,item_id,position,click,propensity_score,user_feature_0,user-item_affinity_0\n"
        "0,2019-11-24 00:00:17.004101+00:00,2,3,1,0.1,ab,0.0\n1,2019-11-24 00:00:18+00:00,0,1,0,0.2,cd,1.0\n"
    )
    [batch] = open_log(tmp_path)
    assert content(batch) == (["2", "0"], [1, 0], [0.1, 0.2], [[1, 1, 0], [1, 0, 1]], [["0", "1", "2"]] * 2)
    assert (batch.slots.tolist(), batch.arm_features.tolist()) == ([2, 0], [[0.5], [1.5], [2.5]])


@pytest.mark.parametrize("mark", [",", "'", "\N{NO-BREAK SPACE}"])
def test_thousands_marks_do_not_turn_numbers_into_categories(tmp_path, mark):
    rows = "".join(f'a,1,0.5,"{spent}"\n' for spent in ("7", f"1{mark}250", f"2{mark}500.5"))
    with pytest.raises(InputError, match=r"line 3: spent is .* not a number"):
        read(tmp_path, f"arm,reward,propensity,spent\n{rows}")


def test_each_feature_column_is_named_for_its_field(tmp_path):
    (tmp_path / "arms.csv").write_text("arm,price\na,3\n")
    (tmp_path / "log.csv").write_text("arm,reward,city,age\na,0,Oslo,20\na,0,Lima,30\n")
    log = open_log(tmp_path / "log.csv", options=LogOptions(arms_table=tmp_path / "arms.csv"))
    assert (log.context_names, log.arm_names) == (["", "age", "city", "city"], ["price"])
    log = open_log(tmp_path / "log.csv", options=LogOptions(ignored_columns=["city", "age"]))
    assert (log.context_names, log.arm_names) == ([""], [])
