import csv
import json
import re

import pytest
from click.testing import CliRunner

from banditstream.cli import main
from tests import needs

needs.module("matplotlib", "offline")


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    run(
        "simulate",
        "--events",
        40_000,
        "--arms",
        4,
        "--ctr",
        0.2,
        "--out",
        folder / "all.txt",
        "--format",
        "r6",
    )
    lines = (folder / "all.txt").read_text().splitlines(keepends=True)
    (folder / "one").write_text("".join(lines[:8000]))
    (folder / "two").write_text("".join(lines[8000:]))
    return folder / "one", folder / "two"


@pytest.fixture(scope="module")
def report(days):
    out = days[0].with_name("report.html")
    return json.loads(
        run("compare", *days, "--out", out, "--jobs", 1, "--title", "<b>&", "--json").stdout
    ), out


def test_the_first_file_tunes_and_the_best_parameter_is_evaluated_at_every_size(report):
    document, out = report
    assert (document["tuning_rows"], document["evaluation_rows"]) == (8000, 32_000)
    rows = list(csv.DictReader(out.with_suffix(".csv").read_text().splitlines()))
    assert len(rows) == len(document["cells"])
    assert len({row["policy"] for row in rows}) == 14
    hybrid = [row for row in rows if row["policy"] == "linucb-hybrid"]
    merit = {}
    for row in (row for row in hybrid if row["stage"] == "tuning"):
        merit[row["parameter"]] = merit.get(row["parameter"], 0) + float(row["ctr"])
    table = {(row["data_pct"], row["bucket"]): row for row in hybrid if row["stage"] == "evaluation"}
    assert {row["parameter"] for row in table.values()} == {max(merit, key=merit.get)}
    assert {percent for percent, _ in table} == {"100", "30", "20", "10", "5", "1"}
    assert float(table["100", "deploy"]["low"]) > float(table["1", "deploy"]["high"]) > 1


def test_the_page_has_the_papers_four_figures_needs_no_other_file_and_keeps_text_as_text(report):
    page = report[1].read_text()
    for name in ("CTR by parameter", "CTR by data size", "Lifted against base CTR", "largest membership"):
        assert re.search(f"{name}</h2>((?!</section>).)*<svg", page, re.DOTALL)
    assert "<h1>&lt;b&gt;&amp;</h1>" in page
    assert all(link.startswith("#") for link in re.findall(r'(?:href|src)="([^"]*)"', page))


@pytest.mark.long
def test_more_processes_give_the_same_numbers(days, report):
    run("compare", *days, "--out", days[0].with_name("parallel"), "--jobs", 2)
    assert days[0].with_name("parallel.csv").read_text() == report[1].with_suffix(".csv").read_text()


def test_a_table_without_arm_features_leaves_out_what_needs_them_and_is_never_overwritten(tmp_path):
    text = "arm,reward,propensity,x\n" + "".join(
        f"{at % 3},{at % 7 // 6},0.3333,{at % 5}\n" for at in range(900)
    )
    (tmp_path / "log.csv").write_text(text)
    assert "is an input" in run("compare", tmp_path / "log.csv", "--out", tmp_path / "log.html").stderr
    assert (tmp_path / "log.csv").read_text() == text
    result = run("compare", tmp_path / "log.csv", "--out", tmp_path / "out.html", "--jobs", 1)
    assert "warm and hybrid policies are left out" in result.stdout
    assert "too short" in result.stdout
    assert "linucb-disjoint" in result.stdout


def test_a_log_with_no_clicks_is_refused(tmp_path):
    (tmp_path / "log.csv").write_text("arm,reward\n" + "a,0\nb,0\n" * 100)
    result = run("compare", tmp_path / "log.csv", "--uniform", "--out", tmp_path / "out.html", "--jobs", 1)
    assert "cannot value the random policy" in result.stderr
    assert not (tmp_path / "out.html").exists()
