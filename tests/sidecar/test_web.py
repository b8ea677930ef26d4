from contextlib import closing
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from banditstream import web
from banditstream.errors import SettingsError
from banditstream.formats.events import parse_time


@pytest.fixture
def server():
    routes = {"/hello": lambda: web.Response(200, web.TEXT, b"hi"), "/broken": lambda: 1 / 0}
    routes["/refusing"] = web.WithQuery(lambda query: parse_time(query["ts"]))
    with closing(web.serve(routes)) as running:
        yield running


def test_it_serves_get_and_head_on_loopback(server):
    assert server.server_address[0] == "127.0.0.1"
    for method, body in (("GET", b"hi"), ("HEAD", b"")):
        with urlopen(Request(f"{server.url}/hello?x=1", method=method)) as response:
            assert (response.read(), response.headers["Content-Length"]) == (body, "2")


@pytest.mark.parametrize(("path", "status"), [("/nothing", 404), ("/broken", 500), ("/refusing?ts=x", 400)])
def test_a_failed_request_gets_its_status(server, path, status):
    with pytest.raises(HTTPError) as failure:
        urlopen(server.url + path)
    assert failure.value.code == status


def test_a_taken_port_is_an_error_unless_more_may_be_tried(server):
    port = server.server_address[1]
    with pytest.raises(SettingsError, match=f"port {port} is in use"):
        web.serve({}, "127.0.0.1", port)
    with closing(web.serve({}, "127.0.0.1", port, ports_to_try=50)) as second:
        assert port < second.server_address[1] < port + 50
