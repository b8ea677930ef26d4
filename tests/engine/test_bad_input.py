import base64

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.formats.decisions import Decision
from tests.engine.rig import T0, Rig, impression

BAD = {
    "not JSON": b"<html>",
    "null or empty": None,
    "Expected `object`": b"[1]",
    "`id`": {"context": [1, 2]},
    "id: Expected": impression(1.5),
    "context has 3 numbers": impression("x", context=[1, 2, 3]),
    "context is missing": {"id": "x", "ts": T0},
    "context[1]": impression("x", context=[1, "2"]),
    "context holds NaN": b'{"id": "x", "context": [1, NaN]}',
    "context[0]: Number out of range": b'{"id": "x", "context": [1e999, 1]}',
    "too large to learn from": impression("x", context=[1e300, 1]),
    "10,000,0": impression("x", padding="x" * 10_000_000),
    "nested too deeply": b'{"id": "x", "extra": ' + b"[" * 500_000 + b"]" * 500_000 + b"}",
    "2099-01-01": impression("x", "2099-01-01T00:00:00Z"),
    "not seconds": impression("x", T0 // 1000),
    "not smaller units": impression("x", T0 * 1000),
    "ISO 8601": impression("x", "yesterday"),
    "no timestamp": impression("x", None),
    "slots": impression("x", slots=0),
    "one propensity for each arm": impression("x", shown={"arms": ["a"], "propensities": []}),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_impression_is_a_dead_letter_and_touches_nothing_else(cause):
    rig = Rig()
    decisions = rig.decide(impression("before"), BAD[cause], impression("after"))
    assert [decision["id"] for decision in decisions] == ["before", "after"]
    (letter,) = rig.out["dead_letters"]
    assert cause in letter["cause"]
    assert (letter["topic"], letter["partition"], letter["offset"]) == ("impressions", 0, 1)
    assert rig.tick() == []


@pytest.mark.parametrize(
    ("click", "cause"),
    [
        (b'{"id": "e", "reward": Infinity}', "reward holds Infinity"),
        ({"id": "e", "ts": T0, "reward": "1"}, "reward"),
        ({"id": "e", "ts": 4_070_908_800_000}, "2099"),
    ],
)
def test_a_bad_click_is_a_dead_letter_and_earns_nothing(click, cause):
    rig = Rig()
    rig.decide(impression("e"))
    assert rig.tick(click) == []
    assert cause in rig.out["dead_letters"][0]["cause"]
    assert rig.rewards() == {"e": [0]}


def test_a_bad_arm_is_reported_once_and_leaves_the_arm_as_it_was():
    rig = Rig(arms=[], model={"context_dim": 2, "arm_dim": 1})
    rig.arms({"id": "a", "features": [2]}, {"id": "a", "features": [1, 2]})
    rig.tick()
    rig.tick()
    assert [letter["offset"] for letter in rig.out["dead_letters"]] == [1]
    assert rig.model().totals().features.tolist() == [[2]]


@pytest.mark.parametrize(
    "ts",
    [
        T0,
        float(T0),
        str(T0),
        "2023-11-14T22:13:20Z",
        "2023-11-14 23:13:20.000+01:00",
        "2023-11-14t22:13:20",
        None,
    ],
)
def test_every_spelling_of_a_time_reads_the_same(ts):
    assert Rig().decide(impression("e", ts), timestamp=T0)[0]["ts"] == T0


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.binary(min_size=1, max_size=40))
def test_a_dead_letter_holds_the_record_as_it_came(value):
    rig = Rig()
    rig.decide(value)
    (letter,) = rig.out["dead_letters"]
    kept = letter["value"].encode() if "value" in letter else base64.b64decode(letter["value_base64"])
    assert kept == value


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["arms", "x"]), inner),
    max_leaves=4,
)
fields = st.sampled_from(["id", "user", "ts", "context", "candidates", "slots", "shown"])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.dictionaries(fields, json_values, max_size=2))
def test_any_impression_gets_a_decision_or_a_dead_letter(changes):
    rig = Rig()
    rig.decide(impression("e") | changes)
    assert len(rig.rewards()) == len(rig.out["decisions"]) == 1 - len(rig.out["dead_letters"])


def nested(levels):
    return {"in": nested(levels - 1)} if levels else "[{" * 40


def named_rig():
    features = {"context": {"member": "boolean"}, "arm": {"price": "number"}}
    return Rig(arms=[], model={}, features=features)


@pytest.mark.parametrize("extra", [{"geo": {"at": [1.5, 2]}}, [{"sku": 7}], [[1], [2]], nested(31)])
def test_nested_fields_that_the_schema_does_not_name_are_ignored(extra):
    rig = named_rig()
    rig.arms(*({"id": arm, "features": {"price": 3, "extra": extra}} for arm in "ab"))
    rig.arms({"id": "b", "retired": True, "features": {"extra": extra}})
    contexts = [{"member": True}, {"member": True, "extra": extra}]
    decisions = rig.decide(*(impression(at, context=context) for at, context in enumerate(contexts)))
    assert [(each["context"], each["pool_size"]) for each in decisions] == [(each, 1) for each in contexts]
    restored = rig.engine.deciders.table(msgspec.convert(decisions, list[Decision]))
    assert restored.contexts.tolist() == [[1, 1], [1, 1]]
    assert len(rig.rewards()) == 2 and rig.out["dead_letters"] == []


def test_nesting_has_a_limit_and_is_refused_in_a_named_field():
    rig = named_rig()
    rig.arms({"id": "a"}, {"id": "b", "features": nested(33)})
    assert rig.decide(impression(1, context=nested(33)), impression(2, context={"member": [{}]})) == []
    rig.tick()
    assert sorted(letter["cause"] for letter in rig.out["dead_letters"]) == [
        "context is nested too deeply: the limit is 32 levels",
        "context.member must be true or false",
        "features is nested too deeply: the limit is 32 levels",
    ]
