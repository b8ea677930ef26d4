"""Drives real members through a fake cluster, with seeded traffic and faults, and audits the result."""

import itertools
from functools import partial

import orjson

from banditstream.following.replica import Replica
from banditstream.formats import lessons
from banditstream.formats.records import STOCK_BYTES, unkeyed
from banditstream.formats.relay import Bookmark, read_mark
from banditstream.formats.text import json_column
from banditstream.kafka.waiting import Waiter
from banditstream.settings import parse_settings
from banditstream.sidecar.tally import Tally
from banditstream.worker.member import Member
from tests.audit import Audit
from tests.worker.fake_cluster import Cluster, Crash, Link
from tests.worker.fake_log import Log

WINDOW_S, GRACE_S = 2.0, 0.5
PLAIN = {"context_dim": 2, "arm_dim": 2, "alpha": 1.0, "ridge": 0.7, "shared_ridge": 1.3}
SCHEMA = {"age": {"type": "number", "missing": "center"}, "new": {"type": "boolean"}}
EVENTS, ATTRIBUTION_S = {"click": 1, "cart": 3, "purchase": "revenue", "refund": "-revenue"}, 20.0


class Simulation:
    """`options` may hold "slates", "shadow", "named", and the rest of `OPTIONS`."""

    def __init__(self, seed, partitions=3, options=(), checkpoint_s=0.6):
        self.options = options
        tree = {
            "model": dict(PLAIN),
            "buckets": {"holdout": 0.2, "deploy": 0.1},
            "join": {"window_s": WINDOW_S, "grace_s": GRACE_S, "max_decision_delay_s": 3.0},
            "worker": {"checkpoint_s": checkpoint_s},
        }
        if "named" in options:
            del tree["model"]["context_dim"]
            tree["features"] = {"context": SCHEMA}
        if "wide" in options:
            tree["model"], tree["buckets"]["control"] = {}, 0.2
        if "half-life" in options:
            tree["model"]["half_life_s"] = 5.0
        if "little memory" in options:
            tree["join"]["max_memory_mb"] = 0.004
        if "no staleness" in options:
            tree["join"]["max_decision_delay_s"] = float("inf")
        if "rewards" in options:
            tree["rewards"] = {"events": EVENTS, "attribution_s": ATTRIBUTION_S}
        if "placements" in options:  # and two that no setting lists, of which one has its own arms
            tree["placements"] = {"banner": {"buckets": {"holdout": 0.4}}}
        self.settings = parse_settings(tree)
        self.cluster = cluster = Cluster(self.settings, partitions, seed)
        self.random, cluster.meanwhile = cluster.random, self.run
        self.members, self._busy, self._due, self.forgotten = {}, [], {}, []
        if "any key" in options:
            cluster.logs["clicks"].append(Log())
            cluster.partitioners |= dict.fromkeys(_INPUTS, lambda key: self.random.randrange(60))
        self.pool, self._sent, self._numbers = [], [], itertools.count()
        self.pools = {None: self.pool} | ({"shelf": []} if "placements" in options else {})
        for placement in [*self.pools] * 4:
            self.add_arm(placement)

    # Workers

    def start(self, **options):
        links = link, _ = Link(self.cluster), Link(self.cluster, "learner ")
        self.members[link] = Member(self.settings, links, self.cluster, record_bytes=STOCK_BYTES, **options)
        return link

    def stop(self, link):
        del self.members[link]
        self.cluster.leave(link)

    def run(self, seconds):
        """Step the members' two threads in random order. A frozen one is further down the call stack."""
        until = self.cluster.now + seconds
        while self.cluster.now < until:
            self.cluster.sleep(0.01)
            threads = [
                (link, each) for link, member in self.members.items() for each in (member, member.keeper)
            ]
            if not (
                free := [
                    thread
                    for thread in threads
                    if thread not in self._busy and self._due.get(thread[1], 0) <= self.cluster.now
                ]
            ):
                continue
            self._busy.append(thread := self.random.choice(free))
            try:
                self._due[thread[1]] = (thread[1].step() or 0) + self.cluster.now
            except Crash:
                if self.members.pop(thread[0], None):
                    self.cluster.later(self.random.random(), self.start)
            finally:
                self._busy.pop()
            for link, each in free:  # their heartbeats go on in the background
                if isinstance(each, Member):
                    link.heard = self.cluster.now

    def drain(self):
        """Stop the faults, and run until every impression is read and every window is closed."""
        self.cluster.faults = 0
        self.run(WINDOW_S + 1 + 1.5 * ATTRIBUTION_S * ("rewards" in self.options))
        for _ in range(200):
            self.run(1)
            logs, offsets = self.cluster.logs, self.cluster.offsets
            places = [(role, p) for role in (*_INPUTS, "relay", "lessons") for p in range(len(logs[role]))]
            if all(
                place in offsets and offsets[place].offset == logs[place[0]][place[1]].end for place in places
            ):
                bookmarks = [
                    read_mark(offsets[place].metadata, Bookmark) for place in places if place[0] == "relay"
                ]
                if all(each.head == each.tail for each in bookmarks) and not logs["model"][0].open:
                    return self.run(3)
        raise AssertionError("the group made no progress")

    def count(self, role):
        return sum(1 for _ in self.cluster.read(role))

    def stored(self):
        """The stored model, as a new worker would read it."""
        return Replica(self.settings, Waiter(Link(self.cluster), lambda: None, self.cluster.sleep)).journal

    def audit(self):
        named = "named" in self.options
        vector = (lambda c: [1, c["age"], 1 if c["new"] else -1]) if named else list
        vector = (lambda _: []) if "wide" in self.options else vector

        taught = lessons.decode(unkeyed("lessons", [value for *_, value in self.cluster.read("lessons")]))
        rules = [
            (each.since_ms, each.until_ms, None)
            for each in taught
            if type(each) is lessons.Forget and not each.user
        ]

        def forgotten(outcome):
            return any(
                a <= outcome["ts"] < b and user in (None, outcome["user"])
                for a, b, user in self.forgotten + rules
            )

        # An impression is up to 1 s on its way, and one that is 2 s old may still count as fresh.
        return Audit(self.cluster.read, self.settings, vector=vector, forgotten=forgotten, behind_s=3)

    def check(self):
        """Audit the topics, the stored model, and the copy of it that each running worker holds."""
        audit = self.audit().check()
        check = (
            partial(audit.check_weights, self.cluster.read) if "wide" in self.options else audit.check_model
        )
        check(self.stored())
        if "rewards" in self.options:
            (tally := Tally()).add([value for *_, value in self.cluster.read("outcomes")])
            for placement in {name for name, _ in audit.totals}:
                audit.check_report(tally.report(placement))
        for member in self.members.values():
            if replica := member.keeper.replica:
                replica.reach(None)
                check(replica.journal)
        return audit

    def forget(self, since_ms, until_ms, user=None):
        self.forgotten.append((since_ms, until_ms, user))
        key = user and int(lessons.user_keys(json_column([user]))[0])
        self.cluster.logs["lessons"][0].append(
            None, *lessons.outgoing([lessons.Forget(since_ms, until_ms, key)]).values
        )

    # Traffic

    def send(self, role, event):
        self.cluster.produce(role, str(event.get("id", event.get("user"))), orjson.dumps(event))

    def add_arm(self, placement=None):
        arm = {"id": f"a{next(self._numbers)}", "features": [self.random.random(), self.random.random()]}
        if len(pool := self.pools[placement]) > 3 and self.random.random() < 0.2:
            arm["expires"] = int(1000 * (self.cluster.now + self.random.uniform(0, 3)))
        else:
            pool.append(arm["id"])
        self.send("arms", arm | {"placement": placement})

    def replace_arm(self):
        self.add_arm(placement := self.random.choice([*self.pools]) if len(self.pools) > 1 else None)
        if len(pool := self.pools[placement]) > 4:
            retired = pool.pop(self.random.randrange(1, 4))
            self.send("arms", {"id": retired, "retired": True, "placement": placement})

    def traffic(self, seconds, every_s=0.5, visits=6, churn=0.3):
        for step in range(int(seconds / every_s)):
            self.cluster.later(step * every_s, partial(self._burst, visits, churn))

    def _burst(self, visits, churn):
        if self.random.random() < churn:
            self.replace_arm()
        if self.random.random() < 0.2:
            self.cluster.produce(self.random.choice(["arms", *_INPUTS]), f"x{self.cluster.now}", b"{")
        for _ in range(visits):
            self._visit()

    def _visit(self):
        draw, cluster = self.random.random, self.cluster
        if self._sent and draw() < 0.05:
            return self.send("impressions", self.random.choice(self._sent))
        lead_s = draw() if draw() < 0.15 else 0  # the impression reaches Kafka after its click
        event = {"id": f"e{next(self._numbers)}", "user": self.random.randrange(30)}
        event["ts"], rewards = int(1000 * cluster.now), "rewards" in self.options
        if rewards:  # few users, who click the same arm again
            event["user"] = 5 + event["user"] % 4
        elif self._sent and draw() < 0.05 and self._sent[0]["ts"] < event["ts"] - 2000 * WINDOW_S:
            event["id"] = self._sent.pop(0)["id"]
        event["context"] = {"age": draw(), "new": draw() < 0.5} if "named" in self.options else [1.0, draw()]
        if "placements" in self.options and draw() < 0.8:
            event["placement"] = self.random.choice(["banner", "carousel", "shelf"])
        pool = self.pools.get(event.get("placement"), self.pools[None])
        if draw() < 0.1:
            event["candidates"] = [*pool[:2], "unknown"]
        if "wide" in self.options:
            event["context"] = {"age": draw(), "geo": {"city": self.random.choice(["Oslo", "Bergen"])}}
            listed = [self.random.choice(pool), "unknown", "a0", "a4", f"new{self.random.randrange(3)}"]
            if draw() < 0.7:
                event["candidates"] = listed[:2] + [
                    {"id": arm, "features": {"score": draw()}} for arm in listed[2:]
                ]
        if "slates" in self.options and draw() < 0.5:
            event["slots"] = 2
        elif "shadow" in self.options and draw() < 0.3:
            event["shown"] = {"arms": [self.random.choice(pool)]}
        extras = []
        if "logged" in self.options and "shown" not in event and draw() < 0.7:
            extras = self._log(event, pool, lead_s)
        cluster.later(lead_s, partial(self.send, "impressions", event))
        cluster.later(lead_s, partial(self._sent.append, event))
        while draw() < 0.4:
            delay_s = self.random.choice([0, draw() * WINDOW_S, WINDOW_S - 0.01, WINDOW_S + 0.01 + draw()])
            extra = self.random.choice(
                [
                    {},
                    {},
                    {"reward": draw()},
                    {"arm": self.random.choice(pool)},
                    {"shown": False},
                    *extras,
                ]
            )
            click = {"id": event["id"], "ts": event["ts"] + int(1000 * delay_s), **extra}
            cluster.later(delay_s + draw() * GRACE_S * 0.9, partial(self.send, "clicks", click))
        while rewards and draw() < 0.6:
            self._shop(event, pool)

    def _shop(self, event, pool):
        """An event, by id or by user, that may be past the attribution. Some are repeated or refunded."""
        draw, choice = self.random.random, self.random.choice
        arm = choice(event.get("chosen", {}).get("arms", pool))
        whose = choice(
            [{"id": event["id"]}, {"id": event["id"], "arm": arm}, *[{"user": event["user"], "arm": arm}] * 2]
        )
        deed = {
            "event": choice(["click", "cart", "purchase", "purchase", "wish"]),
            "revenue": round(50 * draw(), 2),
        }
        deed |= {"event_id": f"o{next(self._numbers)}"} if draw() < 0.6 else {}
        delay_s = draw() * choice([WINDOW_S, ATTRIBUTION_S + WINDOW_S])
        for later in (
            {},
            *self.random.sample([{}, {"event": "refund"}, {"revenue": 20}], self.random.randrange(2)),
        ):
            click = whose | deed | later | {"ts": event["ts"] + int(1000 * delay_s)}
            self.cluster.later(delay_s + draw() * GRACE_S * 0.9, partial(self.send, "clicks", click))
            delay_s += 2 * draw()

    def _log(self, event, pool, lead_s):
        """Decide as a client would, and now and then as a second one too. Returns what a click may say."""

        def chosen():
            arms = self.random.sample(pool, event.get("slots", 1))
            fields = {"arms": arms, "propensities": [0.5] * len(arms), "bucket": "learn"}
            fields |= {"split": [0.2, 0.7, 0.1, 0.0], "pool": 1, "pool_size": 4, "model": 0}
            return fields | ({"arm_features": dict.fromkeys(arms)} if "wide" in self.options else {})

        if listed := event.get("candidates"):  # a client logs each once
            event["candidates"] = [
                *{each if type(each) is str else each["id"]: each for each in listed}.values()
            ]
        event |= {"chosen": chosen(), "slot_ids": ["top", "side"]}
        if self.random.random() < 0.2:
            event["deferred"] = True
        if self.random.random() < 0.15:
            retry = event | {"chosen": chosen()}
            self.cluster.later(lead_s + self.random.random(), partial(self.send, "impressions", retry))
        unseen = [] if "wide" in self.options else [{"slot": "side", "shown": False}]
        return [{"activate": True}, {"slot": "top"}, {"arm": event["chosen"]["arms"][-1]}, *unseen]

    # Faults that come from outside a worker

    def trouble(self):
        cluster, kind = self.cluster, self.random.choice(_TROUBLES)
        cluster.seen[kind] += 1
        log = self.random.choice(
            cluster.logs[self.random.choice(["clicks", "relay", "model", "lessons", *_INPUTS, "arms"])]
        )
        if kind == "join" and len(self.members) < 4:
            self.start()
        elif kind == "leave" and len(self.members) > 1:
            self.stop(self.random.choice(list(self.members)))
        elif kind == "lag":
            log.lags_until = cluster.now + self.random.uniform(0, 3 * WINDOW_S)
        elif kind == "outage":
            log.down_until = cluster.now + self.random.uniform(0, 3 * WINDOW_S)
            if "logged" in self.options and "wide" not in self.options:  # reported early or late
                span = [int(1000 * cluster.now), int(1000 * cluster.now) + 100]
                report = {"id": f"outage-{span[0]}", "ts": span[1], "outage": span}
                cluster.later(self.random.uniform(0.1, WINDOW_S), partial(self.send, "clicks", report))
        elif kind == "compaction":
            for compacted in (*cluster.logs["model"], *cluster.logs["ledger"]):
                compacted.compact()
        elif kind == "growth" and "any key" in self.options:
            cluster.logs[self.random.choice(_INPUTS)].append(Log())
        elif kind == "forgetting" and "forgetting" in self.options:
            since_ms = int(1000 * (cluster.now - self.random.uniform(0, 8)))
            self.forget(*self.random.choice([(since_ms, since_ms + 1500), (0, int(1000 * cluster.now), "7")]))


_INPUTS = ("impressions", "clicks")
_TROUBLES = (
    "join",
    "join",
    "leave",
    "leave",
    "lag",
    "outage",
    "compaction",
    "growth",
    "forgetting",
    "forgetting",
)
OPTIONS = (
    "slates",
    "shadow",
    "named",
    "half-life",
    "little memory",
    "no staleness",
    "any key",
    "forgetting",
    "logged",
    "placements",
)


def run_schedule(seed, seconds=12, wide=False, rewards=False):
    """One random schedule. Returns what happened in it."""
    options = [name for at, name in enumerate(OPTIONS) if seed * 2654435761 >> 8 + 2 * at & 3 == 0]
    options = [name for name in options if name != "named"] + ["wide"] if wide else options
    if rewards:  # few decisions are stale, since those take no late events
        options = [name for name in options if name != "little memory"] + ["rewards"]
        options += ["no staleness"] * (seed % 5 > 0) + ["placements"] * (seed % 7 < 3)
    simulation = Simulation(seed, partitions=1 + seed % 3, options=options)
    cluster = simulation.cluster
    cluster.faults = simulation.random.choice([0.5, 2, 4])
    for _ in range(simulation.random.randint(1, 3)):
        simulation.start()
    simulation.traffic(seconds)
    seconds += ATTRIBUTION_S * rewards
    for _ in range(18):
        cluster.later(simulation.random.uniform(0, seconds), simulation.trouble)
    simulation.run(seconds + 1)
    simulation.drain()
    cluster.seen["fold"] += not wide and bool(simulation.stored().knowledge.cells.archive.size)
    cluster.seen["relayed"] += any(b"impression/" in value for *_, value in cluster.read("relay"))
    for word in ("credit/", "tide/"):
        cluster.seen[word] += sum(word.encode() in value for *_, value in cluster.read("relay"))
    cluster.seen["taken back"] += sum(
        b"credit/" in value and value[-1] == 0xC3 for *_, value in cluster.read("relay")
    )
    cluster.seen["forgot"] += len(simulation.forgotten)
    return cluster.seen + simulation.check().counts
