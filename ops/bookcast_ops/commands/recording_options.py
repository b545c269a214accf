"""The handler's options for bars and for recording."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Final, NamedTuple

import click
from msgspec.structs import asdict

from bookcast_core.archive.reader import Archive
from bookcast_core.archive.segments import is_archive
from bookcast_core.freshness import SECOND
from bookcast_core.protocol.wire import convert
from bookcast_core.tape.bars import INTERVALS_MAX, Rules, check_intervals
from bookcast_core.times import read_time
from bookcast_handler.files.archive_replay import ArchiveReplay
from bookcast_handler.files.capture import NOTES_FORMAT, Capture, Header
from bookcast_handler.files.capture_replay import Replay
from bookcast_handler.files.capture_writer import CaptureWriter
from bookcast_handler.publish.node import Source
from bookcast_handler.websocket.journal import JournalWriter
from bookcast_handler.websocket.live.source import Live, split_symbols
from bookcast_ops.commands.options import FILE, SECONDS, stacked

_OPTIONS: Final = [
    click.option("--bars", metavar="SECONDS,...", help="Intervals to build, or `none`.  [default: 1,60]"),
    click.option("--bar-origin", metavar="TIME", help="Any one boundary of the bars.  [default: 1970-01-01T00:00]"),
    click.option("--bar-grace", type=SECONDS, metavar="SECONDS", help="How long a bar waits.  [default: 2]"),
    click.option("--record", type=FILE, metavar="DIR", help="Write what the venue sends, as a capture."),
    click.option("--from", "start", metavar="TIME", help="Replay of an archive: begin here, such as 2026-03-01T14:30."),
]


class Recording(NamedTuple):
    bars: str | None
    bar_origin: str | None
    bar_grace: float | None
    record: Path | None
    start: str | None

    def replay(self, path: Path, symbols: Sequence[str], speed: float | None, start_after_ns: int) -> Source:
        if is_archive(path):
            archive = Archive(path, self.start, names=("--from", ""))
            return ArchiveReplay(archive, split_symbols(symbols), speed, start_after_ns)
        return Replay(Capture(path), symbols, speed, start_after_ns)

    def attach(self, source: Source, cleanup: ExitStack) -> Rules:
        """Begins any recording, and returns the rules of the bars. Raises ValueError or `CaptureError`."""
        if isinstance(source, ArchiveReplay):
            if (self.bars, self.bar_origin, self.bar_grace) != (None, None, None):
                raise ValueError("an archive's bars were built when it was recorded, and cannot be changed")
            rules = Rules(())
        elif self.start is not None:
            raise ValueError("--from is for an archive: a capture's books can only be built from its beginning")
        else:
            recorded = source.header.bars if isinstance(source, Replay) else None
            rules = self._rules(convert(recorded, Rules) if recorded else Rules())
        if self.record:
            if isinstance(source, Replay):
                header = Header(source.header.capture, source.name, source.header.symbols, asdict(rules))
                source.journal = cleanup.enter_context(closing(CaptureWriter(self.record, header)))
            elif isinstance(source, Live):
                header = Header(NOTES_FORMAT, source.name, list(source.symbols()), asdict(rules))
                source.notes = JournalWriter(cleanup.enter_context(closing(CaptureWriter(self.record, header))))
                cleanup.callback(source.notes.mark_hole)
            else:
                raise ValueError("--record is for WebSocket venues; `bookcast record` archives any feed")
        return rules

    def _rules(self, rules: Rules) -> Rules:
        fields = asdict(rules)
        if self.bars is not None:
            words = [word.lower().removesuffix("s") for word in split_symbols([self.bars])]
            try:
                intervals_ns = () if words == ["none"] else tuple(round(float(word) * SECOND) for word in words)
            except (ValueError, OverflowError):
                raise ValueError(f"--bars takes seconds, such as 1,60, or `none`; not {self.bars!r}") from None
            fields["intervals_ns"] = check_intervals(intervals_ns)
            if len(fields["intervals_ns"]) > INTERVALS_MAX:
                raise ValueError(f"bars are built at no more than {INTERVALS_MAX} intervals")
        if self.bar_origin is not None:
            fields["origin_ns"] = read_time(self.bar_origin, "--bar-origin", small_seconds=True)
        if self.bar_grace is not None:
            fields["grace_ns"] = round(self.bar_grace * SECOND)
        return convert(fields, Rules)


def recording_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds these options to a command, which receives them together as its `recording` argument."""

    @functools.wraps(command)
    def with_recording(**given: Any) -> None:
        command(recording=Recording(*(given.pop(name) for name in Recording._fields)), **given)

    return stacked(*_OPTIONS)(with_recording)
