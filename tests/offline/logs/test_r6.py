import gzip
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.errors import InputError
from banditstream.offline.logs import open_log

USER = "|user 2:0.10 3:0.20 4:0.05 5:0.05 6:0.60 1:1.0"
POOL = "|100001 2:0.3 3:0.1 4:0.1 5:0.2 6:0.3 1:1.0 |100002 1:1.0 6:0.5 2:0.5"
R6A = f"1241000000 100002 0 {USER} {POOL}\n1241000005 100001 1 {USER} {POOL}\n"
R6A += f"1241000009 100003 0 {USER} {POOL} |100003 7:1.0\n"
R6B = "1317000000 id-500002 1 |user 1 9 23 136 |id-500001 |id-500002\n"


def write(folder, text, name="day"):
    (folder / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return folder / name


def rows(log):
    return [
        (
            int(batch.times[row]),
            batch.arm_ids[batch.arms[row]],
            batch.rewards[row],
            batch.propensities[row],
            batch.contexts[row].tolist(),
            {
                batch.arm_ids[a]: batch.arm_features[a].tolist()
                for a in batch.pools.members(batch.pool_of[row])
            },
        )
        for batch in log
        for row in range(len(batch))
    ]


def test_features_go_by_id_and_the_propensity_follows_the_pool(tmp_path):
    first, second, third = rows(open_log(write(tmp_path, R6A)))
    pool = {"100001": [1, 0.3, 0.1, 0.1, 0.2, 0.3], "100002": [1, 0.5, 0, 0, 0, 0.5]}
    assert first == (1241000000000, "100002", 0, 0.5, [1, 0.1, 0.2, 0.05, 0.05, 0.6], pool)
    assert second[1:3] == ("100001", 1)
    assert (third[3], third[5]) == (1 / 3, pool | {"100003": [0] * 6})


def test_the_odd_article_is_counted_once_and_reported(tmp_path):
    log = open_log(write(tmp_path, R6A * 3))
    assert rows(log) == rows(log)
    assert log.notes == ["articles with a feature id out of range (that feature was left out): 1"]


def test_r6b_lists_the_ids_of_binary_features(tmp_path):
    log = open_log(write(tmp_path, R6B))
    [(_, arm, click, propensity, context, pool)] = rows(log)
    assert (log.context_dim, log.arm_dim, arm, click, propensity) == (136, 0, "id-500002", 1, 0.5)
    assert np.flatnonzero(context).tolist() == [0, 8, 22, 135]
    assert list(pool) == ["id-500001", "id-500002"]


@pytest.mark.parametrize(
    "text",
    [
        R6A.replace("\n", "\r\n"),
        R6A.replace("\n", " \n\n"),
        "\ufeff" + R6A.rstrip(),
        R6A.replace(" ", "\t"),
        R6A.replace("|", "| ").upper(),
        R6A.replace("0.10", "1e-1").replace("0.20", "+.2"),
    ],
)
def test_ordinary_variants_read_the_same(tmp_path, text):
    assert rows(open_log(write(tmp_path, text, "variant"), "r6")) == rows(open_log(write(tmp_path, R6A)))


def test_gzip_and_plain_files_follow_each_other(tmp_path):
    log = open_log([write(tmp_path, R6A, "one.gz"), write(tmp_path, "", "none"), write(tmp_path, R6A)])
    assert rows(log) == rows(open_log(write(tmp_path, R6A * 2, "both")))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"May 100001 0 {USER} {POOL}", "expected a time in whole seconds, at 'May"),
        (f"1 x1 0 {USER} {POOL}", "expected an article id"),
        (f"1 100001 2 {USER} {POOL}", "expected a click, 0 or 1"),
        (f"1 100001 0 {POOL}", r"expected '\|user'"),
        (f"1 100001 0 |user 2:nan {POOL}", "expected a feature such as 2:0.31, at '2:nan"),
        (f"1 100001 0 |user 7:1 {POOL}", "a user feature's id is out of range"),
        (f"1 100001 0 |user 2:1e200 {POOL}", "context"),
        (f"1 100001 0 {USER}", "the line has no pool"),
        (f"1 100009 0 {USER} {POOL}", "the article shown is not in the line's pool"),
        (f"1 100001 0 {USER} {POOL} |100001", "an article is in the pool twice"),
        (f"1 100001 0 {USER} {POOL[:-3]}", "expected a feature"),
        (f"1 100001 0 {USER} |100001 2:1e200", "arm '100001'"),
    ],
)
def test_a_malformed_line_is_reported_with_file_number_and_cause(tmp_path, line, cause):
    text = f"1 100002 0 {USER} |100002\n\n{line}\n"
    with pytest.raises(InputError, match=f"day, line 3: {cause}"):
        rows(open_log(write(tmp_path, text)))


@pytest.mark.parametrize("text", [R6A, R6B * 2, R6A * 30_000], ids=["R6A", "R6B", "long"])
@pytest.mark.parametrize("last", ["", "\n"])
def test_bare_cr_line_ends_are_named(tmp_path, text, last):
    with pytest.raises(InputError, match="lines end in a bare CR"):
        rows(open_log(write(tmp_path, text.replace("\n", "\r") + last)))


def test_crlf_is_not_blamed_for_another_fault(tmp_path):
    with pytest.raises(InputError, match="line 4: the line has no pool"):
        rows(open_log(write(tmp_path, f"{R6A}1 100001 0 {USER}\n".replace("\n", "\r\n"))))


def test_unusable_files_are_refused(tmp_path):
    with pytest.raises(InputError, match="mix R6A and R6B"):
        open_log([write(tmp_path, R6A), write(tmp_path, R6B, "b")])
    with pytest.raises(InputError, match="a line of over 4 MB"):
        rows(open_log(write(tmp_path, R6A + "1" * 9_000_000)))
    (tmp_path / "cut.gz").write_bytes(gzip.compress(R6A.encode())[:-20])
    with pytest.raises(InputError, match=r"cut\.gz is not a complete gzip file"):
        rows(open_log(tmp_path / "cut.gz"))


def test_a_long_file_keeps_its_line_numbers_and_takes_no_more_memory(tmp_path):
    def peak(copies):
        log = open_log(write(tmp_path, R6A * copies))
        tracemalloc.start()
        expected = 1
        for batch in log:
            assert np.array_equal(batch.lines, np.arange(expected, expected + len(batch)))
            expected += len(batch)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert expected == 3 * copies + 1
        return most

    assert peak(120_000) < 1.2 * peak(30_000)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    values=st.lists(st.floats(-1e4, 1e4), min_size=6, max_size=6),
    style=st.sampled_from(["f", "e", ".25f", ""]),
)
def test_numbers_parse_as_python_reads_them(tmp_path_factory, values, style):
    texts = [format(value, style) for value in values]
    user = " ".join(f"{at}:{text}" for at, text in enumerate(texts, 1))
    [row] = rows(open_log(write(tmp_path_factory.mktemp("r6"), f"1 5 0 |user {user} |5\n")))
    assert row[4] == pytest.approx(list(map(float, texts)), rel=1e-15, abs=1e-290)
