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

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
SUITES = ("shop", "client", "serve", "inputs", "stream", "parts", "scale", "library", "logs", "estimators")


def table(rows):
    lines = ["| Work | Unit | banditstream | Compared with | Ratio |", "|---|---|---|---|---|"]
    for row in rows:
        others = sorted((name for name in row.samples if name != OURS), key=row.median)
        ratio = "" if row.ratio is None else f"{row.ratio:.3g}×"
        peers = "; ".join(f"{name} {row.cell(name)}" for name in others)
        lines.append(f"| {row.work} | {row.unit} | {row.cell(OURS)} | {peers} | {ratio} |")
    return "\n".join(lines)


def write(suite, rows):
    """Replace what stands between the suite's two comment lines."""
    section = re.compile(f"(<!-- {suite} -->\n).*?(<!-- /{suite} -->)", re.DOTALL)
    PAGE.write_text(section.sub(lambda found: f"{found[1]}{table(rows)}\n{found[2]}", PAGE.read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="smaller inputs and fewer rounds")
    mode.add_argument("--write", action="store_true", help="replace the tables in docs/benchmarks.md")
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
