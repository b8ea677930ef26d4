"""The paper's four kinds of figure, as SVG text."""

import io
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from banditstream.arrays import Floats
from banditstream.offline.compare.experiment import BUCKETS, PERCENTS, Cell, Comparison
from banditstream.offline.policies.names import FORMS

BUCKET_NAMES = {"deploy": "Deployment bucket", "learn": "Learning bucket"}
_TOP_ARMS = 50
# Okabe and Ito's colours, which stay apart under colour blindness.
_LOOKS = dict(
    zip(
        FORMS, zip(("#555555", "#E69F00", "#009E73", "#0072B2", "#D55E00"), "ov^sD", strict=True), strict=True
    )
)
_FAMILIES = ("ε-greedy", "UCB")
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.markersize": 4,
    "lines.linewidth": 1.3,
    "legend.frameon": False,
}


def figures(comparison: Comparison) -> Iterator[tuple[str, str, str]]:
    """Each figure's title, caption and SVG."""
    drawings = [
        ("CTR by parameter", "On the tuning part. Bands are 95% intervals.", _by_parameter),
        ("CTR by data size", "On the evaluation part, with the tuned parameters.", _by_data_size),
        (
            "Lifted against base CTR",
            f"The {_TOP_ARMS} arms that each policy showed most in its learning bucket, with all the data. "
            "An arm above the line went to users who like it more than most.",
            _lifted,
        ),
    ]
    if comparison.memberships is not None:
        caption = f"Of the first {len(comparison.memberships):,} visits. Near 1, segments lose little."
        drawings.append(("Users' largest membership", caption, _memberships))
    for title, caption, draw in drawings:
        style: Any = _STYLE | {"svg.hashsalt": title}
        text = io.StringIO()
        with matplotlib.rc_context(style):
            draw(comparison).savefig(
                text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
            )
        yield title, caption, text.getvalue()[text.getvalue().index("<svg") :]


def _by_parameter(comparison: Comparison) -> Figure:
    figure, panels = _panels(comparison, "tuning")
    for axes, family, lines in panels:
        for form, cells in lines.items():
            _line(axes, np.array([cell.parameter for cell in cells]), cells, form)
        axes.set_xlabel("εα"[family])
    return _with_legend(figure)


def _by_data_size(comparison: Comparison) -> Figure:
    figure, panels = _panels(comparison, "evaluation")
    best = comparison.select(policy="omniscient")[0].relative_ctr
    for axes, _, lines in panels:
        for form, cells in lines.items():
            _line(axes, np.arange(len(cells), dtype=float), cells, form)
        if best is not None:
            axes.axhline(best, color="black", linestyle="--", linewidth=0.8, label="omniscient")
        axes.set_xticks(range(len(PERCENTS)), [f"{percent}%" for percent in PERCENTS])
        axes.set_xlabel("Data learned from")
    return _with_legend(figure)


def _panels(
    comparison: Comparison, stage: str
) -> tuple[Figure, list[tuple[Axes, int, dict[str, list[Cell]]]]]:
    """One panel for each bucket and family of policies, with each form's cells."""
    figure = Figure(figsize=(9.6, 6.4), layout="constrained")
    grid, panels = figure.subplots(2, 2, sharey=True), []
    for row, bucket in enumerate(BUCKETS):
        grid[row, 0].set_ylabel("Relative CTR")
        for family, name in enumerate(_FAMILIES):
            grid[row, family].set_title(f"{BUCKET_NAMES[bucket]}, {name}")
            grid[row, family].grid(axis="y", alpha=0.25)
            lines = {
                form: comparison.select(stage=stage, policy=policies[family], bucket=bucket)
                for form, policies in FORMS.items()
                if policies[family] in comparison.arms
            }
            panels.append((grid[row, family], family, lines))
    return figure, panels


def _line(axes: Axes, places: Floats, cells: list[Cell], form: str) -> None:
    value, low, high = np.array([(cell.relative_ctr, cell.low, cell.high) for cell in cells], float).T
    colour, marker = _LOOKS[form]
    axes.plot(places, value, color=colour, marker=marker, label=form)
    axes.fill_between(places, low, high, color=colour, alpha=0.08, linewidth=0)


def _with_legend(figure: Figure) -> Figure:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    return figure


def _lifted(comparison: Comparison) -> Figure:
    forms = [form for form in FORMS if form != "warm" and FORMS[form][0] in comparison.arms]
    figure = Figure(figsize=(9.6, 3.1), layout="constrained")
    base = comparison.arms["random"].ctrs()
    for axes, form in zip(figure.subplots(1, len(forms), sharex=True, sharey=True), forms, strict=True):
        looks = zip(FORMS[form], _FAMILIES, ("#D55E00", "#0072B2"), "+o", strict=True)
        for policy, family, colour, marker in looks:
            tally = comparison.arms[policy]
            top = np.argsort(-tally.weights)[:_TOP_ARMS]
            axes.plot(base[top], tally.ctrs()[top], marker, color=colour, fillstyle="none", label=family)
        axes.axline((0, 0), slope=1, color="black", linewidth=0.6)
        axes.set(title=form, xlabel="Base CTR")
    figure.axes[0].set_ylabel("Lifted CTR")
    return _with_legend(figure)


def _memberships(comparison: Comparison) -> Figure:
    assert comparison.memberships is not None
    figure = Figure(figsize=(9.6, 2.6), layout="constrained")
    axes, count = figure.subplots(), len(comparison.memberships)
    shares = np.full(count, 100 / count)
    axes.hist(
        comparison.memberships.clip(0, 1), bins=20, range=(0, 1), weights=shares, color="#0072B2", rwidth=0.9
    )
    axes.set(xlabel="Largest membership", ylabel="Visits, %")
    return figure
