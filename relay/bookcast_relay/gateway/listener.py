"""WebSockets, and the control port, as the one `Listener` that the relay knows."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Final

from aiohttp import WSMsgType, web

from bookcast_core.auth.grants import EVERYTHING, Grant, hash_token
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import CloseRecord
from bookcast_core.protocol.wire import CloseReason, Malformed, convert, pack, unpack_one
from bookcast_core.transport.sockets import now_ns
from bookcast_relay.gateway.connection import Connection, Traffic
from bookcast_relay.gateway.control import Control
from bookcast_relay.gateway.forms import BinaryForm
from bookcast_relay.gateway.json.form import JsonForm
from bookcast_relay.gateway.json.translation import Translator
from bookcast_relay.gateway.limits import GatewayLimits
from bookcast_relay.session.close import Close

NO_TOKEN: Final = "this gateway needs a token: ask its operator for one"
BAD_TOKEN: Final = "the token is not in the grants, or has been revoked"

_WEB: Final = b"w"
_CONTROL: Final = b"c"  # A ZeroMQ peer chooses its own id, so this prefix stops it posing as a WebSocket.
_CLOSE: Final = pack([kinds.CLOSE, "", "", 0])[:2]
_SMALL_BYTES: Final = 128  # Smaller messages are not counted, so that every session can acknowledge in one turn.
_BYTES_PER_TURN: Final = 64 << 10


class WebListener:
    def __init__(self, control: Control, limits: GatewayLimits) -> None:
        self.address = control.address
        self.stream_ports = 0, 0
        self.connections: dict[bytes, Connection] = {}
        self.traffic = Traffic()
        self.more_facts: Callable[[], dict[str, Any]] = dict
        self._control = control
        self._limits = limits
        self._numbers = itertools.count()
        self._translator = Translator()

    @property
    def grants_version(self) -> int:
        return self._control.grants_version

    def grant(self, peer: bytes) -> Grant | None:
        if peer.startswith(_CONTROL):
            return self._control.grant(peer[1:])
        connection = self.connections.get(peer)
        grant = self._by_hash(connection.token_hash) if connection else None
        return grant and replace(grant, follow=False, admin=False)  # No WebSocket may use the trunk.

    def admit(self, token: str | None) -> Grant:
        """Returns the token's grant, or raises `Close` if it has none."""
        if grant := self._by_hash(hash_token(token or "")):
            return grant
        if self._control.authenticator:
            self._control.authenticator.refused += 1
        raise Close(CloseReason.UNAUTHORIZED, BAD_TOKEN if token else NO_TOKEN)

    def facts(self) -> dict[str, Any]:
        return self._control.facts() | self.more_facts() | {"untranslatable": self._translator.failures}

    def receive(self, limit: int) -> list[tuple[bytes, bytes]]:
        waiting, room = self.traffic.requests, _BYTES_PER_TURN
        received: list[tuple[bytes, bytes]] = []
        while waiting and len(received) < limit and room > 0:
            connection, message = waiting.popleft()
            connection.unserved -= 1
            if not connection.ended:
                received.append((connection.peer, message))
                room -= len(message) if len(message) > _SMALL_BYTES else 0
        return received + [(_CONTROL + peer, message) for peer, message in self._control.receive(limit)]

    def send(self, peer: bytes, parts: Sequence[bytes]) -> bool:
        connection = self.connections.get(peer)
        if connection is None:
            return peer.startswith(_CONTROL) and self._control.send(peer[1:], parts)
        if parts[0].startswith(_CLOSE):
            self._say_goodbye(connection, parts[0])
        elif connection.form and not connection.ended:
            connection.run(connection.form.on_message, parts, now_ns())
        return True

    def publish(self, message: bytes) -> None:
        """Does nothing, because no node can follow a gateway."""

    def connect(self, socket: web.WebSocketResponse, transport: asyncio.Transport) -> Connection:
        peer = b"%b%d" % (_WEB, next(self._numbers))
        self.connections[peer] = Connection(peer, socket, transport, self.traffic, self._limits)
        return self.connections[peer]

    def on_frame(self, connection: Connection, opcode: WSMsgType, frame: bytes) -> None:
        connection.run(self._on_frame, connection, opcode, frame, now_ns())
        self.traffic.arrived.set()

    def _on_frame(self, connection: Connection, opcode: WSMsgType, frame: bytes, arrived_ns: int) -> None:
        connection.count_request(frame, arrived_ns)
        if opcode is WSMsgType.PING or opcode is WSMsgType.PONG:
            return
        if connection.form is None:
            self._greet(connection, opcode, frame, arrived_ns)
        elif opcode is connection.opcode:
            connection.form.on_frame(frame, arrived_ns)
        else:
            raise Malformed(f"the first frame was {connection.opcode.name.lower()}, so all must be")

    def _greet(self, connection: Connection, opcode: WSMsgType, frame: bytes, arrived_ns: int) -> None:
        is_text = opcode is WSMsgType.TEXT
        form = JsonForm(connection, self._translator, time.time_ns) if is_text else BinaryForm(connection)
        connection.form, connection.opcode = form, opcode
        token = form.greet(frame, arrived_ns)
        self.admit(token)
        connection.token_hash = hash_token(token or "")
        form.on_frame(frame, arrived_ns)

    def _by_hash(self, token_hash: str) -> Grant | None:
        authenticator = self._control.authenticator
        return authenticator.grants.get(token_hash) if authenticator else EVERYTHING

    def _say_goodbye(self, connection: Connection, record: bytes) -> None:
        if connection.told:
            return
        goodbye = convert(unpack_one(record), CloseRecord)
        reason, detail = goodbye.reason, goodbye.detail
        connection.end(Close(CloseReason(reason), detail))  # Refusing a trunk request leaves the session open.
        connection.told = reason, detail
        if connection.form:
            connection.run(connection.form.on_close, record)
