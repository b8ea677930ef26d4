"""Avro and Protobuf, from a topic's bytes to native records, with no broker."""

import json
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pytest
from structlog.testing import capture_logs

from banditstream.errors import ClusterError, SettingsError
from banditstream.formats.records import Rejected, unkeyed
from banditstream.kafka import mapped
from banditstream.kafka.places import Places
from banditstream.kafka.registry import Registry
from banditstream.settings import parse_settings
from tests import needs, registry

needs.module("fastavro", "registry")

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
NOON_MS = int(NOON.timestamp() * 1000)
FIELDS = {"id": ["request", "request_id"], "ts": "at", "context": "about"}
PROTOS = {
    "about.proto": 'syntax = "proto3"; package shop; message About { int64 visits = 1; bool member = 2; }',
    "events.proto": """syntax = "proto3"; package shop;
        import "about.proto"; import "google/protobuf/timestamp.proto";
        message Other { string note = 1; }
        message Event {
          enum Kind { VIEW = 0; CLICK = 1; }
          Kind kind = 1; string request = 2; string request_id = 3;
          google.protobuf.Timestamp at = 4; About about = 5;
        }""",
}


class Topic:
    """A reader of one partition that holds these values."""

    def __init__(self, name, values, keys=None):
        self.positions = np.zeros(1, np.int64)
        self._records = unkeyed(name, values)._replace(key=lambda row: keys and keys[row])

    def read(self, limit, wait_s):
        rows = np.arange(self.positions[0], len(self._records.values))[:limit]
        self.positions += len(rows)
        return self._records.take(rows)


def reader(url, values, role="impressions", waits=True, keys=None, **sources):
    topics = dict.fromkeys(sources, "tracking")
    settings = parse_settings({"kafka": {"topics": topics}, "input": {"schema_registry": url, **sources}})
    translator = mapped.translators(settings, Places(settings.kafka))[role]
    return mapped.MappedReader(Topic("tracking", values, keys), translator, waits)


def read_all(*arguments, **options):
    """The native events, and the dead letters."""
    source = reader(*arguments, **options)
    records = source.read(100, 60)
    letters = [Rejected.at(records, row, "") for row, value in enumerate(records.values) if not value]
    return [json.loads(value) for value in records.values if value], letters


@pytest.fixture
def stand_in():
    with registry.StandIn(login="shop:s3cret") as running:
        yield running


@pytest.fixture(scope="module")
def apicurio():
    needs.program("java", "to run Apicurio Registry")
    needs.program("mvn", "to fetch Apicurio Registry")
    with registry.apicurio() as url:
        yield url


@pytest.fixture(params=["apicurio", "stand_in"])
def url(request):
    found = request.getfixturevalue(request.param)
    return getattr(found, "url", found)


def test_avro_is_read_across_versions_with_its_logical_types(url):
    about = registry.record(
        "About",
        price={"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2},
        day={"type": "int", "logicalType": "date"},
        tags={"type": "map", "values": "string"},
    )
    old = registry.record("Event", request="string", at={"type": "long", "logicalType": "timestamp-millis"})
    new = registry.record(
        "Event",
        request_id={"type": "string", "logicalType": "uuid"},
        at={"type": "long", "logicalType": "timestamp-micros"},
        about=about,
    )
    name, told = uuid.UUID(int=7), {"price": Decimal("19.90"), "day": date(2026, 3, 1), "tags": {"a": "b"}}
    first = registry.avro_writer(url, old)({"request": "e1", "at": NOON})
    second = registry.avro_writer(url, new)({"request_id": name, "at": NOON, "about": told})
    faulty = [b'{"request":"json"}', b"\0\0\0\3\xe7" + first[5:], second[:-9], b"\0\xff\xff\xff\xff\0"]
    events, letters = read_all(
        url, [first, *faulty, second], impressions={"format": "avro", "fields": FIELDS}
    )
    assert events == [
        {"id": "e1", "ts": NOON_MS},
        {"id": str(name), "ts": NOON_MS, "context": {"price": 19.9, "day": "2026-03-01", "tags": {"a": "b"}}},
    ]
    assert [letter.value for letter in letters] == faulty
    causes = (
        "with a schema's id",
        "does not know the value's schema id, 999",
        "not Avro of its",
        "does not know",
    )
    assert all(cause in letter.cause for cause, letter in zip(causes, letters, strict=True))


def test_an_avro_schema_may_refer_to_another(stand_in):
    from confluent_kafka.schema_registry import Schema, SchemaReference

    registry.client(stand_in.url).register_schema(
        "about", Schema(json.dumps(registry.record("About", n="int")))
    )
    event = json.dumps(registry.record("Event", request="string", about="About"))
    write = registry.avro_writer(stand_in.url, Schema(event, "AVRO", [SchemaReference("About", "about", 1)]))
    values = [write({"request": "e1", "about": {"n": 3}})]
    events, _ = read_all(stand_in.url, values, impressions={"format": "avro", "fields": FIELDS})
    assert events == [{"id": "e1", "context": {"n": 3}}]


def test_protobuf_is_read_from_descriptors_and_from_text(url):
    from confluent_kafka.schema_registry import Schema, SchemaReference

    kinds = registry.message_classes(PROTOS)
    view = kinds["shop.Event"](request_id="e1", at={"seconds": NOON_MS // 1000}, about={"visits": 2**40})
    messages = [view, kinds["shop.Event"](kind="CLICK", request="e1")]
    if "ccompat" in url:  # Apicurio takes and gives only text, as Java's serializer sends it
        client, about = registry.client(url), SchemaReference("about.proto", "about", 1)
        client.register_schema("about", Schema(PROTOS["about.proto"], "PROTOBUF"))
        number = client.register_schema("proto", Schema(PROTOS["events.proto"], "PROTOBUF", [about]))
        values = [b"\0" + number.to_bytes(4) + b"\2\2" + each.SerializeToString() for each in messages]
    else:
        values = list(map(registry.protobuf_writer(url, kinds["shop.Event"]), messages))
    source = {"format": "protobuf", "where": {"kind": "VIEW"}, "fields": FIELDS}
    events, letters = read_all(url, [*values, values[0][:-2]], impressions=source)
    assert events == [{"id": "e1", "ts": NOON_MS, "context": {"visits": 2**40, "member": False}}]
    assert ["not Protobuf of its schema" in letter.cause for letter in letters] == [True]


@pytest.mark.parametrize("kind", ["string", {"type": "enum", "name": "Kind", "symbols": ["View", "Click"]}])
def test_the_second_role_of_a_topic_finds_its_own_and_leaves_faults_to_the_first(stand_in, kind):
    write = registry.avro_writer(stand_in.url, registry.record("Event", id="int", kind=kind))
    values = [write({"id": 1, "kind": "View"}), b"junk", write({"id": 2, "kind": "Click"})]
    sources = {
        role: {"format": "avro", "where": {"kind": kind}, "fields": {"id": "id"}}
        for role, kind in (("impressions", "View"), ("clicks", "Click"))
    }
    assert read_all(stand_in.url, values, "clicks", **sources) == ([{"id": 2}], [])
    assert len(read_all(stand_in.url, values, "impressions", **sources)[1]) == 1


def test_a_tombstone_retires_the_arm_in_its_avro_key(stand_in):
    key = registry.avro_writer(stand_in.url, registry.record("Key", sku="string"))({"sku": "p1"})
    source = reader(stand_in.url, [None, None], "arms", keys=[key, b"p2"], arms={"format": "avro"})
    assert source.read(10, 30).values == [b'{"id":"p1","retired":true}', None]


@pytest.mark.parametrize("status", [503, 401, 404])
def test_records_wait_while_the_registry_gives_no_answer(stand_in, status):
    values = [registry.avro_writer(stand_in.url, registry.record("Event", id="int"))({"id": 1})]
    source, stand_in.status = reader(stand_in.url, values, impressions={"format": "avro"}), status
    with capture_logs() as logs:
        assert not source.read(10, 30).values and source.positions[0] == 0
    assert logs[0]["event"] == "records wait for the schema registry" and str(status) in logs[0]["cause"]
    assert "s3cret" not in str(logs)
    stand_in.status = None
    assert source.read(10, 30).values == [b'{"id":1}'] and source.positions[0] == 1


def test_a_login_may_be_among_the_clients_properties(stand_in):
    values = [registry.avro_writer(stand_in.url, registry.record("Event", id="int"))({"id": 1})]
    inputs = {"schema_registry": stand_in.url.replace("shop:s3cret@", "")}
    inputs["registry_client"] = {"basic": {"auth": {"user": {"info": "shop:s3cret"}}}}
    settings = parse_settings({"input": inputs})
    assert Registry(settings.input).has({values[0][:5]}, 30) and "s3cret" not in repr(settings)


def test_a_command_does_not_wait_for_ever_and_shows_no_password(monkeypatch):
    with registry.StandIn(login="shop:s3cret") as gone:
        pass
    monkeypatch.setattr(mapped, "_PATIENCE_S", 0)
    source = reader(gone.url, [b"\0\0\0\0\1\0"], waits=False, impressions={"format": "avro"})
    with pytest.raises(ClusterError, match=r"registry at http://127\.0\.0\.1") as failure:
        source.read(10, 30)
    with pytest.raises(SettingsError) as refusal:
        reader("shop:s3cret@host", [], impressions={"format": "avro"})
    assert (
        "s3cret"
        not in f"{failure.value} {refusal.value} {parse_settings({'input': {'schema_registry': gone.url}})}"
    )
