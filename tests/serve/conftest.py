import pytest

from tests.deployment import Deployment, wait_until
from tests.serve.calls import KEY, NO_SCHEMA, Http


class Shop(Http):
    """One worker and one server with a key and no schema, which most tests here share."""

    def __init__(self, deployment):
        self.deployment = deployment
        worker = deployment.start("worker")
        self.server = deployment.start("serve", "--port", 0, env={"BANDITSTREAM_SERVE_KEY": KEY + "\n"})
        worker.wait_for("worker ready", timeout_s=600)
        super().__init__(self.server.wait_for("serve ready", timeout_s=600)["url"])

    def outcomes(self, *ids):
        def found():
            known = {outcome["id"]: outcome for outcome in self.deployment.read("outcomes")}
            return known.keys() >= set(ids) and [known[each] for each in ids]

        return wait_until(found, f"the outcomes of {ids}", every_s=0.5)


@pytest.fixture(scope="package")
def shop(kafka, tmp_path_factory):
    sections = {"model": NO_SCHEMA, "join": {"window_s": 3.0, "grace_s": 0.1}, "log": {"level": "debug"}}
    with Deployment(kafka, tmp_path_factory.mktemp("shop"), 2, **sections) as deployment:
        running = Shop(deployment)
        yield running
        running.server.stop()
        assert KEY not in running.server.log + running.server.output
        assert not running.server.events("request failed")


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
