"""Simulated outcomes for the sidecar's tests, and a plain recount of them."""

from collections import Counter

import numpy as np
import orjson

from banditstream.settings import parse_settings
from banditstream.sidecar.state import State
from banditstream.sidecar.tally import Tally

START_MS = 1_700_000_000_000


def outcome(**changes):
    """In the order that workers write the fields."""
    return {
        "id": "e1",
        "user": "u1",
        "ts": START_MS,
        "bucket": "learn",
        "arms": ["a1"],
        "propensities": [0.5],
        "context": [1.0, 0.25],
        "v": 1,
        "rewards": [0.0],
    } | changes


def outcomes(count, *, lift=1.5, holdout=0.2, ctr=0.1, start_ms=START_MS, step_ms=10, seed=0):
    rng = np.random.default_rng(seed)
    made = []
    for row, user in enumerate(rng.integers(5000, size=count).tolist()):
        held_out = user < 5000 * holdout
        made.append(
            outcome(
                id=f"e{seed}-{row}",
                user=f"u{user}",
                ts=start_ms + row * step_ms,
                bucket="holdout" if held_out else "learn",
                arms=[f"a{rng.integers(5)}"],
                rewards=[float(rng.random() < ctr * (1 if held_out else lift))],
            )
        )
    return made


def encoded(records):
    return [orjson.dumps(record) for record in records]


def tallied(records, batch=1000, now_ms=None):
    tally = Tally()
    for first in range(0, len(records), batch):
        assert tally.add(encoded(records[first : first + batch]), now_ms) == []
    return tally


def started(stored=None, holdout=0.2):
    """A sidecar's state, restored and up to date."""
    state = State(parse_settings({"buckets": {"holdout": holdout}}))
    state.restore(stored, stored is not None, START_MS)
    state.align({each: (0, end) for each, end in state.progress.offsets.items()}, START_MS, refused=False)
    state.connected = True
    return state


def bucketed(rates, count=20_000, seed=0, **changes):
    """Outcomes of 5,000 users, in equal buckets that have these click rates."""
    rng, names = np.random.default_rng(seed), list(rates)
    made = outcomes(count, seed=seed)
    for each in made:
        bucket = names[int(each["user"][1:]) % len(names)]
        each.update(bucket=bucket, rewards=[float(rng.random() < rates[bucket])], **changes)
    return made


def recount(records):
    """{bucket: (impressions, clicks)}"""
    impressions, clicks = Counter(), Counter()
    for record in records:
        if not record.get("excluded"):
            impressions[record["bucket"]] += 1
            clicks[record["bucket"]] += sum(record["rewards"])
    return {bucket: (impressions[bucket], clicks[bucket]) for bucket in impressions}


def totals(report):
    """A report's figures, in the shape of `recount`."""
    buckets = report["buckets"].items()
    return {name: (each["impressions"], each["clicks"]) for name, each in buckets if each["impressions"]}


def alarms(report):
    return [alarm["name"] for alarm in report["alarms"]]
