"""A whole shop on real Kafka: one Avro tracking topic, two placements, late rewards, and workers that die."""

import random
import signal
import time
from collections import Counter

import orjson

from banditstream import Client
from banditstream.formats.ledger import unpack_outcome
from tests import needs, registry
from tests.audit import Audit
from tests.serve.calls import Http
from tests.sidecar.test_service import Sidecar
from tests.worker.live import Site

needs.module("fastavro", "registry")

DAY_MS = 86_400_000
PLACEMENTS = ("banner", "carousel")
WORTHS = {"click": 1, "cart": 3, "purchase": "revenue", "refund": "-revenue"}
_NAMES = {"id": "request", "user": "userId", "ts": "sentAt", "event": "event"}
VIEWED = _NAMES | {"placement": "list", "context": "vector", "slots": "tiles", "candidates": "skus"}
DONE = _NAMES | {"arm": "sku", "event_id": "order", "revenue": "total"}
SCHEMA = registry.record(
    "Tracked",
    **dict.fromkeys(["event", "request", "userId", "list", "sku", "order"], "string"),
    sentAt={"type": "long", "logicalType": "timestamp-millis"},
    tiles="int",
    total="double",
    vector={"type": "array", "items": "double"},
    skus={"type": "array", "items": "string"},
)


class Shop(Site):
    """The audit gets its events as they were made. `owed` is what each placement must have earned."""

    def __init__(self, address, folder, url):
        viewed = {name: field for name, field in VIEWED.items() if name != "event"}
        sources = {
            "impressions": {"format": "avro", "where": {"event": "view"}, "fields": viewed},
            "clicks": {"format": "avro", "where": {"event": [*WORTHS]}, "fields": DONE},
        }
        super().__init__(
            address,
            folder,
            partitions=3,
            input={"schema_registry": url, **sources},
            rewards={"events": WORTHS, "attribution_s": 2 * DAY_MS / 1000},
            join={"grace_s": 2.0, "max_decision_delay_s": float("inf")},
            placements={"carousel": {"buckets": {"holdout": 0.3}}},
        )
        self.configure(kafka={"topics": {"impressions": "tracking", "clicks": "tracking"}})
        self.made, self.owed = {"impressions": [], "clicks": []}, Counter()
        self.chance, self._avro = random.Random(1), registry.avro_writer(url, SCHEMA)

    def track(self, events):
        records = [("0", self._avro({"event": "signed up"}))]
        for event in events:
            role, names = ("impressions", VIEWED) if event["event"] == "view" else ("clicks", DONE)
            self.made[role].append(event)
            records.append((event["user"], self._avro({names[name]: each for name, each in event.items()})))
        self.produce("clicks", records)

    def browse(self, ts, views=150):
        """Some views are clicked, some of them twice, and some of those go into the cart."""
        events = []
        for number in range(self.sent, self.sent + views):
            who = {"id": f"e{number}", "user": f"u{number % 40}", "ts": ts + number}
            placement, arms = PLACEMENTS[number % 3 > 0], self.chance.sample(self.pool[:5], 2)
            view = {"event": "view", "placement": placement, "context": self._vector(), "candidates": arms}
            events.append(who | view | {"slots": 1 if placement == "banner" else 2})
            done = self.chance.choice([[], [], ["click"], ["click", "click"], ["click", "cart"]])
            where = {} if placement == "banner" else {"arm": arms[0]}
            events += [who | where | {"event": event} for event in done]
            self.owed[placement] += sum(WORTHS[event] for event in set(done))
        self.sent += views
        self.track(events)

    def latest_clicks(self):
        """The placement of each user's latest click on each arm."""
        decisions, latest = {each["id"]: each for each in self.read("decisions", self.sent)}, {}
        for click in self.made["clicks"]:
            decision = decisions[click["id"]]
            latest[click["user"], click.get("arm", decision["arms"][0])] = decision["placement"]
        return latest

    def order(self, click, event, revenue):
        """It names no impression, and comes today."""
        (user, arm), placement = click
        self.owed[placement] += revenue if event == "purchase" else -revenue
        when = {"event": event, "ts": int(1000 * time.time()), "revenue": revenue}
        return {"user": user, "arm": arm, "event_id": f"{user}-{arm}", **when}

    def dies(self, trip):
        worker = self.worker(trip=f"SIGKILL:{trip}")
        assert worker.wait(240) == -signal.SIGKILL and worker.events("tripped"), worker.log

    def audit(self, **options):
        def read(role):
            if role in self.made:
                return ((0, -1, orjson.dumps(event)) for event in self.made[role])
            return self.records(role)

        return Audit(read, self.settings, **options)

    def ledger(self):
        """The users whose outcomes it holds."""
        live = {each.key(): each.value() for each in self.messages("ledger")}
        outcomes = [unpack_outcome(value) for key, value in live.items() if value and key[:1] == b"o"]
        return {orjson.loads(outcome)["user"] for outcome in outcomes}


def test_every_reward_counts_once_in_the_outcomes_the_model_and_the_sidecar(kafka, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with registry.StandIn() as schemas, Shop(kafka, tmp_path, schemas.url) as shop:
        # Yesterday. One worker dies with its clicks half stored, and another when they just have been.
        yesterday = int(1000 * time.time()) - DAY_MS - 600_000
        shop.browse(yesterday)
        shop.dies("ledger:offsets")
        shop.dies("outcomes:committed")
        shop.browse(yesterday + 300_000)
        worker, sidecar = shop.ready_worker(), Sidecar(shop)
        shop.read("outcomes", shop.sent)
        worker.kill()

        # Today. Workers die with corrections half written and half learned, and a second one joins.
        *bought, by_client, by_http = shop.chance.sample(sorted(shop.latest_clicks().items()), 62)
        orders = [shop.order(click, "purchase", shop.chance.randrange(4, 400) / 4) for click in bought]
        shop.track(orders[:30])
        shop.dies("outcomes:offsets")
        shop.dies("model:offsets")
        shop.worker(), shop.worker()
        server = shop.start("serve", "--port", 0)
        shop.track([*orders[20:], shop.order(bought[0], "refund", orders[0]["revenue"])])
        shop.made["clicks"] += [shop.order(by_client, "purchase", 7.5), shop.order(by_http, "purchase", 9.0)]
        called, posted = shop.made["clicks"][-2:]
        with Client(shop.settings) as client:
            named = {name: called[name] for name in ("user", "arm", "event", "event_id")}
            client.reward(None, amount=called["revenue"], **named)
        assert Http(server.wait_for("serve ready")["url"], None).post("/v1/reward", posted).status == 204

        def report(placement):
            def whole(report):
                return sum(each["clicks"] for each in report["buckets"].values()) == shop.owed[placement]

            return sidecar.report(whole, f"placement={placement}")

        reports = list(map(report, PLACEMENTS))
        shop.drain()
        audit = shop.audit().check()
        audit.check_model(shop.stored())
        for each in reports:
            audit.check_report(each)
        assert audit.counts["counted"] == shop.sent and audit.counts["corrections"] >= 50

        # A deletion request takes a user's late rewards out of the model too, and the user out of the ledger.
        gone, before = orders[1]["user"], shop.ledger()
        shop.run("model", "forget", "--user", gone).finish()
        shop.drain()
        shop.audit(forgotten=lambda outcome: outcome["user"] == gone).check().check_model(shop.stored())
        assert gone in before
        shop.wait(lambda: shop.ledger() == before - {gone}, "the ledger to lose that user alone")
