"""A book as the application sees it: a picture that never changes, turned into `Decimal` only where it is read."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import lru_cache
from typing import Any, Final, Literal, NamedTuple, overload

from bookcast_core.book.levels import Picture
from bookcast_core.book.numbers import ASK, BID, EXACT, Scale, parse, to_decimal
from bookcast_core.book.replica import State
from bookcast_core.freshness import FAR_FUTURE, SECOND
from bookcast_core.log import NEVER

Level = tuple[Decimal, Decimal]  # price and size
Amount = Decimal | int | str

_HALF: Final = Decimal("0.5")
_AVERAGE: Final = Context(prec=34)
_top_level: Final = lru_cache(4096)(Scale.level)  # most updates leave the best level as it was


def _exact(value: Amount, name: str) -> Decimal:
    if isinstance(value, float):
        raise TypeError(f"{name} must be a Decimal, an int or a string: the float {value!r} is not exact")
    return to_decimal(parse(str(value).strip()))


class Fill(NamedTuple):
    size: Decimal  # less than was asked for, if the levels run out
    cost: Decimal
    worst_price: Decimal | None

    @property
    def average_price(self) -> Decimal | None:
        """`cost / size` to 34 digits: the one figure here that cannot always be exact."""
        return _AVERAGE.divide(self.cost, self.size) if self.size else None


class Levels(Sequence[Level]):
    """One side, best first. It compares equal to a list or tuple of the same levels, and a slice is a list."""

    __slots__ = ("_picture", "_scale", "_side")

    def __init__(self, picture: Picture, side: int, scale: Scale) -> None:
        self._picture = picture
        self._side = side
        self._scale = scale

    def __len__(self) -> int:
        return self._picture.lengths[self._side]

    @overload
    def __getitem__(self, index: int) -> Level: ...
    @overload
    def __getitem__(self, index: slice) -> list[Level]: ...
    def __getitem__(self, index: int | slice) -> Level | list[Level]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        keys, sizes = self._picture.top[self._side]
        if not 0 <= index < len(keys):
            keys, sizes = self._picture.whole()[self._side]
        return self._scale.level(keys[~index], sizes[~index])

    def __iter__(self) -> Iterator[Level]:
        keys, sizes = self._picture.top[self._side]
        yield from map(self._scale.level, reversed(keys), reversed(sizes))
        if rest := len(self) - len(keys):
            keys, sizes = self._picture.whole()[self._side]
            yield from map(self._scale.level, reversed(keys[:rest]), reversed(sizes[:rest]))

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Levels | list | tuple) else NotImplemented

    def __repr__(self) -> str:
        return repr(list(self))

    def size_to(self, price: Amount) -> Decimal:
        """The total size at `price` and better."""
        limit, total = _exact(price, "price"), Decimal(0)
        for level_price, size in self:
            if level_price > limit if self._side == ASK else level_price < limit:
                break
            total = EXACT.add(total, size)
        return total

    def fill(self, size: Amount) -> Fill:
        """What taking `size` from this side would come to."""
        wanted = _exact(size, "size")
        if wanted <= 0:
            raise ValueError(f"size must be above zero, not {wanted}")
        filled, cost, worst = Decimal(0), Decimal(0), None
        for worst, available in self:
            taken = min(available, EXACT.subtract(wanted, filled))
            filled, cost = EXACT.add(filled, taken), EXACT.fma(worst, taken, cost)
            if filled == wanted:
                break
        return Fill(filled, cost, worst)

    def grouped(self, tick: Amount) -> list[Level]:
        """Levels summed into multiples of `tick`. Bids round down and asks up, so no price is flattered."""
        step = _exact(tick, "tick")
        if step <= 0:
            raise ValueError(f"tick must be above zero, not {step}")
        groups: dict[Decimal, Decimal] = {}
        for price, size in self:
            steps, rest = EXACT.divmod(price, step)  # towards zero
            group = EXACT.multiply(int(steps) + (rest > 0 if self._side == ASK else -(rest < 0)), step)
            groups[group] = EXACT.add(groups.get(group, 0), size)
        return list(groups.items())


@dataclass(slots=True)
class Proof:
    """Up to when, on the client's clock, something is known to be current."""

    clock: Callable[[], int]
    proved_ns: int = NEVER
    quiet_ns: int = 0  # for how long before that its source had given no sign of life


@dataclass(slots=True)
class PictureProof:
    """A picture shares its feed's proof for as long as it is the newest, and then keeps the last that it had."""

    proof: Proof
    interval_ns: int = 0
    last_ns: int = FAR_FUTURE  # the proof when it was replaced
    last_quiet_ns: int = 0

    @property
    def proved_ns(self) -> int:
        proved_ns = self.proof.proved_ns
        return proved_ns if proved_ns < self.last_ns else self.last_ns


@dataclass(slots=True, repr=False, eq=False)
class Book:
    instrument: str
    state: State
    reason: str | None  # why it is not live, naming the hop
    epoch: str | None
    seq: int
    updates: int  # How many updates there were since this instrument's last Book. It is 0 after a new start.
    ts_event: int
    ts_recv: int
    last_live: "Book | None"  # on a stale book: the old picture, for greying out
    _picture: Picture
    _scale: Scale
    _fields: dict[str, Any]
    _picture_proof: PictureProof

    @property
    def age(self) -> float:
        """Seconds since the venue's last sign of life that vouches for this picture. Infinite if none ever did."""
        picture_proof, proof = self._picture_proof, self._picture_proof.proof
        if picture_proof.proved_ns == NEVER:
            return math.inf
        quiet_ns = proof.quiet_ns if proof.proved_ns < picture_proof.last_ns else picture_proof.last_quiet_ns
        return (proof.clock() - picture_proof.proved_ns + quiet_ns + picture_proof.interval_ns) / SECOND

    @property
    def bids(self) -> Levels:
        return Levels(self._picture, BID, self._scale)

    @property
    def asks(self) -> Levels:
        return Levels(self._picture, ASK, self._scale)

    @property
    def best_bid(self) -> Level | None:
        keys, sizes = self._picture.top[BID]
        return _top_level(self._scale, keys[-1], sizes[-1]) if keys else None

    @property
    def best_ask(self) -> Level | None:
        keys, sizes = self._picture.top[ASK]
        return _top_level(self._scale, keys[-1], sizes[-1]) if keys else None

    @property
    def mid(self) -> Decimal | None:
        bid, ask = self.best_bid, self.best_ask
        return EXACT.multiply(EXACT.add(bid[0], ask[0]), _HALF) if bid and ask else None

    @property
    def spread(self) -> Decimal | None:
        bid, ask = self.best_bid, self.best_ask
        return EXACT.subtract(ask[0], bid[0]) if bid and ask else None

    @property
    def phase(self) -> str | None:
        """None until the venue has stated one."""
        return self._fields.get("phase")

    @property
    def last_price(self) -> Decimal | None:
        return to_decimal(self._fields["last"]) if "last" in self._fields else None

    @property
    def volume(self) -> Decimal:
        """Traded since the epoch began."""
        return to_decimal(self._fields.get("volume", (0, 0)))

    def average_fill_price(self, side: Literal["buy", "sell"], size: Amount) -> Decimal | None:
        """The average price that a taker of `size` would pay. None if the levels held cannot fill all of it."""
        if side not in ("buy", "sell"):
            raise ValueError(f"side must be 'buy' or 'sell', not {side!r}")
        fill = (self.asks if side == "buy" else self.bids).fill(size)
        return fill.average_price if fill.size == _exact(size, "size") else None

    def __repr__(self) -> str:
        if self.state == "stale":
            return f"Book({self.instrument} stale: {self.reason})"
        bid, ask = (f"{best[1]:f} @ {best[0]:f}" if best else "none" for best in (self.best_bid, self.best_ask))
        return f"Book({self.instrument} {self.state} seq={self.seq} bid={bid} ask={ask})"
