"""A comparison as CSV, and as one HTML page that needs no other file."""

import csv
import io
from dataclasses import astuple, fields
from html import escape

from banditstream.offline.compare.experiment import BUCKETS, PERCENTS, Cell, Comparison
from banditstream.offline.compare.figures import figures
from banditstream.offline.compare.trials import Trial

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d1d1f; background: #fff; margin: 0; }
main { max-width: 1040px; margin: 0 auto; padding: 16px 20px 48px; }
h1 { font-size: 1.6em; line-height: 1.25; } h2 { font-size: 1.15em; margin: 2em 0 0.2em; }
p { margin: 0.3em 0 0.8em; color: #444; }
.wide { overflow-x: auto; } svg { width: 100%; min-width: 640px; height: auto; }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 3px 6px; text-align: right; white-space: nowrap; line-height: 1.3; }
tbody tr { border-top: 1px solid #e3e3e3; } tbody th { text-align: left; font-weight: 500; }
th[colspan] { text-align: center; } .first { border-left: 1px solid #e3e3e3; }
small { display: block; color: #666; font-weight: 400; } .best { font-weight: 700; background: #eaf4fb; }
"""


def to_csv(comparison: Comparison) -> str:
    """One line for each bucket of each run, tuning included."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(field.name for field in fields(Cell))
    for cell in comparison.cells:
        writer.writerow(f"{value:.6g}" if isinstance(value, float) else value for value in astuple(cell))
    return text.getvalue()


def to_html(comparison: Comparison, title: str) -> str:
    random = comparison.select(stage="evaluation", policy="random")[0]
    drawn = "".join(
        f'<h2>{name}</h2><p>{caption}</p><div class="wide" role="img" aria-label="{name}">{svg}</div>\n'
        for name, caption, svg in figures(comparison)
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title><style>{_STYLE}</style></head><body><main>
<h1>{escape(title)}</h1>
<p>The experiment of Li, Chu, Langford and Schapire (2010), by replay. ε and α were tuned on the first
{comparison.tuning_rows:,} rows, and each policy then ran afresh on the other {comparison.evaluation_rows:,}.
Figures are CTR relative to the random policy's, which is {random.ctr:.4g}.</p>
{"".join(f"<p>{escape(note)}</p>" for note in comparison.notes)}
<h2>Relative CTR by the share of data learned from</h2>
<p>Under each figure is half the width of its 95% interval, and its lift over ε-greedy. Each column's highest
learning policy is marked. An interval measures that one run, whose early luck in exploring may move it by
more: try another --seed before trusting a small lead. † means weak evidence, and a dash
that the log cannot support an estimate; the CSV file gives the reason.</p>
<div class="wide">{_table(comparison)}</div>
{drawn}</main></body></html>
"""


def _table(comparison: Comparison) -> str:
    learners = [policy for policy in comparison.policies if policy not in ("random", "omniscient")]
    cells = {(c.policy, c.data_pct, c.bucket): c for c in comparison.select(stage="evaluation")}
    columns = [(percent, bucket) for percent in PERCENTS for bucket in BUCKETS]
    best = {at: max(learners, key=lambda policy: cells[policy, *at].relative_ctr or 0) for at in columns}
    rows = []
    for policy in ["omniscient", *learners]:
        trial = Trial(policy, cells[policy, *columns[0]].parameter)
        setting = trial.text.partition(":")[2].replace("epsilon=", "ε = ").replace("alpha=", "α = ")
        row = "".join(_cell(cells.get((policy, *at)), at[1], best[at] == policy) for at in columns)
        rows.append(f"<tr><th>{policy}<small>{setting}</small></th>{row}</tr>\n")
    sizes = "".join(f'<th colspan="2" class="first">{percent}%</th>' for percent in PERCENTS)
    buckets = '<th class="first">deploy</th><th>learn</th>' * len(PERCENTS)
    head = f"<thead><tr><td></td>{sizes}</tr><tr><td></td>{buckets}</tr></thead>"
    return f"<table>{head}<tbody>\n{''.join(rows)}</tbody></table>"


def _cell(cell: Cell | None, bucket: str, is_best: bool) -> str:
    if cell is None:
        text = ""
    elif cell.relative_ctr is None or cell.low is None or cell.high is None:
        text = "–"
    else:
        lift = "" if cell.lift_pct is None else f"{cell.lift_pct:+.1f}%"
        text = f"{cell.relative_ctr:.3f}{'†' if cell.flag else ''}"
        text += f"<small>±{(cell.high - cell.low) / 2:.2f}</small><small>{lift}</small>"
    classes = " ".join(["first"] * (bucket == BUCKETS[0]) + ["best"] * is_best)
    return f'<td class="{classes}">{text}</td>'
