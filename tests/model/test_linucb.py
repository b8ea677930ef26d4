import re
from pathlib import Path

import numpy as np
import pytest

from banditstream import LinUCB
from banditstream.errors import InputError, SettingsError
from tests.model.test_cases import PAPER, events, with_arms


@pytest.mark.parametrize("ids", [[7, 8], ["7", "8"], [7, "b"], [7, 2**70], ["7", "é" * 40]])
def test_an_integer_id_and_its_text_are_one_arm(ids):
    model = LinUCB(1, 0, alpha=0, ridge=1)
    for arm in [*ids, 7, "7"]:
        model.add_arm(arm)
    model.learn([1], 7, 1)
    model.learn([1], "7", 1)
    for spelling in (
        [7],
        ["7"],
        np.array([7]),
        np.array(["7"]),
        np.array([7], np.int32),
        model.choose_batch([[1]]),
    ):
        model.learn_batch([[1]], spelling, [1])
    assert model.arms == ids
    assert model.choose([1]) == ids[0]
    np.testing.assert_allclose(model.score([1])[0], [[8 / 9, 0]])


def test_a_batch_of_ids_finds_each_of_many_arms():
    model, names = LinUCB(1, 0, **PAPER), np.array([f"item-{number}" for number in range(300)])
    for name in names:
        model.add_arm(name)
    model.learn_batch(np.ones((300, 1)), names[::-1], np.arange(300)[::-1])
    np.testing.assert_allclose(model.score([1])[0][0], np.arange(300) / 2)
    with pytest.raises(InputError, match="unknown arm 'item-999'"):
        model.learn_batch([[1]], np.array(["item-999"]), [1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.choose([1]), "context must be 2 numbers"),
        (lambda model: model.choose(["red", 1]), "context must be numbers"),
        (lambda model: model.choose([1, 1], ["x"]), "none of the candidates"),
        (lambda model: model.choose([1, 1], "01"), "must be a list"),
        (lambda model: model.choose([1, 1], b"\0\1"), "must be a list"),
        (lambda model: model.choose([1, 1], []), "none of the candidates"),
        (lambda model: model.choose([1, 1], [False, True]), "look like a mask"),
        (lambda model: model.choose([1, 1], np.array([True, False])), "look like a mask"),
        (lambda model: model.choose([1, 1], [1, 1]), "look like a mask"),
        (lambda model: model.choose([1, 1], {0: False, 1: True}), "look like a mask"),
        (lambda model: model.choose([1, 1], [0.0, 1.0]), "a string or an integer, not 0.0"),
        (lambda model: model.choose_batch(np.ones((2, 2)), np.array([True, False])), "look like a mask"),
        (lambda model: model.choose_batch(np.ones((2, 2)), np.eye(2, dtype=bool)), "look like a mask"),
        (lambda model: model.choose_batch(np.ones((2, 2)), np.eye(2)), "a string or an integer"),
        (lambda model: model.choose_batch(np.ones((2, 2)), "01"), "must be a list"),
        (lambda model: model.learn([1, 1], True, 1), "a string or an integer, not True"),
        (lambda model: model.learn([1, 1], 1.0, 0), "a string or an integer, not 1.0"),
        (lambda model: model.learn_batch(np.ones((2, 2)), [True, False], [1, 1]), "not True"),
        (lambda model: model.learn_batch(np.ones((2, 2)), "01", [1, 1]), "must be a list"),
        (lambda model: model.learn_batch([[1, 1]], [0], np.ma.array([1], mask=[True])), "not finite"),
        (lambda model: model.expect(np.ones((2, 2)), np.array([0.0, 1.0])), "not 0.0"),
        (lambda model: model.walk_log([[1, 1]], [True], [1], [True]), "logged must be whole numbers"),
        (lambda model: model.walk_log([[1, 1]], [0.9], [1], [True]), "logged must be whole numbers"),
        (lambda model: model.choose_batch(np.ones((2, 3))), "rows of 2 numbers"),
        (lambda model: model.choose_batch(np.ones((2, 2)), [[0]]), "2 contexts but 1 lists"),
        (lambda model: model.learn([1, 1], "x", 1), "unknown arm 'x'"),
        (lambda model: model.learn([1, 1], 0, [1, 2]), "reward must be one number"),
        (lambda model: model.learn_batch(np.ones((2, 2)), [0], [1, 1]), "2 contexts but 1 arms"),
        (lambda model: model.learn_batch(np.ones((2, 2)), [0, 0], [1]), "rewards must be 2 numbers"),
        (lambda model: model.add_arm("x"), "features must be 1 numbers"),
        (lambda model: model.add_arm(1.5, [1]), "a string or an integer"),
        (lambda model: model.retire_arm("x"), "unknown arm"),
        (lambda model: model.walk_log([[1, 1]], [2], [1], [True]), "positions among the 2"),
        (lambda model: model.walk_log([[1, 1]], [0], [1], [True], [0, 3], [0]), "pool_starts"),
        (lambda model: model.advance(1), "half_life_s"),
        (lambda model: model.merge(LinUCB(2, 2)), "different settings"),
        (lambda model: model.merge(with_arms(LinUCB(2, 1), 2, seed=1)), "different features"),
        (lambda _: LinUCB(2).choose([1, 1]), "no arms"),
    ],
)
def test_mistakes_name_their_cause(call, message):
    with pytest.raises(InputError, match=message):
        call(with_arms(LinUCB(2, 1), 2))


@pytest.mark.parametrize(
    "settings", [{"context_dim": 0}, {"arm_dim": 1.5}, {"alpha": np.nan}, {"seed": -1}, {"arm_dim": 2048}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(SettingsError, match=next(iter(settings))):
        LinUCB(**{"context_dim": 3} | settings)


def test_empty_batches_and_other_array_layouts_work():
    model, twin = (with_arms(LinUCB(3, 0, **PAPER), 4) for _ in range(2))
    contexts, arms, rewards = events(20, 3, 4)
    model.learn_batch([], [], [])
    assert model.choose_batch([]).shape == (0,)
    model.learn_batch(np.asfortranarray(contexts), arms.astype(np.int8), rewards > 0)
    twin.learn_batch(contexts, arms, rewards)
    np.testing.assert_allclose(model.score(np.broadcast_to(contexts, contexts.shape)), twin.score(contexts))


@pytest.mark.parametrize("kind", [list, tuple, set, iter, np.array, np.uint8, dict.fromkeys])
def test_candidates_may_be_any_collection_of_ids(kind):
    model = with_arms(LinUCB(1, 0, **PAPER), 4)
    model.learn_batch(np.ones((3, 1)), [0, 1, 3], [9, 9, 5])
    assert model.choose([1], kind([2, 3, 77])) == 3
    assert model.choose_batch([[1], [1]], kind([2, 3])).tolist() == [3, 3]
    with pytest.raises(InputError, match="look like a mask"):
        model.choose([1], [0, 0, 1, 1])


def test_new_features_apply_to_an_arms_whole_history():
    model, twin = (with_arms(LinUCB(3, 2, **PAPER), 4) for _ in range(2))
    twin.add_arm(1, [5, 6])
    for each in (model, twin):
        each.learn_batch(*events(100, 3, 4))
    assert not np.allclose(model.score(np.eye(3)), twin.score(np.eye(3)))
    model.add_arm(1, [5, 6])
    np.testing.assert_allclose(model.score(np.eye(3)), twin.score(np.eye(3)))


def test_a_retired_arm_takes_late_rewards_and_comes_back_new():
    model, twin = (with_arms(LinUCB(1, 1, **PAPER), 2) for _ in range(2))
    twin.learn([1], 0, 1)
    for each in (model, twin):
        each.retire_arm(0)
        assert each.choose([1]) == 1
    model.learn([1], 0, 1)
    model.add_arm(0, [0.5])
    twin.add_arm("new", [0.5])
    np.testing.assert_allclose(model.score([1]), twin.score([1]))


def test_open_windows_narrow_widths_and_leave_means():
    model, closed = (with_arms(LinUCB(3, 2, **PAPER), 4) for _ in range(2))
    contexts, arms, rewards = events(200, 3, 4)
    model.learn_batch(contexts[:50], arms[:50], rewards[:50])
    closed.learn_batch(contexts, arms, rewards)
    means = model.score(contexts)[0]
    model.expect(contexts[50:], arms[50:])
    np.testing.assert_allclose(model.score(contexts), (means, closed.score(contexts)[1]), atol=1e-12)
    model.learn_batch(contexts[50:], arms[50:], rewards[50:], expected=True)
    np.testing.assert_allclose(model.score(contexts), closed.score(contexts), atol=1e-12)


def test_a_saved_model_goes_on_as_the_original_does(tmp_path):
    model = with_arms(LinUCB(3, 2, half_life_s=100, seed=5), 50)
    model.advance(10)
    model.learn_batch(*events(500, 3, 50))
    for arm in range(45):
        model.retire_arm(arm)
    for twin in ("a", "b", "c"):
        model.add_arm(twin, [9, 9])
    model.choose([1, 1, 1])
    model.save(tmp_path / "model")
    loaded, contexts = LinUCB.load(tmp_path / "model"), events(99, 3, 1)[0]
    for each in (model, loaded):
        each.advance(60)
    assert (loaded.spec, loaded.arms) == (model.spec, model.arms)
    np.testing.assert_array_equal(loaded.score(contexts), model.score(contexts))
    np.testing.assert_array_equal(loaded.choose_batch(contexts), model.choose_batch(contexts))


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "model.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["restored"].arms == names["model"].arms


def test_read_only_contexts_work():
    model, context = with_arms(LinUCB(2, 1, **PAPER), 2), np.frombuffer(np.ones(2).tobytes())
    for arm in (0, 1, 1, 1):
        model.choose(context)
        model.learn(context, arm, 9 * arm)
    assert model.choose(context) == 1


@pytest.mark.parametrize("values", [PAPER, {}])
@pytest.mark.parametrize("retired", [0, 2])
def test_a_model_without_live_arms_can_be_saved_and_used_later(tmp_path, values, retired):
    model = with_arms(LinUCB(2, 1, **values), retired)
    for arm in model.arms:
        model.retire_arm(arm)
    assert model.alpha > 0
    model.save(tmp_path / "model")
    model = LinUCB.load(tmp_path / "model")
    assert model.score([1, 1])[0].shape == (1, 0)
    model.add_arm("a", [1])
    assert model.choose([1, 1]) == "a"
