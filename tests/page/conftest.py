import re
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from bookcast_handler.publisher import Publisher
from bookcast_ops.runtime.processes import NodeProcess

FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS.split())


@pytest.fixture
def visit(browser):
    """Opens the page. Afterwards, nothing may have left its origin, or gone wrong but for what is `excused`."""
    faults = []

    def visit(gateway, fragment="", excused="$^", width=1280, touch=False):
        def on_url(request):
            if not re.match(rf"(http|ws)://{re.escape(gateway.address)}/[^?]*$", request.url):
                faults.append(request.url)

        def on_console(message):
            # A page may outlive its gateway by a moment, at the end of a test.
            outlived = re.search("net::ERR_|WebSocket connection", message.text) and gateway.process.poll() is not None
            if message.type in ("error", "warning") and not (outlived or re.search(excused, message.text)):
                faults.append(message.text)

        context = contexts.enter_context(browser.new_context(has_touch=touch))
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 720})
        for name in ("request", "websocket"):
            page.on(name, on_url)
        for name in ("pageerror", "dialog"):
            page.on(name, lambda fault: faults.append(fault))
        page.on("console", on_console)
        page.goto(f"http://{gateway.address}/#{fragment}")
        return page

    with ExitStack() as contexts:
        yield visit
    assert not faults


@pytest.fixture(scope="module")
def market():
    """The simulated market: its handler, a relay and a gateway."""
    with (
        NodeProcess("handler", "sim", "BTCUSD", "ETHUSD", "--rate", 150) as handler,
        NodeProcess("relay", "--upstream", handler.address) as relay,
        NodeProcess("gateway", "--upstream", relay.address) as gateway,
    ):
        yield handler, relay, gateway


@pytest.fixture
def feed():
    with Publisher("desk", listen="127.0.0.1:0", heartbeat=600) as feed:
        feed.define("GOLD", tick="0.01", lot="1")
        feed.snapshot("GOLD", bids=[("2400.1", 500)], asks=[("2400.3", 700)])
        yield feed


@pytest.fixture
def gateway(feed):
    with NodeProcess("gateway", "--upstream", feed.address) as gateway:
        yield gateway
