"""Tracks each of a feed's lines: its progress, its delay behind the other, and whether it is alive."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Final

from bookcast_core.freshness import SECOND
from bookcast_core.log import NEVER
from bookcast_core.metering.meters import Histogram

HEARTBEAT_NS: Final = SECOND  # both venues use this interval
SILENCE_NS: Final = 3 * HEARTBEAT_NS

_REMEMBERED_PACKETS: Final = 16_384


@dataclass(slots=True, eq=False)
class Line:
    name: str
    packets: int = 0
    wins: int = 0  # messages that this line brought before the other
    heard_ns: int = NEVER
    end: int = 0  # the number after the highest that it has carried in this session
    firm_end: int = 0  # like `end`, but it ignores a jump in numbers until another packet continues from there
    sent_ns: int = 0  # the latest send time among its packets
    astray_since_ns: int | None = None  # when it began to carry only old numbers or old sessions


class Lines:
    def __init__(self, count: int) -> None:
        self.all = [Line(name) for name in "AB"[:count]]
        self._skew = Histogram()
        self._firsts: list[int] = []  # the first number of each packet that arrived ahead of its copy
        self._leaders: list[tuple[int, int, Line]] = []  # each such packet's end, arrival time and line

    def led(self, line: Line, first: int, stop: int, now_ns: int) -> None:
        """Notes that `line` was the first to bring the numbers from `first` up to `stop`."""
        if len(self._firsts) == 2 * _REMEMBERED_PACKETS:
            del self._firsts[:_REMEMBERED_PACKETS], self._leaders[:_REMEMBERED_PACKETS]
        self._firsts.append(first)
        self._leaders.append((stop, now_ns, line))

    def followed(self, line: Line, number: int, now_ns: int) -> None:
        """Measures the skew between the lines, if the other line brought `number` earlier."""
        if index := bisect_right(self._firsts, number):
            stop, arrived_ns, leader = self._leaders[index - 1]
            if number < stop and leader is not line:
                self._skew.add(now_ns - arrived_ns)

    def restart(self) -> None:
        self._firsts.clear()
        self._leaders.clear()
        for line in self.all:
            line.end, line.firm_end, line.astray_since_ns = 0, 0, None

    def silent(self, now_ns: int) -> list[Line]:
        return [line for line in self.all if now_ns - line.heard_ns >= SILENCE_NS]

    def figures(self) -> dict[str, int]:
        figures = self._skew.figures_ns("line_skew")
        for line in self.all:
            name = f"line_{line.name.lower()}"
            figures |= {f"{name}_packets": line.packets, f"{name}_wins": line.wins}
        return figures
