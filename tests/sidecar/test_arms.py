from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.sidecar import arms, placement
from banditstream.sidecar.arm_list import ArmQuery
from banditstream.sidecar.tally import Tally
from tests.sidecar.traffic import START_MS, encoded, outcome, tallied


def listed(tally, **query):
    return [arm["id"] for arm in tally.report(arms=ArmQuery(**query))["arms"]]


def shown(report):
    return {arm["id"]: arm["lifted"]["impressions"] for arm in report["arms"]}


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.lists(st.text(min_size=1, max_size=200) | st.integers(0, 50), min_size=1, max_size=20)))
def test_every_arm_is_counted_exactly_under_its_whole_id(batches):
    tally = Tally()
    for batch in batches:
        tally.add(encoded([outcome(arms=[arm]) for arm in batch]))
    assert shown(tally.report()) == Counter(str(arm) for batch in batches for arm in batch)


def test_arms_that_come_and_go_leave_the_table_bounded_and_the_totals_and_charts_whole(monkeypatch):
    monkeypatch.setattr(arms, "KEPT_ARMS", 2000)
    monkeypatch.setattr(arms, "CROWDED_ARMS", 2500)
    monkeypatch.setattr(placement, "MAX_ARMS", 3000)
    ids = [f"a{row // 4}" if row % 2 else "early" if row < 12_000 else "late" for row in range(24_000)]
    report = tallied([outcome(arms=[arm], ts=START_MS + row) for row, arm in enumerate(ids)], 200).report()
    assert len(report["arms"]) == 1000 < report["arms_found"] <= 3000
    assert shown(report)["late"] == 6000
    assert sum(shown(report).values()) + report["other_arms"]["lifted"]["impressions"] == 24_000
    chart = report["charts"]["all"]
    shares = {arm["id"]: arm["share"] for arm in chart["arms"]}
    assert (sum(chart["shown"]), shares["early"][1], shares["late"][-2]) == (24_000, 0.5, 0.5)


def test_retired_arms_make_room_first_and_live_ones_last(monkeypatch):
    monkeypatch.setattr(arms, "KEPT_ARMS", 2)
    names = ["live", "old", "new", "retired"]
    tally = tallied([outcome(arms=[arm], ts=START_MS + row) for row, arm in enumerate(names)], 1)
    tally.placements[""].arms.make_room({"live": True, "retired": False})
    assert listed(tally, sort="id") == ["new", "live"]


@pytest.mark.parametrize(
    ("search", "found"),
    [
        ("apple ", ["Apple pie"]),
        (" PIE  apple", ["Apple pie"]),
        ("cafe", ["/menu/caf%C3%A9", "Café"]),
        ("/menu/caf%C3%A9", ["/menu/caf%C3%A9"]),
        ("pear", []),
    ],
)
def test_search_ignores_case_accents_spaces_and_escapes(search, found):
    tally = tallied([outcome(arms=[arm]) for arm in ("Apple pie", "Café", "/menu/caf%C3%A9")])
    assert listed(tally, search=search, sort="id", descending=False) == found


def test_rates_from_few_showings_sort_last_and_pages_cover_every_arm_once():
    sizes = {"lucky": (12, 12), "good": (500, 100), "poor": (400, 4)}
    records = [
        outcome(arms=[arm], bucket="holdout", rewards=[int(row < clicks)])
        for arm, (showings, clicks) in sizes.items()
        for row in range(showings)
    ]
    tally = tallied([*records, outcome(arms=["never held out"])])
    assert listed(tally, sort="base") == ["good", "poor", "lucky", "never held out"]
    assert listed(tally, sort="base", descending=False) == ["poor", "good", "lucky", "never held out"]
    for sort in ("id", "shown", "lifted", "ratio"):
        assert listed(tally, sort=sort, limit=3) + listed(tally, sort=sort, offset=3) == listed(
            tally, sort=sort
        )
