"""Charts as inline SVG. Each is a panel that fits a phone, and takes its colours from the page."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from html import escape
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from banditstream.arrays import Floats
from banditstream.offline.pages.template import Html

# Matplotlib draws in these stand-ins, which then give way to the variables of page.css.
_COLOURS = {
    name: f"#0101{at:02}"
    for at, name in enumerate(("ink", "rule", "grey", "orange", "green", "blue", "red", "pink"))
}
_GLYPHS = {"o": "●", "v": "▼", "^": "▲", "s": "■", "D": "◆", "+": "+", "--": "╌╌", ":": "┊"}
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "banditstream",
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.markersize": 4,
    "lines.linewidth": 1.3,
    "grid.color": _COLOURS["rule"],
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _COLOURS["ink"]
    ),
}


class Look(NamedTuple):
    colour: str  # a variable of page.css
    shape: str  # a marker, or a line's dashes


class Panel:
    """Draw on `axes` within `panel`. Whatever has a name enters the legend."""

    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        self.legend: dict[str, Look] = {}

    def line(self, name: str, look: Look, places: ArrayLike, estimates: Floats) -> None:
        """`estimates` has a row of value, low and high for each place, with NaN for what is unknown."""
        self.points(name, look, places, estimates[:, 0], linestyle="-")
        self.axes.fill_between(
            places, *estimates[:, 1:].T, color=_COLOURS[look.colour], alpha=0.1, linewidth=0
        )

    def points(self, name: str, look: Look, x: ArrayLike, y: ArrayLike, linestyle: str = "") -> None:
        self.legend[name] = look
        self.axes.plot(x, y, color=_COLOURS[look.colour], marker=look.shape, linestyle=linestyle)

    def rule(self, name: str, look: Look, through: tuple[float, float], slope: float) -> None:
        self.legend[name] = look
        self.axes.axline(
            through, slope=slope, color=_COLOURS[look.colour], linestyle=look.shape, linewidth=0.9
        )

    def bars(self, values: Floats, **bins: Any) -> None:
        self.axes.hist(values, color=_COLOURS["blue"], rwidth=0.9, **bins)

    def intervals(
        self, estimates: Mapping[str, Floats], looks: Sequence[tuple[str, Look]], limits: Floats
    ) -> None:
        """A labelled row for each estimate. An arrow stands for an end beyond the `limits`."""
        for row, ((value, *ends), (name, look)) in enumerate(zip(estimates.values(), looks, strict=True)):
            colour, shown = _COLOURS[look.colour], np.clip(ends, *limits)
            self.axes.plot(shown, [row, row], color=colour)
            self.points(name, look, [value], [row])
            for end, arrow, is_cut in zip(shown, "<>", abs(shown - ends) > 0, strict=True):
                if is_cut:
                    self.axes.plot(end, row, arrow, color=colour, clip_on=False)
        self.axes.set_yticks(range(len(estimates)), list(estimates))
        self.axes.set(xlim=limits, ylim=(len(estimates) - 0.4, -0.6))


class Chart:
    """Panels, side by side where there is room."""

    def __init__(self) -> None:
        self._figures: list[str] = []

    @contextmanager
    def panel(self, title: str, x: str, y: str = "", height: float = 2.4) -> Iterator[Panel]:
        text = io.StringIO()
        with matplotlib.rc_context(_STYLE):
            figure = Figure(figsize=(3.9, height), layout="constrained")
            panel = Panel(figure.add_subplot(xlabel=x, ylabel=y, axisbelow=True))
            panel.axes.grid(axis="y")
            yield panel
            metadata = dict.fromkeys(("Date", "Creator", "Type", "Format"))
            figure.savefig(text, format="svg", transparent=True, metadata=metadata)
        label = escape(f"{title}: {y or 'each policy'} against {x}")
        self._figures.append(
            f"<figure><figcaption>{escape(title)}</figcaption>{_legend(panel.legend)}"
            f'<svg role="img" aria-label="{label}"{_themed(text.getvalue())}</figure>'
        )

    @property
    def html(self) -> Html:
        return Html(f'<div class="panels">{"".join(self._figures)}</div>')


def estimates(rows: Iterable[tuple[float | None, float | None, float | None]]) -> Floats:
    """Rows of value, low and high, with NaN for None."""
    return np.array(list(rows), float).reshape(-1, 3)


def limits(estimates: Floats, *marks: float) -> Floats:
    """An axis that holds every value and mark, and as much of a typical interval as leaves them apart."""
    known = estimates[np.isfinite(estimates).all(axis=1)]
    values = np.append(known[:, 0], marks)
    reach = 1.5 * np.median(abs(known[:, 1:] - known[:, :1]), axis=0) if len(known) else np.zeros(2)
    reach = reach.clip(max=max(np.ptp(values), abs(values).max() / 4))
    low = max(values.min() - reach[0], np.append(known[:, 1], values).min())
    high = min(values.max() + reach[1], np.append(known[:, 2], values).max())
    margin = 0.05 * ((high - low) or abs(high) or 1.0)
    return np.array([low - margin, high + margin])


def _legend(looks: Mapping[str, Look]) -> str:
    items = (
        f'<li><span style="color: var(--{look.colour})">{_GLYPHS[look.shape]}</span> {escape(name)}</li>'
        for name, look in looks.items()
    )
    return f'<ul class="legend">{"".join(items)}</ul>'


def _themed(svg: str) -> str:
    """What follows `<svg`, in the page's colours and font, and without ids that only name groups."""
    svg = re.sub(
        r"<defs>\s*<style.*?</defs>|(?<=<g) id=\"\w[\w.]*\"", "", svg.partition("<svg")[2], flags=re.DOTALL
    )
    for name, stand_in in _COLOURS.items():
        svg = svg.replace(stand_in, f"var(--{name})")
    return re.sub(r"\s+", " ", re.sub(r"font-family: [^;\"]*;?", "", svg))
