"""The page in headless Chromium, against real processes."""

import json
import os
import re
import shutil
import signal
import time
import urllib.request
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from bookcast import Book, Client
from bookcast_handler.publisher import Publisher
from bookcast_ops.processes import NodeProcess
from realtime import bookcast, first, free_address, wait_for

FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
MARKUP = "<img/src=x/onerror=alert(1)><b>&amp;"
READ_LADDER = """() => {
    const rows = (id) => [...document.getElementById(id).rows].map((row) => row.innerText.split("\\t"));
    const { state } = document.getElementById("market").dataset;
    return [state, document.getElementById("sequence").innerText, rows("bids"), rows("asks").reverse()];
}"""
# Judged frame by frame, so that a busy machine, which paints fewer, cannot fail it.
WATCH_FRAMES = """() => {
    const watch = (time) => {
        const veiled = getComputedStyle(document.getElementById("veil")).opacity > 0.5;
        if (document.getElementById("market").dataset.state === "live" && !veiled) window.lastLiveFrame = time;
        requestAnimationFrame(watch);
    };
    watch(performance.now());
}"""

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

    def visit(gateway, fragment="", excused="$^", width=1280):
        def on_url(request):
            if not re.match(rf"(http|ws)://{re.escape(gateway.address)}/[^?]*$", request.url):
                faults.append(request.url)

        def on_console(message):
            # A page may outlive its gateway by a moment, at the end of a test.
            outlived = re.search("net::ERR_|WebSocket connection", message.text) and gateway.process.poll() is not None
            if message.type in ("error", "warning") and not (outlived or re.search(excused, message.text)):
                faults.append(message.text)

        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 720})
        for name in ("request", "websocket"):
            page.on(name, on_url)
        for name in ("pageerror", "dialog"):
            page.on(name, lambda fault: faults.append(fault))
        page.on("console", on_console)
        page.goto(f"http://{gateway.address}/#{fragment}")
        return page

    with browser.new_context() as context:
        context.set_default_timeout(60_000)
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


def expect_state(page, state):
    expect(page.locator("#market")).to_have_attribute("data-state", state)


def ladder(page):
    """The sequence and levels on the screen, if it shows a live book. Each row's total is checked."""
    state, sequence, *sides = page.evaluate(READ_LADDER)
    if state != "live":
        return None
    sides = [[[Decimal(text.replace(",", "")) for text in row] for row in side if row[0]] for side in sides]
    for side in sides:
        assert [row[2] for row in side] == [sum(row[1] for row in side[: at + 1]) for at in range(len(side))]
    return int(re.sub(r"\D", "", sequence)), *([(price, size) for price, size, _ in side] for side in sides)


def wait_for_ladder(page, bids, asks):
    expected = tuple([(Decimal(price), Decimal(size)) for price, size in side] for side in (bids, asks))
    wait_for(lambda: (ladder(page) or ())[1:] == expected)


def tape(page):
    """Oldest first: the id of each trade, and the text of any other row."""
    return page.locator("#tape tr").evaluate_all("rows => rows.map((row) => row.dataset.trade ?? row.innerText)")[::-1]


def publish_trades(feed, numbers, updates_each=1):
    for number in numbers:
        feed.trade("GOLD", number, "2400.3", 1, "buy")
        for step in range(updates_each)[::-1]:
            feed.update("GOLD", bids=[("2400.1", number + step)])


def expect_trades(page, last):
    wait_for_ladder(page, [("2400.1", last)], [("2400.3", 700)])
    wait_for(lambda: str(last) in tape(page))
    assert tape(page) == [str(number) for number in range(1, last + 1)]


def report(gateway):
    with urllib.request.urlopen(f"http://{gateway.address}/tree") as response:
        return next(node for node in json.load(response)["nodes"] if node["role"] == "gateway")


def test_the_book_on_the_screen_is_the_sdks_at_the_same_sequence(market, visit):
    _, relay, gateway = market
    books, compared = {}, set()
    with Client(relay.address, max_age=60) as client:
        client.subscribe("sim:BTCUSD", every_update=True, trades=False)
        first(client, lambda event: isinstance(event, Book) and event.state == "live")
        page = visit(gateway, "instrument=SIM:btcusd")

        def has_reached(seq):
            books.update({event.seq: event for event in client.poll(0.05) if isinstance(event, Book)})
            return max(books, default=0) >= seq

        while len(compared) < 10:
            seq, bids, asks = wait_for(lambda: ladder(page))
            wait_for(lambda: has_reached(seq))  # noqa: B023
            if seq not in books:  # from before the SDK began
                continue
            assert len(bids) == len(asks) > 10
            assert (bids, asks) == (books[seq].bids[: len(bids)], books[seq].asks[: len(asks)])
            compared.add(seq)
    expect(page.locator("#source")).to_have_text("Simulated")
    expect(page.locator("#candle-legend")).to_have_text(re.compile(r"O\s6\d,\d{3}\.\d\s+H"))


def test_a_frozen_feed_is_greyed_within_two_seconds_and_the_tree_shows_where(market, visit):
    handler, relay, gateway = market
    page = visit(gateway, "view=network")
    expect(page.locator("#tree b")).to_have_text(["handler", "relay", "gateway"])
    page.click("#show-market")
    expect_state(page, "live")
    page.evaluate(WATCH_FRAMES)
    page.wait_for_function("() => window.lastLiveFrame")
    handler.process.send_signal(signal.SIGSTOP)
    try:
        frozen_ms = page.evaluate("performance.now()")
        expect_state(page, "stale")
        expect(page.locator("#warning")).to_be_visible()
        expect(page.locator("#reason")).to_contain_text(f"relay {relay.address}")
        assert page.evaluate("window.lastLiveFrame") - frozen_ms < 2000
        for panel in ("#ladder", "#last", "#tape-scroller", "#candle-panel .plot", "#depth-panel .plot"):
            expect(page.locator(panel)).to_have_css("filter", "grayscale(1)")
        expect(page.locator("#matches > div > :last-child")).to_have_text(["stale", "stale"])
        page.click("#show-network")
        expect(page.locator("#tree .badge")).to_have_text(["down", "fault", "fault"])
    finally:
        handler.process.send_signal(signal.SIGCONT)
    page.click("#show-market")
    expect_state(page, "live")


def test_a_book_is_stale_the_moment_that_the_machine_wakes(market, visit):
    states = visit(market[2]).evaluate("""async () => {
        const { Client } = await import("/static/client/index.js");
        const [client, now, states] = [new Client(), Date.now, []];
        client.subscribe("sim:BTCUSD");
        for await (const event of client) if (event.state === "live") break;
        Date.now = () => now() + 3_600_000;  // and performance.now() has stood still
        states.push(client.book("sim:BTCUSD").state);
        for await (const event of client) if (event.state === "live") return [...states, event.age < 2];
    }""")
    assert states == ["stale", True]


def test_the_manuals_example_runs(market, visit):
    gateway = market[2]
    manual = (Path(__file__).parents[1] / "docs/browser.md").read_text("utf-8")
    source = re.search(r"(?s)```js\n(.*?)```", manual)[1].replace("127.0.0.1:7500", gateway.address)
    page = visit(gateway)
    page.route("**/example.js", lambda route: route.fulfill(body=source, content_type="text/javascript"))
    page.evaluate("() => void import('/example.js')")
    for line in (r"sim:BTCUSD mid [\d.]+, spread [\d.]+", r"(buy|sell) [\d.]+ at [\d.]+"):
        page.wait_for_event("console", lambda message: re.fullmatch(line, message.text))  # noqa: B023


def test_the_page_is_right_again_after_the_gateway_restarts(feed, visit):
    command = "gateway", "--upstream", feed.address, "--listen", free_address(), "--control", "127.0.0.1:0"
    publish_trades(feed, range(1, 11))
    with NodeProcess(*command) as gateway:
        page = visit(gateway, excused="WebSocket")
        expect_trades(page, 10)
    publish_trades(feed, range(11, 41))
    expect_state(page, "stale")
    expect(page.locator("#reason")).to_contain_text(gateway.address)
    with NodeProcess(*command):
        expect_trades(page, 40)
        publish_trades(feed, range(41, 46))
        expect_trades(page, 45)


def test_a_frozen_tab_is_conflated_and_loses_no_trade(browser, feed, gateway, visit):
    publish_trades(feed, [1])
    page = visit(gateway)
    expect_trades(page, 1)
    processes = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
    with ExitStack() as frozen:
        for pid in (process["id"] for process in processes if process["type"] == "renderer"):
            os.kill(pid, signal.SIGSTOP)
            frozen.callback(os.kill, pid, signal.SIGCONT)
        publish_trades(feed, [2])
        before = wait_for(lambda: (node := report(gateway))["sessions"][0]["paused"] and node)["counters"]
        publish_trades(feed, range(3, 151), updates_each=20)
        time.sleep(2)  # for longer than the client would bear a silent gateway
        assert report(gateway)["counters"]["bytes_sent"] - before["bytes_sent"] < 1000
    expect_trades(page, 150)


def test_a_feeds_words_stay_text_and_its_numbers_exact(feed, gateway, visit):
    levels = [("-0.000000001", "9007199254740993")], [("123456789012345.123456789", "0.5")]
    feed.define(MARKUP, tick="0.000000001", lot="0.5")
    feed.snapshot(MARKUP, *levels)
    feed.trade(MARKUP, MARKUP, "1", "1")
    page = visit(gateway, "instrument=desk:GOLD", width=390)
    expect_state(page, "live")
    page.fill("#search", "onerror")
    page.click("#matches > div:only-child")
    wait_for_ladder(page, *levels)
    expect(page.locator("#name")).to_have_text(f"desk:{MARKUP}", ignore_case=True)
    expect(page.locator("#source")).to_have_text("Live feed")
    wait_for(lambda: tape(page) == [MARKUP])
    feed.mark_stale(MARKUP, reason=MARKUP)
    expect(page.locator("#reason")).to_contain_text(MARKUP)
    expect(page.locator("#tape .remark")).to_contain_text("Gap: the venue's stream was interrupted")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.evaluate("(name) => (location.hash = new URLSearchParams({ instrument: name }))", MARKUP)
    expect(page.locator("#reason")).to_have_text(f"no instrument is named {MARKUP}")
    assert page.locator("main img").count() == 0


def test_the_tape_marks_breaks_and_its_history_never_repeats_the_stream(market, visit):
    rows = visit(market[2], "instrument=none").evaluate("""async () => {
        const [{ Tape }, { Column }, { Decimal }] = await Promise.all(
            ["page/tape", "page/figures", "client/index"].map((name) => import(`/static/${name}.js`)));
        const trade = (id) => ({ type: "trade", id, tsEvent: 0n, price: new Decimal(1n), size: new Decimal(1n) });
        const shown = (prints, history) => {
            const tape = new Tape();
            document.getElementById("tape").replaceChildren();
            for (const print of prints) tape.add(print);
            tape.addHistory(history.map(trade));
            tape.draw({ price: new Column(), size: new Column() });
            return [...document.getElementById("tape").rows].map((row) => (row.dataset.trade ?? "") + row.className);
        };
        return [
            shown([trade("2"), { type: "trade_break", id: "1" }], ["1", "2"]),
            shown([trade("1"), { type: "trade_gap", reason: "lost" }, trade("5")], ["5"]),
        ];
    }""")
    assert rows == [["remark", "2", "1broken"], ["5", "remark", "1"]]


def test_thousands_of_instruments_are_searched_by_keyboard(feed, visit):
    for number in range(2500):
        feed.define(f"S{number}-USD", tick="1", lot="1")
    feed.snapshot("S2410-USD", [(7, 8)], [])
    with NodeProcess("gateway", "--upstream", feed.address) as gateway:
        page = visit(gateway)
        expect(page.locator("#match-count")).to_have_text("2,501 instruments")
        assert page.locator("#matches > div").count() < 40
        page.keyboard.type("/usd s241")
        expect(page.locator("#match-count")).to_have_text("11 of 2,501")
        for key in ("ArrowDown", "ArrowDown", "ArrowUp", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#name")).to_have_text("desk:S2410-USD")
        wait_for_ladder(page, [(7, 8)], [])
        page.go_back()
        expect(page.locator("#name")).to_have_text("desk:GOLD")


def test_a_token_is_asked_for_and_opens_only_what_it_may(tmp_path, visit):
    for command in ("init", "new node --node --admin", "new ann --token --allow sim:ETH*", "new ops --token --admin"):
        assert bookcast("keys", *command.split(), "--dir", tmp_path).returncode == 0
    keys = "--key", tmp_path / "node.key", "--grants", tmp_path / "grants.toml"

    def enter(token):
        page.fill("#token", token)
        page.press("#token", "Enter")

    with (
        NodeProcess("handler", "sim", "BTCUSD", "ETHUSD", "--rate", 20, *keys) as handler,
        NodeProcess("gateway", "--upstream", handler.address, *keys) as gateway,
    ):
        page = visit(gateway, excused="status of 403")
        enter("wrong")
        enter(f" {(tmp_path / 'ann.token').read_text().strip()} ")
        expect_state(page, "live")
        page.reload()
        expect(page.locator("#matches > div > :first-child")).to_have_text(["sim:ETHUSD"])
        page.click("#show-network")
        expect(page.locator("#token-reason")).to_contain_text("admin")
        enter((tmp_path / "ops.token").read_text().strip())
        expect(page.locator("#tree b")).to_have_text(["handler", "gateway"])
        expect(page.locator("#token-dialog")).to_be_hidden()
