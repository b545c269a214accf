"""A firm's own feed, published as a handler publishes a venue's."""

import os
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Final, Self, SupportsIndex

from bookcast_core.book.numbers import parse
from bookcast_core.book.replica import LEVELS_MAX
from bookcast_core.freshness import FAR_FUTURE, SECOND
from bookcast_core.protocol.records import NAME_CHARACTERS_MAX
from bookcast_core.protocol.subscription import canonical, suggest
from bookcast_core.protocol.wire import describe
from bookcast_core.times import Time, format_time, read_time
from bookcast_core.transport.address import HANDLER_DEFAULT, Address
from bookcast_core.transport.listening import ListenConfig, SocketListener
from bookcast_core.transport.sockets import SocketNetwork, now_ns
from bookcast_core.transport.wake_signal import WakeSignal
from bookcast_handler.publish.calls import Calls
from bookcast_handler.publish.checks import check_depth, check_trade
from bookcast_handler.publish.conversion import TextLevels, amended, copied, draft, finer_scale
from bookcast_handler.publish.node import REQUEST_BYTES_MAX, Handler
from bookcast_handler.publish.writer import Side
from bookcast_handler.venue import Print, Update
from bookcast_handler.websocket.market import Symbol

# Unsent data is counted at its largest possible size: a level of the longest numbers is about 128 bytes.
_UNSENT_BYTES_MAX: Final = 2 << 20
_CALL_BYTES: Final = 2048
_LEVEL_BYTES: Final = 128
_LOCKED_LEVELS_MAX: Final = 8192  # a larger update is converted without holding the lock
_LINGER_NS: Final = SECOND  # after closing, a relay has this long to ask for batches that it missed

Exact = str | int | Decimal | SupportsIndex
LevelPairs = Iterable[tuple[Exact, Exact]]


class Publisher:
    """Serves the feed `name` to relays at `listen`. Its instruments are called `name:SYMBOL`.

    Call it from any thread. Prices and sizes are `str`, `int` or `Decimal`, and times are in seconds, ms, µs or ns.
    A call proves the books current for `heartbeat` seconds. After three such intervals with no call they are stale
    for every client, until the next call.
    """

    def __init__(
        self,
        name: str,
        listen: str = HANDLER_DEFAULT,
        *,
        heartbeat: float = 1.0,
        key: str | Path | None = None,
        grants: str | Path | None = None,
        insecure: bool = False,
    ) -> None:
        if not (isinstance(name, str) and canonical(name) and name.isprintable()) or ":" in name:
            raise ValueError(f"{describe(name)} is not a feed's name: use a word with no colon, such as 'desk'")
        if len(f"{canonical(name)}:X") > NAME_CHARACTERS_MAX:
            raise ValueError(f"the feed's name leaves no room for a symbol within {NAME_CHARACTERS_MAX} characters")
        if not 0 < heartbeat <= 1e7:
            raise ValueError(f"heartbeat is a number of seconds above 0, not {heartbeat!r}")
        self._network = SocketNetwork()
        key_path, grants_path = (None if path is None else Path(path) for path in (key, grants))
        listen_config = ListenConfig(Address.parse(listen), key=key_path, grants=grants_path, insecure=insecure)
        self._listener = SocketListener(self._network, listen_config, REQUEST_BYTES_MAX)
        self.address = str(self._listener.address)
        self._source = Calls(canonical(name), round(heartbeat * SECOND), time.time_ns)
        self._handler = Handler(self._network, self._listener, self._source, secrets.token_hex(8))
        self._wake_signal = WakeSignal()
        self._network.wake_descriptors.append(self._wake_signal.fileno())
        self._turn = threading.Condition()
        self._unsent_bytes = 0
        self._closed = False
        self._process_id = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="bookcast-publisher", daemon=True)
        self._thread.start()

    def define(self, symbol: str, *, tick: Exact | None = None, lot: Exact | None = None) -> None:
        """List an instrument, or change its sizes. Its book is stale until its first snapshot."""
        if not _symbol_text(symbol).strip():
            raise ValueError("a symbol cannot be blank")
        tick_text, lot_text = (None if size is None else _number_text(size) for size in (tick, lot))
        with self._call():
            self._source.define(symbol.strip(), tick_text, lot_text)

    def snapshot(self, symbol: str, bids: LevelPairs, asks: LevelPairs, *, ts_event: Time | None = None) -> None:
        """Replace the whole book, and make it live."""
        found = self._find(symbol)
        try:
            time_ns, book = _event_time(ts_event), draft(found.writer.book.scale, *_level_texts(bids, asks))
            with self._call(found, len(book.levels)) as ts_recv:
                found.recovery.replace(book, time_ns or ts_recv, ts_recv)
        except BaseException as error:
            self._lose_change(found, error)
            raise

    def update(
        self, symbol: str, bids: LevelPairs = (), asks: LevelPairs = (), *, ts_event: Time | None = None
    ) -> None:
        """Apply changes atomically. A size is the level's new total, and 0 deletes it. A stale book ignores it."""
        found = self._find(symbol)
        try:
            time_ns, (bid_texts, ask_texts) = _event_time(ts_event), _level_texts(bids, asks)
            if not (_is_heavy(found, bid_texts, ask_texts) and self._amend(found, bid_texts, ask_texts, time_ns)):
                with self._call(found, len(bid_texts) + len(ask_texts)) as ts_recv:
                    found.recovery.on_update(Update(symbol, bid_texts, ask_texts, time_ns), ts_recv)
        except BaseException as error:
            self._lose_change(found, error)
            raise

    def trade(
        self,
        symbol: str,
        id: str | int,
        price: Exact,
        size: Exact,
        side: Side | None = None,
        *,
        ts_event: Time | None = None,
    ) -> None:
        """`side` is the taker's. An `id` seen among the symbol's last 4,096 is dropped as a repeat."""
        found = self._find(symbol)
        try:
            time_ns, texts = _event_time(ts_event), _trade_texts(id, price, size, side)
            with self._call(found) as ts_recv:
                found.tape.on_print(Print(symbol, *texts, side, time_ns or ts_recv), ts_recv)
        except BaseException:
            with self._call(found, alive=False) as ts_recv:
                found.tape.lose(ts_recv)
            raise

    def mark_stale(self, symbol: str | None = None, reason: str = "the publisher has lost its source") -> None:
        """Mark one book, or all, stale until its next snapshot, and publish a `TradeGap`."""
        found, text = None if symbol is None else self._find(symbol), str(reason)
        with self._call(found, alive=False):
            self._source.mark_stale(found, text, now_ns())

    def heartbeat(self) -> None:
        """Say that the books are still current, when there is nothing else to say."""
        with self._call():
            pass

    def close(self) -> None:
        """Mark every book stale, serve for another second, let relays move to a standby if they have one, and stop."""
        if os.getpid() != self._process_id:
            return  # a forked child must not close its parent's feed
        with self._turn:
            if not self._closed:
                self._closed = True
                self._source.close(now_ns())
                self._wake_signal.ring()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _call(self, symbol: Symbol | None = None, levels: int = 0, *, alive: bool = True) -> Iterator[int]:
        """Holds the lock, and gives `ts_recv`. If `alive`, a call that succeeds is a sign of life."""
        self._check_usable()
        with self._turn:
            while self._unsent_bytes >= _UNSENT_BYTES_MAX and not self._closed:
                self._turn.wait()
            if self._closed:
                self._check_usable()
            if not self._unsent_bytes:  # otherwise an earlier call has woken the thread
                self._wake_signal.ring()
            self._unsent_bytes += _CALL_BYTES + levels * _LEVEL_BYTES
            called_ns = now_ns()
            self._source.begin_call(symbol, called_ns)
            yield time.time_ns()
            if alive:
                self._source.hear(called_ns)

    def _check_usable(self) -> None:
        """It takes no lock, as a forked child may have inherited one that is held."""
        if os.getpid() != self._process_id:
            raise RuntimeError("a Publisher cannot be used after a fork: make it in the process that calls it")
        if self._closed:
            raise RuntimeError("the publisher is closed")

    def _find(self, symbol: str) -> Symbol:
        if found := self._source.market.symbols.get(canonical(_symbol_text(symbol))):
            return found
        self._check_usable()
        raise ValueError(f"{symbol!r:.210} has not been defined; {suggest(symbol, self._source.spellings.copy())}")

    def _amend(self, symbol: Symbol, bids: TextLevels, asks: TextLevels, time_ns: int) -> bool:
        """Applies the change to a copy, outside the lock. Returns False if another thread changed the book."""
        recovery, book = symbol.recovery, symbol.writer.book
        with self._call(symbol, alive=False):
            version, scale, columns = recovery.version, book.scale, book.levels.columns()
        changed = amended(copied(scale, *columns), bids, asks)
        with self._call(symbol, len(changed.levels)) as ts_recv:
            if unchanged := recovery.joined and recovery.version == version:
                recovery.amend(changed, time_ns or ts_recv, ts_recv)
        return unchanged

    def _lose_change(self, symbol: Symbol, error: BaseException) -> None:
        """A book that has missed a change is wrong, even if the caller catches the error and goes on."""
        with self._call(symbol, alive=False) as ts_recv:
            symbol.recovery.abandon(f"the publisher gave a change that cannot be used ({error!r:.100})", ts_recv)

    def _serve(self) -> None:
        leave_ns = FAR_FUTURE
        try:
            while not self._handler.finished:
                with self._turn:
                    self._wake_signal.reset()
                    if self._closed and not self._handler.publication.bulk.is_pending():
                        leave_ns = min(leave_ns, now_ns() + _LINGER_NS)
                    if now_ns() >= leave_ns:
                        self._handler.stop()
                    wake_ns = self._handler.turn()
                    self._unsent_bytes = 0
                    self._turn.notify_all()
                self._network.wait(0 if self._handler.finished else wake_ns)
        finally:
            with self._turn:
                self._closed = True
                self._turn.notify_all()
                self._listener.close()
                self._wake_signal.close()


def _is_heavy(symbol: Symbol, bids: TextLevels, asks: TextLevels) -> bool:
    """Whether an update has many levels, or brings a finer number to a deep book and so rewrites all of it."""
    book = symbol.writer.book
    if len(bids) + len(asks) > _LOCKED_LEVELS_MAX:
        return True
    return book.levels.length_bound() > _LOCKED_LEVELS_MAX and finer_scale(book.scale, bids, asks) != book.scale


def _number_text(number: Exact) -> str:
    if isinstance(number, str | int | Decimal | Integral):
        return str(number)
    raise TypeError(
        f"{describe(number)} is a {type(number).__name__}: give a str, an int or a Decimal, which are exact"
    )


def _level_texts(bids: LevelPairs, asks: LevelPairs) -> tuple[TextLevels, TextLevels]:
    """Reads each side only up to the depth limit, so that an endless iterator is refused too."""
    bid_texts, ask_texts = (
        [(_number_text(price), _number_text(size)) for price, size in islice(side, LEVELS_MAX + 1)]
        for side in (bids, asks)
    )
    check_depth(len(bid_texts) + len(ask_texts))
    return bid_texts, ask_texts


def _symbol_text(symbol: object) -> str:
    if not isinstance(symbol, str):
        raise TypeError(f"a symbol is a str, not {describe(symbol)}")
    return symbol


def _trade_texts(trade_id: object, price: Exact, size: Exact, side: object) -> tuple[str, str, str]:
    """Checks a trade, and returns its id, price and size as text."""
    trade_id = int(trade_id) if isinstance(trade_id, Integral) else trade_id
    check_trade(trade_id, side)
    size_text = _number_text(size)
    if parse(size_text)[0] <= 0:
        raise ValueError(f"a trade's size must be above 0, not {size_text}")
    return str(trade_id), _number_text(price), size_text


def _event_time(ts_event: object) -> int:
    """Returns the time in nanoseconds, or 0 if none was given, which means now."""
    time_ns = 0 if ts_event is None else read_time(ts_event, "ts_event")
    if not 0 <= time_ns < FAR_FUTURE:
        raise ValueError(f"ts_event: {format_time(time_ns)} is in no year from 1970 to 2115")
    return time_ns
