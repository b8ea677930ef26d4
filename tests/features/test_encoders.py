import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.errors import SettingsError
from banditstream.features.conjoint import Conjoint, Side
from banditstream.features.encoders import Named, Vectors, encoders, model_spec
from banditstream.settings import parse_settings

SCHEMA = {
    "age": {"type": "number", "center": 40, "scale": 10},
    "city": {"type": "hashed", "buckets": 4},
    "device": ["phone", "desktop", 7],
    "member": "boolean",
}
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**400), 10**400) | st.floats() | st.text(max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(list(SCHEMA)), inner),
    max_leaves=8,
)


@pytest.mark.parametrize(("rows", "dim"), [(0, 3), (1, 1), (15, 15), (16, 16), (3, 1024), (65_536, 2)])
def test_vectors_come_through_bit_for_bit(rows, dim):
    expected = np.random.default_rng(0).normal(size=(rows, dim))
    matrix, causes = Vectors(dim).encode(expected.tolist())
    assert np.array_equal(matrix, expected) and matrix.flags.c_contiguous and not causes


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([1.0], "context has 1 numbers, but model.context_dim is 2"),
        (None, "context is missing"),
        ({"age": 3}, "no [features.context]"),
        ([1.0, math.nan], "context[1] is not finite"),
        ([1e200, 1.0], "context[0] is 1e+200, too large"),
        ([1.0, "12345678"], "context[1] is text"),  # as many bytes as a float, once packed
    ],
)
def test_a_bad_vector_is_named_and_spares_its_neighbours(value, cause):
    matrix, causes = Vectors(2).encode([[1.0, 2.0], value, [3.0, 4.0]])
    assert matrix.tolist() == [[1, 2], [0, 0], [3, 4]]
    assert list(causes) == [1] and cause in causes[1]


def test_a_short_row_and_a_long_one_do_not_cancel_out():
    assert list(Vectors(2).encode([[1.0], [1.0, 2.0, 3.0]])[1]) == [0, 1]


def test_named_features_become_these_columns():
    values = [
        {"age": 55, "device": "phone", "member": True, "other": {"a": 1}},
        {"age": None, "device": ["7", "desktop"], "member": False},
        {"age": 40.0, "device": "watch"},
        None,
    ]
    matrix, causes = Named({key: SCHEMA[key] for key in ("member", "age", "device")}).encode(values)
    assert not causes
    assert matrix.tolist() == [
        [1, 1.5, 0, 0, 0, 1, 1],
        [1, 0, 1, 1, 1, 0, -1],
        [1, 0, 0, 0, 0, 0, 0],
        [1, 0, 1, 0, 0, 0, 0],
    ]


def test_hashed_labels_spread_evenly_and_never_move():
    encoder = Named({"city": {"type": "hashed", "buckets": 16}})
    counts = encoder.encode([{"city": number} for number in range(16_000)])[0][:, 1:].sum(axis=0)
    assert counts.sum() == 16_000 and counts.min() > 880 and counts.max() < 1120
    matrix, _ = encoder.encode([{"city": city} for city in ("Oslo", "Lima", 7, "7", 7.0)])
    assert matrix[:, 1:].argmax(axis=1).tolist() == [1, 3, 7, 7, 7]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"age": "40"}, "context.age is text, not a number"),
        ({"age": True}, "context.age is a boolean"),
        ({"age": math.nan}, "context.age is not finite"),
        ({"age": 10**400}, "context.age is 1e+307, too large"),
        ({"member": "yes"}, "context.member must be true or false"),
        ({"device": {"os": "x"}}, "context.device must be a label"),
        ([1.0, 2.0], "context is a list, but [features.context] describes an object"),
    ],
)
def test_a_bad_field_is_named(value, cause):
    matrix, causes = Named(SCHEMA).encode([{"age": 1}, value])
    assert list(causes) == [1] and cause in causes[1]
    assert matrix[0].any() and not matrix[1].any()


def test_a_number_can_be_required_or_taken_in_logs():
    encoder = Named({"spent": {"type": "number", "log": True, "missing": "refuse"}}, "arm")
    matrix, causes = encoder.encode([{"spent": math.e - 1}, {"spent": 1 - math.e}, {}])
    assert np.allclose(matrix, [[1, 1], [1, -1], [0, 0]])
    assert causes == {2: "features.spent is missing"}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(json_values, max_size=5), st.sampled_from([Vectors(2), Named(SCHEMA)]))
def test_any_json_gives_the_same_finite_row_alone_or_in_a_batch(values, encoder):
    matrix, causes = encoder.encode(values)
    assert matrix.shape == (len(values), encoder.dim) and np.isfinite(matrix).all()
    for row, value in enumerate(values):
        alone, cause = encoder.encode([value])
        assert np.array_equal(alone[0], matrix[row]) and cause.get(0) == causes.get(row)


def test_the_fingerprint_follows_meaning_and_not_spelling():
    same = dict(reversed(SCHEMA.items())) | {
        "device": {"type": "category", "values": ["7", "desktop", "phone"]}
    }
    assert Named(same).fingerprint == Named(SCHEMA).fingerprint
    for change in ({"age": "number"}, {"device": ["phone", "desktop", "tv"]}):
        assert Named(SCHEMA | change).fingerprint != Named(SCHEMA).fingerprint


def test_a_disjoint_model_ignores_arm_features():
    _, arm = encoders(parse_settings({"model": {"context_dim": 3}}))
    matrix, causes = arm.encode([[1.0, 2.0], {"a": 1}, None])
    assert matrix.shape == (3, 0) and not causes


def test_the_model_takes_its_dimensions_from_the_schemas():
    spec = model_spec(parse_settings({"features": {"context": SCHEMA, "arm": {"new": "boolean"}}}))
    assert (spec.context_dim, spec.arm_dim) == (11, 2)


def test_learned_features_apply_to_raw_vectors(tmp_path):
    rng = np.random.default_rng(0)
    side = Side(np.ones(7, bool), rng.normal(size=(8, 3)), rng.normal(size=(2, 3)), 1.0)
    Conjoint(side, side).save(tmp_path / "f.npz")
    context, arm = encoders(parse_settings({"features": {"file": str(tmp_path / "f.npz")}}))
    raw = rng.random((1, 7))
    matrix, causes = context.encode([*raw.tolist(), [1.0]])
    assert arm.dim == 3 and np.allclose(matrix, [*side.transform(raw), [0, 0, 0]])
    assert causes == {1: "context has 1 numbers, but features.file takes 7"}


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ({}, "set model.context_dim"),
        ({"model": {"context_dim": 3}, "features": {"context": SCHEMA}}, "remove model.context_dim"),
        ({"model": {"arm_dim": 0}, "features": {"context": SCHEMA, "arm": SCHEMA}}, "remove model.arm_dim"),
        ({"features": {"context": SCHEMA, "file": "f.npz"}}, "not both"),
        ({"features": {"context": {"age": "numbr"}}}, "features.context.age.*numbr"),
        ({"features": {"context": {"age": {"type": "number", "scale": 0}}}}, "scale"),
        ({"features": {"context": {"age": {"type": "number", "mean": 0}}}}, "mean"),
        (
            {"features": {"context": {key: {"type": "hashed", "buckets": 600} for key in "ab"}}},
            "limit is 1024",
        ),
    ],
)
def test_settings_that_describe_no_single_vector_are_refused(tree, cause):
    with pytest.raises(SettingsError, match=cause):
        encoders(parse_settings(tree))
