"""A client that only wants its trades, in a process of its own, and that notes any harm.

It follows a trading instrument of the feed under load, and one of a calm feed that its own process publishes.
"""

import asyncio
from multiprocessing.connection import Connection
from typing import Final, Literal, NamedTuple

from bookcast import Book, Client, Trade, TradeGap
from bookcast_ops.bench.limits.source import FEED, TRADING, start_trading

LOADED: Final = f"{FEED}:{TRADING}"
CALM: Final = f"calm:{TRADING}"

_SILENCE_SECONDS: Final = 1.5  # after which a script must take its books for stale


class Harm(NamedTuple):
    kind: Literal["stale", "lost trades"]
    instrument: str
    detail: str


class _HarmLog:
    """Records harm to the client. It reports once the books that the parent names are live and have traded."""

    def __init__(self, parent: Connection) -> None:
        self._parent = parent
        self.harms: list[Harm] = []
        self._live: set[str] = set()
        self._last_ids: dict[str, int] = {}
        self._awaited: set[str] | None = None

    def on_book(self, instrument: str, stale_reason: str | None) -> None:
        if stale_reason is None:
            self._live.add(instrument)
        elif instrument in self._live:
            self._live.remove(instrument)
            self.harms.append(Harm("stale", instrument, stale_reason))

    def on_gap(self, instrument: str, reason: str) -> None:
        self.harms.append(Harm("lost trades", instrument, reason))

    def on_trade(self, instrument: str, trade_id: str) -> None:
        number = int(trade_id)
        if (last := self._last_ids.get(instrument, number - 1)) != number - 1:
            self.on_gap(instrument, f"{number} came after {last}")
        self._last_ids[instrument] = number
        if self._awaited is None and self._parent.poll():
            self._awaited = self._parent.recv()
        if self._awaited is not None:
            self._awaited -= self._live & {instrument}
            if not self._awaited:
                self._parent.send(self.harms)
                self.harms, self._awaited = [], None


def watch(role: str, parent: Connection) -> None:
    parent.send(start_trading("calm").address)
    address, harm_log = parent.recv(), _HarmLog(parent)
    if role == "gateway":
        asyncio.run(_watch_gateway(address, harm_log))
    with Client(address, name="bystander") as client:
        client.subscribe(LOADED, CALM)
        for event in client:
            match event:
                case Book():
                    harm_log.on_book(event.instrument, event.reason if event.state == "stale" else None)
                case Trade():
                    harm_log.on_trade(event.instrument, event.id)
                case TradeGap():
                    harm_log.on_gap(event.instrument, event.reason)


async def _watch_gateway(address: str, harm_log: _HarmLog) -> None:
    """The SDK does not speak WebSockets, so here the bystander is a JSON script."""
    import aiohttp  # only a gateway's scenarios pay for loading it

    async with aiohttp.ClientSession() as http, http.ws_connect(f"ws://{address}/stream") as gateway:
        await gateway.send_json({"subscribe": [LOADED, CALM]})
        while True:
            try:
                message = await gateway.receive_json(timeout=_SILENCE_SECONDS)
            except TimeoutError:
                harm_log.harms.append(Harm("stale", "every book", "the gateway was silent"))
                continue
            for event in message["events"]:
                match event["type"]:
                    case "book":
                        harm_log.on_book(event["instrument"], event["reason"] if event["state"] == "stale" else None)
                    case "trade":
                        harm_log.on_trade(event["instrument"], event["id"])
                    case "gap":
                        harm_log.on_gap(event["instrument"], event["reason"])
            await gateway.send_json({"ack": message["seq"]})
