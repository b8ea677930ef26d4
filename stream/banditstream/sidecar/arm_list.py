"""Search, sort and page the arm table."""

import unicodedata
from typing import Annotated, Any, Literal
from urllib.parse import unquote

import numpy as np
from msgspec import Meta, Struct

from banditstream.arrays import Floats, Ints
from banditstream.sidecar.arms import BASE, LIFTED, ArmTable
from banditstream.sidecar.interval import counts, ratio
from banditstream.sidecar.visits import REWARD, SHOWN

MAX_LISTED = 1000
_ENOUGH_SHOWINGS = 100  # a rate from fewer is mostly luck, so it sorts after the others
_MARKS = dict.fromkeys(range(0x300, 0x370))


class ArmQuery(Struct, frozen=True):
    search: Annotated[str, Meta(max_length=1000)] = ""
    sort: Literal["id", "shown", "base", "lifted", "ratio"] = "shown"
    descending: bool = True
    offset: Annotated[int, Meta(ge=0, le=10**9)] = 0
    limit: Annotated[int, Meta(ge=0, le=MAX_LISTED)] = MAX_LISTED


def list_arms(table: ArmTable, query: ArmQuery, unit: str) -> dict[str, Any]:
    """`arms`, how many `arms_found` there are on all pages, and the sums of `other_arms`."""
    totals = table.totals[: len(table.ids)]
    rows = np.flatnonzero(totals[:, BASE, SHOWN] + totals[:, LIFTED, SHOWN])
    for word in set(_folded(query.search).split()):
        rows = rows[np.array([word in _folded(table.ids[row]) for row in rows.tolist()], np.bool_)]
    page = _sorted(table, rows, query, unit)[query.offset :][: query.limit] if query.limit else rows[:0]
    ratios = ratio(table.sums[page, LIFTED], table.sums[page, BASE], unit).fields()
    arms = [
        {"id": table.ids[row], **_sides(totals[row]), **{name: part[at] for name, part in ratios.items()}}
        for at, row in enumerate(page.tolist())
    ]
    others = table.dropped + np.delete(totals, page, 0).sum(0)
    return {"arms": arms, "arms_found": len(rows), "other_arms": _sides(others)}


def _sides(totals: Floats) -> dict[str, Any]:
    return {"base": counts(*totals[BASE].tolist()), "lifted": counts(*totals[LIFTED].tolist())}


def _folded(text: str) -> str:
    """Without case, accents or a URL's escapes."""
    if text.isascii() and "%" not in text:
        return text.lower()
    return unicodedata.normalize("NFKD", unquote(text).casefold()).translate(_MARKS)


def _sorted(table: ArmTable, rows: Ints, query: ArmQuery, unit: str) -> Ints:
    if query.sort == "id":
        by_id = sorted(rows.tolist(), key=lambda row: _folded(table.ids[row]), reverse=query.descending)
        return np.array(by_id, np.int64)
    totals = table.totals[rows]
    values = shown = totals[:, BASE, SHOWN] + totals[:, LIFTED, SHOWN]
    doubtful = np.zeros(len(rows), np.bool_)
    if query.sort == "ratio":
        values = np.full(len(rows), np.nan)
        rewarded = (totals[..., REWARD] > 0).all(1)
        sums = table.sums[rows[rewarded]]
        values[rewarded] = ratio(sums[:, LIFTED], sums[:, BASE], unit).relative_ctr
    elif query.sort != "shown":
        side = totals[:, BASE if query.sort == "base" else LIFTED]
        values = side[:, REWARD] / np.where(side[:, SHOWN] > 0, side[:, SHOWN], np.nan)
        doubtful = side[:, SHOWN] < _ENOUGH_SHOWINGS
    return rows[np.lexsort((table.keys[rows], -shown, -values if query.descending else values, doubtful))]
