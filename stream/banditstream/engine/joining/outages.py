"""The times at which rewards could not be stored. A window that overlaps one may have lost its reward."""

import numpy as np

from banditstream.engine.decisions import FLAGS, LOGGED, OUTAGE, TS, Decisions

Span = tuple[int, int]  # from and until, in epoch milliseconds
_MOST = 64


def merged(spans: list[Span], window_ms: int) -> list[Span]:
    """In order, as few as exclude the same windows. Past a limit, the earliest are joined too."""
    joined: list[Span] = []
    for at, (since, until) in enumerate(sorted(spans)):
        if joined and (since - window_ms <= joined[-1][1] or at <= len(spans) - _MOST):
            joined[-1] = joined[-1][0], max(joined[-1][1], until)
        else:
            joined.append((since, until))
    return joined


def exclude(table: Decisions, spans: list[Span], window_ms: int) -> None:
    """Flag the logged decisions, whatever their rewards: sparing the clicked ones would inflate the rate."""
    ts, flags = table.numbers[:, TS], table.numbers[:, FLAGS]
    for since, until in spans:
        flags[np.flatnonzero((flags & LOGGED > 0) & (ts <= until) & (ts + window_ms >= since))] |= OUTAGE
