"""Looks for a better relay while the present one lacks a feed. It moves only to one that is known to have more."""

from typing import Final

from bookcast._connection.connection import Connection
from bookcast._connection.errors import BadMessage, parsed
from bookcast._connection.feeds import Feeds
from bookcast_core.freshness import FAR_FUTURE, MS
from bookcast_core.protocol.requests import Introduction, Poll
from bookcast_core.protocol.trunk import Status, read_reply
from bookcast_core.protocol.wire import VERSION, convert, pack
from bookcast_core.transport.address import Address
from bookcast_core.transport.ports import Link, Network
from bookcast_core.trunk.offer import Offer

_FIRST_ROUND_NS: Final = 300 * MS  # a relay that is failing over is usually well again by then
_ROUND_NS: Final = 500 * MS


class RelayProbe:
    def __init__(self, network: Network, connection: Connection, feeds: Feeds) -> None:
        self._network = network
        self._connection = connection
        self._feeds = feeds
        self._links: dict[Address, Link] = {}
        self._due_ns = FAR_FUTURE

    def step(self, now_ns: int) -> int:
        connection = self._connection
        if len(connection.addresses) == 1:
            return FAR_FUTURE
        sound = {stream.name for stream in self._feeds.streams.values() if not stream.fault}
        if not connection.established or (sound and len(sound) == len(self._feeds.known)):
            self.close()
            self._due_ns = FAR_FUTURE
            return FAR_FUTURE
        for address, link in list(self._links.items()):
            if any(self._healthy_feeds(reply) > sound for reply in link.receive(1)):
                self.close()
                connection.move_to(address, f"lacks a feed that relay {address} has")
                return now_ns
        if self._due_ns == FAR_FUTURE:
            self._due_ns = now_ns + _FIRST_ROUND_NS
        elif now_ns >= self._due_ns:
            self.close()
            self._due_ns = now_ns + _ROUND_NS
            for address in connection.addresses[1:]:
                self._links[address] = self._network.dial(address)
                self._links[address].send(pack(Poll(VERSION, now_ns, Introduction())))
        return self._due_ns

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def _healthy_feeds(self, reply: bytes) -> set[str]:
        try:
            offers = parsed(_offers, reply)
        except BadMessage:
            return set()
        live = {name for name, origin in self._feeds.known.items() if origin.source == "live"}
        return {each.name for each in offers if each.healthy and (each.source == "live" or each.name not in live)}


def _offers(reply: bytes) -> list[Offer]:
    status, _ = read_reply(reply)
    feeds = status.node.feeds if isinstance(status, Status) and status.node.role == "relay" else []
    return [convert(fields, Offer) for fields in feeds]
