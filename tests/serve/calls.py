"""Plain HTTP calls to a server that a test has started."""

from contextlib import closing
from http.client import HTTPConnection
from typing import NamedTuple

import orjson
from prometheus_client.parser import text_string_to_metric_families

KEY = "k3y-that-no-log-may-hold"
NO_SCHEMA = {"context_dim": None, "arm_dim": None}


class Answer(NamedTuple):
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return orjson.loads(self.body)

    @property
    def message(self):
        return self.json["error"]["message"]


class Http:
    def __init__(self, url, key=KEY):
        self.url, self._headers = url, {"Authorization": f"Bearer {key}"} if key else {}

    def connect(self):
        return closing(HTTPConnection(self.url.removeprefix("http://"), timeout=60))

    def call(self, method, path, body=None, headers=None):
        with self.connect() as connection:
            connection.request(method, path, body, self._headers if headers is None else headers)
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())

    def get(self, path):
        return self.call("GET", path, headers={})

    def post(self, path, body=b"", headers=None):
        return self.call("POST", path, body if isinstance(body, bytes) else orjson.dumps(body), headers)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").body.decode())
            for sample in family.samples
            if sample.name == f"banditstream_serve_{name}" and labels.items() <= sample.labels.items()
        )


def scored(*names):
    return [{"id": name, "features": {"score": 1 / place}} for place, name in enumerate(names, 1)]
