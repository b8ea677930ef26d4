"""A page's frame, its opening facts and its tables. Every `str` is escaped, and only `Html` is not."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from html import escape
from importlib.metadata import version
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from banditstream.arrays import Floats
from banditstream.offline.estimators.screening import Screening
from banditstream.offline.logs import Log

_MOST_PATHS = 10


class Html(str):
    """Markup that is safe as it stands."""


class Entry(NamedTuple):
    """A table's cell: a figure, with smaller lines under it."""

    text: str = ""
    details: Sequence[str] = ()
    is_marked: bool = False


@dataclass
class Rewards:
    """What some rows earned, and so what to call their mean."""

    rows: int = 0
    rewarded: int = 0
    total: float = 0.0
    are_clicks: bool = True

    def add(self, rewards: Floats) -> Rewards:
        self.rows += len(rewards)
        self.rewarded += int(np.count_nonzero(rewards))
        self.total += float(rewards.sum())
        self.are_clicks &= bool(((rewards == 0) | (rewards == 1)).all())
        return self

    def without(self, part: Rewards) -> Rewards:
        return Rewards(
            self.rows - part.rows, self.rewarded - part.rewarded, self.total - part.total, self.are_clicks
        )

    @property
    def measure(self) -> str:
        return "CTR" if self.are_clicks else "mean reward"

    @property
    def meaning(self) -> str:
        return "CTR is clicks a row." if self.are_clicks else "The mean reward is the reward a row."

    def __str__(self) -> str:
        rows, plural = f"{self.rows:,} rows with {self.rewarded:,}", "s" * (self.rewarded != 1)
        if self.are_clicks:
            return f"{rows} click{plural}"
        return f"{rows} non-zero reward{plural}, {number(self.total)} in all"


def number(value: float) -> str:
    """Four digits or more, and never an exponent for an amount."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def span(low: float, high: float | None, style: str) -> str:
    """Both ends of an interval, or the only one that it has."""
    return f"{low:{style}} to {high:{style}}" if high is not None else f"{low:{style}} or more"


def facts_of(log: Log, screening: Screening) -> dict[str, list[str]]:
    """The input and what was dropped from it. Call it right after a pass over the whole log."""
    table = log.options.arms_table
    paths = [os.path.abspath(path) for path in (*log.paths, table) if isinstance(path, os.PathLike)]
    if len(paths) > _MOST_PATHS:
        paths[_MOST_PATHS - 1 : -1] = [f"{len(paths) - _MOST_PATHS:,} more files, and then"]
    late = [
        f"the column {name!r}, which seems recorded after the decision: {why}"
        for name, why in screening.left_out.items()
    ]
    return {
        "Input": paths if log.paths else [log.name, *paths],
        "Features": [", ".join(screening.used) or "none"],
        "Dropped or noted": [*log.notes, *late] or ["nothing"],
    }


def render(
    command: str,
    title: str,
    conclusion: str,
    facts: Mapping[str, Sequence[str]],
    sections: Iterable[Html],
    now: datetime | None = None,
) -> str:
    """The whole page. It opens with the conclusion and the facts behind it, dated `now`."""
    made = f"{(now or datetime.now(UTC)).astimezone(UTC):%Y-%m-%d %H:%M} UTC"
    facts = {**facts, "Date": [f"{made}, by banditstream {version('banditstream')} ({command})"]}
    listed = "\n".join(
        _tag("dt", name) + "".join(_tag("dd", line) for line in lines)
        for name, lines in facts.items()
        if lines
    )
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    body = "\n".join(sections)
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="generator" content="banditstream {command}">
<meta name="viewport" content="width=device-width, initial-scale=1">
{_tag("title", title)}<style>{style}</style></head><body><main>
{_tag("h1", title)}
{_tag("p", conclusion, ' class="conclusion"')}
<dl>{listed}</dl>
{body}
</main></body></html>
"""
    # A file name may hold bytes that are not UTF-8.
    return page.encode(errors="surrogateescape").decode(errors="backslashreplace")


def section(title: str, *parts: str) -> Html:
    """Each part that is not `Html` is a paragraph."""
    body = "\n".join(part if isinstance(part, Html) else _tag("p", part) for part in parts)
    return Html(f"<section>{_tag('h2', title)}\n{body}</section>")


def table(headings: Sequence[str], rows: Iterable[Sequence[Entry]]) -> Html:
    """The first entry of a row names it."""

    def cell(tag: str, entry: Entry, attributes: str) -> str:
        content = escape(entry.text) + "".join(f" {_tag('small', line)}" for line in entry.details)
        return _tag(tag, Html(content), attributes + ' class="best"' * entry.is_marked)

    def row(entries: Sequence[Entry]) -> str:
        others = zip(headings[1:], entries[1:], strict=True)
        cells = (cell("td", entry, f' data-heading="{escape(heading)}"') for heading, entry in others)
        return f"<tr>{cell('th', entries[0], ' scope=row')}{''.join(cells)}</tr>\n"

    head = "".join(_tag("th", heading, " scope=col") for heading in headings)
    return Html(f"<table><thead><tr>{head}</tr></thead><tbody>\n{''.join(map(row, rows))}</tbody></table>")


def _tag(name: str, content: str, attributes: str = "") -> str:
    markup = content if isinstance(content, Html) else escape(content, quote=False)
    return f"<{name}{attributes}>{markup}</{name}>"
