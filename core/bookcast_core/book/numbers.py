"""Exact numbers: an integer and a decimal exponent. Nothing here rounds or touches a float."""

import re
from collections.abc import Iterable
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Annotated, Final

from msgspec import Meta, Struct

DIGITS_MAX: Final = 60  # A number may have this many on each side of the point.
EXACT: Final = Context(prec=MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX)

BID: Final = 0
ASK: Final = 1

Exponent = Annotated[int, Meta(ge=-DIGITS_MAX, le=DIGITS_MAX)]
Number = tuple[int, Exponent]  # Its value is the mantissa, times ten to the exponent.

_multiply: Final = EXACT.multiply
_POWERS: Final = {exponent: Decimal(f"1e{exponent}") for exponent in range(-DIGITS_MAX, DIGITS_MAX + 1)}
_NUMBER: Final = re.compile(r"([-+]?)(?=\.?\d)(\d{0,120})(?:\.(\d{0,120}))?(?:[eE]([-+]?\d{1,3}))?", re.ASCII)


def parse(text: str) -> Number:
    """The one form of a decimal number, whatever its padding: the exponent is as near zero as it can be."""
    whole, _, fraction = text.partition(".")
    fraction = fraction.rstrip("0")
    if whole and (digits := whole + fraction).isdigit() and digits.isascii() and len(text) <= DIGITS_MAX:
        return int(digits), -len(fraction)  # Nearly every number goes this way, twice as fast as by the pattern.
    match = _NUMBER.fullmatch(text)
    if match is None:
        raise ValueError(f"{text[:40]!r} is not a decimal number")
    sign, whole, fraction, power = match.groups("")
    if power:
        return parse(format(Decimal(text), "f"))
    fraction = fraction.rstrip("0")
    if len(whole) > DIGITS_MAX or len(fraction) > DIGITS_MAX:
        raise ValueError(f"{text[:40]!r} has more than {DIGITS_MAX} digits on one side of the point")
    return int(f"{sign}0{whole}{fraction}"), -len(fraction)


def at_exponent(number: Number, exponent: int) -> int:
    """The mantissa of `number` at an exponent no larger than its own."""
    factor: int = 10 ** (number[1] - exponent)
    return number[0] * factor


def add(left: Number, right: Number) -> Number:
    if left[1] == right[1]:
        return left[0] + right[0], left[1]
    exponent = min(left[1], right[1])
    return at_exponent(left, exponent) + at_exponent(right, exponent), exponent


def to_decimal(number: Number) -> Decimal:
    return _multiply(number[0], _POWERS[number[1]])


class Scale(Struct, array_like=True, frozen=True, gc=False):
    """How an instrument's levels are written from one snapshot to the next.

    A level's key holds its side in the low bit and its distance from `origin` above that, so keys are
    short on the wire and, on either side, a higher key is a better price.
    """

    price_exponent: Exponent = 0
    size_exponent: Exponent = 0
    origin: int = 0

    def key(self, side: int, price: int) -> int:
        return self.keys((price,), (price,))[side]

    def keys(self, bids: Iterable[int], asks: Iterable[int]) -> list[int]:
        """The key of each bid's price, and then of each ask's."""
        bid_zero, ask_zero = -2 * self.origin, 2 * self.origin + 1
        return [bid_zero + 2 * price for price in bids] + [ask_zero - 2 * price for price in asks]

    def price(self, key: int) -> int:
        return self.origin - (key >> 1) if key & 1 else self.origin + (key >> 1)

    def level(self, key: int, size: int) -> tuple[Decimal, Decimal]:
        return _multiply(self.price(key), _POWERS[self.price_exponent]), _multiply(size, _POWERS[self.size_exponent])
