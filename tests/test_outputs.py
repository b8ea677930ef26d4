"""Every command that writes: it replaces its own earlier result, and nothing else."""

import gzip
import os
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from banditstream import LinUCB
from banditstream.cli import _outputs as outputs
from banditstream.cli import main
from tests import needs

TRAIN = "train sales.csv.gz --steps 5 --hidden 2 --lambda 0.5"
FIT = "features fit raw.csv --arms-table arms.csv --clusters 2"


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    log = pl.DataFrame(
        {"arm": rng.integers(4, size=400), "reward": rng.integers(2, size=400), "propensity": 0.25}
    )
    sales = log.with_columns(city=pl.Series(rng.choice(["Oslo", "Lima"], 400)))
    Path("sales.csv.gz").write_bytes(gzip.compress(sales.write_csv().encode()))
    log.with_columns(x=rng.random(400), y=rng.random(400)).write_csv("raw.csv")
    Path("arms.csv").write_text("arm,v,w\n0,1,0\n1,0,1\n2,1,2\n3,3,1\n")
    assert run("simulate --events 20 --out recorded").exit_code == 0


def run(line):
    if line.startswith("train"):
        needs.module("torch", "banditnet")
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("compare sales.csv.gz --out sales.html", "sales.csv"),
        ("compare sales.csv.gz --out sales.html", "sales.html"),
        (f"{TRAIN} --out policy", "policy"),
        (f"{TRAIN} --out policy", "policy.html"),
        (f"{TRAIN} --out policy", "policy.features.toml"),
        (f"{TRAIN} --out policy --report other", "other"),
        (f"{FIT} --out features.npz", "features.npz"),
        ("model export model.npz", "model.npz"),
        ("simulate --events 9 --out log.csv", "log.csv"),
        ("simulate --events 9 --out log.csv.gz", "log.csv.gz"),
        ("simulate --events 9 --out log.parquet", "log.parquet"),
        ("simulate --events 9 --out log.r6", "log.r6"),
        ("simulate --events 9 --out out", "out/clicks.jsonl"),
        ("replay recorded --out out", "out/report.json"),
        ("replay recorded --out out", "out/outcomes.jsonl"),
        ("replay recorded --out out", "out/arms.jsonl"),
        ("replay recorded --out out", "out/model.npz"),
        ("record out", "out/outcomes.jsonl"),
    ],
)
def test_a_strangers_file_is_refused_before_any_work(line, name):
    Path(name).parent.mkdir(exist_ok=True)
    for content in (
        b"ts,user,arm,reward,propensity\n1712345678901,u1,a,1,0.5\n",
        b'[features.context]\ncity = ["Oslo"]\n',
        b'{"counts": 3}',
        b"<!doctype html>\n<title>Sales</title>",
        b"PK\x03\x04\xff",
    ):
        Path(name).write_bytes(content)
        before, result = everything(), run(line)
        *earlier, error = result.output.splitlines()
        assert result.exit_code == 1 and all(line.startswith("Note:") for line in earlier)
        assert error.startswith((f"Error: {name} exists and is not", "Error: out "))
        assert everything() == before


@pytest.mark.parametrize(
    "line",
    [
        "compare sales.csv.gz --out sales.html --jobs 1",
        f"{TRAIN} --out policy",
        f"{FIT} --out features.npz",
        "replay recorded --out new/out",
        *(
            f"simulate --events 9 --out new/log.{kind}"
            for kind in ("csv", "csv.gz", "parquet", "r6", "r6.gz")
        ),
    ],
)
def test_a_command_can_be_run_again(line):
    before = everything()
    assert run(line).exit_code == 0
    written = {path: path.stat().st_ino for path in everything().keys() - before}
    for path in written:
        os.link(path, f"{path.name}.kept")  # so that no new file can take its number
    assert run(line).exit_code == 0
    assert written and all(path.stat().st_ino != number for path, number in written.items())


def test_one_commands_result_is_a_stranger_to_another():
    assert run(f"{TRAIN} --out policy").exit_code == 0
    assert run("simulate --events 9 --out log.csv").exit_code == 0
    pl.read_csv("raw.csv").write_parquet("real.parquet")
    LinUCB(1).save("model.npz")
    with Path("policy.features.toml").open("a") as schema:
        schema.write("# checked with the shop\n")
    before = everything()
    for line, cause in [
        (f"{TRAIN} --out new --report policy", "not a report from `train`"),
        (f"{TRAIN} --out new --report ./new", "two results"),
        (f"{TRAIN} --out policy", "not the schema"),
        (f"{TRAIN} --out model.npz", "not a policy file"),
        (f"{FIT} --out policy", "not a file from `features fit`"),
        ("model export policy", "not a model file"),
        ("compare sales.csv.gz --out policy.html", "not a report from `compare`"),
        ("simulate --out real.parquet", "not a log from `simulate`"),
        ("simulate --table log.csv --out log.csv", "is an input"),
        ("simulate --format r6 --out recorded", "not a regular file"),
        ("model export raw.csv/model.npz", "no folder"),
    ]:
        assert cause in run(line).output
    assert everything() == before
    assert run(f"{TRAIN} --out policy --config policy.features.toml").exit_code == 0


@pytest.mark.parametrize(
    ("kind", "start"),
    [
        (outputs.TRAINING_PAGE, '<html lang="en"><meta charset="utf-8">\n<title>BanditNet: policy</title>'),
        (
            outputs.COMPARISON_PAGE,
            "<h1>Shop</h1>\n<p>The experiment of Li, Chu, Langford and Schapire (2010)",
        ),
    ],
)
def test_reports_of_the_first_release_and_empty_files_may_be_replaced(kind, start):
    Path("page").write_text(f"<!doctype html>\n{start}")
    Path("empty").touch()
    LinUCB(1).save("model")
    outputs.claim((Path("page"), kind), (Path("empty"), kind), (Path("model"), outputs.MODEL))
