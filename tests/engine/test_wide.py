"""The engine with no dimensions and no schema."""

import msgspec
import numpy as np
import orjson
import pytest
from structlog.testing import capture_logs

from banditstream import Visit, WideBandit
from banditstream.engine import descriptions
from banditstream.engine.joining import teaching
from banditstream.errors import SettingsError
from banditstream.features.choice import chosen_spec
from banditstream.formats import lessons
from banditstream.formats.decisions import Decision
from banditstream.formats.records import STOCK_BYTES
from banditstream.model import ModelSpec
from banditstream.model.wide import kernels
from banditstream.model.wide.spec import WideSpec
from banditstream.operations.explain import explanation, wide_report
from banditstream.operations.live import describe
from banditstream.settings import parse_settings
from tests.engine.rig import T0, Rig, impression


def wide(arms=(), **sections):
    return Rig(arms, **{"model": {}, **sections})


def scored(arm, score):
    return {"id": arm, "features": {"score": score}}


def play(rig, rounds, size=300):
    """Each request has four arms that are never seen again. Returns each round's share of best choices."""
    rng, shares = np.random.default_rng(0), []
    for number in range(rounds):
        scores = rng.normal(size=(size, 4)).round(2)
        events = [
            impression(f"{number}-{row}", rig.now, context={"page": {"kind": "ab"[row % 2]}}, candidates=[
                {"id": f"{number}-{row}-{at}", "features": {"score": score, "other": score}}
                for at, score in enumerate(scores[row].tolist())
            ])
            for row in range(size)
        ]  # fmt: skip
        picks = np.array([int(decision["arms"][0][-1]) for decision in rig.decide(*events)])
        clicked = rng.random(size) < 1 / (1 + np.exp(2 - scores[np.arange(size), picks]))
        rig.tick(*({"id": events[row]["id"], "ts": rig.now} for row in np.flatnonzero(clicked)))
        rig.tick(after_s=700)
        shares.append(np.mean(picks == scores.argmax(axis=1)))
    return shares


@pytest.mark.parametrize(
    ("tree", "kind"),
    [
        ({}, WideSpec),
        ({"model": {"alpha": 0.3, "policy": "thompson"}}, WideSpec),
        ({"features": {"context": {"a": "number"}, "candidate": {"score": "number"}}}, WideSpec),
        ({"features": {"context": {"a": "number"}}}, ModelSpec),
        ({"model": {"context_dim": 2, "ridge": 1}}, ModelSpec),
    ],
)
def test_the_settings_pick_the_model(tree, kind):
    assert type(chosen_spec(parse_settings(tree))) is kind


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ({"model": {"ridge": 1}}, "model.ridge is for the exact model.*context_dim"),
        ({"model": {"policy": "ucb1"}}, "no policy 'ucb1'"),
        ({"model": {"context_dim": 2}, "features": {"candidate": {"a": "number"}}}, "remove it or"),
        ({"features": {"candidate": {"a": "numbr"}}}, "features.candidate.a"),
    ],
)
def test_settings_that_fit_neither_model_are_named(tree, cause):
    with pytest.raises(SettingsError, match=cause):
        chosen_spec(parse_settings(tree))


def test_a_score_is_learned_from_arms_that_were_never_published():
    shares = play(wide(), 5)
    assert shares[0] < 0.35 and shares[-1] > 0.85


@pytest.mark.parametrize(("field", "learns"), [("score", True), ("price", False)])
def test_a_schema_names_the_fields_that_count(field, learns):
    assert (play(wide(features={"candidate": {field: "number"}}), 4)[-1] > 0.8) == learns


def test_a_decision_holds_the_candidates_that_could_be_shown_and_the_shown_arms_records():
    rig = wide(buckets={"holdout": 0, "control": 1})
    rig.arms({"id": "a", "features": {"brand": "é"}}, {"id": 7}, {"id": "gone", "retired": True})
    context = {"geo": {"city": 'O"slo\n'}, "tags": ["x", None]}
    listed = ["unknown", scored("gone", 3), scored("a", 2), "a", scored("new", 1), 7]
    event = orjson.dumps(
        impression("e", context=context, candidates=listed, slots=2), option=orjson.OPT_INDENT_2
    )
    (decision,) = rig.decide(event)
    assert (decision["bucket"], decision["arms"], decision["propensities"]) == (
        "control",
        ["a", "new"],
        [1, 1],
    )
    assert (decision["context"], decision["candidates"]) == (context, [scored("a", 2), scored("new", 1), 7])
    assert decision["arm_features"] == {"a": {"brand": "é"}, "new": None}
    assert rig.counts["unknown_candidates"] == 2 and rig.rewards() == {"e": [0, 0]} and rig.learned == 1


def test_bad_impressions_become_dead_letters_and_spare_the_rest():
    rig = wide()
    bad = {
        "candidates[1]: Object missing required field `id`": {"candidates": ["a", {"features": {}}]},
        "context must be an object or a list": {"context": "phone"},
        "context must be an object, or a list of numbers": {"context": ["phone"]},
        "context has more than 4,096 values": {"context": {"a": [1] * 5000}},
        "the pool is empty, so there are no candidates: publish arms to the arms topic first": {
            "candidates": ["a"]
        },
    }
    good = [impression(name, candidates=[scored(name, 1)]) for name in "xyx"]
    decisions = rig.decide(
        good[0], *(impression(at, **fields) for at, fields in enumerate(bad.values())), *good[1:]
    )
    assert [decision["arms"] for decision in decisions] == [["x"], ["y"]]
    assert sorted(letter["cause"] for letter in rig.out["dead_letters"]) == sorted(bad)


@pytest.mark.parametrize("model", [{}, {"context_dim": 2}], ids=["wide", "exact"])
def test_the_control_bucket_gets_the_sites_order_with_the_whole_systems_propensity(model):
    rig = Rig("abcd", model=model | {"alpha": 0}, buckets={"holdout": 0.2, "control": 0.3})
    decisions = rig.decide(*(impression(n, candidates=list("cadb"), slots=2) for n in range(3000)))
    control = [decision for decision in decisions if decision["bucket"] == "control"]
    assert len(control) == pytest.approx(900, abs=80) and {tuple(each["arms"]) for each in control} == {
        ("c", "a")
    }
    for slot, arm in enumerate("ca"):
        logged = [each["propensities"][slot] for each in decisions if each["arms"][slot] == arm]
        assert logged == pytest.approx([len(logged) / 3000] * len(logged), abs=0.03)
    assert len(rig.rewards()) == rig.learned == 3000 and control[0]["split"] == [0.2, 0.5, 0, 0.3]


def test_the_exact_model_takes_objects_by_their_ids_and_says_so():
    with capture_logs() as logs:
        (decision,) = Rig().decide(impression("e", candidates=[scored("b", 1), scored("new", 2)]))
    assert decision["candidates"] == ["b"] and "[features.candidate]" in logs[0]["event"]


def test_an_exported_model_answers_as_the_deployment_does(tmp_path):
    rig = wide(buckets={"holdout": 0, "deploy": 0.5})
    play(rig, 3)
    rig.arms({"id": "p", "features": {"other": 1.0}}, {"id": "gone", "retired": True})
    rig.model().save(tmp_path / "m.npz")
    model, rng = WideBandit.load(tmp_path / "m.npz"), np.random.default_rng(1)
    visits = [
        Visit(
            {"page": {"kind": "a"}},
            [scored(arm, rng.normal()) for arm in ("p", "q", "r", "gone")],
            f"u{n}",
            2,
        )
        for n in range(200)
    ]
    decisions = rig.decide(*(impression(n, rig.now, **visit._asdict()) for n, visit in enumerate(visits)))
    for visit, decision in zip(visits, decisions, strict=True):
        if decision["bucket"] == "deploy":
            assert model.choose_batch([visit], explore=False)[0].arms == decision["arms"]
    assert len({tuple(decision["arms"]) for decision in decisions if decision["bucket"] == "deploy"}) == 6


def test_a_decision_is_explained_by_the_names_in_its_json():
    rig = wide(features={"candidate": {"score": "number"}})
    play(rig, 4)
    listed = [{"id": arm, "features": {"score": arm, "other": 1 - arm}} for arm in (0, 2, 1)]
    (decision,) = rig.decide(impression("e", rig.now, context={"page": {"kind": "a"}}, candidates=listed))
    found = explanation(rig.engine.settings, rig.alone.journal, msgspec.convert(decision, Decision))
    assert [(each["id"], each["slot"]) for each in found["candidates"]] == [
        ("2", 1),
        ("1", None),
        ("0", None),
    ]
    best = found["candidates"][0]["features"][0]
    assert best["name"] == "score" and best["effect"] == pytest.approx(1, abs=0.4)
    decisions = msgspec.convert(rig.out["decisions"], list[Decision])
    report = wide_report(rig.alone.journal, decisions)
    names = [each["name"] for each in report["features"]]
    assert names[0] == "score" and "page.kind" in names and "other" not in names
    assert "move no estimate: 'other'." in report["unused"][0]
    assert describe(rig.alone.journal)["open_windows"] == 0
    assert wide_report(rig.alone.journal, [])["features"] == []


def test_a_large_pool_is_offered_to_a_few_visits_at_a_time_with_the_same_result(monkeypatch):
    def decided():
        listed = [{}, {"candidates": ["unknown", scored("new", 1), 3]}, {"slots": 3}]
        return wide(range(20)).decide(*(impression(n, **listed[n % 3]) for n in range(30)))

    together = decided()
    monkeypatch.setattr("banditstream.engine.deciding.wide._OFFERS_AT_ONCE", 90)
    assert decided() == together and [len(each["arms"]) for each in together] == [1, 1, 3] * 10


def test_lessons_fit_in_records_however_large_the_events(monkeypatch):
    sent, closed = [], teaching.closed
    monkeypatch.setattr(teaching, "closed", lambda *args: sent.extend(made := closed(*args)) or made)
    rig = wide()
    rig.arms(*({"id": arm, "features": {"v": [1] * 4000}} for arm in range(30)))
    rig.decide(*(impression(n, T0, context={"v": [1] * 4000}, slots=30 if n else 1) for n in range(3)))
    rig.decide(*(impression(n, T0, context={"v": [1] * 4000}) for n in range(3, 12)))
    assert (
        len(rig.rewards()) == rig.learned == 12 and rig.knowledge.cells.weights.books[kernels.OUTCOMES] > 12
    )
    assert max(map(len, lessons.outgoing(sent).values)) < STOCK_BYTES
    assert max(len(orjson.dumps(each["arm_features"])) for each in rig.out["decisions"]) < 66_000


def test_memory_follows_the_live_pool(monkeypatch):
    monkeypatch.setattr(descriptions, "MAX_RETIRED", 50)
    rig = wide(["kept"])
    for first in range(0, 6000, 100):
        rig.arms(*({"id": arm, "features": {"a": 1}} for arm in range(first, first + 100)))
        rig.arms(*({"id": arm, "retired": True} for arm in range(first, first + 100)))
        (decision,) = rig.decide(impression(first, candidates=[scored(first + 99, 1), "kept"]))
        assert decision["candidates"] == ["kept"]
    kept = rig.alone.decider.pool.descriptions
    assert len(kept.retired) <= 100 and len(kept.catalogue()._index) <= 8192
