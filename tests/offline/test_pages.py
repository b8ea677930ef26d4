"""The two HTML reports, as a colleague gets them: their words, on a phone, in the dark and on paper."""

import base64
import json
import os
import re
import subprocess
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from banditstream import load_policy
from banditstream.cli import main
from banditstream.offline.pages import charts
from benchmarks.false_leads import Site, table
from tests import needs
from tests.sidecar.browser import chromium

# The least contrast of any text with the page, and the smallest text, as they are on the screen.
LEGIBILITY = """
const light = colour => colour.match(/[\\d.]+/g).slice(0, 3)
  .reduce((sum, part, at) => sum + [0.2126, 0.7152, 0.0722][at] * (part / 255) ** 2.2, 0.05);
const paper = light(getComputedStyle(document.body).backgroundColor);
const texts = [...document.querySelectorAll("h1, p, dd, dt, td, small, li, text")].map(node => {
  const style = getComputedStyle(node), ink = light(node.getScreenCTM ? style.fill : style.color);
  const {a, b} = node.getScreenCTM?.() ?? {a: 1, b: 0};
  return [Math.max(ink / paper, paper / ink), parseFloat(style.fontSize) * Math.hypot(a, b)];
});
return [paper, Math.min(...texts.map(text => text[0])), Math.min(...texts.map(text => text[1]))];
"""
OVERFLOWING = """
return [...document.querySelectorAll("main, p, dd, td, th, svg")]
  .filter(node => node.getBoundingClientRect().right > innerWidth || node.scrollWidth > node.clientWidth + 1)
  .map(node => node.outerHTML.slice(0, 80));
"""


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Revenue, with a column filled in after the sale, under a name that is neither UTF-8 nor safe."""
    path = tmp_path_factory.mktemp("pages") / os.fsdecode(b"<i>sales\xe9.csv")
    sales = table(Site(rows=8000, ctr=0.3, revenue=True), 0, shuffled=False)
    path.write_text(sales.with_columns(spend=pl.col("reward") * 1.2).write_csv())
    return path


@pytest.fixture(scope="module")
def comparison(log):
    out = log.with_name("comparison.html")
    return out, json.loads(run("compare", log, "--out", out, "--jobs", 1, "--seed", 7, "--json").stdout)


@pytest.fixture(scope="module")
def training(log):
    needs.module("torch", "banditnet")
    out = log.with_name("policy")
    document = json.loads(
        run("train", log, "--out", out, "--steps", 30, "--hidden", 4, "--seed", 7, "--json").stdout
    )
    return log.with_name("policy.html"), document


@pytest.fixture(params=["comparison", "training"])
def report(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def browser():
    with chromium() as page:
        yield page


def show(browser, page, width, scheme="light"):
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    browser.open(page.as_uri(), width)
    return browser.driver


def test_a_page_opens_with_its_conclusion_and_what_it_rests_on(report, log):
    page, document = report[0].read_text(), report[1]
    opening = page[page.index("</h1>") : page.index("</dl>")]
    assert opening.startswith(
        f'</h1>\n<p class="conclusion">{document.get("conclusion") or document["verdict"]}'
    )
    assert re.search(r"rests on [\d,]+ rows with [\d,]+ non-zero rewards", opening)
    assert f"<dd>{log.parent}/&lt;i&gt;sales\\xe9.csv</dd>" in opening and "<i>" not in page
    assert "the column 'spend', which seems recorded after" in opening and "<dd>kind</dd>" in opening
    assert "<dt>Seed</dt><dd>7</dd>" in opening
    made = datetime.strptime(re.search(r"<dt>Date</dt><dd>(.{16}) UTC", opening)[1], "%Y-%m-%d %H:%M")
    assert abs(datetime.now(UTC) - made.replace(tzinfo=UTC)).days == 0
    assert "CTR" not in page and "click" not in page and "±" not in page
    assert "<script" not in page and all(
        link[0] == "#" for link in re.findall(r'(?:href|src)="([^"]*)"', page)
    )


def test_the_training_page_names_its_policy(training):
    assert load_policy(training[0].with_suffix("")).digest in training[0].read_text()


def test_the_comparison_shows_both_ends_every_policy_and_only_clear_leads(comparison):
    page, cells = comparison[0].read_text(), [c for c in comparison[1]["cells"] if c["stage"] == "evaluation"]
    for cell in cells:
        assert f"({cell['low']:.2f} to {cell['high']:.2f})" in page
        assert re.search(f"<text[^>]*>{cell['policy']}</text>", page)
    leads = [cell for cell in cells if cell["leads"]]
    assert page.count('class="best"') == len(leads) > 0
    assert all(cell["lift_low_pct"] > 0 and cell["low"] > 1 for cell in leads)
    assert page.count("<small>lift ") == len(re.findall(r"<small>\([-+][\d.,]+% (to|or more)", page)) > 0
    assert "Each of the 4 arms" in page


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_page_is_legible_on_a_phone(browser, report, scheme):
    driver = show(browser, report[0], 390, scheme)
    assert driver.execute_script(OVERFLOWING) == []
    paper, contrast, size = driver.execute_script(LEGIBILITY)
    assert (paper < 0.2) == (scheme == "dark") and contrast >= 4.5 and size >= 10.5
    assert driver.get_log("browser") == []


def test_an_a4_print_holds_every_cell(browser, report, tmp_path):
    driver = show(browser, report[0], 1200, "dark")
    cells = browser.texts("td, th")
    printed = driver.execute_cdp_cmd("Page.printToPDF", {"preferCSSPageSize": True})["data"]
    (tmp_path / "page.pdf").write_bytes(base64.b64decode(printed))
    command = [needs.program("pdftotext", "to read a print"), "-bbox", tmp_path / "page.pdf", "-"]
    boxes = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
    assert re.search(r'<page width="59[45]\.', boxes)
    words = re.findall(r">([^<]+)</word>", boxes)
    figures = [word for cell in cells for word in cell.split() if re.search(r"\d", word)]
    assert figures and not [word for word in set(figures) if words.count(word) < figures.count(word)]
    heights = [
        float(top) - float(bottom) for bottom, top in re.findall(r'yMin="(.*?)".*yMax="(.*?)">\(', boxes)
    ]
    assert min(heights) > 7  # points: nothing was shrunk to fit


def test_one_wide_interval_does_not_flatten_the_rest():
    tight = [(value, value - 0.05, value + 0.05) for value in (1.0, 1.2, 1.4)]
    low, high = charts.limits(charts.estimates([*tight, (1.1, 0, 160), (None, None, None)]))
    assert 0.8 < low < 0.95 and 1.45 < high < 1.6
    assert charts.limits(charts.estimates([(1, 0, 160), (2, 0, 160)]))[1] < 4
    assert np.isfinite(charts.limits(charts.estimates([(None, None, None)]), 0.0)).all()


def test_a_public_log_with_38_clicks_has_no_winner(tmp_path):
    document = json.loads(
        run(
            "compare", needs.data("obd/random/all"), "--out", tmp_path / "obd.html", "--jobs", 1, "--json"
        ).stdout
    )
    page = (tmp_path / "obd.html").read_text()
    assert document["conclusion"].startswith("No winner") and 'class="best"' not in page
    assert "10,000 rows with 38 clicks" in page and "The 50 of the 80 arms" in page
