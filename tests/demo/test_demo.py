import os
import re
import signal
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import orjson
import psutil
import pytest

from tests import needs
from tests.deployment import Process, wait_until


@pytest.fixture
def demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    started = []

    def start(*arguments):
        # The demo must not read settings, so even broken ones do no harm.
        started.append(Process(["demo", *arguments], tmp_path / "demo", os.environ | {"BANDITSTREAM_X": "1"}))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def said(process, pattern):
    def found():
        assert process.poll() is None, process.log
        return re.search(pattern, process.output)

    return wait_until(found, pattern, timeout_s=300)


def running(processes):
    return [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.long
def test_the_demo_ends_by_itself_with_a_clear_lift(demo):
    process = demo("--json", "--events", 40_000)
    report = orjson.loads(process.finish(300))
    counted = sum(bucket["impressions"] for bucket in report["buckets"].values())
    assert counted + sum(report["excluded"].values()) == 40_000
    assert report["buckets"]["learn"]["low"] > 1
    assert all(text in process.log for text in ("simulated", "keeps nothing", "Try next"))


def test_keep_running_keeps_the_dashboard_live_until_ctrl_c(demo):
    process = demo("--events", 200, "--keep-running")
    address = said(process, r"Watch them at http://(\S+)\s")[1]

    def learned():
        with closing(HTTPConnection(address)) as connection:
            connection.request("GET", "/report")
            return orjson.loads(connection.getresponse().read())["buckets"]["learn"]["impressions"]

    needs.program("curl", "for the line that the demo prints")
    line = said(process, r"curl http://127\.0\.0\.1:.*")[0]
    assert len(orjson.loads(subprocess.check_output(line, shell=True))["arms"]) == 1
    wait_until(lambda: learned() > 1000, "more traffic")
    assert "Too little data" in process.output
    family = psutil.Process(process.pid).children()
    for member in (process, *family):
        member.send_signal(signal.SIGINT)
    assert "Try next" in process.finish() and process.log == ""
    wait_until(lambda: not running(family), "the worker to end")


def test_killing_the_demo_leaves_no_worker_behind(demo):
    process = demo("--events", 10**7)
    said(process, "Dashboard")
    family = psutil.Process(process.pid).children()
    assert running(family)
    process.kill()
    wait_until(lambda: not running(family), "the worker to end")
