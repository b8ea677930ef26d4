import re
from pathlib import Path

import numpy as np
import pytest

from banditstream import LinUCB, Visit, WideBandit
from banditstream.errors import InputError


def trained(**settings):
    """Phones like the brand b0, and a lower price raises the odds in proportion."""
    model, rng = WideBandit(**settings), np.random.default_rng(0)
    prices = rng.lognormal(3, 1, 200)
    model.add_arms({arm: {"brand": f"b{arm % 2}", "price": price} for arm, price in enumerate(prices)})
    for _ in range(30):
        devices = rng.choice(["phone", "desktop"], 400)
        slates = model.choose_batch([Visit({"device": d}, rng.choice(200, 3)) for d in devices], expect=True)
        arms = np.array([int(slate.arms[0]) for slate in slates])
        odds = np.where((devices == "phone") == (arms % 2 == 0), 2, 0.5) / prices[arms]
        model.learn_batch(slates, rng.random(400) < odds / (1 + odds))
    return model


@pytest.fixture(scope="module")
def model():
    return trained()


def test_arms_that_were_never_seen_are_ranked_by_their_features(model):
    new = [{"id": f"new{brand}", "features": {"brand": f"b{brand}", "price": 20}} for brand in (1, 0)]
    assert model.choose({"device": "phone"}, new, slots=5, explore=False).arms == ["new0", "new1"]
    assert model.choose({"device": "desktop"}, new, explore=False).arms == ["new1"]


def test_a_known_arms_score_moves_with_its_price(model):
    def estimate(price):
        return model.score({"device": "phone"}, [{"id": 0, "features": {"price": price}}])["0"][0]

    assert estimate(10) - estimate(20) == pytest.approx(np.log(2), rel=0.25)


def test_a_cold_model_leans_to_the_order_given_and_keeps_to_it_if_it_is_trusted():
    listed = [{"id": arm, "features": {"tags": ["a", "b", "c"][: arm + 1]}} for arm in range(3)]
    slates = WideBandit(ordered=True).choose_batch([Visit({}, listed, slots=2)] * 500, expect=True)
    assert {(*slate.arms, *slate.propensities) for slate in slates} == {("0", "1", 1, 1)}
    slates = WideBandit().choose_batch([Visit({}, [{"id": arm} for arm in range(4)])] * 500, expect=True)
    counts = np.unique([slate.arms for slate in slates], return_counts=True)[1].tolist()
    assert slates[0].arms == ["0"] and counts == sorted(counts, reverse=True) and counts[3] > 25


def test_open_windows_spread_the_exploration():
    model = WideBandit()
    model.add_arms(dict.fromkeys(range(5)))
    slates = [slate for size in (3, 1, 96) for slate in model.choose_batch([Visit()] * size, expect=True)]
    assert np.unique([slate.arms for slate in slates], return_counts=True)[1].tolist() == [20] * 5


def test_a_log_is_learned():
    model, visit = WideBandit(), Visit({"a": "b"}, [{"id": "x"}, {"id": "y"}])
    for at in range(400):
        model.learn(model.shown(visit, ["xy"[at % 2]]), at % 4 == 1)
    assert model.outcomes == 400 and model.choose(*visit[:2]).arms == ["y"]


def test_a_loaded_model_answers_and_learns_as_the_saved_one(tmp_path):
    model = trained(seed=3)
    model.retire_arm(7)
    model.save(tmp_path / "m.npz")
    loaded, visits = WideBandit.load(tmp_path / "m.npz"), [Visit({"device": "phone"}, None, "u", 3)] * 5
    for each in (model, loaded):
        each.learn_batch(each.choose_batch(visits), np.arange(15) % 2)
    assert loaded.score({"device": "phone"}) == model.score({"device": "phone"})
    assert list(loaded.score({}, [{"id": 7}, 8])) == ["8"]
    with pytest.raises(InputError, match=r"WideBandit\.load"):
        LinUCB.load(tmp_path / "m.npz")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "m.npz").read_bytes()[:-100])
    with pytest.raises(InputError, match="cut short"):
        WideBandit.load(tmp_path / "cut.npz")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: m.choose({}, ["unknown"]), "no arms"),
        (lambda m: m.choose({}, [{"features": {}}]), r"candidates\[0\].*`id`"),
        (lambda m: m.choose({"a": object()}), "context cannot be written"),
        (lambda m: m.choose({}, slots=0), "slots"),
        (lambda m: m.add_arm("", {}), "id"),
        (lambda m: m.add_arm(0, "cheap"), "arm '0': features must be"),
        (lambda m: m.learn(m.choose(), [1, 0]), "rewards must be 1"),
        (lambda m: m.learn(m.choose(), np.nan), "rewards"),
        (lambda m: m.shown(Visit({}, [1]), [None]), "an arm's id"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(model, call, cause):
    before = model.score()
    with pytest.raises(InputError, match=cause):
        call(model)
    assert model.score() == before


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/wide.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.S)), names := {})
    assert names["model"].outcomes == 2
