"""A client in a second thread, under a signal handler or in a forked child either works or says what is wrong."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from bookcast import AsyncClient, Book, Client, Trade, TradeGap
from support.applications import are_consecutive, trade_numbers
from support.paths import TESTS
from support.realtime import first, free_address, wait_for

FORKING = """
import asyncio, os, sys, threading
from bookcast import AsyncClient, Client, Trade, TradeGap
from support.virtual_clients import blocking

def read(client):
    numbers = []
    while len(numbers) < 10:
        events = client.poll(0.5)
        assert not any(isinstance(each, TradeGap) for each in events)
        numbers += [int(each.id) for each in events if isinstance(each, Trade)]
    return numbers

client = {"Client": Client, "AsyncClient": AsyncClient}[sys.argv[2]](sys.argv[1])
client.fileno()
client.subscribe("sim:BTCUSD")
numbers = read(reader := blocking(client))
for child_reads in (False, True):
    if (pid := os.fork()) == 0:
        child = blocking(client)
        numbers += read(child) if child_reads else []
        child.close()
        os._exit(numbers != list(range(numbers[0], numbers[-1] + 1)))
    assert os.waitpid(pid, 0)[1] == 0
    numbers += read(reader)
assert numbers == list(range(numbers[0], numbers[-1] + 1))
reader.close()
"""


def is_waiting(thread):
    frame = sys._current_frames().get(thread.ident)
    while frame and (frame.f_code.co_name, frame.f_globals["__name__"]) != ("wait", "bookcast_core.transport.sockets"):
        frame = frame.f_back
    return frame is not None


def iterating(client, events):
    thread = threading.Thread(target=events.extend, args=[client], daemon=True)
    thread.start()
    wait_for(lambda: is_waiting(thread))
    return thread


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.parametrize("kind", ["Client", "AsyncClient"])
def test_a_forked_child_carries_on_with_its_own_session_and_leaves_its_parents_alone(relay, kind):
    command = [sys.executable, "-c", FORKING, relay.address, kind]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=TESTS)
    assert done.returncode == 0, done.stderr


def test_while_one_thread_iterates_another_may_subscribe_and_close_but_not_read(relay):
    client, events = Client(relay.address), []
    thread = iterating(client, events)
    for read in (client.poll, client.instruments, client.fileno, lambda: client.book("sim:BTCUSD")):
        with pytest.raises(RuntimeError, match="in another thread"):
            read()
    with client.subscribe("sim:BTCUSD"):
        wait_for(lambda: len(trade_numbers(events)) > 5)
    client.subscribe("sim:ETHUSD", trades=False)
    wait_for(lambda: any(isinstance(each, Book) and each.instrument == "sim:ETHUSD" for each in events))
    client.close()
    thread.join()
    assert are_consecutive(trade_numbers(events))
    with pytest.raises(ValueError, match="closed"):
        client.poll()


def test_threads_that_race_for_one_client_get_each_trade_once_between_them(relay):
    def read():
        while len(trade_numbers(events)) < 60:
            try:
                events.extend(client.poll(0.002))
            except RuntimeError as error:
                assert "in another thread" in str(error)
                threading.Event().wait(0.001)

    events = []
    with Client(relay.address) as client, ThreadPoolExecutor(3) as pool:
        client.subscribe("sim:BTCUSD")
        for each in [pool.submit(read) for _ in range(3)]:
            each.result()
    assert are_consecutive(sorted(trade_numbers(events))) and TradeGap not in map(type, events)


def test_many_threads_may_close_a_client_that_waits_for_an_absent_relay():
    client = Client(free_address())
    thread = iterating(client, [])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: client.close(), range(8))) == [None] * 8
    thread.join()
    assert not client._network.links


@pytest.mark.timeout(method="thread")
@pytest.mark.parametrize("delay", [0.001, 0.013, 0.1])
def test_a_signal_handler_may_close_the_client_that_it_interrupts(relay, delay):
    client = Client(relay.address)
    client.subscribe("sim:*", every_update=True)
    first(client, lambda event: isinstance(event, Trade))
    old = signal.signal(signal.SIGALRM, lambda *_: client.close())
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        for _ in client:
            pass
    finally:
        signal.signal(signal.SIGALRM, old)
    assert not client._network.links


def test_another_thread_may_subscribe_to_and_close_an_async_client(relay):
    async def read():
        events.extend([await client.poll()])
        async for event in client:
            events.append(event)

    client, events = AsyncClient(relay.address), []
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(asyncio.run, read())
        try:
            wait_for(lambda: events)
            client.subscribe("sim:BTCUSD")
            wait_for(lambda: len(trade_numbers(events)) > 5)
        finally:
            client.close()
        reading.result()
    assert are_consecutive(trade_numbers(events)) and not client._network.links
