"""Drives one engine by hand, with a clock that moves only when told."""

from collections import defaultdict

import orjson

from banditstream.engine.pipeline import Engine, Offsets
from banditstream.engine.stored import Bookmark
from banditstream.formats.records import unkeyed
from banditstream.settings import parse_settings

T0 = 1_700_000_000_000


def impression(id, ts=T0, **fields):
    return {"id": id, "user": f"u{id}", "ts": ts, "context": [1.0, 0.5], **fields}


class Rig:
    """`out[role]` collects what the engine emits. Events are dicts, or raw values."""

    def __init__(self, arms=("a", "b", "c"), **sections):
        self.engine = Engine(parse_settings({"model": {"context_dim": 2}, **sections}), 1)
        self.engine.adopt(0, Bookmark())
        self.join, self.counts = self.engine.joins[0], self.engine.counts
        self.now = T0
        self.out = defaultdict(list)
        self.unread_arms = []
        self._offsets = defaultdict(int)
        self.arms(*({"id": arm} for arm in arms))

    def arms(self, *events, key=None):
        self.engine.pool.read(self._records("arms", events)._replace(key=lambda _: key))

    def decide(self, *events, timestamp=None):
        """The new decisions."""
        before = len(self.out["decisions"])
        records = self._records("impressions", events)._replace(timestamp=lambda _: timestamp)
        self.engine.solve()
        self._collect(self.engine.decide(records, self.now, self._sync_arms))
        return self.out["decisions"][before:]

    def tick(self, *clicks, after_s=0, caught_up=("impressions", "clicks")):
        """Let time pass, read clicks, and close what is due. Returns the new outcomes."""
        self.now += round(after_s * 1000)
        before = len(self.out["outcomes"])
        self.engine.join_clicks(self._records("clicks", clicks), self.now)
        for topic in caught_up:
            getattr(self.join, topic).caught_up(self.now)
        self._collect(self.engine.close(10**6))
        offsets = Offsets(self._offsets["impressions"], self._offsets["clicks"], 0)
        self._collect(self.engine.checkpoint({0: offsets}, self.now)[0])
        return self.out["outcomes"][before:]

    def rewards(self):
        """Close every window, and give each id's rewards."""
        self.tick(after_s=10_000)
        return {outcome["id"]: outcome["rewards"] for outcome in self.out["outcomes"]}

    def _sync_arms(self):
        self.arms(*self.unread_arms)
        self.unread_arms = []

    def _records(self, topic, events):
        values = [orjson.dumps(event) if isinstance(event, dict) else event for event in events]
        self._offsets[topic] += len(values)
        return unkeyed(topic, values, self._offsets[topic] - len(values))

    def _collect(self, outgoing):
        for role, keys, values, _ in outgoing:
            if role == "model":
                self.engine.sharing.read(self._records(role, values)._replace(key=keys.__getitem__))
                continue
            parsed = list(map(orjson.loads, values))
            if role != "dead_letters":
                written = [key if isinstance(key, str) else key.decode() for key in keys]
                assert written == [record["id"] for record in parsed]
            self.out[role] += parsed
