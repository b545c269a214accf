"""Passes on what each feed's mirror has just taken, and keeps the directory in step with the feeds."""

import logging
from collections.abc import Iterable
from typing import Final

from bookcast_core.book.replica import Replica
from bookcast_core.feed import Instrument
from bookcast_core.protocol.replies import FromFeed
from bookcast_core.protocol.subscription import canonical
from bookcast_core.protocol.wire import pack
from bookcast_core.trunk.copy import MirroredInstrument
from bookcast_core.trunk.failover import Slot
from bookcast_core.trunk.mirror import Mirror
from bookcast_relay.catchup.deltas import NetDeltas
from bookcast_relay.chores import Chore, Series
from bookcast_relay.fanout.channel import Channel, Listing
from bookcast_relay.fanout.delivery import Delivery
from bookcast_relay.fanout.directory import Directory
from bookcast_relay.fanout.proof import proved, replaced
from bookcast_relay.session.state import Attachment, Outboxes, SessionChannel, SessionListing

_CLOSED_COST: Final = 3

log = logging.getLogger("bookcast.relay")


class Sweep:
    def __init__(self, delivery: Delivery, directory: Directory) -> None:
        self.adopting = 0  # Counts the epochs whose instruments are still being listed.
        self.conflicts: dict[int, str] = {}  # For each slot, this names the first instrument that two feeds claim.
        self._listings: dict[int, SessionListing] = {}  # by slot
        self._bars_closed: dict[int, object] = {}  # by slot
        self._changes = Series(delivery.upkeep)  # Changes to the directory run one at a time, in order.
        self._closings: dict[int, Series] = {}  # by slot
        self._delivery = delivery
        self._directory = directory

    def sweep(self, number: int, mirror: Mirror) -> None:
        """Sessions that leave the sweep here are current only to last turn's proof, so that is not yet advanced."""
        delivery, listing = self._delivery, self._listings[number]
        channels, to_send = listing.channels, delivery.urgent
        # Recalls wait until the events are swept, because queueing records a session as having reached the logs' heads.
        recalled = self._sweep_states(mirror, channels)
        for copy, events in mirror.happened.items():
            if channel := channels.get(copy.id):
                try:
                    channel.sweep_events(events, to_send)
                except Exception as error:
                    delivery.break_channel(channel, error, len(events))
                if channel.splicing:
                    recalled.append(channel.take_splicing())
                if channel.phase_splicing:
                    recalled.append(channel.take_phase_splicing(events))
        for attachments in recalled:
            delivery.recall(attachments)
        if delivery.broken:
            self._fetch_broken(listing, mirror)
        if mirror.shifted:
            self._sweep_shifts(listing, mirror.shifted)
        if listing.feed.bars_closed != self._bars_closed.get(number) and not self._closings[number]:
            self._bars_closed[number] = listing.feed.bars_closed
            self._closings[number].add(self._close_bars(listing))

    def adopt(self, slot: Slot, several: bool) -> None:
        """Serve the epoch that has just finished loading. Nothing more of the old one is sent from now on."""
        number, old = slot.number, self._listings.get(slot.number)
        listing = self._listings[number] = Listing(number, slot.follower.feed)
        if old:
            old.ended_ns = proved(self._delivery.proof)[number] or old.feed.proved_ns
        self._delivery.advance_proof(replaced(self._delivery.swept, number, listing.feed))
        for each in self._listings.values() if several else ():  # A relay with only one feed sends no prefix.
            each.prefix = pack(FromFeed(each.number))
        self._closings.setdefault(number, Series(self._delivery.upkeep))
        self.conflicts.pop(number, None)
        self.adopting += 1
        self._changes.add(self._replace(old, listing, list(listing.feed.instruments)))

    def _sweep_states(self, mirror: Mirror, channels: dict[int, SessionChannel]) -> list[list[Attachment]]:
        changed, to_send, with_next_heartbeat = mirror.changed, self._delivery.urgent, Outboxes()
        recalled = []
        for instrument_id, digests in mirror.verified.items():
            if channel := channels.get(instrument_id):
                try:
                    channel.note_digest()
                    if digests:
                        channel.sweep_state(digests, to_send if instrument_id in changed else with_next_heartbeat)
                except Exception as error:
                    self._break(mirror, channel, error)
        for instrument_id, records in changed.items():
            if channel := channels.get(instrument_id):
                try:
                    if not channel.sweep_state(records, to_send):
                        recalled.append(list(channel.attachments))
                except Exception as error:
                    self._break(mirror, channel, error)
                if channel.ahead:
                    recalled.append(list(channel.ahead))
                    channel.ahead = {}
        return recalled

    def _break(self, mirror: Mirror, channel: SessionChannel, error: Exception) -> None:
        unsent = mirror.happened.get(mirror.copies[channel.instrument.id], ())
        self._delivery.break_channel(channel, error, len(unsent))

    def _fetch_broken(self, listing: SessionListing, mirror: Mirror) -> None:
        """The bug may lie in the relay's copy of the instrument, so that is fetched again. It is stale meanwhile."""
        broken = self._delivery.broken
        for channel in [each for each in broken if each.listing is listing or each.listing.ended_ns is not None]:
            reason, channel.deltas = broken.pop(channel), NetDeltas(channel.instrument)
            try:
                if channel.listing is listing:
                    mirror.withhold(mirror.copies[channel.instrument.id], reason)
            except Exception as error:
                for attachment in channel.attachments:
                    self._delivery.fail(attachment.session, error)

    def _sweep_shifts(self, listing: SessionListing, copies: Iterable[MirroredInstrument]) -> None:
        unlisted = []
        for copy in copies:
            channel = listing.channels.get(copy.id)
            if channel is None:
                unlisted.append(copy)
            elif copy.withheld:
                self._delivery.cut(channel, copy.events.head)
            else:
                self._delivery.recall(list(channel.attachments))
        if unlisted:
            self._changes.add(self._list(listing, unlisted))

    def _close_bars(self, listing: SessionListing) -> Chore:
        for channel in list(listing.with_bars):
            if listing.ended_ns is not None:
                return
            try:
                if channel.bars:
                    channel.sweep_closed(self._delivery.urgent)
                else:
                    listing.with_bars.pop(channel, None)
            except Exception as error:
                self._delivery.break_channel(channel, error)
            yield _CLOSED_COST + len(channel.bars) // 16

    def _replace(self, old: SessionListing | None, new: SessionListing, copies: list[Instrument[Replica]]) -> Chore:
        for copy in copies if old else ():  # Sessions are waiting for some instruments, so those are listed first.
            if self._directory.is_wanted(canonical(copy.name)):
                yield from self._list(new, [copy])
            yield 1
        yield from self._list(new, copies)
        for instrument_id in list(old.channels) if old else ():
            if old and (channel := old.channels.get(instrument_id)):
                yield from self._directory.unlist(channel)
        self.adopting -= 1

    def _list(self, listing: SessionListing, copies: Iterable[Instrument[Replica]]) -> Chore:
        for copy in copies:
            yield 1
            if not copy.name or copy.id in listing.channels or listing.ended_ns is not None:
                continue
            try:
                channel = Channel(listing, copy)
                owner = self._directory.channels.get(channel.key)
                if owner and owner.listing.ended_ns is None:
                    feeds = f"{owner.feed.name} and {channel.feed.name}"
                    cause = f"feeds {feeds} both claim {copy.name}; the first keeps it"
                    if self.conflicts.setdefault(listing.number, cause) is cause:
                        log.error("%s", cause)
                else:
                    listing.channels[copy.id] = channel
                    yield from self._directory.add(channel)
            except Exception as error:
                self._delivery.faults.note(error, f"listing {copy.name}")
