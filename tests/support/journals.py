"""A live source in virtual time that keeps a journal, and an application that watches it."""

from bookcast_core.freshness import SECOND
from bookcast_handler.files.capture import NOTES_FORMAT, Header
from bookcast_handler.files.capture_writer import CaptureWriter
from bookcast_handler.websocket.journal import JournalWriter
from bookcast_handler.websocket.live.source import Live
from support.venue_rig import STEP_NS, Rig

WANT = {"every_update": True, "bars": [1, 5, 60]}


class RigSource:
    """The rig's live source, under a handler on the virtual network."""

    kind = "live"

    def __init__(self, venue, journal, **faults):
        self.name, self.rig = venue, Rig(venue, rate=20, checked=False, **faults)
        self.rig.live = Live(venue, self.rig.live._venue, self.rig.symbols, self.rig, jitter=self.rig.live._jitter)
        self.rig.live.notes = JournalWriter(journal)
        self.running = True

    def start(self, publication, now_ns):
        self.publication = publication
        self.rig.live.start(publication, 0)
        self.due_ns = now_ns + SECOND // 2

    def step(self, now_ns):
        if now_ns >= self.due_ns:
            self.due_ns += STEP_NS
            if self.running:
                self.rig.run(STEP_NS / SECOND)
                sign = self.publication.sign_of_life  # the rig has a clock of its own
                self.publication.sign_of_life = sign and sign.replayed(self.rig.now, now_ns)
        return self.due_ns

    def status(self):
        return self.rig.live.status()


def watch(world, source):
    world.handler_of("h", source)
    world.relay("r", "h")
    application = world.application("c", "r", checked=False)
    application.subscribe("*", **WANT)
    return application


def new_journal(folder, venue, **options):
    return CaptureWriter(folder, Header(NOTES_FORMAT, venue), **options)
