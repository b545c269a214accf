"""Who follows a node, as their polls tell it, and whether the node can leave without stranding them."""

from collections.abc import Collection
from functools import lru_cache
from typing import Final, NamedTuple

from bookcast_core.freshness import SECOND
from bookcast_core.protocol.requests import Introduction
from bookcast_core.protocol.wire import Malformed
from bookcast_core.transport.address import Address

_REMEMBERED_NS: Final = 2 * SECOND
_MISSED_FOR_NS: Final = 3600 * SECOND
_FOLLOWERS_MAX: Final = 4096
_DRAIN_NS_MAX: Final = 10 * SECOND


class _Follower(NamedTuple):
    name: str
    following: dict[str, bool]  # by epoch: whether it has a standby ready
    heard_ns: int
    address: str | None  # Where it serves its own followers, if it has any.


@lru_cache(_FOLLOWERS_MAX)
def _checked_address(text: str) -> str:
    """This is cached, because each follower gives its address ten times a second."""
    try:
        return str(Address.parse(text))
    except ValueError as error:
        raise Malformed(f"a follower's address is unusable: {error}") from None


class Followers:
    def __init__(self) -> None:
        self.draining_since_ns: int | None = None
        self._by_node: dict[str, _Follower] = {}

    def hear(self, introduction: Introduction, now_ns: int) -> None:
        if introduction.node:
            address = introduction.address and _checked_address(introduction.address[:300])
            node = address or introduction.node  # A restarted relay takes its old place.
            self._by_node.pop(node, None)
            name, following = (introduction.name or node)[:200], introduction.following or {}
            self._by_node[node] = _Follower(name, following, now_ns, address)
            if len(self._by_node) > _FOLLOWERS_MAX:
                del self._by_node[next(iter(self._by_node))]

    def names(self, now_ns: int) -> dict[str, str]:
        """The names of recent followers, by address, so that one that has died can still be shown as missing."""
        recent = (each for each in self._by_node.values() if now_ns - each.heard_ns < _MISSED_FOR_NS)
        return {each.address: each.name for each in recent if each.address}

    def request_drain(self, epochs: Collection[str], now_ns: int, *, force: bool) -> str | None:
        """Begin to drain, or return why not."""
        stranded = self._names(epochs, now_ns, with_standby=False)
        if stranded and not force:
            return f"no standby is ready for {', '.join(stranded)}"
        if self.draining_since_ns is None:
            self.draining_since_ns = now_ns
        return None

    def have_left(self, epochs: Collection[str], now_ns: int) -> bool:
        """True once a drain has moved every follower that has somewhere to go."""
        if self.draining_since_ns is None:
            return False
        return now_ns - self.draining_since_ns > _DRAIN_NS_MAX or not self._names(epochs, now_ns, with_standby=True)

    def _names(self, epochs: Collection[str], now_ns: int, *, with_standby: bool) -> list[str]:
        return [
            follower.name
            for follower in self._by_node.values()
            if now_ns - follower.heard_ns < _REMEMBERED_NS
            and any(follower.following.get(epoch) is with_standby for epoch in epochs)
        ]
