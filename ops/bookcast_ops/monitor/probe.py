"""One-off questions to a running node."""

import logging
from collections.abc import Callable
from contextlib import closing
from contextvars import ContextVar
from typing import Any, TypeVar

from bookcast_core.auth.credentials import Credentials
from bookcast_core.book.replica import Replica
from bookcast_core.feed import LOG_BYTES_DEFAULT, Feed
from bookcast_core.freshness import FAR_FUTURE, SECOND
from bookcast_core.metering.meters import Latencies
from bookcast_core.protocol.records import CloseRecord, Record
from bookcast_core.protocol.requests import Drain, Inspect
from bookcast_core.protocol.trunk import Draining, ReportRecord, read_reply
from bookcast_core.protocol.wire import VERSION, Malformed, pack
from bookcast_core.transport.address import Address
from bookcast_core.transport.sockets import SocketNetwork
from bookcast_core.trunk.failover import FeedSelector
from bookcast_core.trunk.follower import FollowerOutput
from bookcast_ops import Failure
from bookcast_ops.runtime.runner import new_id

KEY: ContextVar[Credentials | None] = ContextVar("key", default=None)  # the command's --key

T = TypeVar("T", bound=Record)

_trunk_log = logging.getLogger("bookcast.trunk")


class Silent(Failure):
    """The node accepted the connection, but did not answer in time."""


def ask(address: Address, request: Record, expected: type[T], timeout_ns: int = 5 * SECOND) -> T:
    network = SocketNetwork(KEY.get())
    link, until_ns = network.dial(address), network.now_ns() + timeout_ns
    try:
        link.send(pack(request))
        while not (replies := link.receive(1)):
            if link.failure:
                raise Failure(f"{address} {link.failure}")
            if network.now_ns() > until_ns:
                raise Silent(f"{address} does not answer")
            network.wait(until_ns)
        reply, _ = read_reply(replies[0])
        if isinstance(reply, CloseRecord):
            raise Failure(f"{address} refused: {reply.detail}")
        if not isinstance(reply, expected):
            raise Malformed("it does not answer the question")
    except Malformed as error:
        raise Failure(f"{address} sent a malformed reply: {error}") from None
    finally:
        link.close()
    return reply


def status(address: Address) -> dict[str, Any]:
    """Returns a node's report, without its list of sessions."""
    return ask(address, Inspect(VERSION, 0), ReportRecord).report


def drain(address: Address, *, force: bool) -> str | None:
    """Asks a node to drain. Returns its reason for refusing, or None if it has begun."""
    return ask(address, Drain(VERSION, force), Draining).refusal


class Following:
    """A short-lived follower of one node."""

    def __init__(self, address: Address) -> None:
        self._log_level = _trunk_log.level
        _trunk_log.setLevel(logging.ERROR)
        self._address = address
        self._network = SocketNetwork(KEY.get())
        output = FollowerOutput(lambda message, sent_ns: None, Latencies())
        self._feeds = FeedSelector(
            self._network, [address], new_id(), "bookcast", LOG_BYTES_DEFAULT, output, lambda: FAR_FUTURE
        )

    @property
    def out_of_step(self) -> int:
        return self._feeds.counters.out_of_step

    def load(self) -> dict[str, Feed[Replica]]:
        """Waits for the node's directory, books and events, and returns its feeds by name."""
        slots, [upstream] = self._feeds.slots, self._feeds.upstreams

        def loaded() -> bool:
            joined = not any(slot.follower.mirror.unjoined for slot in slots.values())
            return upstream.has_answered and len(slots) >= len(upstream.offers) and joined

        if not self.run_until(loaded, 30 * SECOND):
            raise Failure(f"{self._address} did not send its books in time")
        return {name: slot.follower.feed for name, slot in slots.items()}

    def run_until(self, done: Callable[[], bool], timeout_ns: int) -> bool:
        until_ns, wake_ns = self._network.now_ns() + timeout_ns, 0
        while not done():
            if failure := self._feeds.upstreams[0].failure:
                raise Failure(f"{self._address} {failure}")
            if self._network.now_ns() > until_ns:
                return False
            self._network.wait(wake_ns)
            wake_ns = self._feeds.turn()
            for slot in self._feeds.slots.values():
                slot.forget_changes()
        return True

    def close(self) -> None:
        self._feeds.close()
        _trunk_log.setLevel(self._log_level)


def load_feeds(address: Address) -> dict[str, Feed[Replica]]:
    with closing(Following(address)) as following:
        return following.load()
