"""What the demo shows in the terminal."""

from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

INTRODUCTION = """\
A shop's recommender lists 8 products. A server picks one, and a worker learns from the clicks.
The shoppers are [bold]simulated[/]. The broker is embedded, and [bold]keeps nothing[/].
"""
NEXT_STEPS = """
[bold]Try next[/]
  Explore the dashboard     banditstream demo --keep-running
  Make a log of traffic     banditstream simulate --out day.gz
  Test a policy on it       banditstream evaluate day.gz --policy linucb
  Use your own Kafka        banditstream topics create, worker, serve and
                            sidecar, each with --config (see the README)"""

_MEANINGS = {"holdout": "random", "learn": "explores", "deploy": "best guess", "control": "own ranking"}
_BAR_CELLS_PER_UNIT = 7


def curl_line(url: str) -> str:
    listed = '[{"id": "a1", "features": {"score": 0.9}}, {"id": "a2", "features": {"score": 0.6}}]'
    body = f'{{"user": "you", "context": {{"device": "phone"}}, "candidates": {listed}}}'
    return f"Ask for a decision yourself, while the demo runs:\n  curl {url}/v1/decide -d '{body}'\n"


def scoreboard(report: dict[str, Any], visits: int, total: int | None) -> RenderableType:
    """Each bucket's CTR relative to the holdout, under the progress and above the verdict."""
    table = Table(box=None, header_style="dim", pad_edge=False)
    table.add_column("Bucket")
    for heading in ("Visits", "CTR"):
        table.add_column(heading, justify="right")
    table.add_column("Relative CTR (95%)")
    table.add_column()
    for name, figures in report["buckets"].items():
        value = 1.0 if name == "holdout" else figures["relative_ctr"]
        if value is None:
            relative = "too little data"
        elif name == "holdout":
            relative = "1.00× (the base)"
        else:
            relative = f"{value:.2f}× ({figures['low']:.2f} to {figures['high']:.2f})"
        table.add_row(
            f"{name} [dim]({_MEANINGS[name]})[/]",
            f"{figures['impressions']:,}",
            "" if figures["ctr"] is None else f"{figures['ctr']:.2%}",
            relative,
            Text(
                "█" * round(_BAR_CELLS_PER_UNIT * min(value or 0, 2.2)),
                "green" if (figures.get("low") or 0) > 1 else "dim",
            ),
        )
    progress = f"{visits:,} of {total:,} visits" if total else f"{visits:,} visits; Ctrl-C to stop"
    if late := sum(report["excluded"].values()):
        progress += f" ({late:,} were answered too late to count)"
    return Group(Text(progress), Text(), table, Text(), Text(report["verdict"]["text"], "bold"))
