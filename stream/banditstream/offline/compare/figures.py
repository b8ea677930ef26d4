"""The charts of a comparison: every policy at a glance, and the paper's four kinds of figure."""

from collections.abc import Iterator

import numpy as np

from banditstream.arrays import Floats
from banditstream.offline.compare.results import BASELINE, BUCKETS, PERCENTS, REFERENCES, Cell, Comparison
from banditstream.offline.pages import charts
from banditstream.offline.pages.charts import Chart, Look
from banditstream.offline.pages.template import Html, section
from banditstream.offline.policies.names import FORMS

BUCKET_NAMES = {"deploy": "Deployment bucket", "learn": "Learning bucket"}
_TOP_ARMS = 50
_LOOKS = [*map(Look, ("grey", "orange", "green", "blue", "red"), "ov^sD", strict=False)]
_FAMILIES = ("ε-greedy", "UCB")
_FORM_MEANINGS = {
    "context-free": "context-free policies ignore who the visitor is",
    "warm": "warm ones add a taste that was fitted beforehand",
    "seg": "seg ones count by segment of visitors",
    "disjoint": "disjoint ones fit a linear model for each arm",
    "hybrid": "hybrid ones also share what they learn between similar arms",
}
_BANDS = "Bands are 95% intervals, and a wide one runs off the chart."


def arms_shown(comparison: Comparison) -> int:
    return int(np.count_nonzero(comparison.arms["random"].weights))


def overview(comparison: Comparison) -> Html:
    chart, measure = Chart(), comparison.evaluation.measure
    limits = charts.limits(_estimates(comparison.select(stage="evaluation", data_pct=100)), 1.0)
    marks = {True: ("a clear lead", Look("blue", "D")), False: ("no clear lead", Look("grey", "o"))}
    for bucket in BUCKETS:
        cells = comparison.select(stage="evaluation", data_pct=100, bucket=bucket)
        with chart.panel(BUCKET_NAMES[bucket], f"Relative {measure}", height=0.6 + 0.2 * len(cells)) as panel:
            rows = dict(zip((cell.policy for cell in cells), _estimates(cells), strict=True))
            panel.intervals(rows, [marks[cell.leads] for cell in cells], limits)
            panel.rule("random", Look("ink", ":"), (1, 0), np.inf)
    forms = "; ".join(_FORM_MEANINGS[form] for form in _forms(comparison))
    return section(
        "Every policy, with all the data",
        f"{comparison.evaluation.meaning} Relative {measure} is that over a random choice's, so 1 is no "
        "gain. Lines are 95% intervals, with an arrow where one runs off the chart. The deployment bucket "
        "is shown each policy's best guess, and the learning bucket also explores. A clear lead beats both "
        f"a random choice and {BASELINE}, allowing for the number of comparisons.",
        "ε-greedy policies explore at random, UCB (upper confidence bound) policies try what is uncertain, "
        f"and Thompson sampling draws from its beliefs. Of their forms, {forms}. omniscient shows the arm "
        "that did best in hindsight, which flatters it.",
        chart.html,
    )


def details(comparison: Comparison) -> Iterator[Html]:
    yield _by_data_size(comparison)
    yield _by_parameter(comparison)
    yield _lifted(comparison)
    if comparison.memberships is not None:
        yield _memberships(comparison.memberships)


def _by_data_size(comparison: Comparison) -> Html:
    chart, measure, groups = Chart(), f"Relative {comparison.evaluation.measure}", _families(comparison)
    drawn = {policy for group in groups.values() for policy in group}
    others = [policy for policy in comparison.policies if policy not in (*drawn, *REFERENCES)]
    groups["others"] = dict(zip(others, _LOOKS, strict=False))
    learners = [cell for cell in comparison.select(stage="evaluation") if cell.policy not in REFERENCES]
    limits = charts.limits(_estimates(learners), 1.0)
    hindsight = comparison.select(policy="omniscient")[0].relative_ctr
    for family, looks in groups.items():
        for bucket in BUCKETS:
            with chart.panel(f"{BUCKET_NAMES[bucket]}, {family}", "Data learned from", measure, 2.1) as panel:
                for policy, look in looks.items():
                    cells = comparison.select(stage="evaluation", policy=policy, bucket=bucket)
                    panel.line(policy, look, range(len(cells)), _estimates(cells))
                if hindsight is not None and limits[0] < hindsight < limits[1]:
                    panel.rule("omniscient", Look("ink", "--"), (0, hindsight), 0)
                panel.axes.set_xticks(range(len(PERCENTS)), [f"{percent}%" for percent in PERCENTS])
                panel.axes.set_ylim(*limits)
    caption = f"Each policy is judged on every row, but learns from only this share of its matches. {_BANDS}"
    return section(f"{measure} by data size", caption, chart.html)


def _by_parameter(comparison: Comparison) -> Html:
    chart, measure = Chart(), f"Relative {comparison.evaluation.measure}"
    limits = charts.limits(_estimates(comparison.select(stage="tuning")), 1.0)
    for (family, looks), parameter in zip(_families(comparison).items(), "εα", strict=True):
        for bucket in BUCKETS:
            with chart.panel(f"{BUCKET_NAMES[bucket]}, {family}", parameter, measure, 2.1) as panel:
                for policy, look in looks.items():
                    cells = comparison.select(stage="tuning", policy=policy, bucket=bucket)
                    panel.line(policy, look, [cell.parameter or 0.0 for cell in cells], _estimates(cells))
                panel.axes.set_ylim(*limits)
    caption = (
        "On the tuning rows, which chose each policy's parameter. ε is the share of random choices, "
        f"and α the weight given to uncertainty. {_BANDS}"
    )
    return section(f"{measure} by parameter", caption, chart.html)


def _lifted(comparison: Comparison) -> Html:
    chart, measure, base = Chart(), comparison.evaluation.measure, comparison.arms["random"].ctrs()
    for form in _forms(comparison):
        with chart.panel(form, f"Base {measure}", f"Lifted {measure}", 2.1) as panel:
            for policy, look in zip(FORMS[form], (Look("red", "+"), Look("blue", "o")), strict=True):
                tally = comparison.arms[policy]
                top = np.argsort(-tally.weights)[:_TOP_ARMS]
                panel.points(policy, look, base[top], tally.ctrs()[top])
            panel.rule("no lift", Look("ink", "--"), (0, 0), 1)
    count = arms_shown(comparison)
    which = (
        f"The {_TOP_ARMS} of the {count:,} arms that a policy showed most"
        if count > _TOP_ARMS
        else f"Each of the {count} arms that a policy showed"
    )
    caption = (
        f"{which} in its learning bucket, with all the data. Base {measure} is the arm's among all "
        f"visitors, and lifted {measure} among those to whom the policy showed it. Above the line, it went "
        "to visitors who like it more than most. An arm with few rows lands far from the line by chance."
    )
    return section(f"Lifted against base {measure}", caption, chart.html)


def _memberships(largest: Floats) -> Html:
    chart, count = Chart(), len(largest)
    with chart.panel(f"The first {count:,} visits", "Largest membership", "Visits, %", 2.1) as panel:
        panel.bars(largest.clip(0, 1), bins=20, range=(0, 1), weights=np.full(count, 100 / count))
    caption = (
        "A membership is how far a visitor belongs to one segment. Near 1, counting by segment loses little."
    )
    return section("Visitors' largest membership", caption, chart.html)


def _forms(comparison: Comparison) -> list[str]:
    return [form for form, policies in FORMS.items() if policies[0] in comparison.arms]


def _families(comparison: Comparison) -> dict[str, dict[str, Look]]:
    """A form has the same look in both families."""
    looks = dict(zip(FORMS, _LOOKS, strict=True))
    return {
        family: {FORMS[form][at]: looks[form] for form in _forms(comparison)}
        for at, family in enumerate(_FAMILIES)
    }


def _estimates(cells: list[Cell]) -> Floats:
    return charts.estimates((cell.relative_ctr, cell.low, cell.high) for cell in cells)
