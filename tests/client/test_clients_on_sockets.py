"""`Client`, `AsyncClient` and the documented examples, against real processes."""

import asyncio
import runpy
import select
import signal
import subprocess
import sys
from unittest import mock

import psutil
import pytest
import zmq

from bookcast import AsyncClient, Book, Client, CloseReason, Refused, Trade
from bookcast_core.transport.address import Address
from bookcast_core.transport.sockets import SocketNetwork, is_readable
from bookcast_ops.runtime.processes import NodeProcess
from support.paths import ROOT
from support.realtime import first, is_consecutive, is_live, wait_for

EXAMPLES = ROOT / "docs" / "examples"


def test_an_exception_in_the_loop_skips_and_repeats_nothing(relay):
    trades = []
    with Client(relay.address) as client:
        client.subscribe("sim:BTCUSD")
        while len(trades) < 20:
            with pytest.raises(RuntimeError):
                for event in client:
                    if isinstance(event, Trade):
                        trades.append(event)
                        raise RuntimeError
    assert is_consecutive(trades)


def test_the_blocking_calls(relay):
    with Client(relay.address) as client:
        assert [(each.name, each.source) for each in client.instruments("SIM:*")] == [
            ("sim:BTCUSD", "sim"),
            ("sim:ETHUSD", "sim"),
        ]
        assert client.poll(0.01)[0].kind == "connected"
        with client.subscribe("sim:btcusd", depth=3):
            book = wait_for(lambda: (book := client.book("sim:BTCUSD")).state == "live" and book)
            assert len(book.bids) == len(book.asks) == 3 and book.spread > 0
        assert client.book("sim:BTCUSD").state == "stale"
    with pytest.raises(ValueError, match="closed"):
        client.poll(0)


def test_async_tasks_share_a_client_and_survive_cancellation(relay):
    async def main():
        async with AsyncClient(relay.address) as client:
            subscription = await client.subscribe("sim:BTCUSD")
            trades = await client.trades("sim:BTCUSD", last=5)
            wanted = len(trades) + 20

            async def read():
                while len(trades) < wanted:
                    try:
                        async with asyncio.timeout(0.005):
                            async for event in client:
                                if isinstance(event, Trade):
                                    trades.append(event)
                    except TimeoutError:
                        pass

            _, *directories = await asyncio.gather(read(), *(client.instruments() for _ in range(5)))
            assert is_consecutive(trades) and [len(each) for each in directories] == [2] * 5
            await subscription.close()
            await client.poll(0)

            async def read_all():
                return [event async for event in client]

            reader = asyncio.create_task(read_all())
            await asyncio.sleep(0.05)
        assert not any(isinstance(event, Book | Trade) for event in await reader)

    asyncio.run(main())


def test_an_async_client_leaves_the_loop_alone_while_its_application_is_elsewhere(relay):
    async def main():
        async with AsyncClient(relay.address) as client:
            client.subscribe("sim:*")
            for _ in range(20):
                await client.poll()
            loop = asyncio.get_running_loop()
            with mock.patch.object(loop, "_run_once", wraps=loop._run_once) as turns:
                await asyncio.sleep(0.3)
            assert turns.call_count < 20
            assert await client.poll()

    asyncio.run(main())


def test_an_async_client_goes_on_in_another_loop_and_on_another_connection(handler, relay):
    async def read_until(wanted):
        async with asyncio.timeout(30):
            return await anext(event async for event in client if wanted(event))

    with NodeProcess("relay", "--upstream", handler.address) as other:
        nodes = {node.address: node for node in (relay, other)}
        client = AsyncClient(*nodes)
        client.subscribe("sim:BTCUSD")
        greeting = asyncio.run(read_until(lambda event: getattr(event, "kind", None) == "connected"))
        before = asyncio.run(read_until(is_live))
        nodes[greeting.message.split()[-1]].process.kill()
        assert asyncio.run(read_until(lambda event: is_live(event) and event.seq > before.seq + 200))
        asyncio.run(client.close())


def test_fileno_is_stable_level_triggered_and_fires_on_deadlines(relay):
    def next_events():
        assert select.select([descriptor], [], [], 60)[0] and select.select([descriptor], [], [], 0)[0]
        return client.poll(0)

    with Client(relay.address) as client:
        descriptor = client.fileno()
        client.subscribe("sim:BTCUSD")
        wait_for(lambda: any(map(is_live, next_events())))
        relay.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: any(isinstance(event, Book) and event.state == "stale" for event in next_events()))
        relay.process.send_signal(signal.SIGCONT)
        wait_for(lambda: any(map(is_live, next_events())))
        assert client.fileno() == descriptor


def test_a_client_pointed_at_a_handler_is_told_so(handler):
    with Client(handler.address) as client, pytest.raises(Refused, match="this is a handler") as refusal:
        first(client, lambda event: False)
    assert refusal.value.reason is CloseReason.WRONG_ROLE


def test_closed_clients_leave_no_descriptors_behind(relay):
    def use():
        with Client(relay.address) as client:
            client.fileno()
            client.instruments()

    use()
    before = psutil.Process().num_fds()
    for _ in range(20):
        use()
    wait_for(lambda: psutil.Process().num_fds() <= before)


def test_importing_the_sdk_loads_only_its_socket_and_encoding_libraries():
    code = "import sys; old = {*sys.modules}; import bookcast; print(*{m.split('.')[0] for m in {*sys.modules} - old})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split()) - sys.stdlib_module_names
    loaded.discard("typing_extensions")  # msgspec uses it if it is there
    assert {name for name in loaded if "cython" not in name and name[0] != "_"} == {
        "bookcast",
        "bookcast_core",
        "msgpack",
        "msgspec",
        "zmq",
    }


@pytest.mark.parametrize(("example", "words"), [("script.py", {"mid", "trade"}), ("bot.py", {"quote"})])
def test_the_examples_run(relay, example, words):
    command = [sys.executable, EXAMPLES / example, relay.address, "sim:BTCUSD"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            seen = set()
            while not words <= seen and (line := process.stdout.readline()):
                seen.update(line.split())
        finally:
            process.kill()
    assert words <= seen


def test_the_qt_terminal_greys_out_when_its_relay_freezes(relay, monkeypatch):
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen")
    widgets = pytest.importorskip("PySide6.QtWidgets", reason="Qt's system libraries are missing", exc_type=ImportError)
    application = widgets.QApplication()

    def ladder_is_enabled():
        application.processEvents()
        return terminal.ladder.isEnabled()

    with Client(relay.address) as client:
        terminal = runpy.run_path(str(EXAMPLES / "terminal.py"))["Terminal"](client, "sim:BTCUSD")
        wait_for(ladder_is_enabled)
        relay.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: not ladder_is_enabled() and relay.address in terminal.status.text())
        assert float(terminal.ladder.item(0, 1).text()) > 0
        relay.process.send_signal(signal.SIGCONT)
        wait_for(ladder_is_enabled)
        terminal.notifier.setEnabled(False)
    application.shutdown()


def test_a_peers_last_message_is_read_before_its_leaving(monkeypatch):
    def answer_and_leave_after_one_look(source):
        readable = is_readable(source)
        if not server.closed:
            server.send_multipart([peer, b"goodbye"])
            server.close(10_000)
            wait_for(lambda: all(map(is_readable, network.watched)))
        return readable

    network = SocketNetwork()
    with zmq.Context() as context, context.socket(zmq.ROUTER) as server:
        link = network.dial(Address("127.0.0.1", server.bind_to_random_port("tcp://127.0.0.1")))
        link.send(b"hello")
        peer, _ = server.recv_multipart()
        monkeypatch.setattr("bookcast_core.transport.sockets.is_readable", answer_and_leave_after_one_look)
        assert (link.receive(10) or link.receive(10), link.failure) == ([b"goodbye"], None)
        assert (link.receive(10), link.failure) == ([], "closed the connection")
        link.close()
