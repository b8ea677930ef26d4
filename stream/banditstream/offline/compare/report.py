"""A comparison as CSV, and as one HTML page that needs no other file."""

import csv
import io
from dataclasses import astuple, fields
from datetime import datetime

from banditstream.offline.compare import figures
from banditstream.offline.compare.results import BASELINE, BUCKETS, PERCENTS, Cell, Comparison
from banditstream.offline.compare.trials import Trial
from banditstream.offline.pages.template import Entry, Html, number, render, section, table

_MEANINGS = {
    "deploy": "The deployment bucket is the traffic that gets each policy's best guess, with no exploring.",
    "learn": "The learning bucket is the traffic on which a policy learns, and pays for exploring.",
}


def to_csv(comparison: Comparison) -> str:
    """One line for each bucket of each run, tuning included."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(field.name for field in fields(Cell))
    for cell in comparison.cells:
        writer.writerow(f"{value:.6g}" if isinstance(value, float) else value for value in astuple(cell))
    return text.getvalue()


def to_html(comparison: Comparison, title: str, now: datetime | None = None) -> str:
    random = comparison.select(stage="evaluation", policy="random")[0]
    facts = {
        "Log": [f"{comparison.whole}. A row is one arm shown once."],
        "Tuned on": [f"the first {comparison.tuning}"],
        "Evaluated on": [
            f"the other {comparison.evaluation}, among {figures.arms_shown(comparison):,} arms. A random "
            f"choice of arm has a {comparison.whole.measure} of {number(random.ctr or 0.0)}."
        ],
        **comparison.facts,
        "Cautions": comparison.notes,
        "Method": [
            "The experiment of Li, Chu, Langford and Schapire (2010), by replay: a policy decides each "
            "logged row in turn, and earns and learns only where it picks the arm that was logged."
        ],
        "Seed": [str(comparison.seed)],
    }
    sections = [figures.overview(comparison), *(_table(comparison, bucket) for bucket in BUCKETS)]
    return render(
        "compare", title, comparison.conclusion, facts, [*sections, *figures.details(comparison)], now
    )


def _table(comparison: Comparison, bucket: str) -> Html:
    rows, measure = [], comparison.evaluation.measure
    for policy in comparison.policies:
        cells = {c.data_pct: c for c in comparison.select(stage="evaluation", bucket=bucket, policy=policy)}
        trial = Trial(policy, cells[100].parameter)
        setting = trial.text.partition(":")[2].replace("epsilon=", "ε = ").replace("alpha=", "α = ")
        rows.append(
            [Entry(policy, [setting] if setting else []), *(_entry(cells.get(at)) for at in PERCENTS)]
        )
    return section(
        f"{figures.BUCKET_NAMES[bucket]}: relative {measure}, by the share of data learned from",
        f"{_MEANINGS[bucket]} Each cell has the {measure} over a random choice's and its 95% interval, then "
        f"the lift: how far it is above {BASELINE} in that column, with a 95% interval from the same rows, "
        "if they bound it. ε is the share of random choices, and α the weight that a policy gives to what "
        "it does not yet know.",
        "A cell is highlighted only if it clearly beats both that policy and a random choice, allowing for "
        "the number of cells. † is weak evidence, from too few matching rows or rewards or from doubtful "
        "propensities; a dash means that the log cannot support an estimate. An interval is for this one "
        "run, whose early luck may move it by more: try another seed before trusting a small lead.",
        table(["Policy", *(f"{percent}% of data" for percent in PERCENTS)], rows),
    )


def _entry(cell: Cell | None) -> Entry:
    if cell is None:
        return Entry()
    if cell.relative_ctr is None:
        return Entry("–")
    lift = [form.format(text) for form, text in zip(("lift {}", "({})"), cell.lift_text, strict=False)]
    return Entry(
        f"{cell.relative_ctr:.2f}{'†' * bool(cell.flag)}", [f"({cell.interval_text})", *lift], cell.leads
    )
