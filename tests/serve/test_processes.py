"""Several processes on one socket: their metrics, a death, a drain, and the simulated readers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import orjson
import psutil
import pytest

from tests.deployment import Deployment, wait_until
from tests.serve.calls import Http

VISIT = orjson.dumps({"context": [1] * 6})


def gone(processes):
    return not [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.long
def test_processes_count_together_outlive_a_death_and_drain_without_loss(deployment):
    deployment.configure(serve={"port": 0, "processes": 2}, join={"window_s": 5})
    worker, server = deployment.start("worker"), deployment.start("serve")
    worker.wait_for("worker ready", timeout_s=600)
    http = Http(server.wait_for("serve ready", timeout_s=600)["url"], key="")
    site = "--events", 1000, "--rate", "inf", "--ctr", 0.2, "--users", 100, "--click-delay", 0.05
    counts = orjson.loads(deployment.start("simulate", "--json", "--url", http.url, *site).finish(300))
    outcomes = deployment.read("outcomes", 1000)
    assert sum(outcome["rewards"][0] for outcome in outcomes) == counts["clicks"] > 100

    first, second = psutil.Process(server.pid).children()
    for other in (first, second):
        other.suspend()  # so that each process is known to have answered, and to have been scraped
        before = http.metric("requests_total", route="/v1/decide", status="200")
        assert http.post("/v1/decide", VISIT).status == 200
        assert http.metric("requests_total", route="/v1/decide", status="200") == before + 1
        other.resume()
    assert http.metric("request_seconds_count", route="/v1/decide") >= before + 1 == 1002
    deployment.read("decisions", 1002)

    first.kill()
    wait_until(lambda: http.metric("restarts_total") == 1, "the death to be seen")
    wait_until(
        lambda: http.post("/v1/decide", VISIT).status == 200 and http.metric("processes_ready") == 2,
        "a new one",
    )
    assert http.metric("requests_total", route="/v1/decide", status="200") > 1002

    answered, busy = [], threading.Event()

    def call_until_refused():
        """Every request on a connection that the server has not said it will close gets its answer."""
        for _ in range(20):
            with http.connect() as connection:
                for _ in range(5000):
                    connection.request("POST", "/v1/decide", VISIT)
                    response = connection.getresponse()
                    answered.append(orjson.loads(response.read())["id"])
                    if len(answered) > 50:
                        busy.set()
                    if response.will_close:
                        return
        pytest.fail("the server never asked for the connection to close")

    family = psutil.Process(server.pid).children()
    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(call_until_refused) for _ in range(4)]
        assert busy.wait(60)
        server.stop()
        [caller.result() for caller in callers]
    assert gone(family)
    wait_until(
        lambda: set(answered) <= {each["id"] for each in deployment.read("decisions")}, "every decision"
    )


def test_no_process_outlives_its_parent(deployment):
    server = deployment.start("serve", "--port", 0, "--processes", 2)
    server.wait_for("serve starting")
    parent = psutil.Process(server.pid)
    family = wait_until(lambda: len(children := parent.children()) == 2 and children, "two processes")
    server.kill()
    wait_until(lambda: gone(family), "the processes to end")


def test_a_server_that_cannot_start_says_why_and_ends(kafka, tmp_path):
    with Deployment(kafka, tmp_path, partitions=None) as deployment:
        server = deployment.run("serve", "--port", 0, "--processes", 2)
    assert server.returncode == 1 and "banditstream topics create" in server.log
