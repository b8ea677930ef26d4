import tomllib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.features.encoders import Named
from banditstream.features.schema import propose, to_toml


def test_a_proposal_fits_each_kind_of_field():
    rng = np.random.default_rng(0)
    samples = [
        {
            "age": None if row % 9 == 0 else int(rng.integers(18, 80)),
            "city": f"c{row % 90}",
            "device": ["phone", "tv"][row % 2],
            "member": row % 3 == 0,
            "nested": {"a": 1},
            "seen": 1.7e9 + rng.normal() * 1000,
            "spent": rng.lognormal(3, 2),
            "tags": ["x", "y"][: row % 3],
        }
        for row in range(500)
    ]
    table = propose(samples)
    assert {name: table[name] for name in ("city", "device", "member", "tags")} == {
        "city": "hashed",
        "device": ["phone", "tv"],
        "member": "boolean",
        "tags": ["x", "y"],
    }
    assert list(table["nested"]) == ["a"] and table["spent"]["log"] and "missing" not in table["age"]
    numbers, _ = Named({name: table[name] for name in ("seen", "spent")}).encode(samples)
    assert np.allclose(numbers[:, 1:].mean(axis=0), 0, atol=0.02)
    assert np.allclose(numbers[:, 1:].std(axis=0), 1, atol=0.02)


scalars = (
    st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(-1e9, 1e9) | st.text(max_size=4)
)
objects = st.dictionaries(
    st.sampled_from("ab") | st.text(max_size=3), scalars | st.lists(scalars, max_size=2)
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(objects, min_size=1, max_size=6))
def test_a_proposal_survives_toml_and_accepts_its_own_samples(samples):
    table = propose(samples)
    assert tomllib.loads(to_toml(table, "features.context"))["features"]["context"] == table
    assert Named(table).encode(samples)[1] == {}


@pytest.mark.parametrize("values", [[0.1] * 3, [0.3, 0.1 + 0.2], [1234.1] * 7, [1.7e18] * 3, [0] * 3])
def test_a_constant_is_not_blown_up(values):
    assert propose([{"x": value} for value in values])["x"]["scale"] == 1


def test_blank_text_among_numbers_is_a_missing_number():
    numbers = [{"x": row / 2} for row in range(5)]
    table = propose([*numbers, {"x": ""}])
    assert table == propose([*numbers, {}])
    matrix, causes = Named(table).encode([{"x": ""}, {"x": " "}, {}])
    assert (matrix.tolist(), causes) == ([[1, 0, 1]] * 3, {})


def test_blank_text_among_booleans_is_a_missing_boolean():
    samples = [{"x": True}, {"x": ""}]
    matrix, causes = Named(propose(samples)).encode(samples)
    assert (propose(samples), matrix.tolist(), causes) == ({"x": "boolean"}, [[1, 1], [1, 0]], {})


@pytest.mark.parametrize("stray", [-1.797e308, 3.4e38, 10**400, "n/a"], ids=lambda stray: str(stray)[:9])
def test_a_stray_value_does_not_spoil_the_proposal_for_numbers(stray):
    samples = [{"x": row / 2} for row in range(50)]
    table = propose([*samples, {"x": stray}])
    assert table == propose(samples)
    assert list(Named(table).encode([*samples, {"x": stray}])[1]) == [50]


def test_a_field_of_nothing_but_huge_numbers_is_left_out():
    assert propose([{"x": -1.797e308}, {"x": 1.797e308}]) == {}


def test_a_list_of_fractions_is_not_taken_for_labels():
    samples = [
        {"embedding": [row / 7, 1.0], "ids": [row % 2, 7.0], "size": [38, "XL"][row % 2]} for row in range(50)
    ]
    assert propose(samples) == {"ids": ["0", "1", "7"], "size": ["38", "XL"]}
