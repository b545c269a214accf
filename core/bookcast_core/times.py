"""Reads a time that a user gives, as nanoseconds since 1970. What could be misread is refused."""

import re
from datetime import UTC, date, datetime, timedelta
from decimal import Context, Decimal
from typing import Final, SupportsFloat

from bookcast_core.freshness import MS, SECOND

Time = SupportsFloat | str | date

# A number must fall between 1980 and 2286. That span is far less than a factor of 1,000, so only one unit can fit, and
# digits that spell a date, such as 202408091430, fit none.
NUMBER_NS_MIN: Final = 315_532_800 * SECOND
_NUMBER_NS_MAX: Final = 10**10 * SECOND
_UNITS: Final = [(unit, NUMBER_NS_MIN // unit, _NUMBER_NS_MAX // unit) for unit in (1, 1000, MS, SECOND)]

_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_EXACT: Final = Context(prec=80)
_YEAR_OR_DATE: Final = re.compile(r"(19[7-9]\d|2[01]\d\d)((0[1-9]|1[0-2])([0-3]\d)?)?")
_NUMBER: Final = re.compile(r"[+-]?(\d{1,40}(\.\d{0,40})?|\.\d{1,40})(E[+-]?\d{1,3})?", re.ASCII)

# `datetime.fromisoformat` alone would drop nanoseconds, read 14:30.5 as half a second, and take a zone for a time.
_ISO: Final = re.compile(
    r"""(?P<day>\d{4}-\d\d-\d\d | \d{8} | \d{4}-?W\d\d(-?\d)?)
    ([T_ ] (?P<clock>\d\d(:?\d\d(:?\d\d([.,](?P<fraction>\d{1,40}))?)?)?)
    [ ]? (Z | UTC | (?P<zone>[+-]\d\d(:?[0-5]\d){0,2}))? )?""",
    re.ASCII | re.VERBOSE,
)


def read_time(value: object, name: str, *, small_seconds: bool = False) -> int:
    """Takes seconds, ms, µs or ns as any number or its text, a date, a datetime, a `datetime64`, or ISO 8601 text.

    A time with no zone is in UTC. A float means its shortest decimal form. Zero is 1970 in every unit. A calendar time
    may be in any year, so a caller that stores the result checks its range. With `small_seconds`, a number from before
    1980 is seconds. Anything else raises a `ValueError` that begins with `name`.
    """
    try:
        if type(value) is int:
            return _from_number(value, small_seconds)
        return _from_other(value, small_seconds)
    except ValueError as error:
        shown = "a huge number" if isinstance(value, int) and value.bit_length() > 200 else f"{value!r:.60}"
        raise ValueError(f"{name}: {shown} is not a time: {error}") from None


def format_time(time_ns: int) -> str:
    """ISO 8601 in UTC, which `read_time` reads back exactly. A time past the calendar's ends is shown as a number."""
    seconds, fraction = divmod(time_ns, SECOND)
    try:
        whole = (_EPOCH + timedelta(seconds=seconds)).isoformat().removesuffix("+00:00")
    except OverflowError:
        return f"{time_ns} ns"
    return f"{whole}{f'.{fraction:09d}'.rstrip('0').rstrip('.')}Z"


def _from_other(value: object, small_seconds: bool) -> int:
    if isinstance(value, date):
        return _from_iso(value.isoformat())  # a pandas Timestamp writes its nanoseconds here
    if isinstance(value, str):
        text = value.strip().upper()
        if _NUMBER.fullmatch(text) and not (len(text) == 8 and _YEAR_OR_DATE.fullmatch(text)):
            return _from_number(Decimal(text), small_seconds)
        return _from_iso(text)
    dtype = getattr(value, "dtype", None) if getattr(value, "shape", None) == () else None
    kind = getattr(dtype, "kind", None)
    if kind == "M":
        return _from_iso(str(value))
    if kind == "f" and getattr(dtype, "itemsize", 0) < 8:
        raise ValueError("a float of under 64 bits cannot tell one minute from the next")
    if kind in ("i", "u", "f") or isinstance(value, float | Decimal):
        return _from_number(Decimal(str(value)), small_seconds)
    if isinstance(value, int) and not isinstance(value, bool):
        return _from_number(int(value), small_seconds)
    raise ValueError(f"give a number, a datetime or ISO 8601 text, not a {type(value).__name__}")


def _from_number(number: int | Decimal, small_seconds: bool) -> int:
    if isinstance(number, Decimal) and not number.is_finite():
        raise ValueError("it is not a finite number")
    for unit, low, high in _UNITS:
        if low <= number < high:
            return number * unit if isinstance(number, int) else int(_EXACT.multiply(number, unit))
    if number == 0:
        return 0
    if 0 < number < NUMBER_NS_MIN // SECOND:
        if _YEAR_OR_DATE.fullmatch(str(number)):
            raise ValueError("it looks like a year or a date; write one as 2026-03-01")
        if small_seconds:
            return int(_EXACT.multiply(number, SECOND))
    raise ValueError("as seconds, ms, µs or ns since 1970, it falls in no year from 1980 to 2286")


def _from_iso(text: str) -> int:
    match = _ISO.fullmatch(text)
    if match is None:
        raise ValueError("write one as 2026-03-01T14:30:00, or as seconds, ms, µs or ns since 1970")
    day = date.fromisoformat(match["day"])
    moment = datetime.fromisoformat(f"{day}T{match['clock'] or '00'}{match['zone'] or 'Z'}").replace(microsecond=0)
    return (moment - _EPOCH) // timedelta(seconds=1) * SECOND + int((match["fraction"] or "")[:9].ljust(9, "0"))
