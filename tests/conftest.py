"""Fixtures for tests on real Kafka, and the order in which tests run side by side."""

import os
import shutil
from contextlib import ExitStack
from functools import partial

import pytest

# Before NumPy or PyTorch loads: tests run side by side, and their idle threads would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from tests import broker, needs
from tests.deployment import Deployment

BriefCluster = partial(broker.Cluster, brief=True)
LONGEST = (
    "tests/worker/test_group.py",
    "tests/worker/test_brokers.py",
    "tests/test_docker.py",
    "tests/worker/test_simulation.py",
    "tests/test_docs.py",
    "tests/client/test_faults.py",
    "tests/banditnet/test_live.py",
)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """One broker for all of xdist's processes, which inherit its address."""
    can_run = shutil.which("java") and (broker.JARS.exists() or shutil.which("mvn"))
    if can_run and not os.environ.get("TEST_KAFKA_ADDRESS"):
        stack = ExitStack()
        config.add_cleanup(stack.close)
        os.environ["TEST_KAFKA_ADDRESS"] = stack.enter_context(BriefCluster(heap_mb=1536)).address


def pytest_collection_modifyitems(items):
    """The longest files first, then the others that wait on Kafka, so that all processes end together."""
    on_kafka = {item.path for item in items if {"kafka", "cluster"} & set(item.fixturenames)}

    def rank(item):
        name = item.nodeid.partition("::")[0]
        return LONGEST.index(name) if name in LONGEST else len(LONGEST) + (item.path not in on_kafka)

    items.sort(key=rank)


@pytest.fixture(scope="session")
def cluster():
    """`broker.Cluster`, for tests that start their own. Skips where Kafka cannot run."""
    needs.program("java", "to run Apache Kafka")
    if not broker.JARS.exists():
        needs.program("mvn", "to fetch Apache Kafka")
    return BriefCluster


@pytest.fixture(scope="session")
def kafka(request):
    """The address of a broker that all tests share: $TEST_KAFKA_ADDRESS, or a new one."""
    if address := os.environ.get("TEST_KAFKA_ADDRESS"):
        yield address
    else:
        with request.getfixturevalue("cluster")() as running:
            yield running.address


@pytest.fixture
def deployment(kafka, tmp_path):
    """Fresh topics with 4 partitions, and their settings file."""
    with Deployment(kafka, tmp_path) as fresh:
        yield fresh
