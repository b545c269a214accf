"""A live venue as a handler's source."""

import logging
import random
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any, Final

from bookcast_core.book.replica import REMOVED
from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol.records import NAME_CHARACTERS_MAX
from bookcast_core.protocol.subscription import canonical, suggest
from bookcast_handler.publish.publication import JITTER_NS, Publication, SignOfLife
from bookcast_handler.venue import Adapter, Listing
from bookcast_handler.websocket.journal import JournaledMarket, JournalWriter
from bookcast_handler.websocket.live.connection import Connection
from bookcast_handler.websocket.live.context import Context
from bookcast_handler.websocket.live.followed import Followed, Task
from bookcast_handler.websocket.live.liveness import SILENT
from bookcast_handler.websocket.live.ports import Transport
from bookcast_handler.websocket.live.rest import Directory, Rest
from bookcast_handler.websocket.live.scheduler import RequestScheduler
from bookcast_handler.websocket.market import Market
from bookcast_handler.websocket.tape import HELD_MAX

SYMBOLS_MAX: Final = 4096

_SUGGESTIONS_MAX: Final = 10  # each one searches the venue's whole list, while the books wait
_TICK_NS: Final = 100 * MS
_SILENCE_MARGIN_NS: Final = SECOND  # the longest that one silent connection may add to the age of the others' books
_INPUTS_PER_TURN: Final = 256
_BYTES_PER_TURN: Final = 256 << 10

log = logging.getLogger("bookcast.handler")


def split_symbols(texts: Iterable[str]) -> list[str]:
    """Splits lists of symbols as people type or paste them, at spaces, commas and line ends."""
    return [word for text in texts for word in text.replace("\ufeff", " ").replace(",", " ").split()]


class Live:
    kind = "live"

    def __init__(
        self,
        name: str,
        venue: type[Adapter],
        symbols: Iterable[str],
        transport: Transport,
        *,
        stream_url: str | None = None,
        rest_url: str | None = None,
        jitter: random.Random | None = None,
    ) -> None:
        self.name = name
        self.notes: JournalWriter | None = None  # where to record; set it before the start
        self._venue = venue
        self._access = replace(
            venue.access, stream_url=stream_url or venue.access.stream_url, rest_url=rest_url or venue.access.rest_url
        )
        self._transport = transport
        self._jitter = jitter or random.Random()
        self._wanted: dict[str, str] = {}  # this and the next two are keyed by canonical symbol
        self._followed: dict[str, Followed] = {}
        self._refused: dict[str, str] = {}
        self._shards: list[list[Connection]] = []  # each carries some of the symbols, on every route
        self._connections: list[Connection] = []  # of all the shards
        self._attempts = 0
        self._changed = False
        self._tick_ns = 0
        self._alerts: list[str] = []
        self.set_symbols(symbols)

    def start(self, publication: Publication, now_ns: int) -> None:
        self.market = Market(self.name, self._venue.sequencing, publication, open_ended=False)
        journaled = JournaledMarket(self.market, self._venue, self.notes)
        self._context = Context(self._transport, self.market, journaled, self._venue(), self._access, self._jitter)
        self._rest = Rest(self._context)
        self._directory = Directory(self._context, self._rest)
        self._scheduler = RequestScheduler(self._context, self._rest)
        self._publication = publication
        self._tick_ns = now_ns

    def set_symbols(self, symbols: Iterable[str]) -> None:
        """Follow just these, from the next step on. Raises ValueError, with nothing changed, for an impossible list."""
        wanted = {canonical(word): word for word in split_symbols(symbols)}
        if len(wanted) > SYMBOLS_MAX:
            raise ValueError(f"a handler follows at most {SYMBOLS_MAX:,} symbols")
        for word in wanted.values():
            if not (len(word) < NAME_CHARACTERS_MAX - len(self.name) and word.isprintable()):
                raise ValueError(f"{word!r:.60} is not a symbol")
        self._wanted, self._changed = wanted, True

    def symbols(self) -> dict[str, str | None]:
        """Maps each requested symbol to None if it is followed, "" if that is undecided, or else why it is not."""
        names = self._wanted | {key: each.name for key, each in self._followed.items() if key in self._wanted}
        return {name: None if key in self._followed else self._refused.get(key, "") for key, name in names.items()}

    def step(self, now_ns: int) -> int:
        context, transport = self._context, self._transport
        context.now_ns, context.wall_ns = now_ns, transport.wall_ns()
        room = _BYTES_PER_TURN
        while (waiting := transport.peek()) and room > 0:
            item = transport.pop()
            room -= max(len(item.data), _BYTES_PER_TURN // _INPUTS_PER_TURN)
            if receiver := context.receivers.get(item.id):
                receiver(item)
        context.read_ns = min(now_ns, waiting.arrived_ns) if waiting else now_ns
        if ticking := now_ns >= self._tick_ns:
            self._tick_ns = now_ns + _TICK_NS
            self._tick()
        self._publication.sign_of_life = _books_heard(self._connections, self._context.quiet_ns)
        if ticking or self.market.clock.busy:
            self._move_bars(min(context.wall_ns, waiting.ts_recv) if waiting else context.wall_ns)
        self._scheduler.request()
        return context.read_ns if waiting or self.market.clock.busy else self._tick_ns

    def status(self) -> dict[str, Any]:
        queue = {"pushbacks": self._transport.pushbacks, "queue_fill": self._transport.fill()}
        faults = {"unrecorded": self.notes.journal.dropped if self.notes else 0, "alerts": self._alerts}
        return asdict(self.market.counters) | asdict(self._context.counters) | queue | faults

    def _move_bars(self, ts_recv: int) -> None:
        context, sign = self._context, self._publication.sign_of_life
        silence = (context.read_ns - sign.heard_ns, sign.fault) if sign else None
        context.journaled.tick(ts_recv, _tapes_heard(self._connections, ts_recv), self._context.quiet_ns, silence)

    def _tick(self) -> None:
        directory = self._directory
        if directory.attempts and (self._changed or directory.attempts != self._attempts):
            self._reconcile()
        directory.tick()
        connections = self._connections = [connection for shard in self._shards for connection in shard]
        self._context.quiet_ns = self._access.quiet_ns(len(connections))
        _mark_silent_connections(connections, self._context.quiet_ns, self._context.read_ns)
        self._scheduler.tick(connections)
        for connection in sorted(connections, key=lambda each: each.written_ns):  # take turns at the shared budget
            connection.tick()
        alerts = [*self._refused.values(), *directory.alerts(), *self._rest.alerts()]
        alerts += [alert for connection in connections for alert in connection.alerts()]
        alerts += self.notes.journal.alerts() if self.notes else []
        if self._transport.fill() > 0.5:
            alerts.append("the queue from the venue is over half full; when it is full, reading waits")
        alerts += [
            f"{each.name}: the queue of trades behind a hole is over half full"
            for each in self._followed.values()
            if len(each.tape.held) > HELD_MAX // 2
        ]
        for alert in sorted(set(alerts).difference(self._alerts)):
            log.warning("alert: %s", alert)
        self._alerts = alerts

    def _reconcile(self) -> None:
        """Bring what is followed into line with what is wanted and what the venue lists."""
        directory, listings = self._directory, self._directory.listings
        fresh, self._attempts, self._changed = directory.attempts != self._attempts, directory.attempts, False
        self._refused = {key: why for key, why in self._refused.items() if key in self._wanted}
        self._drop([key for key in self._followed if key not in self._wanted], REMOVED)
        self._drop([key for key in self._followed if listings and key not in listings], "the venue does not list it")
        added = []
        for key, word in self._wanted.items():
            if key in listings or not listings:
                added += self._follow(key, listings.get(key) or Listing(word.upper()))
            elif key in self._refused:
                continue
            elif fresh:
                self._refused[key] = f"{self.name} has no symbol {word!r}"
                if len(self._refused) <= _SUGGESTIONS_MAX:
                    self._refused[key] += f"; {suggest(word, [each.symbol for each in listings.values()])}"
            else:
                directory.refresh_soon()
        self._place(added)

    def _follow(self, key: str, listing: Listing) -> list[Followed]:
        try:
            symbol = self._context.journaled.listing(listing, self._context.wall_ns)
        except ValueError as error:
            self._refused[key] = str(error)
            return []
        self._refused.pop(key, None)
        if key in self._followed:
            return []
        self._followed[key] = Followed(listing.symbol, symbol)
        return [self._followed[key]]

    def _place(self, added: list[Followed]) -> None:
        access, index = self._access, 0
        while added:
            if index == len(self._shards):
                self._shards.append([Connection(self._context, index + 1, path) for path in access.routes])
            room = access.symbols_per_connection - len(self._shards[index][0].symbols)
            for connection in self._shards[index] if room else ():
                connection.add(added[:room])
            added, index = added[room:], index + 1

    def _drop(self, keys: list[str], reason: str) -> None:
        wall_ns = self._context.wall_ns
        for shard in self._shards:
            if leaving := [self._followed[key] for key in keys if key in shard[0].symbols]:
                for connection in shard:
                    connection.remove(leaving)
        self._context.journaled.interrupt(reason, wall_ns, keys)
        for key in keys:
            followed = self._followed.pop(key)
            followed.book_task, followed.tape_task = Task(), Task()
            self._context.journaled.doubt(followed.name, reason, wall_ns)


def _books_heard(connections: Sequence[Connection], quiet_ns: int) -> SignOfLife | None:
    """A feed has only one age, so use the quietest connection whose books are not already marked stale."""
    heard = [(each, last.heard_ns) for each in connections if (last := each.last_liveness) and "book" in each.channels]
    if sound := [heard_ns for each, heard_ns in heard if each.healthy]:
        return SignOfLife(min(sound), quiet_ns, SILENT)
    if not heard:
        return None
    latest, heard_ns = max(heard, key=lambda pair: pair[1])
    return SignOfLife(heard_ns, quiet_ns, latest.fault or SILENT)


def _tapes_heard(connections: Sequence[Connection], ts_recv: int) -> int:
    """Returns the `ts_recv` up to which all open connections are heard. A lost one's tapes are in doubt anyway."""
    livenesses = [each.liveness for each in connections if "trades" in each.channels]
    return min([ts_recv, *(liveness.heard_ts_recv for liveness in livenesses if liveness)])


def _mark_silent_connections(connections: Sequence[Connection], quiet_ns: int, now_ns: int) -> None:
    """Marks a connection silent early if another is alive, so that it does not age the other's books too."""
    livenesses = [each.liveness for each in connections if each.liveness and "book" in each.channels]
    if any(now_ns - liveness.heard_ns <= quiet_ns + JITTER_NS for liveness in livenesses):
        for liveness in livenesses:
            if now_ns - liveness.heard_ns >= quiet_ns + _SILENCE_MARGIN_NS:
                liveness.declare_silent(now_ns)
