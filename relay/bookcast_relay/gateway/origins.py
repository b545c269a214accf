"""Which pages may use a gateway. A browser lets any site open a WebSocket to any address, loopback included."""

import ipaddress
from collections.abc import Iterable
from contextlib import suppress

from yarl import URL


def parse_origin(text: str) -> URL:
    """As a browser would send it, whatever its letter case or final slash."""
    with suppress(ValueError):
        url = URL(text.strip())
        if url.scheme in ("http", "https") and url.host and "*" not in url.host and url.path_qs in ("", "/"):
            return URL.build(scheme=url.scheme, host=url.host, port=url.port)
    raise ValueError(f"{text!r:.100} is not an origin: write it as https://desk.example.com or http://localhost:3000")


class Origins:
    def __init__(self, allowed: Iterable[URL], own_names: Iterable[str], *, secured: bool) -> None:
        self._allowed = set(allowed)
        self._names = {"localhost", *map(str.lower, own_names), *(origin.host for origin in self._allowed)}
        self._secured = secured

    def refusal(self, scheme: str, host: str, origin: str | None) -> str | None:
        """`host` and `origin` are the request's headers. Scripts send no origin."""
        try:
            own = parse_origin(f"{scheme}://{host}")
        except ValueError:
            return "the Host header is not a host"
        # A hostile site can point its own name at this address to become the same origin, but it has no token.
        if not (self._secured or own.host in self._names or _is_numeric(own.host)):
            return f"this gateway has no tokens, and does not answer to the name {own.host}: see --allow-origin"
        with suppress(ValueError):  # An origin that cannot be parsed is refused.
            if origin is None or parse_origin(origin) in (own, *self._allowed):
                return None
        return f"pages from {origin:.100} may not use this gateway: see --allow-origin"


def _is_numeric(host: str | None) -> bool:
    try:
        ipaddress.ip_address(host or "")
    except ValueError:
        return False
    return True
