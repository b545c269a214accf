"""The real `Client` and `AsyncClient` on the simulator's network. The world runs while they wait."""

import asyncio
import sys
from unittest import mock

from bookcast import AsyncClient
from bookcast_core.freshness import MS, SECOND


class VirtualNetwork:
    """What `SocketNetwork` is to a client. Each reading of the clock can be made to cost `tick_ns`."""

    def __init__(self, world, name):
        self.world, self.host = world, world._host(name)
        self.watched, self.wake_descriptors = {}, []
        self.tick_ns = 0

    def now_ns(self):
        self.world.now += self.tick_ns
        return self.host.now_ns()

    def dial(self, address):
        return self.host.dial(address)

    def close_links(self, inherited=False):
        for link in list(self.host.links):
            link.close()

    def wait(self, until_ns):
        tracer = sys.gettrace()
        sys.settrace(None)  # the relay runs the core's code too
        try:
            while self.host.now_ns() < until_ns and not any(link.inbox for link in self.host.links):
                self.world.run(min(until_ns - self.host.now_ns(), 2 * MS) / SECOND)
        finally:
            sys.settrace(tracer)
        return []

    def descriptors(self):
        self.wait(self.host.now_ns() + 20 * MS)


class Blocking:
    """An `AsyncClient` with the calls of a `Client`."""

    def __init__(self, client):
        self.client, self.loop = client, asyncio.new_event_loop()

    def __getattr__(self, name):
        method = getattr(self.client, name)
        if name in ("subscribe", "fileno"):
            return method

        async def call(*arguments, **options):
            try:
                return await method(*arguments, **options), None
            except BaseException as error:
                return None, error

        def blocking(*arguments, **options):
            result, error = self.loop.run_until_complete(call(*arguments, **options))
            if error:
                raise StopIteration if isinstance(error, StopAsyncIteration) else error
            return result

        return blocking

    def __next__(self):
        return self.__getattr__("__anext__")()

    def __del__(self):
        self.loop.close()


def blocking(client):
    return Blocking(client) if isinstance(client, AsyncClient) else client


def virtual_client(kind, world, *relays, name="client", **options):
    network = VirtualNetwork(world, name)
    with mock.patch("bookcast._base.SocketNetwork", lambda _: network):
        return blocking(kind(*(f"{relay}:1" for relay in relays), name=name, **options)), network
