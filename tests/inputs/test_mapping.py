import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.errors import SettingsError
from banditstream.formats.mapping.mapper import Mapper
from banditstream.formats.records import Origin
from banditstream.settings import parse_settings

NOON_MS = 1_772_366_400_000  # 2026-03-01


def mapper(role, rewards=None, **source):
    return Mapper(parse_settings({"input": {role: source}, "rewards": {"events": rewards or {}}}), role)


def mapped(role, events, **source):
    found = mapper(role, **source).map([json.dumps(each).encode() for each in events], {})
    assert not found.causes
    return list(map(json.loads, found.values))


def test_paths_reach_into_objects_lists_and_json_in_strings():
    event = {
        "a": {"b.c": "dotted", "list": [{"k": "x", "v": 1}, {"k": "iglu:shop/1-0-2", "v": 2}]},
        "text": '{"inner": 7}',
    }
    context = {
        "quoted": 'a."b.c"',
        "last": "a.list[-1].v",
        "keyed": "a.list[k=x].v",
        "prefixed": "a.list[k=iglu:shop/*].v",
        "all": "a.list[].v",
        "opened": "text.inner",
        "nested": {"label": "=fixed", "one": 1},
        "beyond": "a.list[2].v",
        "absent": "a.nothing.here",
        "unlike": "a.list.v",
    }
    (native,) = mapped("impressions", [event], fields={"id": "=e", "context": context})
    assert native["context"] == {
        "quoted": "dotted",
        "last": 2,
        "keyed": 1,
        "prefixed": 2,
        "all": [1, 2],
        "opened": 7,
        "nested": {"label": "fixed", "one": 1},
    }


def test_the_first_choice_that_is_present_stands():
    events = [{"u": "a", "anon": "b"}, {"u": None, "anon": "b"}, {"u": "", "anon": "b"}, {"u": 0}, {"u": ""}]
    natives = mapped("impressions", events, fields={"id": "=e", "user": ["u", "anon"]})
    assert [each.get("user") for each in natives] == ["a", "b", "b", 0, None]


@pytest.mark.parametrize(
    "time",
    [
        *(NOON_MS // 1000, NOON_MS / 1000, NOON_MS, NOON_MS * 1000, NOON_MS * 10**6, str(NOON_MS // 1000)),
        *("2026-03-01T12:00:00.000Z", "2026-03-01 12:00:00", "2026-03-01T13:00:00+01:00"),
    ],
)
def test_times_come_in_any_unit(time):
    assert mapped("arms", [{"id": 1, "at": time}], fields={"ts": "at", "expires": "at"}) == [
        {"id": 1, "ts": NOON_MS, "expires": NOON_MS}
    ]


def test_where_takes_one_value_or_several_and_alone_changes_nothing():
    events = [
        {"id": n, "event": event, "p": place}
        for n, (event, place) in enumerate(
            [("A", {"at": 1}), ("B", {"at": 1}), ("C", {"at": 1}), ("A", {"at": 2}), (["A"], 5), ("A", None)]
        )
    ]
    assert mapped("clicks", events, where={"event": ["A", "B"], "p": {"at": 1}}) == events[:2]


def test_a_page_of_lists_becomes_an_impression_for_each_with_its_own_candidates():
    lists = [{"id": "a", "items": [{"sku": 1, "s": 0.5}, {"sku": 2}]}, {"id": "b", "items": []}, {"id": "c"}]
    candidates = {
        "id": "lists[].items[].sku",
        "features": {"score": "lists[].items[].s", "list": "lists[].id"},
    }
    fields = {"id": "lists[].id", "user": "u", "candidates": candidates}
    first = [{"id": 1, "features": {"score": 0.5, "list": "a"}}, {"id": 2, "features": {"list": "a"}}]
    assert mapped("impressions", [{"u": 9, "lists": lists}], fields=fields) == [
        {"id": "a", "user": 9, "candidates": first},
        {"id": "b", "user": 9, "candidates": []},
        {"id": "c", "user": 9},
    ]


def test_an_order_becomes_a_click_for_each_product_and_a_plain_click_stays_one():
    fields = {
        "user": "u",
        "arm": ["items[].sku", "sku"],
        "revenue": ["items[].cents * items[].n * 0.01", "sum"],
    }
    items = [{"sku": "p1", "cents": "250", "n": 2}, {"sku": "p2", "cents": "free", "n": 1}]
    events = [{"u": 1, "items": items}, {"u": 2, "sku": "p3", "sum": 4, "fee": 3}]
    assert mapped("clicks", events, rewards={"buy": "revenue", "back": "-fee"}, fields=fields) == [
        {"user": 1, "arm": "p1", "revenue": 5},
        {"user": 1, "arm": "p2", "revenue": "free"},  # which the worker refuses, naming it
        {"user": 2, "arm": "p3", "revenue": 4, "fee": 3},
    ]


def test_a_table_for_a_flag_is_a_test():
    events = [{"id": 1, "status": "gone"}, {"id": 2, "status": "live"}]
    natives = mapped("arms", events, fields={"retired": {"status": ["gone", "draft"]}})
    assert [each["retired"] for each in natives] == [True, False]


def test_what_cannot_be_read_keeps_its_place_for_the_role_that_reports_it():
    huge = json.dumps({"items": [1] * 1001}).encode()
    values = [b'{"items":[1,2]}', b"{", None, b"[1]", b'\0\0\0\0\7{"items":[3]}', huge, b"\0\0\0\0\7\2a"]
    clicks = mapper("clicks", fields={"id": "items[]"})
    rows, natives, causes = clicks.map(values, {})
    assert rows == [0, 0, 1, 3, 4, 5, 6]
    assert natives == [b'{"id":1}', b'{"id":2}', b"", b"", b'{"id":3}', b"", b""]
    assert "1,001 events" in causes[5] and "Avro" in causes[6] and "Avro" not in causes[1]
    assert clicks.map(values).rows == [0, 0, 4, 5]


@pytest.mark.parametrize(
    ("cause", "ending"),
    [
        ("Object missing required field `id`", "(id is read from p.request)"),
        ("candidates[3]: Object missing required field `id`", "(candidates.id is read from p.items[].sku)"),
        ("candidates[3].id: Expected `int | str`", "(candidates.id is read from p.items[].sku)"),
        ("context.a.b is not finite", "(context is read from c)"),
        ("user: Expected `int | str`", "(user is read from u or anon)"),
        ("the pool is empty", "the pool is empty"),
    ],
)
def test_a_cause_names_the_teams_own_field(cause, ending):
    fields = {"id": "p.request", "user": ["u", "anon"], "context": "c", "candidates": {"id": "p.items[].sku"}}
    assert Origin("t", 0, b"", mapper("impressions", fields=fields).fields).worded(cause).endswith(ending)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"fields": {"usr": "u"}}, "input.impressions.fields.usr: .* did you mean user"),
        ({"fields": {"chosen": "u"}}, "no such field"),
        ({"fields": {"candidates": {"sku": "a[].b"}}}, "fields.candidates.sku: there is no such field"),
        ({"fields": {"candidates": {"id": "a.b"}}}, "needs a path through one"),
        ({"fields": {"id": "a..b"}}, "fields.id: 'a..b' is not a path"),
        ({"fields": {"id": ""}}, "not a path"),
        ({"fields": {"id": {"a": "b"}}}, "not a table"),
        ({"fields": {"id": "a[].x", "user": "b[].x"}}, "fields.user: it goes through another list"),
        ({"where": {"a[]": 1}}, "where: .* many values"),
        ({"where": {"a": []}}, "where: a needs"),
        ({"format": "avro"}, "needs input.schema_registry"),
    ],
)
def test_a_wrong_mapping_is_named(source, message):
    with pytest.raises(SettingsError, match=message):
        mapper("impressions", **source)


KEYS = st.sampled_from("ab")
JSON = st.recursive(
    st.none() | st.integers(-2, 2) | st.sampled_from(["x", "é\n"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


def walked(value, steps):
    if not steps:
        return value
    if isinstance(value, list) and steps[0] == "[]":
        return [walked(item, steps[1:]) for item in value]
    if isinstance(value, list) and steps[0] == "[1]":
        return walked(value[1], steps[1:]) if len(value) > 1 else None
    return walked(value.get(steps[0][1:]), steps[1:]) if isinstance(value, dict) else None


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.dictionaries(KEYS, JSON), max_size=4),
    st.lists(st.lists(st.sampled_from([".a", ".b", "[]", "[1]"]), max_size=3), min_size=1, max_size=3),
)
def test_a_batch_gives_what_walking_each_event_does(events, paths):
    context = {f"p{at}": "a" + "".join(steps) for at, steps in enumerate(paths)}
    natives = mapped("impressions", events, fields={"context": context})
    assert [[native["context"].get(name) for name in context] for native in natives] == [
        [walked(event, [".a", *steps]) for steps in paths] for event in events
    ]
