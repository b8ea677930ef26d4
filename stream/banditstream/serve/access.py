"""Where the server may listen, and whose requests it answers."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Iterable

from banditstream.errors import SettingsError
from banditstream.serve.routes import Refusal
from banditstream.settings.sections import Serve

BACKLOG = 2048
KEY_HEADER = "Ocp-Apim-Subscription-Key"
_KEY_HEADERS = (b"authorization", KEY_HEADER.lower().encode())
_BEARER = re.compile(rb"^bearer +", re.IGNORECASE)


def listen(serve: Serve) -> socket.socket:
    """A listening socket. Raises `SettingsError`, before it binds, for an open address with no key."""
    try:
        found = socket.getaddrinfo(serve.host or "0.0.0.0", serve.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not serve.key.strip() and not ipaddress.ip_address(address[0]).is_loopback:
            raise SettingsError(
                f"{address[0]} is not a loopback address, so anyone who reaches it could train the model. "
                "Set a key in BANDITSTREAM_SERVE_KEY, or listen on 127.0.0.1"
            )
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SettingsError(f"cannot listen on {serve.host}, port {serve.port}: {cause}") from None


def admit(key: bytes, headers: Iterable[tuple[bytes, bytes]]) -> None:
    """Raises `Refusal` unless the request may decide and reward."""
    for name, value in headers:
        if not key:
            # Loopback keeps other machines out, but not a web page in a browser on this one.
            if name == b"origin":
                raise Refusal(403, "a browser may not call a server that has no key")
        elif name in _KEY_HEADERS and hmac.compare_digest(_BEARER.sub(b"", value), key):
            return
    if key:
        raise Refusal(
            401,
            f"the key is missing or wrong: send it as `Authorization: Bearer KEY` or as {KEY_HEADER}",
            ((b"www-authenticate", b"Bearer"),),
        )
