"""Drives real members through a fake cluster, with seeded traffic and faults, and audits the result."""

import itertools
from functools import partial

import orjson

from banditstream.engine.pipeline import Engine
from banditstream.engine.stored import read_bookmark
from banditstream.settings import parse_settings
from banditstream.worker.following import Follower
from banditstream.worker.member import Member
from tests.audit import Audit
from tests.worker.fake_cluster import Cluster, Crash, Link

WINDOW_S, GRACE_S = 2.0, 0.5
PLAIN = {"context_dim": 2, "arm_dim": 2, "alpha": 1.0, "ridge": 0.7, "shared_ridge": 1.3}
SCHEMA = {"age": {"type": "number", "missing": "center"}, "new": {"type": "boolean"}}


class Simulation:
    """`options` may hold "slates", "shadow", "named", "half-life", "backpressure" and "no staleness"."""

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
        if "half-life" in options:
            tree["model"]["half_life_s"] = 5.0
        if "backpressure" in options:
            tree["join"]["max_memory_mb"] = 0.02
        if "no staleness" in options:
            tree["join"]["max_decision_delay_s"] = float("inf")
        self.settings = parse_settings(tree)
        self.cluster = cluster = Cluster(self.settings, partitions, seed)
        self.random, cluster.meanwhile = cluster.random, self.run
        self.members, self._busy = {}, []
        self.pool, self._sent, self._numbers = [], [], itertools.count()
        for _ in range(4):
            self.add_arm()

    # Workers

    def start(self, **options):
        link = Link(self.cluster)
        self.members[link] = Member(self.settings, link, self.cluster, **options)
        return link

    def stop(self, link):
        del self.members[link]
        self.cluster.leave(link)

    def run(self, seconds):
        """Step the members in random order. A frozen one is further down the call stack."""
        until = self.cluster.now + seconds
        while self.cluster.now < until:
            self.cluster.sleep(0.01)
            if not (free := [link for link in self.members if link not in self._busy]):
                continue
            self._busy.append(link := self.random.choice(free))
            member = self.members[link]
            try:
                member.step()
                self.cluster.seen["full"] += bool(member.follower and member.follower.engine.full)
            except Crash:
                if self.members.pop(link, None):
                    self.cluster.later(self.random.random(), self.start)
            finally:
                self._busy.pop()
            for each in free:  # their heartbeats go on in the background
                each.heard = self.cluster.now

    def drain(self):
        """Stop the faults, and run until every impression is read and every window is closed."""
        self.cluster.faults = 0
        self.run(WINDOW_S + 1)
        for _ in range(200):
            self.run(1)
            logs = self.cluster.logs
            offsets = [
                self.cluster.offsets.get((role, p)) for role in _INPUTS for p in range(len(logs[role]))
            ]
            ends = [log.end for role in _INPUTS for log in logs[role]]
            bookmarks = [
                read_bookmark(each.metadata) for each in offsets if each and each.role == "impressions"
            ]
            read = [each and each.offset for each in offsets] == ends
            if read and all(each.head == each.tail for each in bookmarks) and not logs["model"][0].open:
                return self.run(2)
        raise AssertionError("the group made no progress")

    def count(self, role):
        return sum(1 for _ in self.cluster.read(role))

    def stored(self):
        """A follower that has read the stored model as a new worker would."""
        follower = Follower(
            Link(self.cluster), Engine(self.settings, len(self.cluster.logs["clicks"])), 1, lambda: None
        )
        follower.sync()
        follower.engine.advance(follower.engine.sharing.heard_ms)
        return follower

    def audit(self):
        named = "named" in self.options
        vector = (lambda c: [1, c["age"], 1 if c["new"] else -1]) if named else list
        return Audit(self.cluster.read, self.settings, vector=vector)

    def check(self):
        """Audit the topics, the stored model, and the copy of it that each running worker holds."""
        audit = self.audit().check()
        audit.check_model(self.stored().engine)
        for member in self.members.values():
            if member.status.serving:
                member.follower.sync()
                audit.check_model(member.follower.engine)
        return audit

    # Traffic

    def send(self, role, event):
        self.cluster.produce(role, str(event["id"]), orjson.dumps(event))

    def add_arm(self):
        arm = {"id": f"a{next(self._numbers)}", "features": [self.random.random(), self.random.random()]}
        if len(self.pool) > 3 and self.random.random() < 0.2:
            arm["expires"] = int(1000 * (self.cluster.now + self.random.uniform(0, 3)))
        else:
            self.pool.append(arm["id"])
        self.send("arms", arm)

    def replace_arm(self):
        self.add_arm()
        if len(self.pool) > 4:
            self.send("arms", {"id": self.pool.pop(self.random.randrange(1, 4)), "retired": True})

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
        event["ts"] = int(1000 * cluster.now)
        if self._sent and draw() < 0.05 and self._sent[0]["ts"] < event["ts"] - 2000 * WINDOW_S:
            event["id"] = self._sent.pop(0)["id"]
        event["context"] = {"age": draw(), "new": draw() < 0.5} if "named" in self.options else [1.0, draw()]
        if draw() < 0.1:
            event["candidates"] = [*self.pool[:2], "unknown"]
        if "slates" in self.options and draw() < 0.5:
            event["slots"] = 2
        elif "shadow" in self.options and draw() < 0.3:
            event["shown"] = {"arms": [self.random.choice(self.pool)]}
        cluster.later(lead_s, partial(self.send, "impressions", event))
        cluster.later(lead_s, partial(self._sent.append, event))
        while draw() < 0.4:
            delay_s = self.random.choice([0, draw() * WINDOW_S, WINDOW_S - 0.01, WINDOW_S + 0.01 + draw()])
            extra = self.random.choice(
                [{}, {}, {"reward": draw()}, {"arm": self.random.choice(self.pool)}, {"shown": False}]
            )
            click = {"id": event["id"], "ts": event["ts"] + int(1000 * delay_s), **extra}
            cluster.later(delay_s + draw() * GRACE_S * 0.9, partial(self.send, "clicks", click))

    # Faults that come from outside a worker

    def trouble(self):
        cluster, kind = self.cluster, self.random.choice(_TROUBLES)
        cluster.seen[kind] += 1
        log = self.random.choice(
            cluster.logs[self.random.choice(["clicks", "clicks", "model", *_INPUTS, "arms"])]
        )
        if kind == "join" and len(self.members) < 4:
            self.start()
        elif kind == "leave" and len(self.members) > 1:
            self.stop(self.random.choice(list(self.members)))
        elif kind == "lag":
            log.lags_until = cluster.now + self.random.uniform(0, 3 * WINDOW_S)
        elif kind == "outage":
            log.down_until = cluster.now + self.random.uniform(0, 3 * WINDOW_S)
        elif kind == "compaction":
            cluster.logs["model"][0].compact()


_INPUTS = ("impressions", "clicks")
_TROUBLES = ("join", "join", "leave", "leave", "lag", "outage", "compaction")
_OPTIONS = ("slates", "shadow", "named", "half-life", "backpressure", "no staleness")


def run_schedule(seed, seconds=12):
    """One random schedule. Returns what happened in it."""
    options = [name for at, name in enumerate(_OPTIONS) if seed * 2654435761 >> 8 + 2 * at & 3 == 0]
    simulation = Simulation(seed, partitions=1 + seed % 3, options=options)
    cluster = simulation.cluster
    cluster.faults = simulation.random.choice([0.5, 2, 4])
    for _ in range(simulation.random.randint(1, 3)):
        simulation.start()
    simulation.traffic(seconds)
    for _ in range(14):
        cluster.later(simulation.random.uniform(0, seconds), simulation.trouble)
    simulation.run(seconds + 1)
    simulation.drain()
    cluster.seen["fold"] += bool(simulation.stored().engine.ledger.archive.size)
    return cluster.seen + simulation.check().counts
