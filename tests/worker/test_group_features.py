"""The exactly-once audit on real Kafka, with named features, slates, shadow traffic and forgetting."""

import signal
import time

import pytest

from tests.deployment import Deployment, wait_until
from tests.worker.live import Site

SCHEMA = {"age": {"type": "number", "missing": "center"}, "new": "boolean", "device": ["a", "b", "c"]}


class Shop(Site):
    """Rewrites the plain site's events as it sends them. An impression sent twice stays the same."""

    expiring = True

    def encoded(self, context):
        return [1, context["age"], *(context["device"] == each for each in "abc"), 2 * context["new"] - 1]

    def _write(self, role, events):
        super()._write(role, [self._varied(role, event) for event in events])

    def _varied(self, role, event):
        number = int(event["id"][1:])
        if role == "arms":
            return (
                event | {"expires": int(1000 * (time.time() + 5))}
                if number % 7 == 6 and self.expiring
                else event
            )
        if role == "clicks":
            return event | {"arm": f"a{number % 5}", "reward": 2.5} if number % 3 else event
        context = {"age": event["context"][1], "new": number % 2 == 0, "device": "abc"[number % 3]}
        kinds = ({}, {"slots": 3, "candidates": self.pool[:5]}, {"shown": {"arms": [f"a{number % 5}"]}})
        return event | {"context": context} | kinds[number % 3]


@pytest.mark.long
def test_kills_lose_and_double_nothing_with_every_feature_on(kafka, tmp_path):
    model = {"half_life_s": 30.0, "policy": "thompson"}
    join = {"max_decision_delay_s": float("inf")}
    with Shop(kafka, tmp_path, model=model, join=join, features={"context": SCHEMA}) as shop:
        with shop.traffic():
            trips = [
                f"SIGKILL:{t}:{s}"
                for t in ("decisions", "outcomes", "model")
                for s in ("offsets", "committed")
            ]
            for worker in [shop.worker(trip=trip) for trip in trips]:
                assert worker.wait(240) == -signal.SIGKILL and worker.events("tripped"), worker.log
            shop.ready_worker()
        counts = shop.check()
        paid = [outcome for outcome in shop.read("outcomes") if 2.5 in outcome["rewards"]]
    assert not counts["dead_letters"]
    assert any(len(outcome["arms"]) == 3 for outcome in paid)
    assert any(outcome["bucket"] == "shadow" for outcome in paid)


def test_a_schema_gains_fields_between_two_workers_and_nothing_learned_is_lost(kafka, tmp_path):
    def send(first):
        visits = ({"id": n, "context": {"age": n % 50, "new": True}} for n in range(first, first + 50))
        site.produce("impressions", list(visits))
        site.read("decisions", first + 50)

    features = {"context": {"age": "number"}, "arm": {"price": "number"}}
    model, join = {"context_dim": None, "arm_dim": None}, {"window_s": 1.0, "grace_s": 0.0}
    with Deployment(kafka, tmp_path, 1, model=model, join=join, features=features) as site:
        site.produce("arms", [{"id": n, "features": {"price": n, "stock": 7}} for n in range(3)])
        for first in (0, 100):
            (worker := site.start("worker")).wait_for("worker ready")
            send(first)
            wait_until(
                lambda n=first + 50: Site.stored(site).knowledge.cells.standing.learned >= n, "outcomes"
            )
            send(first + 50)  # whose windows the next worker closes
            worker.stop()
            wider = {
                "context": {"age": "number", "new": "boolean"},
                "arm": {"price": "number", "stock": "number"},
            }
            site.configure(features=wider)
        totals = Site.stored(site).knowledge.totals()
        assert not site.read("dead_letters")
    assert totals.features.tolist() == [[1, n, 0, 7, 0] for n in range(3)] and not totals.past
    assert totals.rows[:, 0].sum() >= 150 and 50 <= totals.absent[3] <= 100
