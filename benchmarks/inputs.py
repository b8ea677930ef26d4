"""What a mapping costs a 6 + 6 worker on real Kafka: JSON, Avro and Protobuf, beside the native format."""

import argparse
from datetime import UTC, datetime
from functools import partial

import orjson

from banditstream.operations.traffic import Simulated
from benchmarks.harness import OURS, Row, show
from benchmarks.sides import Side
from benchmarks.stream import UNIT, costs
from tests import registry
from tests.broker import Cluster

NATIVE = "the native format"
KINDS = {"impressions": "Product List Viewed", "clicks": "Product Clicked"}
FIELDS = {"id": "properties.request_id", "ts": "timestamp"}
ALSO = {"impressions": {"user": "userId", "context": "properties.traits"}, "clicks": {}}
AVRO = registry.record(
    "Event",
    event="string",
    userId="string",
    timestamp="string",
    properties=registry.record(
        "Properties", request_id="string", traits={"type": "array", "items": "double"}
    ),
)
PROTO = """syntax = "proto3";
    message Event { string event = 1; string userId = 2; string timestamp = 3; Properties properties = 4; }
    message Properties { string request_id = 1; repeated double traits = 2; }"""


class Tracked(Simulated):
    """The same simulated visits, nested and named as a tracker would, with times in ISO 8601."""

    def __init__(self, write, events):
        super().__init__(events)
        self._write = write

    def visits(self, numbers, ts):
        time = datetime.fromtimestamp(ts / 1000, UTC).isoformat(timespec="milliseconds")

        def tracked(kind, native):
            properties = {"request_id": native["id"], "traits": native.get("context", [])}
            return {"event": kind, "userId": native.get("user"), "timestamp": time, "properties": properties}

        return [
            [(key, self._write(tracked(kind, orjson.loads(value)))) for key, value in records]
            for kind, records in zip(KINDS.values(), super().visits(numbers, ts), strict=True)
        ]


def mapped(address, url, format, shared):
    write = orjson.dumps
    if format == "avro":
        write = registry.avro_writer(url, AVRO)
    elif format == "protobuf":
        kind = registry.message_classes({"event.proto": PROTO})["Event"]
        serialize = registry.protobuf_writer(url, kind)
        write = lambda event: serialize(kind(**event))  # noqa: E731
    sources = {
        role: {"format": format, "where": {"event": kind}, "fields": FIELDS | ALSO[role]}
        for role, kind in KINDS.items()
    }
    topics = dict.fromkeys(KINDS, "tracking") if shared else {}
    inputs = {"schema_registry": url, **sources}
    return Side(address, traffic=partial(Tracked, write), kafka={"topics": topics}, input=inputs)


def compare(address, scale, rounds):
    cases = (
        ("Mapped JSON", "json", False, 200_000, 1 / 1.5),
        ("Mapped JSON, one tracking topic", "json", True, 200_000, 1 / 1.5),
        ("Avro, one tracking topic", "avro", True, 50_000, None),
        ("Protobuf, one tracking topic", "protobuf", True, 50_000, None),
    )
    with registry.StandIn() as schemas, Side(address) as native:
        for work, format, shared, events, target in cases:
            with mapped(address, schemas.url, format, shared) as side:
                found = costs({OURS: (side, events // scale), NATIVE: (native, 200_000 // scale)}, rounds)
                assert not side.deployment.read("dead_letters")
                assert next(side.deployment.messages("outcomes"), None), "the mapping took no event"
            yield Row(work, found, UNIT, target)


def rows(quick):
    with Cluster(heap_mb=2048) as cluster:
        yield from compare(cluster.address, *((10, 1) if quick else (1, 3)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    show(rows(parser.parse_args().quick))
