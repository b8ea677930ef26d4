"""What training found: as a JSON document, as text, and as a self-contained HTML page."""

import html
import io
from dataclasses import asdict
from typing import Any

from banditstream.banditnet.training import Result, Trial

_HEADINGS = ("λ", "SNIPS", "95% interval", "S held out", "S in training", "")
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>BanditNet: {name}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; max-width: 54rem; margin: 2rem auto; padding: 0 1rem }}
svg {{ max-width: 100%; height: auto }} table {{ border-collapse: collapse }}
th, td {{ text-align: left; padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #ddd }}
</style>
<h1>BanditNet: {name}</h1>
<p><strong>{verdict}</strong></p>
<p>{basis}</p>
{figure}
<table>{rows}</table>
<p>S is the mean importance weight. It should be near 1. Far from 1 on the training rows, the policy has
learned what was logged and not what was rewarded; on held-out rows, the log does not cover the policy.</p>
</html>
"""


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
    lines = ["{:<9} {:<11} {:<21} {:<11} {:<14} {}".format(*cells).rstrip() for cells in _table(result)]
    return "\n".join([*lines, "", _basis(result), result.test.verdict])


def page(result: Result, name: str) -> str:
    rows = (
        "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"
        for cells in _table(result)
        for tag in ["th" if cells is _HEADINGS else "td"]
    )
    return _PAGE.format(
        name=html.escape(name),
        verdict=html.escape(result.test.verdict),
        basis=html.escape(_basis(result)),
        figure=_figure(result),
        rows="\n".join(rows),
    )


def _basis(result: Result) -> str:
    training, selection, test = map(len, result.split)
    found = "no support"
    if result.test.value is not None:
        found = f"SNIPS {result.test.value:.4g} ({result.test.low:.4g} to {result.test.high:.4g})"
    return (
        f"Trained on {training:,} rows, chose λ = {result.chosen.translation:.4g} on {selection:,} others, "
        f"and tested on {test:,} more: {found}."
    )


def _table(result: Result) -> list[tuple[str, ...]]:
    def cells(trial: Trial) -> tuple[str, ...]:
        held_out = trial.selection
        marks = ["chosen"] * (trial is result.chosen) + ["fails the check on S"] * (not trial.passed)
        return (
            f"{trial.translation:.4g}",
            "no support" if held_out.value is None else f"{held_out.value:.4g}",
            "" if held_out.value is None else f"{held_out.low:.4g} to {held_out.high:.4g}",
            f"{held_out.mean_weight:.3f}",
            f"{trial.training_weight:.3f}",
            ", ".join(marks),
        )

    return [_HEADINGS, *map(cells, result.trials)]


def _figure(result: Result) -> str:
    from matplotlib.figure import Figure

    def column(name: str) -> list[float]:
        values = (getattr(trial.selection, name) for trial in result.trials)
        return [float("nan") if value is None else value for value in values]

    translations = [trial.translation for trial in result.trials]
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    snips, weight = figure.subplots(1, 2)
    snips.fill_between(translations, column("low"), column("high"), alpha=0.15, label="95% interval")
    snips.plot(translations, column("value"), "o-", label="held-out rows")
    snips.axhline(column("logged")[0], color="grey", linestyle="--", label="logging policy")
    weight.plot(translations, column("mean_weight"), "o-", label="held-out rows")
    weight.plot(translations, [trial.training_weight for trial in result.trials], "s-", label="training rows")
    weight.axhline(1, color="grey", linestyle="--")
    for axes, title in ((snips, "SNIPS"), (weight, "Mean weight S")):
        axes.axvline(result.chosen.translation, color="black", linestyle=":", label="chosen")
        axes.set(title=title, xlabel="λ")
        axes.legend(fontsize="small")
    image = io.StringIO()
    figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return image.getvalue()[image.getvalue().index("<svg") :]
