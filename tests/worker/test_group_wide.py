"""The exactly-once audit on real Kafka with the wide model, and the commands that work on its state."""

import signal

import orjson
import pytest

from banditstream import WideBandit
from tests.worker.live import Site

NO_DIMENSIONS = dict.fromkeys(["context_dim", "arm_dim", "alpha", "ridge", "shared_ridge"])


class Shop(Site):
    """Rewrites the plain site's events as it sends them. An impression sent twice stays the same."""

    def __init__(self, *arguments):
        join = {"max_decision_delay_s": float("inf")}
        super().__init__(*arguments, model=NO_DIMENSIONS, buckets={"control": 0.2}, join=join)

    def encoded(self, context):
        return []

    def _write(self, role, events):
        super()._write(role, [self._varied(role, event) for event in events])

    def _varied(self, role, event):
        number = int(event["id"][1:])
        if role == "arms":
            return event | {"features": {"brand": f"b{number % 3}", "name": "é\n"}}
        if role == "clicks":
            return event | {"arm": f"a{number % 5}"} if number % 3 == 1 else event
        scores = zip([f"new{number % 7}", *self.pool[:4]], event["context"][1:], strict=True)
        listed = [{"id": arm, "features": {"score": score}} for arm, score in scores]
        kinds = ({}, {"slots": 3, "candidates": listed}, {"candidates": [*listed, "unknown"]})
        return event | {"context": {"number": number, "geo": {"city": "abc"[number % 3]}}} | kinds[number % 3]

    def check_weights(self, **options):
        self.drain()
        audit = self.audit(**options).check()
        audit.check_weights(self.records, self.stored())
        return audit.counts


@pytest.mark.long
def test_kills_lose_and_double_nothing_and_the_model_can_be_corrected_and_moved(kafka, tmp_path):
    with Shop(kafka, tmp_path) as shop, Shop(kafka, tmp_path) as other:
        shop.ready_worker().stop()  # which compiles the kernels before the traffic starts
        with shop.traffic(batch=10, every_s=0.2, arm_every=5, limit=1500):
            for worker in [shop.worker(trip=f"SIGKILL:{topic}:offsets") for topic in ("outcomes", "model")]:
                assert worker.wait(240) == -signal.SIGKILL and worker.events("tripped"), worker.log
            shop.ready_worker()
        counts = shop.check_weights()
        assert counts["control"] and counts["rewarded"] and not counts["dead_letters"]

        assert "out of the live model" in shop.run("model", "forget", "--user", 7).finish()
        left = shop.check_weights(forgotten=lambda outcome: outcome["user"] == "7")["learned"]
        shown = orjson.loads(shop.run("model", "show", "--json").finish())
        assert shown["learned"] == left and "score" in [feature["name"] for feature in shown["features"]]
        assert "wide model" in shop.run("doctor").finish()

        shop.run("model", "export", tmp_path / "m.npz").finish()
        assert "Imported" in other.run("model", "import", tmp_path / "m.npz").finish()
        other.run("model", "export", tmp_path / "again.npz").finish()
    asked = {"geo": {"city": "b"}}, [{"id": "a1", "features": {"score": 0.9}}, "a2"]
    first, second = (WideBandit.load(tmp_path / name).score(*asked) for name in ("m.npz", "again.npz"))
    assert first == second and first["a1"][0] != pytest.approx(0)
