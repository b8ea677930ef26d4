import socket

import pytest

from banditstream.errors import SettingsError
from banditstream.serve.access import admit, listen
from banditstream.serve.routes import Refusal
from banditstream.settings import load_settings
from banditstream.settings.sections import Serve
from tests.serve.calls import KEY


@pytest.fixture
def bound(monkeypatch):
    """The addresses that would have been bound. None really is."""
    addresses = []
    monkeypatch.setattr(socket, "create_server", lambda address, **_: addresses.append(address[0]))
    return addresses


@pytest.mark.parametrize("host", ["0.0.0.0", "", "0", "::", "192.0.2.7", "2001:db8::7"])
@pytest.mark.parametrize("blank", ["", " \n"])
def test_any_address_but_loopback_needs_a_key(bound, host, blank):
    with pytest.raises(SettingsError, match="BANDITSTREAM_SERVE_KEY"):
        listen(Serve(host=host, key=blank))
    assert not bound
    listen(Serve(host=host, key=KEY))
    assert len(bound) == 1


def test_loopback_is_the_default_and_needs_none(bound):
    for serve in (Serve(), Serve(host="localhost"), Serve(host="::1")):
        listen(serve)
    assert bound == ["127.0.0.1", "127.0.0.1", "::1"]


def test_a_port_in_use_is_named():
    with listen(Serve(port=0)) as first, pytest.raises(SettingsError, match="in use"):
        listen(Serve(port=first.getsockname()[1]))


def test_without_a_key_only_a_browser_is_refused():
    admit(b"", [(b"authorization", b"Bearer anything")])
    with pytest.raises(Refusal, match="browser"):
        admit(b"", [(b"origin", b"null")])


def test_the_settings_never_show_the_key():
    assert KEY not in repr(load_settings(None, {"BANDITSTREAM_SERVE_KEY": KEY}))
    with pytest.raises(SettingsError, match="one line of ASCII") as refused:
        load_settings(None, {"BANDITSTREAM_SERVE_KEY": f"{KEY}\n{KEY}"})
    assert KEY not in str(refused.value)
