"""The server does what its own OpenAPI document says, for bodies made from that document."""

from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from banditstream.serve import openapi
from banditstream.serve.service import ROUTES
from tests.serve.calls import scored

DOCUMENT = openapi.document(ROUTES)
ACTIONS = [{"id": name, "features": [{"topic": name}]} for name in "abc"]
# Bodies that succeed. Generated fields are laid over them, since few bodies that are wholly random would.
GOOD = {
    "decide": {"candidates": scored("a", "b")},
    "reward": {"id": "e"},
    "rank": {"actions": ACTIONS},
    "rank_slots": {"actions": ACTIONS, "slots": [{"id": "top", "baselineAction": "a"}]},
    "reward_event": {"value": 1},
    "reward_slots": {"reward": [{"slotId": "top", "value": 1}]},
}
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


def schema_of(part):
    schema = part["content"]["application/json"]["schema"]
    return schema | {"components": DOCUMENT["components"]}


def resolved(schema):
    return DOCUMENT["components"]["schemas"][schema["$ref"].rpartition("/")[2]]


def fields_of(schema):
    return resolved(schema)["properties"]


def shaped_like(schema):
    """Values that fit the schema or, at any depth, lie just outside a bound."""
    if "$ref" in schema:
        fields = {name: shaped_like(each) for name, each in fields_of(schema).items()}
        required = {name: fields.pop(name) for name in resolved(schema)["required"]}
        return st.fixed_dictionaries(required, optional=fields)
    if "anyOf" in schema:
        return st.one_of(*map(shaped_like, schema["anyOf"]))
    kind = schema.get("type")
    if kind == "array":
        return st.lists(shaped_like(schema.get("items", {})), max_size=3)
    if kind == "string":
        return st.sampled_from(["", "a", "b", "top", "é\n/", "x" * 256, "x" * 257])
    if kind in ("integer", "number"):
        low, high = schema.get("minimum", 0), schema.get("maximum", 2)
        return st.sampled_from([low - 1, low, high, high + 1, 0.5])
    if kind == "object":
        return st.dictionaries(st.text(max_size=3), JSON, max_size=2)
    return {"boolean": st.booleans(), "null": st.none()}.get(kind, JSON)


def test_the_served_document_is_this_one_and_its_pages_answer(shop):
    assert shop.get("/openapi.json").json == DOCUMENT
    for schema in DOCUMENT["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
    pages = [path for path, item in DOCUMENT["paths"].items() if "get" in item]
    assert [shop.get(path).status for path in pages] == [200] * 3


@pytest.mark.parametrize("path", [route.path for route in ROUTES])
def test_every_answer_is_one_that_the_document_allows(shop, path):
    operation, statuses, ids = DOCUMENT["paths"][path]["post"], set(), set()
    schema, bodies, fields = None, st.just(b""), {}
    if "requestBody" in operation:
        schema = schema_of(operation["requestBody"])
        fields = fields_of(schema)
        changes = st.one_of(*(st.tuples(st.just(n), shaped_like(each) | JSON) for n, each in fields.items()))
        bodies = st.lists(changes, min_size=1, max_size=2).map(
            lambda pairs: GOOD[operation["operationId"]] | dict(pairs)
        )

    @settings(
        max_examples=20 * len(fields) or 10,
        phases=[Phase.generate],
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(bodies, st.text(min_size=1, max_size=8))
    def check(body, event):
        answer = shop.post(path.replace("{eventId}", quote(event, safe="")), body)
        statuses.add(answer.status)
        documented = operation["responses"][str(answer.status)]
        if "content" in documented:
            assert answer.headers["Content-Type"] == "application/json"
            Draft202012Validator(schema_of(documented)).validate(answer.json)
        else:
            assert not answer.body
        retry = answer.status == 200 and answer.json["id"] in ids  # it gets the first answer, unread
        ids.add(answer.status == 200 and answer.json["id"])
        if schema and not retry and not Draft202012Validator(schema).is_valid(body):
            assert answer.status == 400
        if answer.status >= 400:
            assert answer.status == 400 and any(name in answer.message for name in fields), answer.message

    check()
    assert min(statuses) < 300 and (400 in statuses) == bool(schema)
