"""Many placements in one engine: each has its own settings, model and pool."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.engine.learning.journal import Journal
from banditstream.errors import SettingsError
from banditstream.formats.decisions import Decision
from banditstream.formats.records import unkeyed
from banditstream.settings import parse_settings
from tests.engine.rig import Rig, impression

MIXED = {
    "banner": {"model": {"context_dim": 3}, "buckets": {"holdout": 0.5}},
    "carousel": {"features": {}, "buckets": {"control": 0.2}},
}


def visit(n, placement, **fields):
    context = {"banner": [1.0, 0.5, 2.0], "carousel": {"device": "phone"}}.get(placement, [1.0, 0.5])
    return impression(f"e{n}", placement=placement, context=context, **fields)


def mixed_rig():
    rig = Rig(placements=MIXED)
    rig.arms(*({"id": arm, "placement": name} for arm in "xy" for name in MIXED))
    return rig


def follower_of(rig, settings=None):
    keys, values = zip(*rig.alone.journal.write(True, 0), strict=True)
    follower = Journal(settings or rig.engine.settings)
    follower.read(unkeyed("model", values)._replace(key=keys.__getitem__))
    return follower


@pytest.mark.parametrize("model", [{"context_dim": 2}, {}], ids=["exact", "wide"])
def test_opposite_tastes_are_each_learned(model):
    rig, liked = Rig(model=model), {"top": "a", "side": "b", None: "c"}
    for step in range(12):
        visits = [impression(f"{step}-{n}", rig.now, placement=[*liked][n % 3]) for n in range(150)]
        decisions = rig.decide(*visits)
        clicked = [each for each in decisions if each["arms"] == [liked[each.get("placement")]]]
        rig.tick(*({"id": each["id"], "ts": rig.now} for each in clicked))
        rig.tick(after_s=1000)
    assert len(clicked) > 0.85 * len(decisions) and not rig.out["dead_letters"]
    learned = {name: each.cells.standing.learned for name, each in rig.alone.journal.models.each.items()}
    assert learned == {"": 600, "top": 600, "side": 600}


def test_placements_of_every_form_share_a_batch_and_restore_from_their_records():
    rig, names = mixed_rig(), ["banner", None, "carousel"]
    visits = [visit(n, names[n % 3]) for n in range(30)]
    decisions = rig.decide(*visits, visit(99, "banner") | {"context": [1.0]}, b"{")
    assert len(rig.out["dead_letters"]) == 2 and [each["seq"] for each in decisions] == list(range(30))
    deciders = rig.engine.deciders
    shuffled = sorted(decisions, key=lambda each: each["id"])
    table = deciders.table(msgspec.convert(shuffled, list[Decision]))
    for decider, own, rows in deciders.tables(table):
        assert list(map(msgspec.json.decode, decider.codec.decisions(own))) == [shuffled[r] for r in rows]
    rig.tick({"id": "e0", "ts": rig.now}, {"id": "e2", "ts": rig.now})
    assert {name for name, rewards in rig.rewards().items() if rewards == [1.0]} == {"e0", "e2"}
    outcomes = {each["id"]: each for each in rig.out["outcomes"]}
    splits = {"banner": [0.5, 0.5, 0, 0], "carousel": [0.02, 0.78, 0, 0.2], None: [0.05, 0.95, 0, 0]}
    for sent in visits:
        outcome, name = outcomes[sent["id"]], sent["placement"]
        assert (outcome["context"], outcome.get("placement")) == (sent["context"], name)
        assert outcome["split"] == splits[name] and outcome["arms"][0] in ("xy" if name else "abc")


@pytest.mark.parametrize("model", [{"context_dim": 2}, {}], ids=["exact", "wide"])
def test_a_placement_has_the_shared_arms_until_one_names_it(model):
    rig, count = Rig(model=model, buckets={"holdout": 1.0}), iter(range(1000))

    def shown(placement):
        decided = rig.decide(*(impression(next(count), rig.now, placement=placement) for _ in range(40)))
        return "".join(sorted({each["arms"][0] for each in decided}))

    assert shown("top") == "abc" and rig.rewards()
    rig.arms({"id": "b", "placement": "top", "retired": True}, {"id": "", "placement": "top"})
    assert shown("top") == "abc" and "no arms of its own" in rig.out["dead_letters"][0]["cause"]
    rig.arms(
        {"id": "z", "placement": "top"}, {"id": "a", "placement": "top"}, {"id": "y", "placement": "top"}
    )
    assert (shown("top"), shown("side"), shown(None)) == ("ayz", "abc", "abc")
    rig.arms({"id": "a", "retired": True}, {"id": "y", "placement": "top", "retired": True})
    assert (shown("top"), shown("side"), shown(None)) == ("z", "bc", "bc")
    rig.rewards()
    stored = follower_of(rig).models.each
    assert {name: sorted(each.pool.ids) for name, each in stored.items()} == {
        "": ["b", "c"],
        "top": ["z"],
        "side": ["b", "c"],
    }
    assert stored["side"].pool is stored[""].pool and stored["top"].cells.standing.learned == 160


def test_unknown_placements_are_bounded_and_listed_ones_always_have_room():
    listed = {"home": {}, "old": {"retired": True}}
    rig = Rig(model={"context_dim": 2, "max_placements": 3}, placements=listed)
    rig.decide(*(impression(n, placement=f"/page/{n}") for n in range(500)))
    rig.arms(*({"id": "q", "placement": f"other {n}"} for n in range(50)) if rig.rewards() else ())
    rig.decide(impression("h", rig.now, placement="home"), impression("o", rig.now, placement="old"))
    assert len(rig.rewards()) == 4 and len(rig.out["dead_letters"]) == 497 + 50 + 1
    assert "model.max_placements" in rig.out["dead_letters"][0]["cause"]
    assert "retired" in rig.out["dead_letters"][-1]["cause"]
    assert set(rig.alone.journal.models.each) == {"", "/page/0", "/page/1", "/page/2", "home"}


def test_stored_models_outlast_a_lower_limit_and_go_only_when_retired():
    rig = mixed_rig()
    rig.decide(visit(1, "banner"), visit(2, "top"), visit(3, "carousel"))
    rig.rewards()

    def stored(placements, most=64):
        tree = {"model": {"context_dim": 2, "max_placements": most}, "placements": placements}
        return follower_of(rig, parse_settings(tree)).models

    assert set(stored(MIXED, most=0).each) == {"", "banner", "carousel", "top"}
    original, copy = rig.alone.journal.models.of("banner").cells, stored(MIXED).of("banner").cells
    assert original.rows.any() and np.array_equal(original.rows, copy.rows)
    assert set(stored(MIXED | {"banner": {"retired": True}}).each) == {"", "carousel", "top"}
    with pytest.raises(SettingsError, match="placement 'banner' has context_dim 3"):
        stored({"carousel": MIXED["carousel"]})


def test_a_placement_inherits_key_by_key():
    top = {
        "model": {"context_dim": 2, "ridge": 3, "alpha": 2},
        "buckets": {"deploy": 0.1, "deploy_policy": "p"},
    }
    general = parse_settings(top | {"placements": MIXED})
    banner, carousel, unlisted = map(general.of, ("banner", "carousel", "x"))
    assert (banner.model.context_dim, banner.model.ridge, banner.model.alpha) == (3, None, 2)
    assert (carousel.model.context_dim, carousel.buckets.split) == (None, (0.02, 0.68, 0.1, 0.2))
    assert unlisted.model == general.model and not unlisted.buckets.deploy_policy
    assert banner.of("").buckets == general.buckets and banner.of("carousel") == carousel
    for own, cause in (
        ({"model": {"alhpa": 1}}, "placements.b.model.alhpa; did you mean placements.b.model.alpha"),
        ({"buckets": {"holdout": 2}}, "placements.b.buckets.holdout"),
        ({"join": {}}, "placements.b.join"),
        (3, "must be a table"),
    ):
        with pytest.raises(SettingsError, match=cause):
            parse_settings({"placements": {"b": own}})


ARMS = st.sampled_from("abcdef")


@pytest.mark.parametrize("model", [{"context_dim": 2}, {}], ids=["exact", "wide"])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.sets(ARMS, max_size=2), st.permutations("pef"), st.data())
def test_a_request_excludes_and_pins_arms(model, slots, excluded, pinnable, data):
    places = data.draw(st.lists(st.integers(0, slots - 1), unique=True, max_size=2))
    pin = {arm: slot for arm, slot in zip(pinnable, places, strict=False) if arm not in excluded}
    listed = data.draw(st.sampled_from([None, [{"id": arm} for arm in "abcdef"]]))
    rig = Rig("abcdef", model=model, buckets={"holdout": 1.0})
    (decision,) = rig.decide(impression(1, slots=slots, exclude=[*excluded], pin=pin, candidates=listed))
    arms, free = decision["arms"], 6 - len({*excluded, *pin} - {"p"})
    assert len(set(arms)) == len(arms) == slots and not excluded & set(arms)
    assert all(arms[slot] == arm for arm, slot in pin.items()) and decision.get("pin", {}) == pin
    chances = dict(zip(arms, decision["propensities"], strict=True))
    assert [chances.pop(arm) for arm in pin] == [1.0] * len(pin)
    assert list(chances.values()) == pytest.approx([1 / free] * len(chances))
    assert rig.rewards() == {"1": [0.0] * slots} and rig.learned == 1


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"exclude": ["a", "b", "c"]}, "exclude leaves none"),
        ({"pin": {"a": 1}}, "count from 0"),
        ({"pin": {"a": 0, "b": 0}, "slots": 2}, "two arms one slot"),
        ({"pin": {"a": 0}, "exclude": ["a"]}, "both in pin and in exclude"),
    ],
)
def test_rules_that_cannot_be_met_are_named(rules, cause):
    rig = Rig()
    assert [each["id"] for each in rig.decide(impression(1, **rules), impression(2))] == ["2"]
    assert cause in rig.out["dead_letters"][0]["cause"]


def test_a_tombstone_keyed_by_placement_and_id_retires_only_there():
    rig = Rig()
    rig.arms(*({"id": arm, "placement": name} for arm in "ab" for name in ("top", "side")))
    rig.arms(None, key=b"top/a")
    pools = rig.alone.deciders.pools
    assert [pools.of(name).ids for name in ("top", "side", "")] == [["b"], ["a", "b"], ["a", "b", "c"]]
