"""A session in virtual time that sends what a test tells it to, and keeps every record as it came."""

from bookcast_core.freshness import SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import CATCH_UP, pack, unpack
from bookcast_core.transport.address import Address
from simulator.network import Host


class RawClient:
    finished = False

    def __init__(self, world, name="raw", relay="r"):
        self.relay, self.host = world.hosts[relay].node, Host(world, name)
        self.link = self.host.dial(Address(relay, 1))
        self.records = []
        self.acknowledges = True
        self.unread_ns = 0
        self._seq = self._subscriptions = 0
        self.send([kinds.HELLO, 1, self.host.now_ns(), {"name": name}])
        self.host.run(self)

    def send(self, *records):
        self.link.send(b"".join(map(pack, records)))

    def subscribe(self, *patterns, **spec):
        """Returns the last one's number."""
        numbered = list(enumerate(patterns, self._subscriptions + 1))
        for start in range(0, len(numbered), 1000):
            self.send(*([kinds.SUBSCRIBE, number, each, spec, 0] for number, each in numbered[start : start + 1000]))
        self._subscriptions += len(patterns)
        return self._subscriptions

    def acknowledge(self):
        self.send([kinds.ACK, self._seq, self.host.now_ns(), 0, None, self.unread_ns])

    def turn(self):
        seq = self._seq
        for message in self.link.receive(1000):
            records = unpack(message)
            self.records += records
            self._seq = records[0][1] if records[0][0] == kinds.DATA else self._seq
        if self.acknowledges and self._seq > seq:
            self.acknowledge()
        return self.host.now_ns() + SECOND

    def of(self, kind):
        return [record for record in self.records if record[0] == kind]

    def catch_ups(self):
        return sum(bool(header[2] & CATCH_UP) for header in self.of(kinds.DATA))

    def goodbye(self):
        """The reason and the detail."""
        return tuple(self.of(kinds.CLOSE)[0][1:3])

    def session(self):
        return self.relay.sessions.by_peer[self.link.peer]
