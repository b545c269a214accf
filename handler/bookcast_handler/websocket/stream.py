"""Decodes one connection's frames into messages, for both live and replayed feeds."""

from collections.abc import Collection

from bookcast_handler.publish.checks import check_message
from bookcast_handler.venue import Adapter, Decoded, Garbled, Message, Position, Print, Signal, Unreadable
from bookcast_handler.websocket.market import Market


class Stream:
    def __init__(
        self, market: Market, adapter: Adapter, symbols: Collection[str] | None = None, *, books: bool = True
    ) -> None:
        """A fault touches only the connection's canonical `symbols`, and their books only if it carries `books`."""
        self._market = market
        self._adapter = adapter
        self._symbols = symbols
        self._books = books
        self._position: int | None = None

    def read(self, data: str, ts_recv: int) -> Decoded:
        """Returns a frame's messages. If it is unreadable or follows a gap, the affected symbols resync first."""
        try:
            messages = [*map(_checked, self._adapter.frame(data))]
        except Exception as cause:
            error = cause if isinstance(cause, Unreadable) else Unreadable(cause)
            error.books &= self._books
            self._market.unreadable(error, ts_recv, self._symbols)
            return ()
        if messages and isinstance(messages[0], Position) and not self._advance(messages[0].number, ts_recv):
            return ()
        return messages

    def take_snapshot(self, symbol: str, data: str, ts_recv: int) -> None:
        try:
            messages = self._adapter.snapshot(symbol, data)
            for message in messages:
                check_message(message)
        except Exception as error:  # only this snapshot is lost; the stream is still good
            self._market.counters.note_failure(f"a message for {symbol}", error)
        else:
            for message in messages:
                self._market.handle(message, ts_recv)

    def _advance(self, number: int, ts_recv: int) -> bool:
        last, counters = self._position, self._market.counters
        if number == last:
            counters.note("duplicates", f"the venue repeated message {number}")
            return False
        self._position = number
        if last is None or number == last + 1:
            return True
        # An old frame cannot be told from a count that began again, so neither is applied.
        counters.gaps += 1
        counters.reorders += number < last
        self._market.interrupt(f"the venue's message {number} does not follow {last}", ts_recv, self._symbols)
        return number > last


def _checked(message: Message | Signal) -> Message | Signal:
    if not isinstance(message, Signal):
        try:
            check_message(message)
        except ValueError as error:
            return Garbled(message.symbol, str(error), books=not isinstance(message, Print))
    return message
