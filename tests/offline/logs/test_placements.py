import pytest

from banditstream.errors import InputError
from banditstream.settings import parse_settings
from tests.offline.logs.test_outcomes import T0, outcome, read, write

SETTINGS = parse_settings({"placements": {"top": {"model": {"context_dim": 3}}}})
TOP, SIDE = outcome("t", placement="top", context=[1, 2, 3]), outcome("s", placement="side")


def shown(batch):
    return [batch.arm_ids[arm] for arm in batch.arms]


@pytest.mark.parametrize(
    ("records", "wanted", "arms", "left_out"),
    [
        ([TOP, outcome(), SIDE], "", ["a"], True),
        ([TOP, outcome(), SIDE, TOP], "top", ["t", "t"], True),
        ([TOP], "", ["t"], False),
        ([outcome()], "side", ["a"], False),
    ],
)
def test_one_placement_is_read_under_its_own_settings(tmp_path, records, wanted, arms, left_out):
    log, batch = read(tmp_path, records, settings=SETTINGS.of(wanted))
    assert shown(batch) == arms and batch.contexts.shape[1] == (3 if "t" in arms else 2)
    assert ["other placements" in note for note in log.notes] == [True] * left_out


@pytest.mark.parametrize(
    ("wanted", "cause"), [("", "several placements"), ("tpo", "no outcomes of placement")]
)
def test_an_unclear_placement_is_asked_for(tmp_path, wanted, cause):
    with pytest.raises(InputError, match=f"{cause}.*--placement one of 'side', 'top'"):
        read(tmp_path, [TOP, SIDE], settings=SETTINGS.of(wanted))


def test_a_placement_has_the_shared_arms_until_one_names_it(tmp_path):
    arms = [("a", None, 0), ("b", None, 0), ("t", "top", 0), ("s", "side", 10), ("c", None, 20)]
    write(
        tmp_path / "arms.jsonl", [{"id": arm, "placement": where, "ts": T0 + at} for arm, where, at in arms]
    )
    _, batch = read(tmp_path, [SIDE | {"arms": ["a"], "ts": T0 + 5}, SIDE | {"ts": T0 + 30}])
    assert batch.pool_sizes.tolist() == [2, 1]


def test_pinned_slots_are_left_out_and_the_others_close_up(tmp_path):
    slate = outcome(
        arms=["a", "p", "b"], propensities=[0.5, 1, 0.5], rewards=[0, 1, 1], candidates=["a", "b"]
    )
    log, batch = read(tmp_path, [slate | {"pin": {"p": 1}}] * 2 + [outcome()])
    assert shown(batch) == ["a", "b", "a", "b", "a"] and batch.slots.tolist() == [0, 1, 0, 1, 0]
    assert batch.pool_sizes[:4].tolist() == [2] * 4 and "pinned" in " ".join(log.notes)
