"""How often the sidecar's interval is wrong, and how often it finds a true lift, on simulated users.

Run `python -m benchmarks.false_alarms`. The usual per-impression interval is shown beside it.
"""

import argparse
from typing import NamedTuple

import numpy as np

from banditstream.formats.decisions import BUCKETS, DEPLOY, LEARN
from banditstream.formats.text import json_column
from banditstream.sidecar import RelativeCtr
from banditstream.sidecar.visits import RANDOMISED, hash_users

TENTH, DEFAULT = (0.1, 0.9, 0.0, 0.0), (0.05, 0.95, 0.0, 0.0)


class Site(NamedTuple):
    lift: float = 1.0  # of learn and deploy, over both holdout and control
    users: int = 20_000
    impressions: int = 450_000
    activity_sigma: float = 1.3
    rate_spread: float = 0.8  # the standard deviation of users' click rates, over their mean of 4%
    split: tuple = TENTH  # holdout, learn, deploy, control
    later_split: tuple | None = None  # from half-way on, when everyone's click rate also doubles
    crawlers: int = 0  # who never click, and make a tenth of the traffic
    revenue_sigma: float | None = None  # a click earns a log-normal amount
    looks: int = 50


class Rates(NamedTuple):
    """Shares of the runs. The interval is learn's: against the control, or without one the holdout."""

    ever_wrong: float  # the interval excluded the true lift at some look
    ever_lift: float  # the verdict said so at some look
    ever_loss: float
    ever_either: float
    lift_at_end: float
    sample_ratio_alarm: float  # at some look
    usual_ever_wrong: float


def run(site: Site, seed: int) -> Rates:
    rng = np.random.default_rng(seed)
    users = hash_users(json_column(range(seed * site.users, (seed + 1) * site.users)))
    activity = rng.lognormal(0, site.activity_sigma, site.users)
    shape = 0.96 / site.rate_spread**2 - 0.04
    rates = rng.beta(shape, shape * 24, site.users)
    if site.crawlers:
        activity[: site.crawlers] = activity[site.crawlers :].sum() / 9 / site.crawlers
        rates[: site.crawlers] = 0
    visits = np.repeat(np.arange(site.users), rng.multinomial(site.impressions, activity / activity.sum()))
    rng.shuffle(visits)
    places, lift, squares, looks = rng.random(site.users), RelativeCtr(), np.zeros(5), []
    for look, visitors in enumerate(np.array_split(visits, site.looks)):
        later = site.later_split is not None and look >= site.looks // 2
        split = site.later_split if later else site.split
        buckets = np.array(RANDOMISED)[np.cumsum(split)[:-1].searchsorted(places[visitors])]
        odds = (
            rates[visitors] * np.where((buckets == LEARN) | (buckets == DEPLOY), site.lift, 1) * (1 + later)
        )
        rewards = (rng.random(len(visitors)) < odds).astype(float)
        if site.revenue_sigma:
            rewards *= rng.lognormal(3, site.revenue_sigma, len(rewards))
        lift.add_hashed(users[visitors], buckets, rewards, range(len(visitors)), split)
        squares += np.bincount(buckets, rewards**2, 5)
        looks.append(judge(lift.report(), squares, site.lift))
    ever = Rates(*np.any(looks, axis=0))
    return ever._replace(lift_at_end=looks[-1].lift_at_end)


def judge(report: dict, squares: np.ndarray, truth: float) -> Rates:
    buckets, state = report["buckets"], report["verdict"]["state"]
    base = "control" if "control" in buckets else "holdout"
    result = buckets["learn"]["vs_control"] if base == "control" else buckets["learn"]
    wrong = usual_wrong = False
    if result["low"] is not None:
        wrong = not result["low"] <= truth <= result["high"]
        variance = sum(
            squares[BUCKETS.index(name)] / buckets[name]["clicks"] ** 2 - 1 / buckets[name]["impressions"]
            for name in (base, "learn")
        )
        usual_wrong = (
            abs(np.log(buckets["learn"]["ctr"] / buckets[base]["ctr"] / truth)) > 1.96 * variance**0.5
        )
    mismatch = any(alarm["name"] == "sample_ratio" for alarm in report["alarms"])
    lift, loss = state == "lift", state == "loss"
    return Rates(wrong, lift, loss, lift or loss, lift, mismatch, usual_wrong)


def study(site: Site, runs: int) -> Rates:
    return Rates(*np.mean([run(site, seed) for seed in range(runs)], axis=0).tolist())


SITES = {
    "A/A": Site(),
    "A/A, σ = 2, spread 1.2": Site(activity_sigma=2.0, rate_spread=1.2),
    "A/A, 1,000 users": Site(users=1000, impressions=22_500),
    "A/A, control and deploy": Site(split=(0.1, 0.6, 0.2, 0.1)),
    "A/A, 20 crawlers": Site(crawlers=20, split=DEFAULT),
    "A/A, long-tailed revenue": Site(revenue_sigma=1.5),
    "A/A, longer-tailed revenue": Site(revenue_sigma=2.0, split=DEFAULT),
    "A/A, changed split": Site(split=(0.5, 0.5, 0.0, 0.0), later_split=DEFAULT),
    "lift 1.3": Site(lift=1.3),
    "lift 1.3, 20 crawlers": Site(lift=1.3, crawlers=20, split=DEFAULT),
    "lift 1.3, long-tailed revenue": Site(lift=1.3, revenue_sigma=1.5),
    "lift 1.3, changed split": Site(lift=1.3, split=(0.5, 0.5, 0.0, 0.0), later_split=DEFAULT),
    "lift 0.9, control": Site(lift=0.9, split=(0.05, 0.55, 0.0, 0.4)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300, help="for each site (default: 300)")
    parser.add_argument("--only", nargs="+", default=[""], help="the sites whose names contain one of these")
    arguments = parser.parse_args()
    for name, site in SITES.items():
        if any(part in name for part in arguments.only):
            rates = study(site, arguments.runs)._asdict()
            print(f"{name}: {', '.join(f'{key} {share:.1%}' for key, share in rates.items())}", flush=True)


if __name__ == "__main__":
    main()
