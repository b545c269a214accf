"""One call at a time on a client, whatever the thread, and what becomes of a call that ends in an exception.

A call leaves its mark on the way in, and takes it away in the same instruction that returns its result. So a mark whose
frame is no longer running belongs to a call that gave the application nothing, and the next call undoes its journal.
A lock could not do this: releasing one takes code of its own, which an exception can skip or follow.

CPython switches threads and runs signal handlers only at a call or a backward jump. So the lines here that test and
change the mark have neither.
"""

import sys
import time
from threading import get_ident
from types import FrameType
from typing import TYPE_CHECKING, Final, Literal

from bookcast._calls.undo import Journal

_PAUSE_SECONDS: Final = 0.0002
_PATIENCE_SECONDS: Final = 10
_RESUMABLE: Final = 0x20 | 0x80 | 0x200  # the code flags of generators and coroutines

# The outermost frame of the call, its thread, whether it is sure to end soon, and its journal.
Mark = tuple[FrameType, int, bool, Journal]


class Calls(list[Mark]):
    """Holds the mark of the call in progress, if there is one."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def end(self) -> Literal[True]: ...

    else:
        # Write `return calls.end and result`. The getter is in C, so no exception can come between the two.
        end = property(list.pop)

    def take_over(self, mark: Mark, *, patient: bool) -> Journal | None:
        """Put a mark in place of another call's. Returns the journal that it inherits, or None if that call goes on.

        It waits for a call in another thread that will end soon, and with `patient` for any in another thread.
        """
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < give_up:
            other = self[0] if self else None
            if other is mark:
                return mark[3]
            running = other is not None and _is_running(other)
            if running is False:
                heir = [(*mark[:3], other[3]) if other else mark]
                self[:] = heir if (self[0] if self else None) is other else self
                if (self[0] if self else None) is heir[0]:
                    return heir[0][3]
            elif running and other and (other[1] == get_ident() or not (other[2] or patient)):
                break
            else:
                time.sleep(_PAUSE_SECONDS)
        return None


def _is_running(mark: Mark) -> bool | None:
    """None if the thread moved on while its stack was being read."""
    frame = sys._current_frames().get(mark[1])
    while frame is not None:
        if frame is mark[0]:
            return True
        caller = frame.f_back
        if caller is None and frame.f_code.co_flags & _RESUMABLE and mark[1] != get_ident():
            return None
        frame = caller
    return False
