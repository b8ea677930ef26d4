"""Fixtures for tests on real Kafka."""

import os

import pytest

# Before NumPy or PyTorch loads: tests run side by side, and their idle threads would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from tests import broker, needs
from tests.deployment import Deployment


@pytest.fixture(scope="session")
def cluster():
    """`broker.Cluster`, for tests that start their own. Skips where Kafka cannot run."""
    needs.program("java", "to run Apache Kafka")
    if not broker.JARS.exists():
        needs.program("mvn", "to fetch Apache Kafka")
    return broker.Cluster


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
