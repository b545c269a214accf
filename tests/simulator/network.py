"""The ports, in memory. Connections behave like TCP: in order, delayed, and stalled rather than lossy when cut."""

import heapq
import itertools
import random
from collections import deque
from dataclasses import dataclass

from bookcast_core.auth.grants import EVERYTHING
from bookcast_core.freshness import MS, SECOND
from bookcast_core.transport.address import Address

CLOSED = object()


@dataclass
class Route:
    """Between two hosts, both ways."""

    delay_ns: int = MS
    bytes_per_second: int | None = None
    cut: bool = False
    stream_loss: float = 0.0  # as when a PUB's queue is full
    tamper: object = None  # takes a server's message, returns the messages to deliver


class Pipe:
    def __init__(self, world, route, deliver):
        self.world, self.route, self.deliver = world, route, deliver
        self.queue = deque()
        self.free_ns = self.last_ns = 0

    def put(self, item):
        world, route = self.world, self.route
        self.free_ns = max(self.free_ns, world.now)
        if route.bytes_per_second and isinstance(item, bytes):
            self.free_ns += len(item) * SECOND // route.bytes_per_second
        self.last_ns = max(self.last_ns, self.free_ns + route.delay_ns)
        self.queue.append((self.last_ns, item))
        if len(self.queue) == 1:
            world.at(self.last_ns, self.flush)

    def flush(self):
        world = self.world
        while self.queue and not self.route.cut and self.queue[0][0] <= world.now:
            item = self.queue[0][1]
            self.deliver(item)
            self.queue.popleft()
        if self.queue:
            world.at(world.now + 50 * MS if self.route.cut else self.queue[0][0], self.flush)


class Link:
    def __init__(self, host, address, topic):
        world = host.world
        self.host, self.topic = host, topic
        self.failure = self.listener = None
        self.closed = self.refused = False
        self.inbox = deque()
        self.peer = b"%d" % next(world.counter)
        self.route = world.route(host.name, address.host)
        self.up = Pipe(world, self.route, lambda item: self._reach_server(address, item))
        self.down = Pipe(world, self.route, self._reach_client)
        self.up.put(None)
        host.links[self] = None

    def _reach_server(self, address, item):
        if item is None:
            self.listener = self.host.world.listeners.get(address.host)
            if self.listener:
                self.listener.accept(self)
            else:
                self.down.put("is unreachable")
        elif self.listener and item is CLOSED:
            self.listener.links.pop(self.peer, None)
        elif self.listener:
            self.listener.inbox.append((self.peer, item))
            self.listener.host.wake()

    def _reach_client(self, item):
        if not self.closed:
            self.inbox.append(item)
            self.host.wake()

    def send(self, message):
        self.up.put(message)

    def receive(self, limit):
        messages = []
        while self.inbox and len(messages) < limit:
            item = self.inbox.popleft()
            if isinstance(item, str):
                self.failure = item
            else:
                messages.append(item)
        return messages

    def close(self):
        self.closed = True
        del self.host.links[self]
        self.up.put(CLOSED)

    def push(self, message):
        for each in self.route.tamper(message) if self.route.tamper else [message]:
            self.down.put(each)


class Listener:
    stream_ports = 2, 2
    grants_version = 0

    def __init__(self, host):
        self.host = host
        self.address = Address(host.name, 1)
        self.links = {}
        self.inbox = deque()
        self.grants = None  # by the peer's host, on a network with keys
        self._hosts = {}
        host.world.listeners[host.name] = host.listener = self

    def accept(self, link):
        self.links[link.peer], self._hosts[link.peer] = link, link.host.name

    def grant(self, peer):
        return EVERYTHING if self.grants is None else self.grants.get(self._hosts[peer])

    def facts(self):
        return {"alerts": []}

    def receive(self, limit):
        return [self.inbox.popleft() for _ in range(min(limit, len(self.inbox)))]

    def send(self, peer, parts):
        if link := self.links.get(peer):
            link.push(b"".join(parts))
        return link is not None

    def publish(self, message):
        for link in self.links.values():
            wanted = link.topic is not None and message.startswith(link.topic) and len(link.down.queue) < 2000
            if wanted and not (link.route.stream_loss and self.host.world.random.random() < link.route.stream_loss):
                link.push(message)


class Host:
    """One process. Its clock has an origin of its own, so nothing can lean on synchronised clocks."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.origin_ns = world.random.randrange(10**15)
        self.links = {}
        self.listener = self.node = None
        self.alive, self.frozen = True, False
        self._due_ns = None

    def now_ns(self):
        return self.world.now + self.origin_ns

    def dial(self, address):
        return Link(self, address, None)

    def follow(self, address, topic):
        return Link(self, address, topic)

    def run(self, node):
        self.node = node
        self.wake()
        return self

    def wake(self, due_ns=0):
        due_ns = max(due_ns, self.world.now + 50_000)
        if self._due_ns is None or due_ns < self._due_ns:
            self._due_ns = due_ns
            self.world.at(due_ns, self._turn)

    def _turn(self):
        if self._due_ns != self.world.now:
            return
        self._due_ns = None
        if self.alive and not self.frozen and self.node:
            wake_ns = self.node.turn() - self.origin_ns
            waiting = any(link.inbox for link in self.links) or (self.listener and self.listener.inbox)
            self.wake(0 if waiting else wake_ns)
            if self.node.finished:
                self.kill()

    def freeze(self):
        self.frozen = True

    def thaw(self):
        self.frozen = False
        self.wake()

    def drop_connections(self):
        for link in self.listener.links.values():
            link.down.put("closed the connection")
        self.listener.links = {}

    def kill(self):
        if self.alive:
            self.alive = False
            for link in list(self.links):
                link.close()
            if self.listener:
                del self.world.listeners[self.name]
                self.drop_connections()


class Clockwork:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0
        self.counter = itertools.count()
        self.listeners = {}
        self.routes = {}
        self._agenda = []

    def route(self, one, other):
        return self.routes.setdefault(tuple(sorted((one, other))), Route())

    def at(self, due_ns, action):
        heapq.heappush(self._agenda, (max(due_ns, self.now), next(self.counter), action))

    def run(self, seconds):
        until_ns = self.now + round(seconds * SECOND)
        agenda = self._agenda
        while agenda and agenda[0][0] <= until_ns:
            self.now, _, action = heapq.heappop(agenda)
            action()
        self.now = until_ns

    def run_until(self, condition, seconds):
        """Returns how long it took."""
        started = self.now
        while not condition():
            assert self.now - started < seconds * SECOND, f"still waiting after {seconds} s"
            self.run(0.01)
        return (self.now - started) / SECOND
