"""The three outputs of `bookcast watch`: a ladder and tape, JSON lines, and plain lines for a pipe."""

import dataclasses
import json
import math
import re
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from itertools import zip_longest
from typing import Any, Final, Self, cast

from rich import box
from rich.columns import Columns
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from bookcast import Book, Event, Notice, Trade
from bookcast_ops.runtime.logs import printable

_FRAME_SECONDS: Final = 0.1
_TAPE_ROWS: Final = 8
_LADDER_WIDTH: Final = 58
_STATE_STYLES: Final = {"live": "green", "partial": "yellow", "stale": "bold white on red"}
_BOOK_FIELDS = ("instrument", "state", "reason", "phase", "epoch", "seq", "ts_event", "ts_recv", "last_price", "volume")


@cache
def _layout(kind: Any) -> tuple[str, Sequence[str]]:
    """An event's `type`, and the attributes that are printed as they are."""
    names = _BOOK_FIELDS if kind is Book else [field.name for field in dataclasses.fields(kind)]
    return re.sub(r"(?<=.)(?=[A-Z])", "_", kind.__name__).lower(), names


def as_fields(event: Event) -> dict[str, Any]:
    kind, names = _layout(cast(Any, type(event)))
    fields: dict[str, Any] = {"type": kind} | {name: getattr(event, name) for name in names}
    if isinstance(event, Book):
        fields["age"] = round(age, 6) if math.isfinite(age := event.age) else None
        for name, side in (("bids", event.bids), ("asks", event.asks)):
            fields[name] = [(_plain(price), _plain(size)) for price, size in side]
    return fields


def _plain(number: Decimal) -> str:
    """Formats a number with no exponent. `str` is twice as fast, and uses an exponent only for a tiny number."""
    return f"{number:f}" if "E" in (text := str(number)) else text


def describe(event: Event) -> str:
    match event:
        case Trade():
            return f"{event.instrument} trade {event.side or '-'} {event.size:f} @ {event.price:f} (id {event.id})"
        case Notice():
            return event.message
        case _:
            return repr(event)


class Output(AbstractContextManager["Output"]):
    """Plain lines."""

    def __exit__(self, *_: object) -> None:
        pass

    def show(self, events: list[Event]) -> None:
        sys.stdout.write("".join([self.line(event) + "\n" for event in events]))
        sys.stdout.flush()

    def line(self, event: Event) -> str:
        return printable(describe(event))


class JsonLines(Output):
    """Prints a JSON object for each event. Prices and sizes are strings, so that they stay exact."""

    def __init__(self) -> None:
        self._encode = json.JSONEncoder(default=_plain, separators=(",", ":"), check_circular=False).encode

    def line(self, event: Event) -> str:
        return self._encode(as_fields(event))


class Screen(Output):
    """Ladders for as many instruments as fit; for more than that, a line each."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._books: dict[str, Book] = {}
        self._tape: deque[Event] = deque(maxlen=_TAPE_ROWS)
        self._notices: deque[Notice] = deque(maxlen=2)
        self._news: Notice | None = None  # the last connection notice, kept until a book is no longer stale
        self._console = Console()
        self._live = Live(console=self._console, screen=True, auto_refresh=False)
        self._drawn = 0.0

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Book):
                self._books[event.instrument] = event
                self._news = self._news if event.state == "stale" else None
            elif isinstance(event, Notice) and event.kind in ("unmatched", "not_entitled"):
                self._notices.append(event)
            elif isinstance(event, Notice):
                self._news = event
            else:
                self._tape.append(event)
        if time.monotonic() - self._drawn >= _FRAME_SECONDS:
            self._drawn = time.monotonic()
            self._live.update(self.render(*self._console.size), refresh=True)

    def render(self, width: int, height: int) -> RenderableType:
        books = [self._books[name] for name in sorted(self._books)]
        tape_rows = min(_TAPE_ROWS, height // 4)
        room = height - tape_rows - 4
        ladder_rows = math.ceil(len(books) / max(1, width // _LADDER_WIDTH)) or 1
        depth = min(self._depth, room // ladder_rows - 3)
        body = Columns([_ladder(book, depth) for book in books]) if depth >= min(3, self._depth) else _list(books, room)
        notices = [
            Text(printable(notice.message), "cyan", no_wrap=True) for notice in (*self._notices, self._news) if notice
        ]
        return Group(*notices, body, _tape(list(self._tape)[::-1][:tape_rows]))


def _number(value: Decimal | None) -> str:
    return "" if value is None else f"{value:f}"


def _status(book: Book) -> Text:
    phase = f" ({printable(book.phase)})" if book.phase else ""
    return Text.assemble((book.state, _STATE_STYLES[book.state]), phase)


def _table(*headings: str, **options: Any) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, **options)
    for heading in headings:
        table.add_column(heading, justify="left" if heading in ("instrument", "state") else "right", no_wrap=True)
    return table


def _ladder(book: Book, depth: int) -> Table:
    title = Text.assemble((printable(book.instrument), "bold"), " ", _status(book))
    caption = Text(printable(book.reason)) if book.reason else None
    table = _table("size", "bid", "ask", "size", title=title, caption=caption, width=_LADDER_WIDTH - 2)
    shown = book.last_live or book
    bid_style, ask_style, size_style = ("bright_black",) * 3 if book.state == "stale" else ("green", "red", "")
    for bid, ask in zip_longest(shown.bids[:depth], shown.asks[:depth], fillvalue=(None, None)):
        cells = (bid[1], size_style), (bid[0], bid_style), (ask[0], ask_style), (ask[1], size_style)
        table.add_row(*(Text(_number(value), style) for value, style in cells))
    return table


def _list(books: list[Book], room: int) -> Table:
    hidden = len(books) - (room - 3)
    caption = f"and {hidden} more: narrow the pattern to see them" if hidden > 0 else None
    table = _table("instrument", "bid", "ask", "last", "state", caption=caption)
    for book in books[: max(room - 3, 1)]:
        prices = [best and best[0] for best in (book.best_bid, book.best_ask)] + [book.last_price]
        status = Text.assemble(_status(book), f" {printable(book.reason)[:60]}" if book.reason else "")
        table.add_row(Text(printable(book.instrument)), *map(_number, prices), status)
    return table


def _tape(events: list[Event]) -> Group:
    lines = [Text("")]
    for event in events:
        if isinstance(event, Trade):
            moment = datetime.fromtimestamp(event.ts_event // 1_000_000 / 1000, UTC).strftime("%H:%M:%S.%f")[:-3]
            deal = f"{event.side or '':<4} {event.size:>16f} @ {event.price:f}"
            text = f"{moment}Z  {printable(event.instrument):<22} {deal}"
            lines.append(Text(text, {"buy": "green", "sell": "red", None: ""}[event.side], no_wrap=True))
        else:
            lines.append(Text(printable(describe(event)), "yellow", no_wrap=True))
    return Group(*lines)
