"""How often the sidecar's interval is wrong, and how often it finds a true lift, on simulated users.

Run `python -m benchmarks.false_alarms`. The usual per-impression interval is shown beside it.
"""

import argparse
from typing import NamedTuple

import numpy as np

from banditstream.formats.decisions import HOLDOUT, LEARN
from banditstream.formats.text import json_column
from banditstream.sidecar import RelativeCtr
from banditstream.sidecar.relative import hash_users


class Site(NamedTuple):
    lift: float = 1.0
    users: int = 20_000
    impressions: int = 450_000
    activity_sigma: float = 1.3
    rate_spread: float = 0.8  # the standard deviation of users' click rates, over their mean of 4%
    holdout: float = 0.1
    looks: int = 50


class Rates(NamedTuple):
    """Shares of the runs."""

    ever_wrong: float  # the interval excluded the true lift at some look
    ever_above_1: float
    above_1_at_end: float
    sample_ratio_alarm: float  # at some look
    usual_ever_wrong: float


def run(site: Site, seed: int) -> Rates:
    rng = np.random.default_rng(seed)
    users = hash_users(json_column(range(seed * site.users, (seed + 1) * site.users)))
    activity = rng.lognormal(0, site.activity_sigma, site.users)
    visits = np.repeat(np.arange(site.users), rng.multinomial(site.impressions, activity / activity.sum()))
    rng.shuffle(visits)
    buckets = np.where(rng.random(site.users) < site.holdout, HOLDOUT, LEARN)
    shape = 0.96 / site.rate_spread**2 - 0.04
    rates = rng.beta(shape, shape * 24, site.users) * np.where(buckets == LEARN, site.lift, 1)
    lift = RelativeCtr((site.holdout, 1 - site.holdout, 0))
    wrong = found = above = alarmed = usual_wrong = False
    for visitors in np.array_split(visits, site.looks):
        clicks = (rng.random(len(visitors)) < rates[visitors]).astype(float)
        lift.add_hashed(users[visitors], buckets[visitors], clicks)
        report = lift.report()
        holdout, learn = report["buckets"]["holdout"], report["buckets"]["learn"]
        alarmed |= bool(report["alarms"])
        if learn["low"] is not None:
            wrong |= not learn["low"] <= site.lift <= learn["high"]
            above = learn["low"] > 1
            found |= above
            error = sum((1 - side["ctr"]) / side["clicks"] for side in (holdout, learn)) ** 0.5
            usual_wrong |= abs(np.log(learn["relative_ctr"] / site.lift)) > 1.96 * error
    return Rates(wrong, found, above, alarmed, usual_wrong)


def study(site: Site, runs: int) -> Rates:
    return Rates(*np.mean([run(site, seed) for seed in range(runs)], axis=0).tolist())


SITES = {
    "A/A": Site(),
    "lift 1.3": Site(lift=1.3),
    "A/A, σ = 2, spread 1.2": Site(activity_sigma=2.0, rate_spread=1.2),
    "A/A, 1,000 users": Site(users=1000, impressions=22_500),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="for each site (default: 1000)")
    runs = parser.parse_args().runs
    for name, site in SITES.items():
        figures = ", ".join(f"{key} {share:.1%}" for key, share in study(site, runs)._asdict().items())
        print(f"{name}: {figures}", flush=True)


if __name__ == "__main__":
    main()
