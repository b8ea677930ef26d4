"""Made-up events in the shapes of two trackers, and the recipes that the manual gives for them."""

import re
import tomllib
from pathlib import Path

NOON, NOON_MS = "2026-03-01T12:00:00.000Z", 1_772_366_400_000
_PAGE = (Path(__file__).parents[2] / "docs" / "inputs.md").read_text()
SEGMENT, SNOWPLOW, _ = map(tomllib.loads, re.findall(r"```toml\n(.*?)```", _PAGE, re.DOTALL))
_ECOMMERCE = "com_snowplowanalytics_snowplow_ecommerce"


def segment(n, event, **properties):
    return {
        "type": "track",
        "event": event,
        "messageId": f"m-{event}-{n}",
        "userId": f"u{n}" if n % 2 else None,
        "anonymousId": f"a{n}",
        "timestamp": NOON,
        "context": {"locale": "nb-NO", "device": {"type": "ios"}},
        "properties": properties,
    }


def segment_visit(n):
    products = [{"product_id": "p1", "price": 20, "name": "Hat"}, {"product_id": "p2", "price": 5.5}]
    return [
        segment(n, "Product List Viewed", request_id=f"r{n}", list_id="home", products=products),
        segment(n, "Product Viewed", product_id="p1"),
        segment(n, "Product Clicked", request_id=f"r{n}", product_id="p1"),
        segment(n, "Order Completed", products=[each | {"quantity": 2} for each in products]),
    ]


def snowplow_visit(n):
    return [
        {
            "event": "unstruct",
            "event_name": "snowplow_ecommerce_action",
            "event_id": f"{action}-{n}",
            "platform": "web",
            "domain_userid": f"d{n}",
            "derived_tstamp": NOON,
            "geo_country": "NO",
            f"unstruct_event_{_ECOMMERCE}_snowplow_ecommerce_action_1": {"type": action},
            f"contexts_{_ECOMMERCE}_product_1": [{"id": each, "price": 20} for each in products],
            "contexts_com_shop_request_1": [{"id": f"r{n}"}],
        }
        for action, products in (
            ("list_view", ["p1", "p2"]),
            ("list_click", ["p2"]),
            ("product_view", ["p2"]),
        )
    ]
