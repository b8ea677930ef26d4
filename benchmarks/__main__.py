"""Every speed benchmark: `python -m benchmarks`. With `--write`, the results go into docs/benchmarks.md."""

import argparse
import gc
import os
import re
from importlib import import_module
from pathlib import Path

for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"):
    os.environ[variable] = "1"  # before any library starts its threads: every figure is for one core

from benchmarks.harness import OURS  # noqa: E402

DOCS = Path(__file__).parents[1] / "docs"
SUITES = ("library", "stream", "client", "serve", "parts", "logs", "estimators")


def table(rows):
    lines = ["| Work | Unit | banditstream | Compared with | Ratio | Target |", "|---|---|---|---|---|---|"]
    for row in rows:
        others = sorted((name for name in row.samples if name != OURS), key=row.median)
        ratio = "" if row.ratio is None else f"{row.ratio:.3g}×"
        target = (
            ""
            if row.target is None
            else f"{row.target:.2g}×" + ("" if row.ratio >= row.target else ", **missed**")
        )
        peers = "; ".join(f"{name} {row.cell(name)}" for name in others)
        lines.append(f"| {row.work} | {row.unit} | {row.cell(OURS)} | {peers} | {ratio} | {target} |")
    return "\n".join(lines)


def draw(rows, path):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.5 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    ratios = [row.ratio for row in rows]
    bars = axes.barh(places, [ratio - 1 for ratio in ratios], left=1, height=0.55, color="#2b6cb0")
    axes.bar_label(bars, [f"{ratio:.3g}×" for ratio in ratios], padding=4)
    axes.set_yticks(places, [f"{row.work}\nagainst {row.best_peer}" for row in rows], fontsize=9)
    axes.axvline(1, color="#444444", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(ratios) / 2, max(ratios) * 2), xlabel="Times as fast, in the same run")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def write(suite, rows):
    """Replace what stands between the suite's two comment lines, and draw its headline rows."""
    page, body = DOCS / "benchmarks.md", table(rows)
    if headlines := [row for row in rows if row.headline]:
        draw(headlines, DOCS / f"benchmarks-{suite}.svg")
        body = f"![Speed against the peers](benchmarks-{suite}.svg)\n\n{body}"
    section = re.compile(f"(<!-- {suite} -->\n).*?(<!-- /{suite} -->)", re.DOTALL)
    page.write_text(section.sub(lambda found: f"{found[1]}{body}\n{found[2]}", page.read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="smaller inputs and fewer rounds")
    mode.add_argument("--write", action="store_true", help="replace the tables and charts in docs/")
    arguments = parser.parse_args()
    gc.set_threshold(200_000)  # as the command line does, and for every side
    for suite in arguments.suites or SUITES:
        rows = []
        for row in import_module(f"benchmarks.{suite}").rows(arguments.quick):
            print(row, flush=True)
            rows.append(row)
        if arguments.write:
            write(suite, rows)


if __name__ == "__main__":
    main()
