"""The instruments that a channel publishes. They outlive sessions and snapshots."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from bookcast_core.book.replica import LIVE
from bookcast_core.protocol.subscription import canonical, is_glob, suggest
from bookcast_handler.counters import ChannelCounters
from bookcast_handler.publish.publication import Publication
from bookcast_handler.publish.writer import Side, Writer

PRICE_EXPONENT: Final = -4
SYMBOL_CHARACTERS_MAX: Final = 8

# Two empty levels, which give a writer four decimals and an origin of zero. A bid's key is then 2 * price, and an
# ask's 1 - 2 * price.
_SCALE_LEVELS: Final = (("0", "0"), ("0.0001", "0"))
_SUGGESTIONS_MAX: Final = 5


@dataclass(slots=True, eq=False)
class Listed:
    writer: Writer
    _counters: ChannelCounters
    _last_trade_id: str | None = None

    def show(self, sizes: dict[int, int], ts_event: int, ts_recv: int) -> None:
        self.writer.stage_snapshot(_SCALE_LEVELS, ())
        self.writer.stage_keys(list(sizes), list(sizes.values()))
        self.writer.commit(ts_event, ts_recv, LIVE)

    def hide(self, reason: str, ts_recv: int) -> None:
        if self.writer.book.fields["reason"] != f"handler: {reason}":
            self.writer.mark_stale(reason, ts_recv)

    def trade(self, number: int, price: int, size: int, side: Side | None, ts_event: int, ts_recv: int) -> None:
        if size:  # an auction that matched nothing reports no shares
            self._counters.trades += 1
            self._last_trade_id = trade_id = str(number)
            self.writer.trade(trade_id, (price, PRICE_EXPONENT), (size, 0), side, ts_event, ts_recv)

    def trade_gap(self, reason: str, ts_recv: int) -> None:
        self._counters.trade_gaps += 1
        self.writer.trade_gap(self._last_trade_id, None, reason, self.writer.book.ts_event, ts_recv)

    def phase(self, phase: str | None, ts_event: int, ts_recv: int) -> None:
        if phase and phase != self.writer.book.fields.get("phase"):
            self.writer.phase(phase, ts_event, ts_recv)


def check_symbols(symbols: Sequence[str]) -> None:
    for symbol in symbols:
        if not (
            symbol.isascii() and symbol.isprintable() and (is_glob(symbol) or len(symbol) <= SYMBOL_CHARACTERS_MAX)
        ):
            raise ValueError(f"{symbol!r:.60} is neither a symbol of up to 8 ASCII characters nor a pattern like 'A*'")


class StockDirectory:
    def __init__(self, venue: str, symbols: Sequence[str], publication: Publication) -> None:
        """`symbols` are names or globs. With none, every symbol is published."""
        self.counters = ChannelCounters()
        self.listed: dict[str, Listed] = {}
        self.missing: str | None = None  # why trades were lost, so that a symbol listed later gets a gap too
        self._venue = venue
        self.clock = publication.clock
        self._publication = publication
        self._unmatched = dict.fromkeys(map(canonical, symbols))
        self._names = {name for name in self._unmatched if not is_glob(name)}
        self._globs = {name: re.compile(fnmatch.translate(name)) for name in self._unmatched if is_glob(name)}
        self._seen: set[str] = set()
        self._spellings: dict[str, str] = {}
        for name in sorted(self._names):
            self._list(name.upper(), 0)

    def find(self, padded: bytes, ts_recv: int) -> Listed | None:
        """Returns None for a symbol that was not asked for, or that cannot be published."""
        try:
            symbol = padded.decode("ascii").strip()
            if not (symbol and symbol.isprintable()):
                raise ValueError("it is blank or unprintable")
            key = canonical(symbol)
            if self._names or self._globs:
                self._seen.add(symbol)
                matches = [name for name, glob in self._globs.items() if glob.match(key)]
                if key not in self._names and not matches:
                    return None
                for name in (key, *matches):
                    self._unmatched.pop(name, None)
            return self.listed.get(symbol) or self._list(symbol, ts_recv)
        except ValueError as error:
            self.counters.note("unreadable", f"cannot publish the symbol {padded!r}: {error}")
            return None

    def hide(self, reason: str, ts_recv: int) -> None:
        for listed in self.listed.values():
            listed.hide(reason, ts_recv)

    def trade_gap(self, reason: str, ts_recv: int) -> None:
        """Publishes a gap on every tape, because there is no telling which symbols the lost messages were for."""
        self.missing = reason
        for listed in self.listed.values():
            listed.trade_gap(reason, ts_recv)

    def close(self, ts_recv: int) -> None:
        for listed in self.listed.values():
            listed.phase("closed", listed.writer.book.ts_event, ts_recv)

    def unmatched(self) -> list[str]:
        """Returns the requested names and patterns that no symbol of the venue has matched so far."""
        return [name.upper() for name in self._unmatched] if self._seen else []

    def unmatched_advice(self) -> list[str]:
        seen = sorted(self._seen)
        return [f"unknown symbol {name!r}; {suggest(name, seen)}" for name in self.unmatched()[:_SUGGESTIONS_MAX]]

    def _list(self, symbol: str, ts_recv: int) -> Listed:
        writer = self._publication.define(f"{self._venue}:{symbol}")
        if self._spellings.setdefault(canonical(symbol), symbol) != symbol:
            raise ValueError("another differs from it only in letter case")
        listed = self.listed[symbol] = Listed(writer, self.counters)
        if self.missing:
            listed.trade_gap(self.missing, ts_recv)
        return listed
