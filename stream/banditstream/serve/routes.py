"""What a route is, and how a request finds one."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from msgspec import Struct

from banditstream.client import Client

Headers = tuple[tuple[bytes, bytes], ...]

CODES = {
    400: "BadRequest",
    401: "Unauthorized",
    403: "Forbidden",
    404: "ResourceNotFound",
    405: "MethodNotAllowed",
    413: "RequestEntityTooLarge",
    500: "InternalServerError",
    503: "ServiceUnavailable",
}
PARAMETER = "{eventId}"
# Microsoft's SDKs put a version here, or in the query.
_VERSIONED = re.compile(r"^/personalizer/v\d[^/]*")


class Problem(Struct):
    code: str
    message: str


class Error(Struct):
    """The body of every refusal. It has Personalizer's shape, which the SDKs turn into exceptions."""

    error: Problem


class Refusal(Exception):
    def __init__(self, status: int, message: str, headers: Headers = ()) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


class Route(NamedTuple):
    """A POST. `answer` takes the client, the body and the path's event id, and gives the JSON to send.

    It raises `InputError` for a bad request, and `ClusterError` when Kafka did not store a report.
    `takes` and `gives` are the types of the two bodies, for the OpenAPI document.
    """

    path: str
    summary: str
    answer: Callable[[Client, bytes, str], Awaitable[bytes]]
    takes: Any
    gives: Any
    status: int


class Router:
    def __init__(self, routes: Sequence[Route]) -> None:
        self._plain = {
            route.path.encode(): (number, "")
            for number, route in enumerate(routes)
            if PARAMETER not in route.path
        }
        self._patterns = [re.compile(route.path.replace(PARAMETER, "([^/]+)")) for route in routes]

    def find(self, raw_path: bytes) -> tuple[int, str]:
        """The route's number and the event id, which may hold an escaped slash. Raises `Refusal`."""
        if found := self._plain.get(raw_path):
            return found
        path = _VERSIONED.sub("/personalizer", re.sub("/+", "/", raw_path.decode("latin-1")).rstrip("/"))
        for number, pattern in enumerate(self._patterns):
            if match := pattern.fullmatch(path):
                return number, unquote("".join(match.groups()))
        if path.startswith("/personalizer"):
            raise Refusal(
                404,
                "of Personalizer's routes, banditstream has rank, reward and activate, and their multi-slot "
                "forms. Its settings file and its commands do the rest: see docs/personalizer.md",
            )
        raise Refusal(404, "there is no such route: /openapi.json lists them")
