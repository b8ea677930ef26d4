import pytest

from banditstream import Client
from tests.client.shop import stocked


@pytest.fixture
def client(deployment):
    with Client(stocked(deployment).config) as client:
        yield client
