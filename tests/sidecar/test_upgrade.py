"""`released/` has a checkpoint that 0.1.0 wrote, and the report that 0.1.0 gave for it."""

from pathlib import Path

import orjson
import pytest

from tests.sidecar.traffic import encoded, outcome, started, totals

RELEASED = Path(__file__).parent / "released"
THEN = orjson.loads((RELEASED / "report-1.json").read_bytes())
NOW = THEN["sidecar"]["now"]


def assert_holds(new, old):
    if isinstance(old, dict):
        for key in old:
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == pytest.approx(old)


def test_every_figure_of_the_first_release_carries_over_and_counting_goes_on():
    state = started((RELEASED / "checkpoint-1.bin").read_bytes())
    assert_holds(state.report(NOW), THEN | {"sidecar": THEN["sidecar"] | {"connected": True}})
    assert state.progress.offsets == {0: 4000, 1: 2003}
    state.take(encoded([outcome(bucket="control", rewards=[1.0], ts=NOW)]), {0: 4001, 1: 2003}, NOW)
    assert totals(started(state.checkpoint()).report(NOW)) == totals(THEN) | {"control": (1, 1)}


def test_an_id_that_was_cut_is_whole_once_its_arm_is_shown_again():
    state = started((RELEASED / "checkpoint-1.bin").read_bytes())
    (cut,) = (arm for arm in THEN["arms"] if "…" in arm["id"])
    whole = "https://news.example/" + "section/" * 10 + "story-1"
    state.take(encoded([outcome(arms=[whole], ts=NOW)]), state.progress.offsets, NOW)
    (arm,) = (arm for arm in state.report(NOW)["arms"] if arm["id"] == whole)
    assert arm["lifted"]["impressions"] == cut["lifted"]["impressions"] + 1
