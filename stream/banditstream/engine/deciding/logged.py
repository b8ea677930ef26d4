"""Impressions that a `Client` has decided already, and what any impression may say about its window."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Raw

from banditstream.engine.codec import MARKS, Codec, notes_column
from banditstream.engine.decisions import DEFERRED, FLAGS, LOGGED, Decisions
from banditstream.formats import text
from banditstream.formats.decisions import Decision
from banditstream.formats.events import Impression
from banditstream.formats.weave import weave


def as_chosen(codec: Codec, events: Sequence[Impression], times: Sequence[int]) -> Decisions:
    """The table that a decider would have made, had it chosen as these impressions say."""
    records = []
    for event, ts in zip(events, times, strict=True):
        chosen = event.chosen
        assert chosen is not None
        records.append(
            Decision(
                id=str(event.id),
                user=None if event.user is None else str(event.user),
                ts=ts,
                bucket=chosen.bucket,
                arms=tuple(chosen.arms),
                propensities=tuple(chosen.propensities),
                context=_on_one_line(event.context),
                candidates=_candidates(event.candidates),
                arm_features=chosen.arm_features,
                policy=chosen.policy,
                split=chosen.split,
                pool=chosen.pool,
                pool_size=chosen.pool_size,
                model=chosen.model,
            )
        )
    return codec.table(records)


def _on_one_line(value: Any) -> Any:
    return Raw(b" ".join(bytes(value).splitlines())) if isinstance(value, Raw) else value


def _candidates(listed: Any) -> Any:
    if isinstance(listed, Raw):
        return None if bytes(listed) == b"null" else _on_one_line(listed)
    return [str(getattr(each, "id", each)) for each in listed or ()]


def marked(table: Decisions, events: Sequence[Impression]) -> Decisions:
    """The table with what these impressions say of their windows. It is in the records, for a restore."""
    if not [e for e in events if e.chosen or e.deferred or e.slot_ids or e.pin]:
        return table
    flags = [LOGGED * bool(e.chosen) | DEFERRED * bool(e.deferred) for e in events]
    table.numbers[:, FLAGS] |= np.array(flags)
    rows = (zip(MARKS, (bool(e.chosen), e.deferred, e.slot_ids, e.pin), strict=True) for e in events)
    more = notes_column([{name: value for name, value in row if value} for row in rows])
    return table._replace(notes=text.from_rows(weave([table.notes, more])))
