"""The feeds that a client has met, and how far each is proved current."""

from collections.abc import Callable

from bookcast._books.book import Proof
from bookcast._books.tracked import Stream
from bookcast._calls.undo import Journal
from bookcast._mailbox import Mailbox
from bookcast_core.protocol.replies import DataHeader, FeedRecord
from bookcast_core.tape.cursor import Origin


class Feeds:
    def __init__(self, mailbox: Mailbox, clock: Callable[[], int], journal: Journal) -> None:
        self.relay = ""
        self.streams: dict[int, Stream] = {}  # Those of this connection, by the relay's number for the feed.
        self.old_streams: list[Stream] = []  # These have ended, but may still vouch for books that have not moved on.
        self.known: dict[str, Origin] = {}  # Every feed that has been met, by name.
        self.no_feed: str | None = None  # Why the relay has no feed at all.
        self.unreached: str | None = None  # Why it may lack some.
        self._mailbox = mailbox
        self._clock = clock
        self._journal = journal

    def take(self, record: FeedRecord) -> None:
        news, number = record.news, record.number
        name, fault, origin = news.name, news.fault, Origin(news.source, news.epoch)
        self.unreached, self.no_feed = news.unreached, fault if number is None else None
        if number is None:
            self._mailbox.notify("no_feed", fault or "the relay has no feed")
            return
        stream = self.streams.get(number)
        if stream is None or stream.epoch != origin.epoch:
            if stream:
                self._end(stream, f"relay {self.relay}: the feed's new epoch does not have this instrument, or not yet")
            stream = self.streams[number] = Stream(name, origin.epoch, origin, Proof(self._clock))
        known = self.known.setdefault(name, origin)
        if known.source == "live" != origin.source:
            stream.barred = True
            fault = f"relay {self.relay}: its {name} is a {origin.source}, and cannot stand in for live"
        elif known.epoch != origin.epoch:
            self._journal.append((self.known.update, {name: known}))
            self.known[name] = origin
            self._mailbox.notify("epoch_change", f"feed {name} has a new epoch, {origin.epoch}; rebuilding its books")
        if fault != stream.fault:
            stream.fault = fault
            self._mailbox.notify("feed_fault" if fault else "feed_recovered", fault or f"feed {name} is current again")

    def prove(self, header: DataHeader, sent_ns: int) -> None:
        """Call it only once all of a message is applied, so that its proof never covers a picture that it replaced."""
        for number, stream in self.streams.items():
            if (proof := header.proof(number, sent_ns)) and proof[0] > stream.proof.proved_ns:
                stream.proof.proved_ns, stream.proof.quiet_ns = proof

    def end_all(self, cause: str, *, silent: bool) -> None:
        """The connection is lost. If the relay went silent, its books are stale now, whatever their age."""
        for stream in self.streams.values():
            stream.condemned |= silent
            self._end(stream, cause)
        for stream in self.old_streams if self.streams or self.no_feed else ():
            stream.ended, stream.severed = cause, True  # The older ones too have been waiting for this connection.
        self.streams, self.no_feed, self.unreached = {}, None, None

    def frozen(self, stream: Stream) -> Stream:
        """A stream whose proof stays where this one's is now. The instruments of one message share it."""
        cause, proof = f"relay {self.relay}: catching up after a change of subscription", stream.proof
        still = Stream(stream.name, stream.epoch, stream.origin, Proof(self._clock, proof.proved_ns, proof.quiet_ns))
        still.expired = stream.expired
        for old in self.old_streams[-1:]:
            if (old.epoch, old.proof, old.ended, old.expired) == (still.epoch, still.proof, cause, still.expired):
                return old
        self._end(still, cause)
        return still

    def _end(self, stream: Stream, cause: str) -> None:
        self.old_streams.append(stream)
        stream.ended, stream.by_id = cause, {}
