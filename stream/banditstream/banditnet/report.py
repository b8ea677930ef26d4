"""What training found: as a JSON document, as text, and as a self-contained HTML page."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

import numpy as np

from banditstream.arrays import Floats
from banditstream.banditnet.training import Result, Trial
from banditstream.offline.pages import charts
from banditstream.offline.pages.charts import Chart, Look
from banditstream.offline.pages.template import Entry, Html, Rewards, number, render, section, table

_HEADINGS = ("λ", "SNIPS", "95% interval", "S held out", "S in training", "Outcome")


def document(result: Result) -> dict[str, Any]:
    return {
        "verdict": result.test.verdict,
        "lambda": result.chosen.translation,
        "test": asdict(result.test),
        "rows": {name: len(rows) for name, rows in result.split._asdict().items()},
        "trials": [
            {
                "lambda": trial.translation,
                "snips": trial.selection.value,
                "low": trial.selection.low,
                "high": trial.selection.high,
                "mean_weight": trial.selection.mean_weight,
                "training_mean_weight": trial.training_weight,
                "passed": trial.passed,
            }
            for trial in result.trials
        ],
    }


def text(result: Result) -> str:
    lines = [
        "{:<9} {:<11} {:<21} {:<11} {:<14} {}".format(*cells).rstrip()
        for cells in [_HEADINGS, *_rows(result)]
    ]
    return "\n".join([*lines, "", _basis(result), result.test.verdict])


def page(
    result: Result,
    name: str,
    rewards: Floats,
    facts: Mapping[str, Sequence[str]],
    now: datetime | None = None,
) -> str:
    """`rewards` are those of every row. `facts` tell of the input, the seed and the policy."""
    whole = Rewards().add(rewards)
    training, selection, test = (
        Rewards(are_clicks=whole.are_clicks).add(rewards[rows]) for rows in result.split
    )
    parts = {
        "Tested on": [f"{test}, which were used for nothing else. A row is one arm shown once."],
        "Trained on": [str(training)],
        "Chosen on": [f"{selection}, held out from training"],
    }
    conclusion = (
        f"{result.test.verdict} The figures are the {whole.measure} of the new policy and of the one that "
        f"made the log, and the interval is at 95%. This rests on {test}."
    )
    sweep = section(
        "The policies tried, by λ",
        "λ shifts the reward, and so sets how good an outcome must be to count as a success. One policy "
        f"was trained for each λ. SNIPS estimates its {whole.measure} from the held-out rows, each weighted "
        f"by how much likelier the policy is than the logging policy to show that arm. {whole.meaning}",
        "S is the mean of those weights, and should be near 1. Far from 1 on the training rows, the "
        "policy has learned what was logged and not what was rewarded; on held-out rows, the log does "
        "not cover it. The best SNIPS that passes this check is chosen. Choosing flatters it, so only the "
        "test above says whether it is better.",
        _chart(result, whole.measure),
        table(_HEADINGS, [[Entry(f"λ = {cells[0]}"), *map(Entry, cells[1:])] for cells in _rows(result)]),
    )
    return render("train", f"BanditNet: {name}", conclusion, parts | dict(facts), [sweep], now)


def _basis(result: Result) -> str:
    training, selection, test = map(len, result.split)
    found = "no support"
    if result.test.value is not None:
        found = f"SNIPS {result.test.value:.4g} ({result.test.low:.4g} to {result.test.high:.4g})"
    return (
        f"Trained on {training:,} rows, chose λ = {result.chosen.translation:.4g} on {selection:,} others, "
        f"and tested on {test:,} more: {found}."
    )


def _rows(result: Result) -> list[tuple[str, ...]]:
    def cells(trial: Trial) -> tuple[str, ...]:
        held_out = trial.selection
        marks = ["chosen"] * (trial is result.chosen) + ["fails the check on S"] * (not trial.passed)
        return (
            f"{trial.translation:.4g}",
            "no support" if held_out.value is None else number(held_out.value),
            ""
            if held_out.low is None or held_out.high is None
            else f"{number(held_out.low)} to {number(held_out.high)}",
            f"{held_out.mean_weight:.3f}",
            f"{trial.training_weight:.3f}",
            ", ".join(marks),
        )

    return list(map(cells, result.trials))


def _chart(result: Result, measure: str) -> Html:
    chart, held_out = Chart(), [trial.selection for trial in result.trials]
    places, logged = [trial.translation for trial in result.trials], held_out[0].logged or 0.0
    with chart.panel("SNIPS, with its 95% interval", "λ", f"Estimated {measure}") as panel:
        snips = charts.estimates((each.value, each.low, each.high) for each in held_out)
        panel.line("held-out rows", Look("blue", "o"), places, snips)
        panel.rule("logging policy", Look("grey", "--"), (places[0], logged), 0)
        panel.rule("chosen", Look("ink", ":"), (result.chosen.translation, logged), np.inf)
        panel.axes.set_ylim(*charts.limits(snips, logged))
    with chart.panel("The mean weight S", "λ", "S") as panel:
        weights = np.array([each.mean_weight for each in held_out], float)
        panel.points("held-out rows", Look("blue", "o"), places, weights, linestyle="-")
        training = [trial.training_weight for trial in result.trials]
        panel.points("training rows", Look("orange", "s"), places, training, linestyle="-")
        panel.rule("ideal", Look("grey", "--"), (places[0], 1), 0)
        panel.rule("chosen", Look("ink", ":"), (result.chosen.translation, 1), np.inf)
        panel.axes.update_datalim([(places[0], 0.9), (places[0], 1.1)])
    return chart.html
