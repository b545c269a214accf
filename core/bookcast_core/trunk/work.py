"""Long work, spread over turns.

A job is a generator. Before each step it yields what the step will cost, in rough microseconds. Costs are counted and
not timed, so a test in virtual time sees the same turns as production does.
"""

from collections.abc import Generator, Iterator
from typing import Final

Steps = Generator[int, None, None]

TURN_COST: Final = 16_000
BYTES_PER_COST: Final = 40  # One unit of cost decodes and applies this many bytes of records.
PART_BYTES: Final = 64 << 10


class Job:
    __slots__ = ("_next_cost", "_steps")

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._next_cost = 0

    def run(self, allowance: int) -> bool:
        """True once it is finished. A step that costs more than a whole allowance gets a turn to itself."""
        spent = self._next_cost
        for cost in self._steps:
            if spent and spent + cost > allowance:
                self._next_cost = cost
                return False
            spent += cost
        return True


def parts(records: list[bytes], size: int) -> Iterator[tuple[list[bytes], int]]:
    """Records of `size` bytes in all, halved until each part is small or is one record. Each comes with its size."""
    if size <= PART_BYTES or len(records) < 2:
        yield records, size
        return
    first, second = records[: len(records) // 2], records[len(records) // 2 :]
    first_size = sum(map(len, first))
    yield from parts(first, first_size)
    yield from parts(second, size - first_size)
