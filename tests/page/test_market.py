"""The Market view shows what the feed has, and says when it cannot."""

import os
import re
import signal
import time
from contextlib import ExitStack

from playwright.sync_api import expect

from bookcast import Book, Client
from bookcast_ops.runtime.processes import NodeProcess
from page.reading import (
    MARKUP,
    WATCH_FRAMES,
    expect_state,
    expect_trades,
    ladder,
    publish_trades,
    report,
    tape,
    wait_for_ladder,
)
from support.paths import ROOT
from support.realtime import first, free_address, wait_for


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
    manual = (ROOT / "docs/browser.md").read_text("utf-8")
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


def test_the_tape_is_whole_on_coming_back_to_an_instrument(feed, gateway, visit):
    feed.define("TIN", tick="1", lot="1")
    feed.snapshot("TIN", [(7, 8)], [])
    publish_trades(feed, range(1, 11))
    page = visit(gateway, "instrument=desk:GOLD")
    expect_trades(page, 10)
    expect(page.locator("#matches > div").first).to_contain_text("2,400.30")  # the list goes on following it
    page.click("#matches > div:has-text('TIN')")
    wait_for_ladder(page, [(7, 8)], [])
    publish_trades(feed, range(11, 81))
    feed.trade("TIN", "after", 7, 1)
    wait_for(lambda: tape(page) == ["after"])
    page.click("#matches > div:has-text('GOLD')")
    wait_for_ladder(page, [("2400.1", 80)], [("2400.3", 700)])
    publish_trades(feed, range(81, 86))
    expect_trades(page, 85)


def test_the_depth_header_says_what_it_sums_and_cuts_neither_side(feed, gateway, visit):
    bids, asks = [(1000 - step, 1) for step in range(60)], [(1001 + 100 * step, 2) for step in range(40)]
    feed.snapshot("GOLD", bids, asks)
    page = visit(gateway)
    expect(page.locator("#depth-legend")).to_have_text("50 in the best 50 bids · 80 in the best 40 asks")
    feed.snapshot("GOLD", bids[:1], [])
    expect(page.locator("#depth-legend")).to_have_text("1 in the best bid · no asks")


def test_the_bar_names_the_frozen_relay_after_the_gateway_has_restarted(relay, visit):
    command = "gateway", "--upstream", relay.address, "--listen", free_address(), "--control", "127.0.0.1:0"
    with NodeProcess(*command) as gateway:
        page = visit(gateway, excused="WebSocket")
        expect_state(page, "live")
        relay.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#reason")).to_contain_text(f"gateway {gateway.address} ")
    with NodeProcess(*command):
        expect(page.locator("#reason")).to_have_text(f"gateway {gateway.address}: upstream {relay.address} is silent")
        relay.process.send_signal(signal.SIGCONT)
        expect_state(page, "live")
