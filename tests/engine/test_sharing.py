import numpy as np
import pytest

from banditstream.engine import stored
from tests.engine.rig import T0, Rig, impression

MODEL = {"context_dim": 2, "arm_dim": 1, "alpha": 1.0, "ridge": 1.0, "shared_ridge": 1.0}


@pytest.mark.parametrize("part", [7, stored.ARCHIVE_PART])
def test_folding_a_retired_arm_changes_no_score_however_many_records_the_archive_takes(part, monkeypatch):
    monkeypatch.setattr(stored, "ARCHIVE_PART", part)
    rig = Rig(arms=[], model=MODEL)
    rig.arms({"id": "stays", "features": [1]}, {"id": "goes", "features": [2]})
    rig.decide(*map(impression, range(50)))
    rig.tick(*({"id": n, "ts": T0} for n in range(0, 50, 3)))
    rig.tick(after_s=700)
    rig.arms({"id": "goes", "retired": True})
    before = rig.engine.model().score([[1, 2]])
    for _ in range(4):
        rig.tick()
    assert rig.engine.ledger.size == 1 and len(rig.engine.ledger.archive) > 14
    np.testing.assert_allclose(rig.engine.model().score([[1, 2]]), before, rtol=1e-12)
