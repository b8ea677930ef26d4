import csv

import numpy as np
import orjson
import pytest
from click.testing import CliRunner

from banditstream.cli import main
from banditstream.offline.logs import open_log
from banditstream.simulate import Site, World
from tests import needs

SITE = ["--events", "3000", "--lifetime", "2000", "--users", "300", "--ctr", "0.2"]


def simulate(*arguments):
    return CliRunner().invoke(main, ["simulate", "--json", *map(str, arguments)])


def truth(slots=1):
    world = World(Site(lifetime=2000, users=300, ctr=0.2, slots=slots))
    visits = world.visits(np.arange(3000))
    shown = world.random_arms(visits)
    return visits, shown, world.clicks(visits, shown)


def lines(path):
    return [orjson.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("name", "slots"), [("day.txt", 1), ("day.gz", 1), ("log.csv", 1), ("log.csv.gz", 3), ("log.parquet", 2)]
)
def test_the_log_readers_get_back_what_was_simulated(tmp_path, name, slots):
    needs.module("polars", "offline")
    result = simulate(*SITE, "--slots", slots, "--out", tmp_path / name)
    visits, shown, clicked = truth(slots)
    assert orjson.loads(result.stdout) == {"impressions": 3000, "clicks": clicked.sum()}
    batches = list(open_log(tmp_path / name))
    ids = [batch.arm_ids[arm] for batch in batches for arm in batch.arms]
    assert ids == [f"a{arm}" if "log" in name else str(100_001 + arm) for arm in shown.ravel()]
    for field, expected in (
        ("contexts", visits.contexts.repeat(slots, axis=0)),
        ("rewards", clicked.ravel()),
        ("propensities", 0.05),
        ("pool_sizes", 20),
    ):
        assert np.allclose(np.concatenate([getattr(batch, field) for batch in batches]), expected)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_recording_is_in_time_order_and_shows_only_live_arms(tmp_path):
    assert simulate(*SITE, "--out", tmp_path / "visits").exit_code == 0
    arms, impressions, clicks = (
        lines(tmp_path / f"visits/{name}.jsonl") for name in ("arms", "impressions", "clicks")
    )
    for events in (arms, impressions, clicks):
        assert [event["ts"] for event in events] == sorted(event["ts"] for event in events)
    born = {arm["id"]: arm["ts"] for arm in arms if "features" in arm}
    retired = {arm["id"]: arm["ts"] for arm in arms if "retired" in arm}
    for impression in impressions:
        (arm,) = impression["shown"]["arms"]
        assert born[arm] <= impression["ts"] < retired.get(arm, np.inf)
    assert {click["id"] for click in clicks} == {f"e{row}" for row in np.flatnonzero(truth()[2])}


def test_the_same_seed_gives_the_same_bytes(tmp_path):
    for folder, seed in (("a", 1), ("b", 1), ("c", 2)):
        simulate(*SITE, "--seed", seed, "--out", tmp_path / folder / "day.gz")
    first, again, other = ((tmp_path / folder / "day.gz").read_bytes() for folder in "abc")
    assert first == again != other


def test_a_label_that_looks_like_a_formula_stays_text(tmp_path):
    (tmp_path / "t.csv").write_text('kind,size\n"=SUM(1,2)",1\n-1,2\n')
    simulate("--table", tmp_path / "t.csv", "--events", 50, "--out", tmp_path / "log.csv")
    with (tmp_path / "log.csv").open() as file:
        assert {row["arm"] for row in csv.DictReader(file)} == {"'=SUM(1,2)", "-1"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--table t.csv --out t.csv", "is an input"),
        ("--out .", "not an empty folder"),
        ("--slots 2 --format r6 --out new.csv", "R6A format has"),
        ("--table t.csv --ctr 0.1 --out x", "drop the simulated site's options"),
        ("--ctr 4 --out x", "between 0 and 1"),
        ("--events 5", "or write a log with --out"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text("kind,size\na,1\nb,2\n")
    result = simulate(*arguments.split())
    assert result.exit_code and cause in result.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"t.csv": "kind,size\na,1\nb,2\n"}
