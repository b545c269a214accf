"""The control connection to one upstream node: what it offers, its clock, and whether it answers."""

import logging
from typing import Any, Final, NamedTuple

from bookcast_core.freshness import MS, SECOND, ClockBound
from bookcast_core.log import NEVER
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import CloseRecord
from bookcast_core.protocol.trunk import NodeStatus, PageReply, Status, read_reply
from bookcast_core.protocol.wire import VERSION, Malformed, RawRecord, convert, pack
from bookcast_core.transport.address import Address
from bookcast_core.transport.ports import Link, Network
from bookcast_core.trunk.counters import TrunkCounters
from bookcast_core.trunk.offer import TEXT_CHARACTERS_MAX, Offer

POLL_NS: Final = 100 * MS
SILENT_NS: Final = 400 * MS

_REDIAL_NS: Final = 100 * MS
_REDIAL_REFUSED_NS: Final = SECOND
_GIVE_UP_NS: Final = 3 * SECOND
_GIVE_UP_NS_MAX: Final = 60 * SECOND

log = logging.getLogger("bookcast.trunk")


class Reply(NamedTuple):
    """The reply to a REPLAY or a FETCH."""

    header: PageReply
    records: bytes  # These follow the header, and are still encoded.


class Upstream:
    def __init__(self, network: Network, address: Address, counters: TrunkCounters) -> None:
        self.address = address
        self.offers: dict[str, Offer] = {}  # by feed name
        self.unusable: list[str] = []  # Why each of its other offers was left out.
        self.unreached: str | None = None  # its own word on why it may lack a feed
        self.role: str | None = None
        self.clocks: dict[str, ClockBound] = {}  # by epoch
        self.introduction: dict[str, Any] = {}
        self.has_answered = False
        self.stream_port = 0
        self.replies: dict[str, list[Reply]] = {}  # by epoch; only this turn's
        self.news = False  # A status or a failure has come in this turn.
        self.above: dict[str, int] = {}
        self.connections = 0
        self.heard_ns = network.now_ns()
        self.streamed_ns = NEVER
        self.answered_ns = NEVER  # when the newest poll to be answered was sent
        self.failure: str | None = None
        self._network = network
        self._counters = counters
        self._link: Link | None = None
        self._due_ns = 0
        self._unanswered_ns: int | None = None
        self._give_up_ns = _GIVE_UP_NS

    def problem(self, now_ns: int) -> str | None:
        """Silence counts from our own question, so a pause of this process is not blamed on the upstream."""
        silent = self._unanswered_ns is not None and now_ns - max(self._unanswered_ns, self.streamed_ns) > SILENT_NS
        return self.failure or ("is silent" if silent else None)

    def send(self, record: RawRecord) -> None:
        if self._link:
            self._link.send(pack(record))

    def turn(self) -> int:
        """It raises nothing: after a bug of its own it connects again."""
        try:
            return self._turn()
        except Exception:
            self._counters.note_bug(f"reading upstream {self.address}")
            self._drop("could not be read, for an internal error of this node's", self._network.now_ns() + SECOND)
            return self._due_ns

    def close(self) -> None:
        if self._link:
            link, self._link = self._link, None
            link.close()

    def _turn(self) -> int:
        self.replies.clear()
        self.news = False
        messages = self._link.receive(16) if self._link else []
        now_ns = self._network.now_ns()
        for message in messages:
            try:
                self._on_message(message, now_ns)
            except Malformed as error:
                self._counters.malformed_upstream += 1
                self._drop(f"sent a malformed message: {error}", now_ns + _REDIAL_REFUSED_NS)
        if self._link and self._link.failure:
            self._drop(self._link.failure, now_ns + (_REDIAL_REFUSED_NS // 2 if self._link.refused else _REDIAL_NS))
        elif self._link and self._unanswered_ns is not None and now_ns - self._unanswered_ns > self._give_up_ns:
            # A slow link may be in the middle of one large reply: be more patient next time.
            streaming = now_ns - self.streamed_ns < self._give_up_ns
            self._give_up_ns = min(2 * self._give_up_ns, _GIVE_UP_NS_MAX) if streaming else _GIVE_UP_NS
            self._drop("is silent", now_ns)
        if now_ns >= self._due_ns:
            if self._link is None:
                self._link = self._network.dial(self.address)
                self.connections += 1
            self.send([kinds.POLL, VERSION, now_ns, self.introduction])
            if self._unanswered_ns is None:
                self._unanswered_ns = now_ns
            self._due_ns = now_ns + POLL_NS
        return self._due_ns

    def _on_message(self, message: bytes, now_ns: int) -> None:
        self.heard_ns, self._unanswered_ns = now_ns, None
        reply, rest = read_reply(message)
        if isinstance(reply, Status):
            self._on_status(reply.asked_ns, reply.node)
        elif isinstance(reply, PageReply):
            self.replies.setdefault(reply.epoch, []).append(Reply(reply, rest))
        elif isinstance(reply, CloseRecord):
            self._drop(f"refused us: {reply.detail[:TEXT_CHARACTERS_MAX]}", now_ns + _REDIAL_REFUSED_NS)

    def _on_status(self, asked_ns: int, status: NodeStatus) -> None:
        offers, unusable = list[Offer](), list[str]()
        for fields in status.feeds:
            try:
                offers.append(convert(fields, Offer))
            except Malformed as error:
                self._counters.malformed_upstream += 1
                unusable.append(f"upstream {self.address} offers a feed that cannot be followed: {error}")
        stream_port = status.stream_port
        match status.advertised_ports:
            case [self.address.port, advertised, *_]:  # This node reaches it through its NAT.
                stream_port = advertised
        if not 0 < stream_port < 65536:
            raise Malformed("the stream port is out of range")
        self.unreached, self.role = status.unreached and status.unreached[:TEXT_CHARACTERS_MAX], status.role
        self.above = {node: hops + 1 for node, hops in (status.above or {}).items()} | {status.node: 1}
        if self.failure or not self.has_answered:
            log.info("upstream %s is connected", self.address)
        self.has_answered = self.news = True
        self.stream_port, self.unusable, self.failure = stream_port, unusable, None
        self.answered_ns = asked_ns
        self.offers = {offer.name: offer for offer in offers}
        self.clocks = {
            offer.epoch: self.clocks.get(offer.epoch) or ClockBound(asked_ns, offer.clock_ns) for offer in offers
        }
        for offer in offers:
            self.clocks[offer.epoch].observe(asked_ns, offer.clock_ns)

    def _drop(self, failure: str, redial_ns: int) -> None:
        if failure != self.failure:
            log.warning("upstream %s %s; trying again", self.address, failure)
        self.close()
        self.news = True
        self.failure, self._due_ns, self._unanswered_ns = failure, redial_ns, None
