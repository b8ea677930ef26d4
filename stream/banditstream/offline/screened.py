"""A log without the columns that were recorded after the decision."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from banditstream.arrays import Floats
from banditstream.offline.estimators.groups import visit_numbers
from banditstream.offline.estimators.screening import Sample, Screening
from banditstream.offline.logs import Batch, Log, open_log

_TYPICAL = 16_384  # rows


class ScreenedLog(Log):
    """The same rows and dimensions, with nothing in the columns left out. Make one with `screen`."""

    def __init__(self, log: Log, screening: Screening, typical: Floats | None = None) -> None:
        vars(self).update(vars(log))  # shared, so that each log's notes are also the other's
        self.unscreened: Log = log
        self.screening = screening
        self.typical = typical  # some contexts from all over the log, if it was read

    def _batches(self) -> Iterator[Batch]:
        for batch in self.unscreened:
            yield replace(batch, contexts=self.screening.applied(batch.contexts))

    def __iter__(self) -> Iterator[Batch]:
        return self._batches()  # the log has checked them


def as_log(log: Log | Any) -> Log:
    """A frame is opened as a table."""
    return log if isinstance(log, Log) else open_log(log)


def screen(log: Log, on_rows: Callable[[int], object] = lambda rows: None) -> ScreenedLog:
    """Use the result in place of `log`, and show the user its `screening.notes`. It reads the log once."""
    if isinstance(log, ScreenedLog):
        return log
    names = log.context_names
    if log.contexts_come_first or not any(names):
        return ScreenedLog(log, Screening(tuple(filter(None, dict.fromkeys(names)))))
    sample = Sample.of(by_visit(log, on_rows))
    screening = Screening.of(sample, names)
    return ScreenedLog(
        log, screening, screening.applied(sample.contexts[:: len(sample.lots) // _TYPICAL + 1].copy())
    )


def by_visit(
    batches: Iterable[Batch], on_rows: Callable[[int], object] = lambda rows: None
) -> Iterator[Batch]:
    """Where a log names no users, each visit becomes one. `on_rows` gets the count of rows done."""
    rows, visits, last_slot = 0, 0, None
    for batch in batches:
        if batch.users is None:
            numbers = visit_numbers(batch.slots, last_slot) + np.uint64(visits)
            batch, visits, last_slot = replace(batch, users=numbers), int(numbers[-1]), int(batch.slots[-1])
        yield batch
        on_rows(rows := rows + len(batch))
