"""Bounds in bytes for ZeroMQ's outgoing queues, whose own limits count only messages.

ZeroMQ does not say how much it holds for a peer. It does say when it has finished with a tracked frame, and it sends in
order. Tracking is costly, so only one message in many is tracked.
"""

from collections import deque
from typing import Final

import zmq

from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import frames, pack
from bookcast_core.transport.sockets import DONTWAIT, Socket

STREAM_SLOTS: Final = 2000
UNCOUNTED_BYTES: Final = 2048  # messages up to this size are bounded well enough by their number
UNREAD_BYTES_MAX: Final = 16 << 20

_SLOT_BYTES: Final = 8192
_TOPIC_BYTES_MAX: Final = 1024
_PAD: Final = pack([kinds.STAMP, 0])
_TRACKED_PER_QUEUE: Final = 2
_TRACK_EVERY_BYTES: Final = 4 << 20
_PEERS_UNPRUNED: Final = 1024


def _tracked(message: bytes) -> tuple[zmq.Frame, zmq.MessageTracker]:
    frame = zmq.Frame(message, track=True, copy=False)
    return frame, zmq.MessageTracker(frame)


class StreamQueues:
    """A PUB's queues, of `STREAM_SLOTS` messages each.

    A large message is followed by a tiny one for each 8 KiB of it. That makes the number of messages a measure of their
    bytes, in each follower's queue alone and at both ends of its connection. A follower whose queue is full loses the
    newest, and replays them.
    """

    def __init__(self) -> None:
        self.stalls = 0  # times that a follower left a whole queue unread
        self._trackers: deque[zmq.MessageTracker] = deque()
        self._untracked = 0
        self._stalled = False

    def publish(self, stream: Socket, message: bytes) -> None:
        pads = min(len(message) // _SLOT_BYTES, STREAM_SLOTS)
        self._untracked += 1 + pads
        stream.send(message if self._untracked < STREAM_SLOTS // _TRACKED_PER_QUEUE else self._track(message), DONTWAIT)
        if pads:
            topic = next(frames(message[:_TOPIC_BYTES_MAX]))
            for _ in range(pads):
                stream.send(topic + _PAD, DONTWAIT)

    def _track(self, message: bytes) -> zmq.Frame:
        frame, tracker = _tracked(message)
        self._untracked = 0
        self._trackers.append(tracker)
        if len(self._trackers) > _TRACKED_PER_QUEUE:
            stalled = not self._trackers.popleft().done
            self.stalls += stalled and not self._stalled
            self._stalled = stalled
        return frame


class ReplyQueues:
    """How much a ROUTER holds for each peer, to within 4 MiB."""

    def __init__(self) -> None:
        self.refused = 0  # How many messages were refused.
        self._untracked: dict[bytes, int] = {}
        self._tracked: dict[bytes, list[tuple[zmq.MessageTracker, int]]] = {}  # Each has the bytes queued up to it.
        self._prune_at = _PEERS_UNPRUNED

    def admit(self, peer: bytes, message: bytes) -> bytes | zmq.Frame | None:
        """What to send in place of `message`, or None if the peer has left too much unread."""
        size = self._untracked.get(peer, 0) + len(message)
        if len(self._untracked) > self._prune_at:
            self._prune()
        if size < _TRACK_EVERY_BYTES:
            self._untracked[peer] = size
            return message
        held = self._tracked[peer] = self._held(peer)
        # The oldest is left out, so that one huge snapshot can cross a slow link.
        if sum(size for _, size in held[1:]) >= UNREAD_BYTES_MAX:
            self.refused += 1
            return None
        frame, tracker = _tracked(message)
        held.append((tracker, size))
        self._untracked[peer] = 0
        return frame

    def _held(self, peer: bytes) -> list[tuple[zmq.MessageTracker, int]]:
        return [each for each in self._tracked.get(peer, ()) if not each[0].done]

    def _prune(self) -> None:
        """Nothing says when a peer has gone, so those for whom nothing is held are forgotten now and then."""
        self._tracked = {peer: held for peer in self._tracked if (held := self._held(peer))}
        known, self._untracked = len(self._untracked), {peer: self._untracked[peer] for peer in self._tracked}
        self._prune_at = min(2 * known, 16 * _PEERS_UNPRUNED) + len(self._tracked)
