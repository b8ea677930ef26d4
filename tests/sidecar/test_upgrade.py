"""`released/` has a checkpoint that 0.1.0 wrote, and the report that 0.1.0 gave for it."""

from pathlib import Path

import orjson
import pytest

from banditstream.settings import parse_settings
from banditstream.sidecar.state import State
from tests.sidecar.traffic import encoded, outcome, totals

RELEASED = Path(__file__).parent / "released"
THEN = orjson.loads((RELEASED / "report-1.json").read_bytes())
NOW = THEN["sidecar"]["now"]


def restored(stored):
    state = State(parse_settings({"buckets": {"holdout": 0.2}}))
    state.restore(stored, True, NOW)
    return state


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
    state = restored((RELEASED / "checkpoint-1.bin").read_bytes())
    assert_holds(state.report(NOW), THEN)
    assert state.progress.offsets == {0: 4000, 1: 2003}
    state.take(encoded([outcome(bucket="control", rewards=[1.0], ts=NOW)]), {0: 4001, 1: 2003}, NOW)
    assert totals(restored(state.checkpoint()).report(NOW)) == totals(THEN) | {"control": (1, 1)}
