import pytest

from tests.worker.live import Site


@pytest.fixture
def site(kafka, tmp_path):
    with Site(kafka, tmp_path) as fresh:
        yield fresh
