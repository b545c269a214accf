"""A user's time is read in any unit and type, or refused by name."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bookcast_core.freshness import MS, SECOND
from bookcast_core.times import NUMBER_NS_MIN, format_time, read_time

T = 1_723_161_500 * SECOND  # 2024-08-08T23:58:20Z
MIDNIGHT = T + 100 * SECOND


class Timestamp(datetime):
    """Writes nanoseconds, as pandas does."""

    def isoformat(self):
        return super().isoformat(timespec="microseconds").replace("+", "789+")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0, 0),
        (1_723_161_500.123, T + 123 * MS),
        (1_723_161_500_123.5, T + 123_500_000),
        (1.7e12, 17 * 10**17),
        ("1.7e12", 17 * 10**17),
        (" 1723161500.123456789 ", T + 123_456_789),
        (Decimal("1723161500.1234567899999999999999999999999"), T + 123_456_789),
        (np.int32(1_723_161_500), T),
        (np.uint64(T + 1), T + 1),
        (np.float64(1_723_161_500.1), T + 100 * MS),
        (np.datetime64(T + 1, "ns"), T + 1),
        (np.datetime64("2024-08-09"), MIDNIGHT),
        (np.datetime64("2024-08-09T01", "h"), MIDNIGHT + 3600 * SECOND),
        (date(2024, 8, 9), MIDNIGHT),
        (datetime(2024, 8, 9, microsecond=5), MIDNIGHT + 5000),
        (datetime(2024, 8, 9, 2, tzinfo=timezone(timedelta(hours=2))), MIDNIGHT),
        (datetime(2024, 11, 3, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York")), 1_730_615_400 * SECOND),
        (Timestamp(2024, 8, 9, 0, 0, 0, 123_456, UTC), MIDNIGHT + 123_456_789),
        ("20240809", MIDNIGHT),
        ("20240808T235820", T),
        ("2024-W32-5", MIDNIGHT),
        ("2024-08-08 23:58:20 utc", T),
        ("2024-08-08t18:58:20,123456789-0500", T + 123_456_789),
        ("1969-12-31T23:59:59.5Z", -SECOND // 2),
    ],
)
def test_a_time_is_read_exactly(value, expected):
    found = read_time(value, "start")
    assert (found, type(found)) == (expected, int)


@pytest.mark.parametrize(
    "value",
    [
        *(True, False, np.True_, None, b"1723161500", [T], np.array([T]), Fraction(T), 1j, timedelta(1)),
        *(float("nan"), float("inf"), Decimal("sNaN"), "nan", np.datetime64("NaT", "ns"), np.timedelta64(T, "ns")),
        *(-1, -T, "-1723161500", 5, 2024, "2024", 20240809, 202408091430, "20240809143000", 17_231_615_000, 10**19),
        *(np.float32(1_723_161_500), Decimal("1e999999999"), "9" * 10**5, "", "noon", "14:30", "20240231"),
        *("2024-08-09T14:30.5", "2024-08-09-05:00", "2024-08-09T25:00", "2024-08-09T10:00+02:99", "08/09/2024"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_could_be_misread_is_refused_by_name(value):
    with pytest.raises(ValueError, match=r"^ts_event: .* is not a time: "):
        read_time(value, "ts_event")


def test_small_numbers_are_seconds_only_where_asked_and_never_when_they_spell_a_date():
    assert read_time("1800.5", "origin", small_seconds=True) == 1_800_500 * MS
    for value in (2024, "2024", 202408, 20240809, -1, 10**5000):
        with pytest.raises(ValueError, match=r"^origin: "):
            read_time(value, "origin", small_seconds=True)


@settings(derandomize=True)
@given(st.integers(NUMBER_NS_MIN, 2**63 - 1), st.sampled_from([1, 1000, MS, SECOND]))
def test_every_unit_and_spelling_gives_the_same_time(time_ns, unit):
    whole = time_ns // unit
    assert {read_time(each, "t") for each in (whole, str(whole), np.int64(whole))} == {whole * unit}
    exact = Decimal(time_ns) / unit, format_time(time_ns), np.datetime64(time_ns, "ns")
    assert {read_time(each, "t") for each in exact} == {time_ns}
