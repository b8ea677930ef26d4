import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.engine.descriptions import Descriptions
from banditstream.engine.joining.examples import Examiner
from banditstream.engine.names import Names
from banditstream.features.catalogue import Catalogue, merged
from banditstream.features.choice import Fields
from banditstream.features.sparse import Values, encode_arms, encode_candidates, encode_contexts, hash_arms
from banditstream.formats.packing import unpack_ints
from banditstream.formats.text import from_rows
from banditstream.model.wide.rows import Sparse
from banditstream.settings import parse_settings

NAMES = st.sampled_from(["a", "b", "é", 'q"', "a long name, with: [marks]", ""])
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers(-(10**15), 10**15)
    | st.floats(-1e30, 1e30, width=64, allow_subnormal=False)
    | st.text(max_size=12)
)
JSON = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(NAMES, inner), max_leaves=12
)
OBJECTS = st.dictionaries(NAMES, JSON)


def values(*rows, **spelling):
    return Values.of(
        [row if isinstance(row, bytes) else json.dumps(row, **spelling).encode() for row in rows]
    )


def leaves(value, path=(), index=0):
    """The naive twin: each leaf's identity, and a number's value."""
    if isinstance(value, dict):
        return [leaf for name, inner in value.items() for leaf in leaves(inner, (*path, name))]
    if isinstance(value, list):
        return [leaf for at, inner in enumerate(value) for leaf in leaves(inner, path, at + 1)]
    if isinstance(value, bool | str):
        return [((path, json.dumps(value) if isinstance(value, bool) else value), None)]
    return [] if value is None else [((path, index), value)]


@settings(deadline=None, derandomize=True, max_examples=150)
@given(st.lists(OBJECTS, min_size=1, max_size=3))
def test_keys_stand_for_paths_and_labels_however_the_json_is_spelled(rows):
    features, causes = encode_contexts(values(*rows, ensure_ascii=False, separators=(",", ":")))
    expected = [leaf for row in rows for leaf in leaves(row)]
    assert not causes and np.diff(features.starts).tolist() == [len(leaves(row)) for row in rows]
    pairs = set(zip(features.keys.tolist(), (name for name, _ in expected), strict=True))
    assert len(pairs) == len(set(features.keys.tolist())) == len({name for name, _ in expected})
    for value, (_, number) in zip(features.values, expected, strict=True):
        assert 0 < value <= 1 if number is None else value == pytest.approx(number, rel=1e-12, abs=1e-290)
    for spelling in ({}, {"indent": "\t"}):
        again = encode_contexts(values(*rows, **spelling))[0]
        assert np.array_equal(again.keys, features.keys) and np.allclose(again.values, features.values, 1e-12)


IDS = st.sampled_from([0, "0", -7, "p1", "pé", 'a"b', "x" * 256, "é" * 256])
RECORDS = st.dictionaries(IDS.map(str), OBJECTS, max_size=3)
CANDIDATES = IDS | st.fixed_dictionaries(
    {"id": IDS}, optional={"features": st.none() | OBJECTS, "note": JSON}
)


@settings(deadline=None, derandomize=True, max_examples=150)
@given(
    st.lists(st.tuples(IDS, st.none() | OBJECTS), max_size=12),
    st.lists(st.lists(CANDIDATES, max_size=6), max_size=3),
)
def test_candidates_join_their_arms_records(records, requests):
    catalogue, pool = Catalogue(), {}
    for arm, features in records:
        pool[str(arm)] = features
        if features is None:
            catalogue.retire([str(arm)])
        else:
            catalogue.publish([str(arm)], encode_arms(values(features))[0])
    listed, causes = encode_candidates(values(*requests, None, sort_keys=True))
    joined = catalogue.join(listed)
    assert not causes
    for at, request in enumerate([*requests, sorted(pool)]):
        wanted = {}
        for each in request:
            arm = str(each["id"] if isinstance(each, dict) else each)
            if pool.get(arm, {} if isinstance(each, dict) else None) is not None:
                wanted.setdefault(arm, each.get("features") if isinstance(each, dict) else None)
        offers = np.arange(*joined.offers.starts[at : at + 2])
        assert joined.ids(offers) == list(wanted)
        assert joined.offers.arms[offers].tolist() == hash_arms(list(wanted)).tolist()
        for offer, (arm, own) in zip(offers, wanted.items(), strict=True):
            ours, theirs = (encode_arms(values(each))[0].keys.tolist() for each in (own, pool.get(arm)))
            both = ours + [key for key in theirs if key >> 32 not in {each >> 32 for each in ours}]
            assert Counter(joined.offers.features.take(offers[:1] * 0 + offer).keys.tolist()) == Counter(both)


@settings(deadline=None, derandomize=True, max_examples=100)
@given(
    st.lists(
        st.tuples(OBJECTS, st.lists(CANDIDATES, max_size=5), st.dictionaries(IDS.map(str), OBJECTS)),
        max_size=3,
    ),
    st.lists(IDS.map(str), min_size=1, max_size=3, unique=True),
    st.permutations(["context", "candidates", "arm_features", "slot_ids", "logged"]),
    st.sampled_from([{}, {"ensure_ascii": False, "separators": (",", ":")}]),
)
def test_what_was_shown_is_read_back_from_a_decision_however_it_is_laid_out(decisions, arms, order, spelling):
    present, notes, contexts, shown, places = Descriptions(), [], [], [], []
    present.note("p1", b'{"b": "now"}')
    for context, listed, records in [({"a": 1}, ["p1"], {}), *decisions]:
        fields = {"context": context, "candidates": listed, "arm_features": records, "slot_ids": ["]", 1]}
        fields = {name: fields.get(name, True) for name in order if fields.get(name, True)}
        notes.append(b"," + json.dumps(fields, **spelling).encode()[1:-1])
        contexts.append(context)
        ids = [str(each["id"] if isinstance(each, dict) else each) for each in listed]
        for arm in arms:
            places.append(ids.index(arm) if arm in ids else 0)
            own = listed[places[-1]] if arm in ids else None
            record = records.get(arm, present.live.get(arm))
            shown.append((own.get("features") if isinstance(own, dict) else None, record))
    names, count = Names(), len(notes)
    slots = np.arange(count + 1) * len(arms), names.number(arms * count)
    table = SimpleNamespace(size=count, notes=from_rows(notes), starts=slots[0], arms=slots[1])
    examples = Examiner(Fields(parse_settings({})), present).examples(table, names)
    own, records = (encode_arms(values(*column))[0] for column in zip(*shown, strict=True))
    expected = Sparse.concat([encode_contexts(values(*contexts))[0], merged(own, records)])
    assert unpack_ints(examples.places, 4).tolist() == places
    assert unpack_ints(examples.sizes, 2).tolist() == np.diff(expected.starts).tolist()
    assert examples.keys == expected.keys.tobytes()
    assert np.allclose(np.frombuffer(examples.values), expected.values, 1e-12)


def refilled(template):
    """Values of one shape, whose leaves mostly keep their kinds."""
    if isinstance(template, dict):
        return st.fixed_dictionaries({name: refilled(inner) for name, inner in template.items()})
    if isinstance(template, list):
        return st.tuples(*map(refilled, template)).map(list)
    if isinstance(template, bool | str):
        return st.one_of(st.booleans(), st.text("ab:,", max_size=3), st.just(template), LEAVES)
    return st.one_of(
        st.integers(-999, 10**8), st.floats(-99, 99).map(lambda x: round(x, 3)), st.just(template), LEAVES
    )


@settings(deadline=None, derandomize=True, max_examples=150)
@given(
    st.data(),
    OBJECTS,
    st.sampled_from([{}, {"note": 1}, {"note": None}]),
    st.booleans(),
    st.sampled_from([None, 1]),
)
def test_candidates_of_one_shape_are_read_as_each_is_alone(data, features, more, sort_keys, indent):
    alike = data.draw(st.lists(refilled({"features": features, **more}), min_size=1, max_size=4))
    listed = [{"id": data.draw(IDS), **each} for each in [{"features": features, **more}, *alike]]
    spelling = {"sort_keys": sort_keys, "indent": indent}
    together, causes = encode_candidates(values(listed, listed[::-1], **spelling))
    assert not causes and together.starts.tolist() == [0, len(listed), 2 * len(listed)]
    for each, (arm, *_, first, end) in zip(listed + listed[::-1], together.found.tolist(), strict=True):
        alone = encode_arms(values(each["features"], **spelling))[0]
        assert arm == hash_arms([each["id"]]).view(np.int64)[0]
        assert together.keys[first:end].tolist() == alone.keys.tolist()
        assert together.values[first:end].tolist() == alone.values.tolist()


def test_a_short_number_is_read_exactly():
    numbers = [
        f"{sign}{digits[:point]}.{digits[point:]}".rstrip(".")
        for sign in ("", "-")
        for size in range(1, 11)
        for digits in ["9071528346"[:size]]
        for point in range(1, size + 1)
    ] + ["0", "0.001", "1e2", "1.5E-2"]
    assert encode_contexts(values(f"[{','.join(numbers)}]".encode()))[0].values.tolist() == list(
        map(float, numbers)
    )


@pytest.mark.parametrize("second", ['{"id":"","features":{"a":1}}', '{"id":"b","features":{"a":1e999}}'])
def test_a_fault_in_a_candidate_of_the_usual_shape_is_named(second):
    assert encode_candidates(values(b'[{"id":"a","features":{"a":1}},%b]' % second.encode()))[1]


def test_the_hashes_never_change():
    assert encode_contexts(values({"geo": {"city": "Oslo"}, "age": 3}))[0].keys.tolist() == [
        2638765399156717057,
        7991024427892473856,
    ]
    assert hash_arms(["p1"]).tolist() == [540563699793454916]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"[" * 33 + b"]" * 33, "nested too deeply"),
        ([0] * 4097, "more than 4,096 values"),
        (b'{"a":1e999}', "not finite"),
        (b'{"a":"\xff"}', "cannot be read"),
        ("text", "must be an object"),
    ],
    ids=range(5),
)
def test_a_bad_row_is_named_and_spares_its_neighbours(row, cause):
    features, causes = encode_contexts(values({"a": 1}, row, {"a": 2}))
    assert list(causes) == [1] and cause in causes[1] and features.values.tolist() == [1, 2]
    inner = values(row).row(0) if cause != "cannot be read" else row
    listed, causes = encode_candidates(values(["a"], b'["b",{"id":1,"features":%s}]' % inner, ["c"]))
    assert (
        list(causes) == [1] and causes[1].startswith("candidates") and listed.starts.tolist() == [0, 1, 1, 2]
    )


@pytest.mark.parametrize(
    "row", [{"id": 1}, [1.5], [None], [""], ["x" * 257], [{}], [{"id": [1]}], [[1]], [True]]
)
def test_what_is_no_list_of_candidates_is_refused(row):
    assert (
        "Expected" in (cause := encode_candidates(values(row))[1][0])
        or "missing required field `id`" in cause
    )


def test_republishing_does_not_grow_the_catalogue():
    catalogue, features = Catalogue(), encode_arms(values(*[{"a": 1, "b": "x"}] * 100))[0]
    for _ in range(300):
        catalogue.publish(list(map(str, range(100))), features)
    assert len(catalogue._keys) < 2000 and np.array_equal(catalogue.rows()[1].keys, features.keys)
