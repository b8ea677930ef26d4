"""Drives one engine and its learner by hand, with a clock that moves only when told."""

from collections import defaultdict

import orjson

from banditstream.engine.routing.clocks import SKEW_MS, Horizon
from banditstream.engine.standalone import Standalone
from banditstream.formats.records import dead_letters, unkeyed
from banditstream.settings import parse_settings

T0 = 1_700_000_000_000


def impression(id, ts=T0, **fields):
    return {"id": id, "user": f"u{id}", "ts": ts, "context": [1.0, 0.5], **fields}


class Rig:
    """`out[role]` collects what the engine emits. Events are dicts, or raw values."""

    def __init__(self, arms=("a", "b", "c"), **sections):
        self.alone = Standalone(parse_settings({"model": {"context_dim": 2}, **sections}))
        self.engine, self.knowledge, self.model = self.alone.engine, self.alone.knowledge, self.alone.model
        self.joiner, self.counts = self.engine.joiner, self.engine.counts
        self.now = T0
        self.out = defaultdict(list)
        self.horizons = {"impressions": Horizon(), "clicks": Horizon()}
        self._offsets = defaultdict(int)
        self.arms(*({"id": arm} for arm in arms))

    @property
    def learned(self):
        return self.knowledge.cells.standing.learned

    def arms(self, *events, key=None):
        self._collect(
            [dead_letters(self.alone.read_arms(self._records("arms", events)._replace(key=lambda _: key)))]
        )

    def decide(self, *events, timestamp=None, fresh=False):
        """The new decisions. With `fresh`, the impressions are known to have come just now."""
        before = len(self.out["decisions"])
        records = self._records("impressions", events)._replace(timestamp=lambda _: timestamp)
        decided = self.engine.decide(self.alone.visits(records, self.now, fresh * self.now), self.now)
        self._collect(self.alone.relaying(decided, self.now))
        return self.out["decisions"][before:]

    def tick(self, *clicks, after_s=0, caught_up=("impressions", "clicks"), event_ms=0):
        """Let time pass, read clicks, and close what is due. Returns the new outcomes."""
        self.now += round(after_s * 1000)
        before = len(self.out["outcomes"])
        self.alone.read_clicks(self._records("clicks", clicks), self.now)
        for topic in caught_up:
            self.horizons[topic] = Horizon(self.now, event_ms, self.now - SKEW_MS)
        self._collect(self.alone.tick(*self.horizons.values(), 10**6))
        return self.out["outcomes"][before:]

    def rewards(self):
        """Close every window, and give each id's rewards."""
        self.tick(after_s=10_000)
        return {outcome["id"]: outcome["rewards"] for outcome in self.out["outcomes"]}

    def _records(self, topic, events):
        values = [orjson.dumps(event) if isinstance(event, dict) else event for event in events]
        self._offsets[topic] += len(values)
        return unkeyed(topic, values, self._offsets[topic] - len(values))

    def _collect(self, outgoing):
        for role, keys, values, _ in outgoing:
            parsed = list(map(orjson.loads, values))
            if role != "dead_letters":
                written = [key if isinstance(key, str) else key.decode() for key in keys]
                assert written == [record.get("corrects", record)["id"] for record in parsed]
            self.out[role] += parsed
