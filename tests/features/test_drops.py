"""Nested fields reach the vector, and whatever does not is counted and named."""

import tomllib

import pytest
from structlog.testing import capture_logs

from banditstream.errors import SettingsError
from banditstream.features.encoders import Ignored, Named, Vectors
from banditstream.features.schema import propose, to_toml
from banditstream.features.survey import Survey
from tests import needs


def schema(text):
    return Named(tomllib.loads(text))


def test_a_dotted_path_reaches_into_objects_and_a_quoted_name_is_one_key():
    values = [{"visitor": {"phone": True}}, {"visitor.phone": False}, {"visitor": None}, None]
    nested, quoted = schema('visitor.phone = "boolean"'), schema('"visitor.phone" = "boolean"')
    assert nested.encode(values)[0][:, 1].tolist() == [1, -1, 0, 0]
    assert quoted.encode(values)[0][:, 1].tolist() == [0, -1, 0, 0]
    assert nested.fingerprint != quoted.fingerprint
    assert nested.encode([{"visitor": {"phone": "x"}}])[1] == {
        0: "context.visitor.phone must be true or false"
    }
    with pytest.raises(SettingsError, match=r"context\.a\.b is given twice"):
        schema('a.b = "boolean"\n"a.b" = "number"')


def test_a_schema_of_the_first_release_keeps_its_fingerprint():
    table = {"a.b": "number", "city": ["x", "y"], "device": {"type": "hashed"}, "type": "boolean"}
    assert Named(table).fingerprint == "named:d766ef07ba842d4f"


def test_a_nested_field_called_type_is_proposed_as_a_field():
    samples = [{"device": {"type": f"t{n}", "os": {"type": n % 2 == 0}}} for n in range(30)]
    table = tomllib.loads(to_toml(propose(samples), "context"))["context"]
    assert table == propose(samples)
    assert list(Named(table).fields) == ["device.os.type", "device.type"]


def test_what_a_schema_drops_is_counted_always_and_logged_once():
    encoder = schema('device = ["phone"]\ngeo.city = "hashed"\nage = "number"')
    values = [
        {"device": "Phone", "geo": {"city": "Oslo", "zip": 1}, "Age": 3},
        {"device": ["phone", "tv", ""]},
    ]
    with capture_logs() as logged:
        for _ in range(100):
            encoder.encode(values)
    assert encoder.dropped == {"unlisted_label": 200, "unnamed_field": 200, "absent_field": 200}
    assert [(each["field"], each.get("label")) for each in logged] == [
        ("Age", None),
        ("geo.zip", None),
        ("device", "Phone"),
        ("device", "tv"),
        ("age", None),
    ]


def test_nothing_is_dropped_from_values_that_fit():
    for encoder, value in (
        (schema('a.b = ["x"]'), {"a": {"b": "x"}}),
        (Vectors(1), [1.0]),
        (Ignored(), {"a": 1}),
    ):
        with capture_logs() as logged:
            encoder.encode([value] * 500 + [None])
        assert (encoder.dropped, logged) == ({}, [])


def test_endless_names_and_labels_fill_neither_the_log_nor_memory():
    encoder = schema('device = ["phone"]')
    with capture_logs() as logged:
        for start in range(0, 5000, 500):
            encoder.encode([{"device": f"d{n}", f"{n}" + "x" * 500: 1} for n in range(start, start + 500)])
    assert encoder.dropped == {"unlisted_label": 5000, "unnamed_field": 5000}
    assert len(logged) == 35 and len(repr(vars(encoder.drops))) < 5000


def test_a_survey_in_runs_gives_the_schema_of_the_whole():
    samples = [
        {"n": n * 1.5, "geo": {"city": f"c{n // 100}"}, **({"late": True} if n > 900 else {})}
        for n in range(1000)
    ]
    survey = Survey()
    for start in range(0, 1000, 70):
        survey.add(samples[start : start + 70])
    assert survey.schema() == propose(samples)
    assert list(Named(survey.schema()).fields) == ["geo.city", "late", "n"]


def test_the_commonest_fields_are_kept_where_not_all_fit():
    encoder = Named(propose([{"zone": "a", "seen": {f"p{n}": True}} for n in range(3000)]))
    assert encoder.dim == 1024 and "zone" in encoder.fields


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_is_read_as_its_rows_by_column_name(library):
    rows = [{"age": 31, "device": "phone"}, {"age": None, "device": "tv"}, {"age": 58, "device": None}]
    frame = needs.module(library, "test").DataFrame(rows)
    if library == "pandas":
        frame.index = [7, 7, 0]
    encoder = Named(propose(frame))
    assert propose(frame) == propose(rows)
    assert encoder.encode(frame[["device", "age"]])[0].tolist() == encoder.encode(rows)[0].tolist()
