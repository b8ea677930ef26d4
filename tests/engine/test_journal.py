"""A follower of the model topic holds what the learner holds, and what is written follows the events."""

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.engine.learning.journal import Journal
from banditstream.formats.packing import pack_floats, unpack_floats
from banditstream.formats.records import STOCK_BYTES, unkeyed
from tests.engine.rig import T0, Rig, impression

MODEL = {"context_dim": 2, "arm_dim": 1, "alpha": 1.0, "ridge": 1.0, "shared_ridge": 1.0}


class Followed(Rig):
    """Each tick's change is written, and read by `follower`."""

    def __init__(self, **sections):
        super().__init__(arms=[], **sections)
        self.follower, self.entries = Journal(self.engine.settings), []
        forget_changes = self.knowledge.forget_changes

        def write():
            self.knowledge.forget_changes = forget_changes
            entries = self.alone.journal.write(self.alone.journal.overdue, len(self.entries))
            self.knowledge.forget_changes = write
            self.entries += entries
            read(self.follower, entries)

        self.knowledge.forget_changes = write


def read(journal, entries):
    journal.read(unkeyed("model", [value for _, value in entries])._replace(key=lambda row: entries[row][0]))
    return journal


def assert_same(one, other):
    ours, theirs = one.model().totals(), other.model().totals()
    assert ours.arms[: ours.live] == theirs.arms[: theirs.live] and sorted(ours.arms) == sorted(theirs.arms)
    np.testing.assert_allclose(
        ours.rows[np.argsort(ours.arms)], theirs.rows[np.argsort(theirs.arms)], atol=1e-9
    )
    np.testing.assert_allclose(ours.archive, theirs.archive, atol=1e-9)
    assert one.knowledge.cells.standing == other.knowledge.cells.standing


steps = st.lists(
    st.tuples(st.sampled_from(["visit", "crowd", "list", "retire", "wait"]), st.integers(0, 3)), max_size=25
)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(steps, st.sampled_from([None, 100.0]))
def test_a_follower_holds_what_the_learner_holds_after_every_change(steps, half_life_s):
    rig = Followed(model=MODEL | {"half_life_s": half_life_s})
    rig.arms({"id": "stays", "features": [1]})
    for at, (kind, arm) in enumerate(steps):
        if kind in ("visit", "crowd"):  # a few events go as lessons, and many as rows
            visits = [
                impression(f"{at}-{n}", rig.now, slots=1 + arm % 2)
                for n in range(1 if kind == "visit" else 60)
            ]
            decided = rig.decide(*visits)
            rig.tick(*({"id": each["id"], "ts": rig.now, "arm": each["arms"][0]} for each in decided[::3]))
        elif kind != "wait":
            rig.arms({"id": arm, "features": [at], "retired": kind == "retire"})
        rig.tick(after_s=700 * (kind == "wait"))
        assert_same(rig.follower, rig.alone.journal)


def test_folding_a_retired_arm_changes_no_score():
    rig = Rig(arms=[], model=MODEL)
    rig.arms({"id": "stays", "features": [1]}, {"id": "goes", "features": [2]})
    rig.decide(*map(impression, range(50)))
    rig.tick(*({"id": n, "ts": T0} for n in range(0, 50, 3)))
    rig.tick(after_s=700)
    rig.arms({"id": "goes", "retired": True})
    before = rig.model().score([[1, 2]])
    rig.tick()
    assert len(rig.knowledge.cells.rows) == 1 and len(rig.knowledge.cells.archive) and not rig.knowledge.left
    np.testing.assert_allclose(rig.model().score([[1, 2]]), before, rtol=1e-12)


def test_a_thousand_impressions_with_hashed_fields_write_under_ten_megabytes():
    schema = {name: {"type": "hashed", "buckets": 70} for name in "abc"}
    rig, rng = (
        Followed(model={"alpha": 1.0, "ridge": 1.0}, features={"context": schema}, join={"window_s": 2}),
        np.random.default_rng(0),
    )
    rig.arms(*({"id": n} for n in range(60)))
    for first in range(0, 1000, 20):
        contexts = [dict(zip("abc", map(str, rng.integers(500, size=3)), strict=True)) for _ in range(20)]
        visits = [impression(first + n, rig.now, context=context) for n, context in enumerate(contexts)]
        rig.alone.decider.offer or rig.decide(visits.pop())  # one solve is enough here
        records = unkeyed("impressions", list(map(orjson.dumps, visits)))
        rig.engine.decide(
            rig.engine.visits(rig.engine.read_impressions(records, rig.now, np.zeros(1, int)), rig.now),
            rig.now,
        )
        rig.tick(after_s=0.25)
    rig.tick(after_s=10)
    assert rig.follower.knowledge.cells.standing.learned == 1000
    assert sum(len(value) for _, value in rig.entries) < 1e6


def test_a_snapshot_of_any_size_comes_in_small_parts_and_a_half_written_one_is_passed_over():
    rig = Rig(arms=range(20), model={"context_dim": 257, "alpha": 1.0, "ridge": 1.0})
    contexts = np.random.default_rng(0).random((40, 257)).tolist()
    rig.decide(*(impression(n, context=context) for n, context in enumerate(contexts)))
    rig.tick()
    first = rig.alone.journal.write(True, 0)
    rig.rewards()
    second = rig.alone.journal.write(True, 0)
    assert len(first) > 3 and max(len(value) for _, value in first) < STOCK_BYTES
    assert not {key for key, _ in first} & {key for key, _ in second}
    follower = read(Journal(rig.engine.settings), first + second[:-1])
    assert (follower.serial, follower.knowledge.cells.standing.learned) == (1, 0)
    assert_same(read(follower, second), rig.alone.journal)


@pytest.mark.parametrize("size", [0, 1, 9, 64])
@pytest.mark.parametrize("density", [0, 0.2, 1])
def test_packed_floats_read_back_exactly(size, density):
    rng = np.random.default_rng(size)
    values = rng.normal(size=size) * (rng.random(size) < density)
    assert unpack_floats(pack_floats(values)).tolist() == values.tolist()
