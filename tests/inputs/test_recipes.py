"""The manual's recipes, and those that `doctor` proposes."""

import tomllib

import orjson
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from banditstream.cli import main
from banditstream.formats.events import decode
from banditstream.formats.mapping.mapper import KINDS, Mapper
from banditstream.formats.records import unkeyed
from banditstream.operations.mappings import Mappings
from banditstream.settings import parse_settings
from tests import needs, registry
from tests.deployment import Deployment
from tests.inputs import shops
from tests.inputs.shops import NOON_MS

ROLES = ("impressions", "clicks")


def natives(tree, role, events):
    found = Mapper(parse_settings(tree), role).map(list(map(orjson.dumps, events)), {})
    assert all(decode(KINDS[role], value) for value in found.values)
    return list(map(orjson.loads, found.values))


def examined(tree, values, roles=ROLES):
    values = [each if isinstance(each, bytes) else orjson.dumps(each) for each in values]
    return Mappings(parse_settings(tree), dict.fromkeys(roles, unkeyed("tracking", values)))


def test_the_recipe_for_segment():
    events = shops.segment_visit(2)
    candidates = [{"id": "p1", "features": {"price": 20}}, {"id": "p2", "features": {"price": 5.5}}]
    context, who = {"device": "ios", "locale": "nb-NO"}, {"user": "a2", "ts": NOON_MS}
    assert natives(shops.SEGMENT, "impressions", events) == [
        who | {"id": "r2", "placement": "home", "context": context, "candidates": candidates}
    ]
    order = who | {"event": "Order Completed", "event_id": "m-Order Completed-2"}
    assert natives(shops.SEGMENT, "clicks", events) == [
        who | {"id": "r2", "event": "Product Clicked", "event_id": "m-Product Clicked-2", "arm": "p1"},
        order | {"arm": "p1", "revenue": 40},
        order | {"arm": "p2", "revenue": 11},
    ]


def test_the_recipe_for_snowplow():
    events, context = shops.snowplow_visit(2), {"country": "NO", "platform": "web"}
    assert natives(shops.SNOWPLOW, "impressions", events) == [
        {"id": "r2", "user": "d2", "ts": NOON_MS, "context": context, "shown": {"arms": ["p1", "p2"]}}
    ]
    assert natives(shops.SNOWPLOW, "clicks", events) == [{"id": "r2", "ts": NOON_MS, "arm": "p2"}]


def test_a_requests_rules_are_mapped():
    fields = {"exclude": "cart[].sku", "pin": "pinned", "slots": "room", "placement": "=home"}
    event = {"id": 1, "cart": [{"sku": "p1"}], "pinned": {"p9": 0}, "room": "3"}
    assert natives({"input": {"impressions": {"fields": fields}}}, "impressions", [event]) == [
        {"id": 1, "exclude": ["p1"], "pin": {"p9": 0}, "slots": 3, "placement": "home"}
    ]


@pytest.mark.parametrize("visit", [shops.segment_visit, shops.snowplow_visit])
def test_the_proposal_joins_clicks_to_their_impressions(visit):
    events = [event for n in range(20) for event in visit(n)]
    tree = tomllib.loads(examined({}, events).proposal)
    impressions, clicks = (natives(tree, role, events) for role in ROLES)
    assert (
        [each["id"] for each in impressions]
        == [each["id"] for each in clicks]
        == [f"r{n}" for n in range(20)]
    )
    assert all(each["ts"] == NOON_MS and each["user"] for each in impressions)
    checked = examined(tree, events)
    messages = [finding.message for finding in checked.findings() if finding.level == "ok"]
    assert checked.proposal is None and len(messages) == 6
    assert (
        "takes 20 of" in messages[0] and messages[1].startswith("before: {") and '"id":"r19"' in messages[2]
    )


def test_a_catalogue_gets_a_proposal_and_native_events_get_none():
    catalogue = [{"sku": n, "title": f"t{n}", "brand": "b", "price": 2.5} for n in range(5)]
    tree = tomllib.loads(examined({}, catalogue, ["arms"]).proposal)
    assert natives(tree, "arms", catalogue)[0] == {"id": 0, "features": {"brand": "b", "price": 2.5}}
    native = examined({}, [{"id": 1}], ["clicks"])
    assert native.proposal is None and not list(native.findings())


def test_a_where_that_matches_nothing_is_a_warning():
    (finding,) = examined(shops.SEGMENT, shops.snowplow_visit(1), ["clicks"]).findings()
    assert finding.level == "warning" and "takes 0 of" in finding.message


def test_avro_is_recognised_with_or_without_its_registry():
    needs.module("fastavro", "registry")
    with registry.StandIn() as running:
        write = registry.avro_writer(running.url, registry.record("Event", requestId="string"))
        values = [write({"requestId": "r1"})]
        (finding,) = examined({}, values, ["clicks"]).findings()
        assert "set input.schema_registry" in finding.message
        proposal = examined({"input": {"schema_registry": running.url}}, values, ["clicks"]).proposal
    assert tomllib.loads(proposal)["input"]["clicks"] == {"format": "avro", "fields": {"id": "requestId"}}


NAMES = st.sampled_from(
    ["event", "type", "id", "userId", "sku", "products", "context", "at", "a.b", "=", '"']
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 3) | st.sampled_from(["view", "click", "", "\x7f"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.dictionaries(NAMES, VALUES, max_size=4), max_size=3))
def test_any_proposal_is_a_valid_mapping(events):
    found = examined({"rewards": {"events": {"click": "revenue"}}}, events, KINDS)
    assert list(found.findings()) or not found.proposal
    parsed = parse_settings(
        tomllib.loads(found.proposal or "") | {"rewards": {"events": {"click": "revenue"}}}
    )
    assert all(Mapper(parsed, role) for role in parsed.input.mapped)


def test_doctor_takes_a_team_from_its_topic_to_a_deployment(kafka, tmp_path):
    def doctor(*options):
        result = CliRunner().invoke(main, ["doctor", "--config", str(shop.config), "--json", *options])
        return orjson.loads(result.stdout)

    topics = {"topics": {"clicks": "tracking"}}
    model, join = {"context_dim": None, "arm_dim": None}, {"max_decision_delay_s": float("inf")}
    with Deployment(kafka, tmp_path, 1, kafka=topics, model=model, join=join) as shop:
        shop.configure(kafka=shops.SEGMENT["kafka"])
        shop.produce("clicks", [("u", event) for n in range(20) for event in shops.segment_visit(n)])
        report = doctor()
        assert not report["ok"] and "give each a `where`" in str(report["findings"])
        shop.configure(**tomllib.loads(report["mapping"]))
        assert CliRunner().invoke(main, ["topics", "create", "--config", str(shop.config)]).exit_code == 0
        assert "20 are of other placements ('home')" in str(doctor()["findings"])
        report = doctor("--placement", "home")
        assert report["ok"] and report["mapping"] is None, report
        assert str(report["findings"]).count("the latest 20 records") == 2
        shop.configure(kafka=topics)  # so that every topic is deleted
