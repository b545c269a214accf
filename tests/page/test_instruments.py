"""The list has every instrument, and a query or an address finds the one that was meant."""

from playwright.sync_api import expect

from bookcast_handler.publisher import Publisher
from bookcast_ops.runtime.processes import NodeProcess
from page.reading import expect_state
from support.realtime import free_address, wait_for

NAMES = "#matches > div > :first-child"


def found(page, query):
    page.fill("#search", query)
    page.evaluate("new Promise(requestAnimationFrame)")
    in_order = "rows => rows.sort((a, b) => a.offsetTop - b.offsetTop).map((row) => row.firstChild.textContent)"
    return [name.partition(":")[2] for name in page.locator("#matches > div").evaluate_all(in_order)]


def test_an_exact_name_comes_first_and_the_venue_matches_only_as_a_word(feed, visit):
    for symbol in ("C", "C+B", "CB", "CBA", "ACB", "DESK", "BTC-USD", "K"):
        feed.define(symbol)
    with NodeProcess("gateway", "--upstream", feed.address) as gateway:
        page = visit(gateway)
        expect(page.locator("#match-count")).to_have_text("9 instruments")
        for query in ("CB", " cb ", "desk:cb", "desk cb", "de:cb"):
            assert found(page, query) == ["CB", "C+B", "CBA", "ACB"], query
        assert found(page, "c+b")[:2] == ["C+B", "CB"]
        assert found(page, "+") == ["C+B"]
        assert found(page, "btc/usd") == ["BTC-USD"]
        assert found(page, "k") == ["K", "DESK"]
        assert found(page, "kc") == []
        assert found(page, "desk")[0] == "DESK" and len(found(page, "desk")) == 9


def test_an_address_opens_the_name_as_it_is_spelt(feed, visit):
    symbols = "AIG", "AIG+", "A B", "M&M", "BRK#", "X=", "5%", "Y*"
    for symbol in symbols:
        feed.define(symbol)
    with NodeProcess("gateway", "--upstream", feed.address) as gateway:
        page = visit(gateway)
        for symbol in symbols:
            page.goto(f"http://{gateway.address}/#instrument=desk:{symbol}&candles=1m")
            expect(page.locator("#name")).to_have_text(f"desk:{symbol}")
            expect(page.locator("#intervals [aria-pressed=true]")).to_have_text("1m")
        for symbol in symbols:  # and the address that the page writes opens the same
            page.fill("#search", symbol)
            page.press("#search", "Enter")
            expect(page.locator("#name")).to_have_text(f"desk:{symbol}")
            page.reload()
            expect(page.locator("#name")).to_have_text(f"desk:{symbol}")


def test_iexs_own_names_are_found(captures, visit):
    with (
        NodeProcess("handler", "iex", "--replay", captures / "iex/deep-2017.pcap.gz", "--speed", "max") as handler,
        NodeProcess("gateway", "--upstream", handler.address) as gateway,
    ):
        page = visit(gateway, "instrument=iex:AIG+")
        expect(page.locator("#match-count")).to_have_text("7,802 instruments")
        expect(page.locator("#name")).to_have_text("iex:AIG+")
        page.fill("#search", "CB")
        page.press("#search", "Enter")
        expect(page.locator("#name")).to_have_text("iex:CB")


def test_instruments_and_feeds_that_come_later_are_listed_and_the_default_is_in_the_address(feed, visit):
    later = free_address()
    with NodeProcess("gateway", "--upstream", feed.address, "--upstream", later) as gateway:
        page = visit(gateway)
        expect_state(page, "live")
        assert page.url.endswith("/#instrument=desk:GOLD")
        feed.define("COPPER")
        wait_for(lambda: sorted(page.locator(NAMES).all_text_contents()) == ["desk:COPPER", "desk:GOLD"])
        with Publisher("bank", listen=later) as other:
            other.define("EUR")
            expect(page.locator("#match-count")).to_have_text("3 instruments")
            page.reload()
            expect(page.locator("#name")).to_have_text("desk:GOLD")
