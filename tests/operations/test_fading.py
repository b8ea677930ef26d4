"""With a half-life, an imported log fades by its times, or is refused with the cause."""

import time
from datetime import UTC, datetime

import orjson
import pytest
from structlog.testing import capture_logs

from banditstream.errors import InputError
from banditstream.model.statistics import COUNT
from banditstream.offline.logs import LogOptions, open_log
from banditstream.operations.warm_start import WarmStart
from banditstream.settings import parse_settings
from tests import needs

pl = needs.module("polars", "offline")

THEN = datetime(2024, 1, 31, tzinfo=UTC)
THEN_S = int(THEN.timestamp())


def learned(path, fading=True, **options):
    """How many outcomes are imported, where one half-life has passed since `THEN`."""
    half_life = {"half_life_s": time.time() - THEN_S} if fading else {}
    settings = parse_settings({"model": {"context_dim": 1, **half_life}})
    log = open_log(path, options=LogOptions(settings=settings, allow_missing_propensities=True, **options))
    return pytest.approx(WarmStart(settings).from_log(log).rows[:, COUNT].sum(), abs=1e-3)


def table(folder, *cells):
    (folder / "log.csv").write_text("ts,arm,reward,x\n" + "".join(f'"{cell}",a,1,1\n' for cell in cells))
    return folder / "log.csv"


def times(path):
    [batch] = open_log(path, options=LogOptions(uniform=True))
    return batch.times.tolist()


@pytest.mark.parametrize("cell", ["2024-01-31", "31/01/2024", THEN_S, THEN_S * 1000, THEN_S * 10**6])
def test_a_table_fades_by_its_times(tmp_path, cell):
    assert learned(table(tmp_path, cell, cell)) == 1


@pytest.mark.parametrize(
    ("cell", "after_s"),
    [
        (f"{THEN_S}.25", 0.25),
        (THEN_S * 10**9, 0),
        ("1.7066592E+12", 0),
        ("20240131", 0),
        ("2024/1/31", 0),
        ("31.01.2024 13:05", 47_100),
        ("1/31/2024 1:05:00 PM", 47_100),
        ("1/31/2024 12:00 am", 0),
        ("Jan 31, 2024", 0),
        ("31 January 2024, 0:01", 60),
        ("31-Jan-24", 0),
        ("2024-01-31T01:00+01:00", 0),
        ("2024-01-30 20:30:00-0330", 0),
        ("2024-01-31 02:00:00+02", 0),
        ("2024-01-31 00:00:01,5", 1.5),
        (" 2024-01-31 00:00:01.500 UTC", 1.5),
        ("2024-01-31t00:00:01z", 1),
    ],
)
def test_times_are_read_as_people_save_them(tmp_path, cell, after_s):
    assert times(table(tmp_path, cell, THEN_S)) == [1000 * (THEN_S + after_s), 1000 * THEN_S]


@pytest.mark.parametrize(("telling", "month"), [("13/01/2024", 2), ("01/13/2024", 1)])
def test_one_date_anywhere_in_the_file_tells_day_from_month(tmp_path, telling, month):
    log = open_log(table(tmp_path, *["01/02/2024"] * 70_000, telling), options=LogOptions(uniform=True))
    assert datetime.fromtimestamp(next(iter(log)).times[0] / 1000, UTC).month == month


@pytest.mark.parametrize(
    "column",
    [
        pl.lit(THEN.date()),
        pl.lit(THEN).dt.convert_time_zone("Asia/Tokyo"),
        pl.lit(THEN.replace(tzinfo=None)).dt.cast_time_unit("ns"),
        pl.lit(float(THEN_S)),
    ],
)
def test_parquet_times_are_read(tmp_path, column):
    pl.DataFrame({"arm": ["a"], "reward": [1]}).with_columns(ts=column).write_parquet(tmp_path / "log")
    assert times(tmp_path / "log") == [1000 * THEN_S]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("", "ts is missing"),
        ("01/02/2024", "'01/02/2024', which may have the day or the month first"),
        ("1/31/24", "'1/31/24', which is not a known form of time"),
        ("2024-02-30", "not a known form"),
        ("2024-01-31 25:00", "not a known form"),
        ("2024-01-31 10:00 EST", "not a known form"),
        ("45322.5", "not a known form"),
        ("202401311200", "not a known form"),
        ("1970-01-01", "'1970-01-01', which is before 1973"),
        ("2999-01-01", "2999-01-01, over a day in the future"),
    ],
)
def test_an_unusable_time_is_named_only_where_it_is_needed(tmp_path, cell, cause):
    path = table(tmp_path, "2024-01-31", cell)
    with pytest.raises(InputError, match=f"log.csv, line 3: .*{cause}.*half_life_s"):
        learned(path)
    assert learned(path, fading=False) == 2
    with capture_logs() as logged:
        assert learned(path, ignored_columns=["TS"]) == 2
    assert ["no times" in line["event"] for line in logged] == [True]


@pytest.mark.parametrize(
    ("ts", "cause"), [(None, "ts is missing"), (THEN_S, "not seconds"), (THEN_S * 10**6, "not smaller units")]
)
def test_an_outcome_with_an_unusable_time_is_named(tmp_path, ts, cause):
    outcomes = [{"ts": each, "context": [1], "arms": ["a"], "rewards": [1]} for each in (THEN_S * 1000, ts)]
    (tmp_path / "outcomes.jsonl").write_bytes(b"\n".join(map(orjson.dumps, outcomes)))
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        learned(tmp_path)
